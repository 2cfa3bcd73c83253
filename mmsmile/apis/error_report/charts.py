"""The data of the error report's charts. Coordinates are percentages, with y pointing up."""

from dataclasses import dataclass

import numpy as np

from mmsmile.evaluation.functional.confusion import compute_confusion_with_background
from mmsmile.evaluation.functional.matching import Matches
from mmsmile.evaluation.functional.precision_recall import RECALL_POINTS, PrecisionRecallCurve
from mmsmile.evaluation.functional.scores import THRESHOLD_KEYS
from mmsmile.structures.annotations import Annotations

Points = list[tuple[float, float]]

SCORE_POINTS = np.arange(101) / 100
# A larger matrix is limited to the classes with the most errors.
MAX_CONFUSION_CLASSES = 100
TOP_CONFUSION_COUNT = 10


@dataclass(frozen=True)
class ConfusionTable:
    """The displayed part of a confusion matrix.

    Attributes:
        classes: The N displayed class names.
        counts: (N + 1, N + 1) counts by ground-truth and predicted class, the background last.
        fractions: Each count as a fraction of its whole row.
        omitted_count: The number of classes with a box or a detection that are not displayed.
        top_confusions: The most frequent (ground-truth class, predicted class, count).
    """

    classes: list[str]
    counts: list[list[int]]
    fractions: list[list[float]]
    omitted_count: int
    top_confusions: list[tuple[str, str, int]]


def build_confusion_table(
    annotations: Annotations, matches: Matches, threshold: float
) -> ConfusionTable:
    """Compute the confusion matrix of the classes that have a box or a detection.

    Args:
        annotations: The ground truth.
        matches: The matched detections.
        threshold: The minimum score of a detection.

    Returns:
        The matrix of at most `MAX_CONFUSION_CLASSES` classes, and the top confusions of all.
    """
    classes = annotations.classes
    matrix = compute_confusion_with_background(matches, len(classes), threshold)
    totals = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    error_counts = totals - 2 * matrix.diagonal()[:-1]
    labels = np.flatnonzero(totals)
    ranked_labels = labels[np.argsort(-error_counts[labels], kind="stable")]
    displayed_labels = sorted(ranked_labels[:MAX_CONFUSION_CLASSES].tolist())
    cells = np.ix_([*displayed_labels, -1], [*displayed_labels, -1])
    confusions = [
        (classes[gt_label], classes[label], int(matrix[gt_label, label]))
        for gt_label, label in np.argwhere(matrix[:-1, :-1]).tolist()
        if gt_label != label
    ]
    return ConfusionTable(
        classes=[classes[label] for label in displayed_labels],
        counts=matrix[cells].tolist(),
        fractions=(matrix[cells] / matrix.sum(axis=1)[cells[0]].clip(min=1)).tolist(),
        omitted_count=len(labels) - len(displayed_labels),
        top_confusions=sorted(confusions, key=lambda entry: -entry[2])[:TOP_CONFUSION_COUNT],
    )


def sample_precision_by_recall(curve: PrecisionRecallCurve) -> Points:
    """Sample the interpolated precision-recall curve.

    Args:
        curve: The ranked detections.

    Returns:
        The (recall, precision) at each of `RECALL_POINTS`.
    """
    points = 100 * np.column_stack([RECALL_POINTS, curve.interpolate_precision()])
    return [(recall, precision) for recall, precision in points.tolist()]


def sample_metrics_by_threshold(curve: PrecisionRecallCurve) -> dict[str, Points]:
    """Sample precision, recall and F1 at each of `SCORE_POINTS`.

    Args:
        curve: The ranked detections.

    Returns:
        The (100 × threshold, value) points at which each of `THRESHOLD_KEYS` is defined.
    """
    series: dict[str, Points] = {key: [] for key in THRESHOLD_KEYS}
    for threshold in SCORE_POINTS.tolist():
        metrics = curve.compute_metrics(threshold)
        for key, points in series.items():
            value = metrics[key]
            if value is not None:
                points.append((100 * threshold, value))
    return series
