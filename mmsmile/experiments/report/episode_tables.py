"""The report's tables for classification."""

from collections.abc import Sequence

import numpy as np

from mmsmile.evaluation.functional.confidence_interval import (
    PERCENTAGE_BOUNDS,
    Estimate,
    estimate_mean,
    estimate_mean_over_runs,
)
from mmsmile.experiments.report.statistics import get_difference_bounds, iterate_comparisons
from mmsmile.experiments.report.table_formats import (
    DIFFERENCE_KEY_COLUMNS,
    MEAN_KEY_COLUMNS,
    Column,
    Table,
)
from mmsmile.experiments.runs import GroupedRuns, Run

METRIC_COLUMNS = (
    Column("Accuracy, ± over episodes", decimals=2),
    Column("± over seeds", decimals=2),
)


def build_episode_tables(grouped_runs: GroupedRuns) -> list[Table]:
    """Build the tables of classification accuracy and of its paired differences.

    Args:
        grouped_runs: Classification runs by cell and row. The runs of a cell have the same test
            episodes.

    Returns:
        The tables that have at least one row, without their empty columns.
    """
    mean_rows = []
    for cell, rows in grouped_runs.items():
        for name, runs in rows.items():
            estimates = _estimate_over_episodes_and_seeds(
                _stack_accuracies(runs), PERCENTAGE_BOUNDS
            )
            mean_rows.append([cell, name, len(runs), *estimates])
    difference_rows = []
    difference_bounds = get_difference_bounds(PERCENTAGE_BOUNDS)
    for cell, name, baseline, pairs in iterate_comparisons(grouped_runs):
        method_runs, baseline_runs = zip(*pairs, strict=True)
        differences = _stack_accuracies(method_runs) - _stack_accuracies(baseline_runs)
        estimates = _estimate_over_episodes_and_seeds(differences, difference_bounds)
        difference_rows.append([cell, name, baseline, len(pairs), *estimates])
    signed_columns = [column._replace(signed=True) for column in METRIC_COLUMNS]
    tables = [
        Table("classification", "Classification", [*MEAN_KEY_COLUMNS, *METRIC_COLUMNS], mean_rows),
        Table(
            "classification_differences",
            "Paired differences in classification",
            [*DIFFERENCE_KEY_COLUMNS, *signed_columns],
            difference_rows,
        ),
    ]
    return [table.drop_empty_columns() for table in tables if table.rows]


def _stack_accuracies(runs: Sequence[Run]) -> np.ndarray:
    """Return (runs, episodes) accuracies in percent."""
    return np.array([run.results.episodes for run in runs])


def _estimate_over_episodes_and_seeds(
    values: np.ndarray, bounds: tuple[float, float]
) -> tuple[Estimate | None, Estimate | None]:
    """Return the mean of (seeds, episodes) `values`, with a confidence interval over each axis."""
    seed_count = len(values)
    over_episodes = estimate_mean(values.mean(axis=0).tolist())
    if over_episodes:
        # A table's n is the number of seeds.
        over_episodes = over_episodes._replace(sample_count=seed_count)
    over_seeds = None
    if seed_count > 1:
        over_seeds = estimate_mean_over_runs(values.mean(axis=1).tolist(), bounds)
    return over_episodes, over_seeds
