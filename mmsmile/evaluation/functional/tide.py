"""The AP50 lost to each type of error, as in TIDE (Bolya et al., ECCV 2020).

The values equal those of the authors' `tidecv` package without its limit of detections per image.
Its conventions differ from COCO's: a class with detections but no ground truth has AP 0, and a
difficult box is an ignored region like a crowd.

M is the number of detections, and G the number of ground-truth boxes.
"""

from dataclasses import dataclass

import numpy as np

from mmsmile.evaluation.functional.matching import (
    BACKGROUND_IOU_THRESHOLD,
    MATCH_IOU_THRESHOLD,
    UNMATCHED,
    Overlaps,
)
from mmsmile.evaluation.functional.precision_recall import PrecisionRecallCurve
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections
from mmsmile.structures.ground_truth import GroundTruth

DETECTION_ERROR_TYPES = ("Cls", "Loc", "Both", "Dupe", "Bkg")


@dataclass(frozen=True, eq=False)
class ErrorBreakdown:
    """The result of TIDE.

    Attributes:
        ap50: The AP50 in percent by TIDE's conventions, to which `lost_ap` refers.
        lost_ap: The points of AP50 gained by correcting only the errors of one type, for Cls, Loc,
            Both, Dupe, Bkg and Miss, and for all false positives (FP) and false negatives (FN).
        error_types: (M,) one of `DETECTION_ERROR_TYPES`, or "" for a true positive.
    """

    ap50: float
    lost_ap: dict[str, float]
    error_types: np.ndarray


def compute_error_breakdown(annotations: Annotations, detections: Detections) -> ErrorBreakdown:
    """Classify the errors among the detections of every score, and weigh each type.

    Args:
        annotations: The ground truth.
        detections: The detections on its images.

    Returns:
        The lost AP50 by error type.
    """
    ground_truth = GroundTruth.from_annotations(annotations)
    is_region = ground_truth.difficult | ground_truth.crowd
    overlaps = Overlaps.from_boxes(detections, ground_truth, is_region)
    is_object_pair = ~is_region[overlaps.gt_indices]
    matched_gt_indices = overlaps.match_greedily(
        overlaps.is_same_class & is_object_pair, detections.scores, prefer_last_gt=False
    )
    is_true = matched_gt_indices != UNMATCHED
    region_ious, _ = overlaps.find_max(overlaps.is_same_class & ~is_object_pair)
    is_counted = is_true | (region_ious <= MATCH_IOU_THRESHOLD)
    error_types, target_gt_indices = _classify_errors(overlaps, is_object_pair, is_true)

    is_false_negative = ~is_region
    is_false_negative[matched_gt_indices[is_true]] = False
    # Of the Cls and Loc errors on one undetected box, a correction keeps only the top-ranked.
    ranking = np.lexsort((detections.image_indices, -detections.scores))
    candidates = ranking[np.isin(target_gt_indices[ranking], np.flatnonzero(is_false_negative))]
    recovered_gt_indices, offsets = np.unique(target_gt_indices[candidates], return_index=True)
    correctable_indices = candidates[offsets]
    is_missed = is_false_negative.copy()
    is_missed[recovered_gt_indices] = False

    def compute_map(
        order: np.ndarray,
        is_kept: np.ndarray = is_counted,
        is_correct: np.ndarray = is_true,
        labels: np.ndarray = detections.labels,
        is_gt_kept: np.ndarray = ~is_region,
    ) -> float:
        """Compute the mean AP50 in percent. The defaults are the uncorrected values."""
        indices = order[is_kept[order]]
        gt_counts = np.bincount(ground_truth.labels[is_gt_kept], minlength=len(annotations.classes))
        return _compute_mean_ap(
            labels[indices], detections.scores[indices], is_correct[indices], gt_counts
        )

    ap50 = compute_map(ranking)
    # After any correction, `tidecv` ranks errors before true positives of equal score.
    order = np.lexsort((detections.image_indices, is_true, -detections.scores))
    corrected_ap = {}
    for error_type in DETECTION_ERROR_TYPES:
        corrected = correctable_indices[error_types[correctable_indices] == error_type]
        is_correct = is_true.copy()
        is_correct[corrected] = True
        labels = detections.labels.copy()
        labels[corrected] = ground_truth.labels[target_gt_indices[corrected]]
        is_kept = is_correct | (is_counted & (error_types != error_type))
        corrected_ap[error_type] = compute_map(order, is_kept, is_correct, labels)
    corrected_ap["Miss"] = compute_map(order, is_gt_kept=~is_region & ~is_missed)
    lost_ap = {error_type: max(ap - ap50, 0.0) for error_type, ap in corrected_ap.items()}
    lost_ap["FP"] = compute_map(np.argsort(~is_true, kind="stable")) - ap50
    lost_ap["FN"] = compute_map(order, is_gt_kept=~is_region & ~is_false_negative) - ap50
    return ErrorBreakdown(ap50, lost_ap, error_types)


def _classify_errors(
    overlaps: Overlaps, is_object_pair: np.ndarray, is_true_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M,) error types, and the (M,) ground-truth indices of the Cls and Loc errors."""
    same_ious, same_gt_indices = overlaps.find_max(is_object_pair & overlaps.is_same_class)
    other_ious, other_gt_indices = overlaps.find_max(is_object_pair & ~overlaps.is_same_class)
    # The first condition that holds decides.
    conditions = {
        "": is_true_positive,
        "Loc": (same_ious >= BACKGROUND_IOU_THRESHOLD) & (same_ious <= MATCH_IOU_THRESHOLD),
        "Cls": other_ious >= MATCH_IOU_THRESHOLD,
        "Dupe": same_ious >= MATCH_IOU_THRESHOLD,
        "Bkg": other_ious <= BACKGROUND_IOU_THRESHOLD,
    }
    error_types = np.select(list(conditions.values()), list(conditions), "Both")
    target_gt_indices = np.select(
        [error_types == "Loc", error_types == "Cls"], [same_gt_indices, other_gt_indices], UNMATCHED
    )
    return error_types, target_gt_indices


def _compute_mean_ap(
    labels: np.ndarray, scores: np.ndarray, is_true_positive: np.ndarray, gt_counts: np.ndarray
) -> float:
    """Average the AP of ranked detections over the classes with a box or a detection."""
    order = labels.argsort(kind="stable")
    offsets = np.searchsorted(labels[order], np.arange(1, len(gt_counts)))
    curves = [
        PrecisionRecallCurve(scores[indices], is_true_positive[indices], gt_count)
        for indices, gt_count in zip(np.split(order, offsets), gt_counts.tolist(), strict=True)
        if gt_count or len(indices)
    ]
    ap_sum = sum(float(curve.interpolate_precision().mean()) for curve in curves)
    return 100 * ap_sum / max(len(curves), 1)
