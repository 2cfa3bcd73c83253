"""PASCAL VOC average precision.

M is the number of detections of one class, and G the number of its ground-truth boxes.
"""

import numpy as np

from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections
from mmsmile.structures.ground_truth import GroundTruth

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
# Computed as for published results: the fourth is 0.30000000000000004, which affects AP.
RECALL_THRESHOLDS = np.arange(11) * 0.1


def compute_voc_ap(
    annotations: Annotations, detections: Detections, use_11_points: bool
) -> np.ndarray:
    """Compute the VOC AP of each class at each of `IOU_THRESHOLDS`.

    Args:
        annotations: The ground truth, with C classes. Difficult and crowd boxes are ignored.
        detections: The detections on its images.
        use_11_points: Average the precision at 11 recalls (VOC 2007), instead of integrating the
            precision-recall curve (VOC 2012).

    Returns:
        (C, 10) AP from 0 to 1, with NaN for a class without ground truth.
    """
    ground_truth = GroundTruth.from_annotations(annotations)
    is_ignored = ground_truth.difficult | ground_truth.crowd
    # Of tied scores, the later ranks first. Other evaluators leave that to an unstable sort.
    ranking = np.argsort(detections.scores, kind="stable")[::-1]
    ranked_labels = detections.labels[ranking]
    ap = np.full((len(annotations.classes), len(IOU_THRESHOLDS)), np.nan)
    for label in np.unique(ground_truth.labels[~is_ignored]):
        detection_indices = ranking[ranked_labels == label]
        gt_mask = ground_truth.labels == label
        max_ious, assigned_gt_indices = _assign_by_max_iou(
            detections.image_indices[detection_indices],
            detections.boxes[detection_indices],
            ground_truth.image_indices[gt_mask],
            ground_truth.boxes[gt_mask],
        )
        is_assigned_to_ignored = is_ignored[gt_mask][assigned_gt_indices]
        gt_count = int((~is_ignored[gt_mask]).sum())
        for threshold_index, threshold in enumerate(IOU_THRESHOLDS):
            is_matched = max_ious > threshold
            matched_indices = np.flatnonzero(is_matched)
            # A detection is never reassigned to its second-best box, so the true positive of each
            # box is its top-ranked match.
            _, first_matches = np.unique(assigned_gt_indices[matched_indices], return_index=True)
            is_true_positive = np.zeros(len(detection_indices), dtype=bool)
            is_true_positive[matched_indices[first_matches]] = True
            is_counted = ~(is_matched & is_assigned_to_ignored)
            ap[label, threshold_index] = _compute_average_precision(
                is_true_positive[is_counted], gt_count, use_11_points
            )
    return ap


def compute_aligned_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Compute the IoU of corresponding boxes.

    VOC's "+ 1" for inclusive pixel coordinates is not added: the readers have applied it.

    Args:
        boxes1: (N, 4) x1, y1, x2, y2.
        boxes2: (N, 4) x1, y1, x2, y2.

    Returns:
        (N,) IoU, which is 0 where the union is empty.
    """
    top_left = np.maximum(boxes1[:, :2], boxes2[:, :2])
    bottom_right = np.minimum(boxes1[:, 2:], boxes2[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(axis=1)
    areas1 = (boxes1[:, 2:] - boxes1[:, :2]).prod(axis=1)
    areas2 = (boxes2[:, 2:] - boxes2[:, :2]).prod(axis=1)
    union = areas1 + areas2 - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)


def _assign_by_max_iou(
    image_indices: np.ndarray, boxes: np.ndarray, gt_image_indices: np.ndarray, gt_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's maximum IoU within its image, (M,), and that box's index, (M,).

    `gt_image_indices` (G,) must be ascending. Each iteration compares every detection with one
    ground-truth box of its image, so memory stays linear in M however crowded an image is.
    """
    gt_starts = np.searchsorted(gt_image_indices, image_indices)
    gt_counts = np.searchsorted(gt_image_indices, image_indices, side="right") - gt_starts
    max_ious = np.zeros(len(image_indices))
    assigned_gt_indices = np.zeros(len(image_indices), dtype=np.intp)
    pending = np.arange(len(image_indices))
    for offset in range(gt_counts.max(initial=0)):
        pending = pending[gt_counts[pending] > offset]
        gt_indices = gt_starts[pending] + offset
        ious = compute_aligned_iou(boxes[pending], gt_boxes[gt_indices])
        is_better = ious > max_ious[pending]
        max_ious[pending[is_better]] = ious[is_better]
        assigned_gt_indices[pending[is_better]] = gt_indices[is_better]
    return max_ious, assigned_gt_indices


def _compute_average_precision(
    is_true_positive: np.ndarray, gt_count: int, use_11_points: bool
) -> float:
    """Compute AP from the (M,) true-positive flags of detections in order of descending score."""
    ranks = np.flatnonzero(is_true_positive) + 1
    true_positive_counts = np.arange(1, len(ranks) + 1)
    precisions = true_positive_counts / ranks
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    if not use_11_points:
        return float(interpolated_precisions.sum() / gt_count)
    recall_indices = np.searchsorted(true_positive_counts / gt_count, RECALL_THRESHOLDS)
    return float(np.append(interpolated_precisions, 0.0)[recall_indices].mean())
