"""Paired differences between runs with the same seeds."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mmsmile.evaluation.functional.confidence_interval import (
    PERCENTAGE_BOUNDS,
    Estimate,
    estimate_mean_over_runs,
)
from mmsmile.experiments.runs import GroupedRuns, Run, get_baseline_name

# Computes one metric of a run, or None if the run lacks it.
MetricFunction = Callable[[Run], float | None]


class Comparison(NamedTuple):
    """A row and its baseline.

    Attributes:
        cell: The cell title.
        row: The row name.
        baseline: The baseline's row name.
        pairs: (run, baseline run) pairs with the same shot sampling seed and training seed.
    """

    cell: str
    row: str
    baseline: str
    pairs: list[tuple[Run, Run]]


def iterate_comparisons(grouped_runs: GroupedRuns) -> Iterator[Comparison]:
    """Pair the runs of each row with those of its baseline. Unpaired runs are omitted.

    Args:
        grouped_runs: Runs by cell and row.

    Yields:
        One comparison per row that has at least one pair.
    """
    for cell, rows in grouped_runs.items():
        for name, runs in rows.items():
            baseline = get_baseline_name(runs) or ""
            baseline_runs = {run.seeds: run for run in rows.get(baseline, [])}
            pairs = [(run, baseline_runs[run.seeds]) for run in runs if run.seeds in baseline_runs]
            if pairs:
                yield Comparison(cell, name, baseline, pairs)


def estimate_paired_difference(
    pairs: Sequence[tuple[Run, Run]],
    compute_metric: MetricFunction,
    bounds: tuple[float, float] = PERCENTAGE_BOUNDS,
) -> Estimate | None:
    """Estimate the mean difference of a metric between runs and their baselines.

    Args:
        pairs: (run, baseline run) pairs.
        compute_metric: Computes the metric of one run.
        bounds: The range of the metric itself.

    Returns:
        The mean of run minus baseline, or None if no pair has both values.
    """
    differences = []
    for run, baseline_run in pairs:
        value = compute_metric(run)
        baseline_value = compute_metric(baseline_run)
        if value is not None and baseline_value is not None:
            differences.append(value - baseline_value)
    return estimate_mean_over_runs(differences, get_difference_bounds(bounds))


def get_difference_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    """Get the range of a difference between two values of a metric.

    Args:
        bounds: The minimum and maximum of the metric.

    Returns:
        The minimum and maximum of the difference.
    """
    minimum, maximum = bounds
    return minimum - maximum, maximum - minimum
