"""The SMILe paper's analyses: forgetting, convergence, class confusion and embedding similarity."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mmsmile.evaluation.functional.confidence_interval import Estimate, estimate_mean_over_runs
from mmsmile.experiments.runs import GroupedRuns, Run
from mmsmile.structures.results import Results, read_embeddings


class BaseModelResults:
    """Lookup of each run's base model results on the same test set.

    Args:
        grouped_runs: All runs of the report, including the tests of base models.
    """

    def __init__(self, grouped_runs: GroupedRuns) -> None:
        self._results_by_test: dict[tuple[str, tuple], Results] = {}
        for rows in grouped_runs.values():
            for runs in rows.values():
                for run in runs:
                    key = run.results.checkpoint_sha256, run.results.test_set_key
                    self._results_by_test.setdefault(key, run.results)

    def get_base_ap50(self, run: Run) -> float | None:
        """Get the base-class AP50 before fine-tuning.

        Args:
            run: A fine-tuned run.

        Returns:
            Its base model's AP50 in percent, or None if that was not tested on the same images.
        """
        digest = (run.results.base_model or {}).get("sha256", "")
        base_results = self._results_by_test.get((digest, run.results.test_set_key))
        if base_results is None:
            return None
        return base_results.bAP50 if base_results.novel_classes else base_results.AP50

    def compute_forgetting(self, run: Run) -> float | None:
        """Compute the drop in base-class AP50 caused by fine-tuning.

        Args:
            run: A fine-tuned run.

        Returns:
            The drop in percentage points, or None if either value is unavailable.
        """
        base_ap50 = self.get_base_ap50(run)
        if base_ap50 is None or run.results.bAP50 is None:
            return None
        return base_ap50 - run.results.bAP50


def compute_mean_curve(runs: Sequence[Run], metric: str) -> dict[int, Estimate]:
    """Average a metric over the runs that were evaluated during training.

    Args:
        runs: The runs of one row.
        metric: A key of the curve points, such as "nAP50".

    Returns:
        The mean by iteration, ascending, for the iterations at which every such run has a value.
    """
    curves = [run.results.curve for run in runs if run.results.curve]
    values = defaultdict(list)
    for curve in curves:
        for point in curve:
            values[int(point["iter"])].append(point.get(metric))
    mean_curve = {}
    for iteration in sorted(values):
        estimate = estimate_mean_over_runs(values[iteration])
        if estimate and estimate.sample_count == len(curves):
            mean_curve[iteration] = estimate
    return mean_curve


def find_convergence_iteration(curve: dict[int, Estimate], target: float) -> int | None:
    """Find when a curve first reaches a value.

    Args:
        curve: The result of `compute_mean_curve`.
        target: The metric value to reach.

    Returns:
        The first iteration whose mean is at least `target`, or None.
    """
    return next((iteration for iteration, value in curve.items() if value.mean >= target), None)


def sum_confusion_matrices(runs: Sequence[Run]) -> tuple[list[str], np.ndarray] | None:
    """Sum the confusion matrices of runs.

    Args:
        runs: Runs with the same C classes.

    Returns:
        The class names, base classes first, and (C, C + 1) counts by ground-truth and predicted
        class, with missed objects in the last column. None if no run has a confusion matrix.
    """
    classes = list(runs[0].results.per_class)
    matrices = []
    for run in runs:
        confusion = run.results.confusion
        if confusion:
            indices = [confusion.classes.index(name) for name in classes]
            matrices.append(np.array(confusion.counts)[np.ix_(indices, [*indices, -1])])
    return (classes, np.sum(matrices, axis=0)) if matrices else None


def compute_confusion_percentage(run: Run, from_novel: bool) -> float | None:
    """Compute how often base and novel classes are confused.

    Args:
        run: A run with novel classes.
        from_novel: Whether to count novel objects classified as base, and not the reverse.

    Returns:
        The percentage of that group's detected objects that were assigned a class of the other
        group, or None if it is undefined.
    """
    if not run.results.novel_classes:
        return None
    confusion = sum_confusion_matrices([run])
    if confusion is None:
        return None
    classes, counts = confusion
    group_mask = np.isin(classes, run.results.novel_classes) == from_novel
    detected_counts = counts[group_mask, :-1]
    if not detected_counts.any():
        return None
    return 100 * float(detected_counts[:, ~group_mask].sum() / detected_counts.sum())


def compute_class_similarity(run: Run, within_class: bool) -> float | None:
    """Compute the mean cosine similarity between embeddings of ground-truth boxes.

    Args:
        run: A tested run.
        within_class: Whether to average over pairs of the same class, or of different classes.

    Returns:
        The mean, or None if the run has no embeddings or no such pair.
    """
    embeddings = read_embeddings(run.directory)
    if embeddings is None:
        return None
    names, features = embeddings
    _, labels, class_sizes = np.unique(names, return_inverse=True, return_counts=True)
    # The squared norm of a sum of vectors is the sum of their dot products over all ordered pairs.
    class_sums = (labels == np.arange(len(class_sizes))[:, None]) @ features
    same_class_total = np.square(class_sums).sum()
    same_class_pair_count = np.square(class_sizes).sum()
    if within_class:
        total = same_class_total - np.square(features).sum()
        pair_count = same_class_pair_count - len(names)
    else:
        total = np.square(class_sums.sum(axis=0)).sum() - same_class_total
        pair_count = len(names) ** 2 - same_class_pair_count
    return float(total / pair_count) if pair_count else None
