"""Metrics beyond AP. They cost another pass over the detections, so they are added on request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmsmile.evaluation.functional.coco import compute_size_metrics, get_detection_limit
from mmsmile.evaluation.functional.matching import match_detections
from mmsmile.evaluation.functional.precision_recall import Metrics, PrecisionRecallCurve
from mmsmile.evaluation.functional.scores import (
    SIZE_KEYS,
    Scores,
    average_metrics,
    convert_to_percentages,
)
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import DEFAULT_SCORE_THRESHOLD, Detections


def get_score_threshold(meta: Mapping[str, Any]) -> float:
    """Get a model's operating threshold.

    Args:
        meta: The checkpoint's `meta`.

    Returns:
        Its `score_threshold`, or `DEFAULT_SCORE_THRESHOLD` if it has none.
    """
    threshold = meta.get("score_threshold")
    return DEFAULT_SCORE_THRESHOLD if threshold is None else threshold


def add_size_metrics(scores: Scores, annotations: Annotations, detections: Detections) -> Scores:
    """Add APs, APm, APl and AR, which follow COCO's definition for every `scores.metric`.

    Args:
        scores: The result of `evaluate_detections`.
        annotations: The ground truth.
        detections: The detections on its images.

    Returns:
        The scores with the `SIZE_KEYS` in their details.
    """
    if scores.has_size_metrics:
        return scores
    values = compute_size_metrics(annotations, detections, get_detection_limit(annotations))
    metrics_by_class = convert_to_percentages(values, annotations.classes, SIZE_KEYS)
    return replace(
        scores,
        per_class_details={name: metrics_by_class[name] for name in scores.per_class},
        per_group_details={
            group: average_metrics(metrics_by_class, names, SIZE_KEYS)
            for group, names in scores.groups.items()
        },
    )


def add_details(
    scores: Scores, annotations: Annotations, detections: Detections, threshold: float
) -> Scores:
    """Add the size metrics, and those at a score threshold. A group pools its classes' counts.

    Args:
        scores: The result of `evaluate_detections`.
        annotations: The ground truth.
        detections: The detections on its images.
        threshold: The minimum score of a detection.

    Returns:
        The scores whose details also have `precision`, `recall`, `F1`, `TP`, `FP`, `FN`,
        `best_threshold` and `best_F1`.
    """
    scores = add_size_metrics(scores, annotations, detections)
    matches = match_detections(annotations, detections)

    def compute_metrics(names: Sequence[str]) -> Metrics:
        labels = [annotations.classes.index(name) for name in names]
        curve = PrecisionRecallCurve.from_matches(matches, labels)
        best_threshold = curve.find_best_threshold()
        best_f1 = None if best_threshold is None else curve.compute_metrics(best_threshold)["F1"]
        best_metrics = {"best_threshold": best_threshold, "best_F1": best_f1}
        return curve.compute_metrics(threshold) | best_metrics

    return replace(
        scores,
        threshold=threshold,
        per_class_details={
            name: metrics | compute_metrics([name])
            for name, metrics in scores.per_class_details.items()
        },
        per_group_details={
            group: scores.per_group_details[group] | compute_metrics(names)
            for group, names in scores.groups.items()
        },
    )
