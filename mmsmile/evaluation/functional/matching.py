"""One-to-one matching of detections to ground truth at IoU 0.5.

M is the number of detections, G the number of ground-truth boxes, and P the number of overlapping
pairs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pycocotools.mask import iou as compute_pairwise_iou

from mmsmile.evaluation.functional.coco import convert_to_xywh
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections
from mmsmile.structures.ground_truth import GroundTruth

MATCH_IOU_THRESHOLD = 0.5
# Pairs below this IoU affect no analysis, and omitting them keeps memory nearly linear in M.
BACKGROUND_IOU_THRESHOLD = 0.1
UNMATCHED = -1


@dataclass(frozen=True, eq=False)
class Overlaps:
    """The pairs of a box and a ground-truth box that reach `BACKGROUND_IOU_THRESHOLD`.

    Pairs are sorted by box index, then by descending IoU, then by ground-truth index.

    Attributes:
        box_indices: (P,) indices into the boxes.
        gt_indices: (P,) indices into the ground truth.
        ious: (P,) IoU of each pair.
        is_same_class: (P,) whether the two labels are equal.
        box_count: The number of boxes, M.
    """

    box_indices: np.ndarray
    gt_indices: np.ndarray
    ious: np.ndarray
    is_same_class: np.ndarray
    box_count: int

    @classmethod
    def from_boxes(
        cls, boxes: Detections | GroundTruth, ground_truth: GroundTruth, is_region: np.ndarray
    ) -> Self:
        """Compare each box with the ground truth of its image.

        Args:
            boxes: M boxes, in any order.
            ground_truth: G boxes.
            is_region: (G,) mask of the ground truth whose IoU is computed as for a COCO crowd: the
                intersection over the area of the other box.

        Returns:
            The overlapping pairs.
        """
        order = boxes.image_indices.argsort(kind="stable")
        image_indices = np.intersect1d(boxes.image_indices, ground_truth.image_indices)
        index_ranges = [
            np.searchsorted(sorted_indices, image_indices, side).tolist()
            for sorted_indices in (boxes.image_indices[order], ground_truth.image_indices)
            for side in ("left", "right")
        ]
        xywh = convert_to_xywh(boxes.boxes[order])
        gt_xywh = convert_to_xywh(ground_truth.boxes)
        pairs = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
        for start, end, gt_start, gt_end in zip(*index_ranges, strict=True):
            gt_slice = slice(gt_start, gt_end)
            matrix = compute_pairwise_iou(xywh[start:end], gt_xywh[gt_slice], is_region[gt_slice])
            rows, columns = np.nonzero(matrix >= BACKGROUND_IOU_THRESHOLD)
            pairs.append((order[start + rows], gt_start + columns, matrix[rows, columns]))
        box_indices, gt_indices, ious = map(np.concatenate, zip(*pairs, strict=True))
        pair_order = np.lexsort((-ious, box_indices))
        box_indices = box_indices[pair_order]
        gt_indices = gt_indices[pair_order]
        is_same_class = boxes.labels[box_indices] == ground_truth.labels[gt_indices]
        return cls(box_indices, gt_indices, ious[pair_order], is_same_class, len(order))

    def find_max(self, pair_mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Find each box's ground truth of maximum IoU.

        Args:
            pair_mask: (P,) mask of the pairs to consider. By default, all.

        Returns:
            The (M,) IoUs and the (M,) ground-truth indices, or 0 and `UNMATCHED` without a pair.
        """
        pairs = np.arange(len(self.ious)) if pair_mask is None else np.flatnonzero(pair_mask)
        box_indices, first_offsets = np.unique(self.box_indices[pairs], return_index=True)
        max_ious = np.zeros(self.box_count)
        max_ious[box_indices] = self.ious[pairs[first_offsets]]
        gt_indices = np.full(self.box_count, UNMATCHED)
        gt_indices[box_indices] = self.gt_indices[pairs[first_offsets]]
        return max_ious, gt_indices

    def match_greedily(
        self, pair_mask: np.ndarray, scores: np.ndarray, prefer_last_gt: bool = True
    ) -> np.ndarray:
        """Assign each box, by descending score, the unassigned ground truth of maximum IoU.

        Args:
            pair_mask: (P,) mask of the pairs to consider. They must also reach
                `MATCH_IOU_THRESHOLD`.
            scores: (M,) scores. Of two equal ones, the first ranks higher.
            prefer_last_gt: Resolve equal IoUs as pycocotools does. TIDE takes the first box.

        Returns:
            (M,) ground-truth indices, or `UNMATCHED`.
        """
        pairs = np.flatnonzero(pair_mask & (self.ious >= MATCH_IOU_THRESHOLD))
        box_indices = self.box_indices[pairs]
        gt_indices = self.gt_indices[pairs]
        tie_keys = -gt_indices if prefer_last_gt else gt_indices
        order = np.lexsort((tie_keys, -self.ious[pairs], box_indices, -scores[box_indices]))
        assignments = [UNMATCHED] * self.box_count
        assigned_gt_indices = set()
        candidates = zip(box_indices[order].tolist(), gt_indices[order].tolist(), strict=True)
        for box_index, gt_index in candidates:
            if assignments[box_index] == UNMATCHED and gt_index not in assigned_gt_indices:
                assignments[box_index] = gt_index
                assigned_gt_indices.add(gt_index)
        return np.array(assignments, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class Matches:
    """COCO's matching of the detections of every score.

    A match does not depend on detections of lower score, so it is valid for every score threshold.

    Attributes:
        ground_truth: The G boxes.
        detections: The M detections.
        overlaps: Their overlapping pairs.
        is_gt_counted: (G,) mask of the boxes that are neither difficult nor crowds.
        gt_indices: (M,) the box of each true positive, else `UNMATCHED`.
        is_true_positive: (M,) mask of the matched detections.
        is_false_positive: (M,) mask of the unmatched detections, except those on a difficult or
            crowd box of their class.
        gt_scores: (G,) the score of each box's true positive, else -inf.
    """

    ground_truth: GroundTruth
    detections: Detections
    overlaps: Overlaps
    is_gt_counted: np.ndarray
    gt_indices: np.ndarray
    is_true_positive: np.ndarray
    is_false_positive: np.ndarray
    gt_scores: np.ndarray

    def find_false_negatives(self, threshold: float) -> np.ndarray:
        """Find the ground truth that is undetected at a score threshold.

        Args:
            threshold: The minimum score of a detection.

        Returns:
            A (G,) mask.
        """
        return self.is_gt_counted & (self.gt_scores < threshold)

    def find_false_positives(self, threshold: float) -> np.ndarray:
        """Find the false positives that reach a score threshold.

        Args:
            threshold: The minimum score of a detection.

        Returns:
            An (M,) mask.
        """
        return self.is_false_positive & (self.detections.scores >= threshold)


def match_detections(annotations: Annotations, detections: Detections) -> Matches:
    """Match detections to the ground truth of their class.

    Args:
        annotations: The ground truth.
        detections: The detections on its images.

    Returns:
        The true and false positives.
    """
    ground_truth = GroundTruth.from_annotations(annotations)
    is_gt_counted = ~(ground_truth.difficult | ground_truth.crowd)
    overlaps = Overlaps.from_boxes(detections, ground_truth, ground_truth.crowd)
    is_pair_counted = is_gt_counted[overlaps.gt_indices]
    gt_indices = overlaps.match_greedily(
        overlaps.is_same_class & is_pair_counted, detections.scores
    )
    is_true_positive = gt_indices != UNMATCHED
    ignored_ious, _ = overlaps.find_max(overlaps.is_same_class & ~is_pair_counted)
    is_false_positive = ~is_true_positive & (ignored_ious < MATCH_IOU_THRESHOLD)
    gt_scores = np.full(len(is_gt_counted), -np.inf)
    gt_scores[gt_indices[is_true_positive]] = detections.scores[is_true_positive]
    return Matches(
        ground_truth,
        detections,
        overlaps,
        is_gt_counted,
        gt_indices,
        is_true_positive,
        is_false_positive,
        gt_scores,
    )
