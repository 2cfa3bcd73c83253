"""The confusion matrices of a detector."""

import numpy as np

from mmsmile.evaluation.functional.matching import MATCH_IOU_THRESHOLD, UNMATCHED, Matches
from mmsmile.evaluation.functional.voc import compute_aligned_iou
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import DEFAULT_SCORE_THRESHOLD, Detections
from mmsmile.structures.ground_truth import GroundTruth


def compute_confusion_matrix(annotations: Annotations, detections: Detections) -> np.ndarray:
    """Count the ground-truth boxes by their class and by that of their matched detection.

    A box is matched to the highest-scoring detection that reaches `DEFAULT_SCORE_THRESHOLD` and
    an IoU of `MATCH_IOU_THRESHOLD`. Difficult and crowd boxes are ignored.

    Args:
        annotations: The ground truth, with C classes.
        detections: The detections on its images.

    Returns:
        (C, C + 1) counts, indexed by ground-truth label and predicted label. The last column
        counts the unmatched boxes.
    """
    ground_truth = GroundTruth.from_annotations(annotations)
    class_count = len(annotations.classes)
    # Sorted by image, then by descending score.
    ranking = np.flatnonzero(detections.scores >= DEFAULT_SCORE_THRESHOLD)
    ranking = ranking[np.lexsort((-detections.scores[ranking], detections.image_indices[ranking]))]
    ranked_image_indices = detections.image_indices[ranking]
    starts = np.searchsorted(ranked_image_indices, ground_truth.image_indices)
    ends = np.searchsorted(ranked_image_indices, ground_truth.image_indices + 1)

    is_counted = ~(ground_truth.difficult | ground_truth.crowd)
    predicted_labels = np.full(len(ground_truth.labels), class_count)
    pending = np.flatnonzero(is_counted)
    # Each iteration compares every unmatched box with the next-ranked detection of its image.
    for rank in range((ends - starts).max(initial=0)):
        pending = pending[starts[pending] + rank < ends[pending]]
        candidates = ranking[starts[pending] + rank]
        ious = compute_aligned_iou(ground_truth.boxes[pending], detections.boxes[candidates])
        is_matched = ious >= MATCH_IOU_THRESHOLD
        predicted_labels[pending[is_matched]] = detections.labels[candidates[is_matched]]
        pending = pending[~is_matched]

    matrix = np.zeros((class_count, class_count + 1), dtype=int)
    np.add.at(matrix, (ground_truth.labels[is_counted], predicted_labels[is_counted]), 1)
    return matrix


def compute_confusion_with_background(
    matches: Matches, class_count: int, threshold: float
) -> np.ndarray:
    """Count each ground-truth box and each detection once, by both of their classes.

    The diagonal holds the true positives. False positives are then matched to false negatives of
    other classes, so a row sums to TP + FN and a column to TP + FP.

    Args:
        matches: The matched detections.
        class_count: The number of classes, C.
        threshold: The minimum score of a detection.

    Returns:
        (C + 1, C + 1) counts, indexed by ground-truth label and predicted label. Index C is the
        background.
    """
    detections = matches.detections
    overlaps = matches.overlaps
    is_false_positive = matches.find_false_positives(threshold)
    is_false_negative = matches.find_false_negatives(threshold)
    confused_gt_indices = overlaps.match_greedily(
        is_false_positive[overlaps.box_indices] & is_false_negative[overlaps.gt_indices],
        detections.scores,
    )
    gt_indices = np.where(is_false_positive, confused_gt_indices, matches.gt_indices)
    is_counted = is_false_positive | (matches.is_true_positive & (detections.scores >= threshold))
    # `UNMATCHED` indexes the appended background label.
    gt_labels = np.append(matches.ground_truth.labels, class_count)[gt_indices]
    is_false_negative[confused_gt_indices[confused_gt_indices != UNMATCHED]] = False

    matrix = np.zeros((class_count + 1, class_count + 1), dtype=int)
    np.add.at(matrix, (gt_labels[is_counted], detections.labels[is_counted]), 1)
    np.add.at(matrix, (matches.ground_truth.labels[is_false_negative], class_count), 1)
    return matrix
