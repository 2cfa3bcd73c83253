"""Likely mistakes in the ground truth."""

from dataclasses import dataclass

import numpy as np

from mmsmile.evaluation.functional.matching import (
    MATCH_IOU_THRESHOLD,
    UNMATCHED,
    Matches,
    Overlaps,
)

MIN_CONFIDENT_SCORE = 0.5
# An unannotated object may overlap annotated neighbors. Above this IoU, a localization error is
# the more likely cause.
MAX_UNANNOTATED_IOU = 0.3
MIN_DUPLICATE_IOU = 0.9


@dataclass(frozen=True)
class AnnotationError:
    """A location at which the ground truth should be reviewed.

    Attributes:
        image_index: The index of the record.
        gt_indices: The indices of the suspect ground-truth boxes, if any.
        detection_index: The index of the detection that contradicts the ground truth, if any.
    """

    image_index: int
    gt_indices: tuple[int, ...] = ()
    detection_index: int | None = None


def find_missing_annotations(matches: Matches, min_score: float) -> list[AnnotationError]:
    """Find the confident detections that overlap no box, not even a difficult or crowd one.

    Args:
        matches: The matched detections.
        min_score: The minimum score of a confident detection.

    Returns:
        The candidates, by descending score.
    """
    max_ious, _ = matches.overlaps.find_max()
    mask = matches.find_false_positives(min_score) & (max_ious < MAX_UNANNOTATED_IOU)
    return [
        AnnotationError(int(matches.detections.image_indices[index]), (), index)
        for index in _rank_detections(matches, mask).tolist()
    ]


def find_wrong_classes(matches: Matches, min_score: float) -> list[AnnotationError]:
    """Find the boxes that are detected confidently, and with a higher score, as another class.

    Args:
        matches: The matched detections.
        min_score: The minimum score of a confident detection.

    Returns:
        One candidate per box, by descending score.
    """
    overlaps = matches.overlaps
    # A second detection of a correctly annotated object is no evidence against another box.
    same_class_ious, _ = overlaps.find_max(overlaps.is_same_class)
    is_candidate = matches.find_false_positives(min_score) & (same_class_ious < MATCH_IOU_THRESHOLD)
    gt_indices = overlaps.match_greedily(
        is_candidate[overlaps.box_indices]
        & matches.is_gt_counted[overlaps.gt_indices]
        & (
            matches.detections.scores[overlaps.box_indices] > matches.gt_scores[overlaps.gt_indices]
        ),
        matches.detections.scores,
    )
    image_indices = matches.detections.image_indices
    return [
        AnnotationError(int(image_indices[index]), (int(gt_indices[index]),), index)
        for index in _rank_detections(matches, gt_indices != UNMATCHED).tolist()
    ]


def find_duplicate_boxes(matches: Matches) -> list[AnnotationError]:
    """Find the boxes that nearly coincide with an earlier box of any class. Crowds are skipped.

    Args:
        matches: Holds the ground truth.

    Returns:
        One candidate per later box, by descending IoU.
    """
    ground_truth = matches.ground_truth
    overlaps = Overlaps.from_boxes(ground_truth, ground_truth, ground_truth.crowd)
    has_crowd = ground_truth.crowd[overlaps.box_indices] | ground_truth.crowd[overlaps.gt_indices]
    ious, earlier_indices = overlaps.find_max(
        (overlaps.gt_indices < overlaps.box_indices) & ~has_crowd
    )
    indices = np.flatnonzero(ious >= MIN_DUPLICATE_IOU)
    return [
        AnnotationError(
            int(ground_truth.image_indices[index]), (int(earlier_indices[index]), index)
        )
        for index in indices[np.argsort(-ious[indices], kind="stable")].tolist()
    ]


def _rank_detections(matches: Matches, mask: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(mask)
    return indices[np.argsort(-matches.detections.scores[indices], kind="stable")]
