"""Episode accuracy as an MMEngine metric."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from mmsmile.evaluation.functional.accuracy import Accuracy


@METRICS.register_module()
class EpisodeMetric(BaseMetric):
    """The mean accuracy over episodes, with its confidence interval.

    Attributes:
        scores: The result of the latest evaluation. It is set on rank 0 only.
    """

    default_prefix = ""

    def __init__(self) -> None:
        super().__init__(collect_device="gpu")

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Record the accuracy of each episode, in percent."""
        self.results += [100 * sample["accuracy"] for sample in data_samples]

    def compute_metrics(self, results: list[float]) -> dict[str, float]:
        """Set `scores` from the accuracies of all ranks, and return its summary."""
        self.scores = Accuracy(results)
        return self.scores.compute_summary()
