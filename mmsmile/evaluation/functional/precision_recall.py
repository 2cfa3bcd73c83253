"""Precision, recall and F1 as functions of the score threshold, at IoU 0.5.

M is the number of true and false positives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mmsmile.evaluation.functional.matching import Matches

RECALL_POINTS = np.arange(101) / 100

Metrics = dict[str, float | None]


@dataclass(frozen=True, eq=False)
class PrecisionRecallCurve:
    """The ranked detections of one class, or of several classes pooled.

    Attributes:
        scores: (M,) descending scores.
        is_true_positive: (M,) False for a false positive.
        gt_count: The number of ground-truth boxes.
    """

    scores: np.ndarray
    is_true_positive: np.ndarray
    gt_count: int

    @classmethod
    def from_matches(cls, matches: Matches, labels: Sequence[int]) -> Self:
        """Pool the detections of some classes.

        Args:
            matches: The matched detections.
            labels: The labels of the classes to include.

        Returns:
            Their curve, without the ignored boxes and detections.
        """
        detections = matches.detections
        is_counted = matches.is_true_positive | matches.is_false_positive
        indices = np.flatnonzero(is_counted & np.isin(detections.labels, labels, kind="sort"))
        indices = indices[np.argsort(-detections.scores[indices], kind="stable")]
        gt_count = np.isin(matches.ground_truth.labels[matches.is_gt_counted], labels).sum()
        return cls(detections.scores[indices], matches.is_true_positive[indices], int(gt_count))

    def compute_metrics(self, threshold: float) -> Metrics:
        """Evaluate the detections that reach a score threshold.

        Args:
            threshold: The minimum score of a detection.

        Returns:
            `precision`, `recall` and `F1` in percent, each None if its denominator is 0, and the
            counts `TP`, `FP` and `FN`.
        """
        detection_count = int(np.count_nonzero(self.scores >= threshold))
        true_count = int(np.count_nonzero(self.is_true_positive[:detection_count]))
        return {
            "precision": _compute_percentage(true_count, detection_count),
            "recall": _compute_percentage(true_count, self.gt_count),
            "F1": _compute_percentage(2 * true_count, detection_count + self.gt_count),
            "TP": true_count,
            "FP": detection_count - true_count,
            "FN": self.gt_count - true_count,
        }

    def find_best_threshold(self) -> float | None:
        """Find the score threshold of maximum F1. Of several, the highest is taken.

        Returns:
            The threshold, rounded down to the fewest decimals (at least 2) that select the same
            detections, or None if there is no true positive.
        """
        if not self.is_true_positive.any():
            return None
        next_scores = np.append(self.scores[1:], -np.inf)
        counts = np.arange(1, len(self.scores) + 1)
        half_f1 = self.is_true_positive.cumsum() / (counts + self.gt_count)
        # No threshold separates equal scores.
        index = np.where(self.scores > next_scores, half_f1, 0).argmax()
        score = float(self.scores[index])
        for decimals in range(2, 10):
            threshold = round(score, decimals)
            if threshold > score:
                threshold = round(threshold - 10**-decimals, decimals)
            if threshold > next_scores[index]:
                return threshold
        return score

    def interpolate_precision(self) -> np.ndarray:
        """Compute the maximum precision at or above each of `RECALL_POINTS`.

        Returns:
            (101,) precisions from 0 to 1, whose mean is the AP. They are 0 without ground truth.
        """
        ranks = np.flatnonzero(self.is_true_positive) + 1
        true_counts = np.arange(1, len(ranks) + 1)
        precisions = np.maximum.accumulate((true_counts / ranks)[::-1])[::-1]
        indices = np.searchsorted(true_counts / max(self.gt_count, 1), RECALL_POINTS)
        return np.append(precisions, 0.0)[indices]


def _compute_percentage(numerator: int, denominator: int) -> float | None:
    return 100 * numerator / denominator if denominator else None
