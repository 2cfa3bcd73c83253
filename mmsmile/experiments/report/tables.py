"""The report's tables for detection."""

from functools import partial
from typing import Any

from mmsmile.evaluation.functional.confidence_interval import (
    PERCENTAGE_BOUNDS,
    estimate_mean_over_runs,
)
from mmsmile.experiments.report.analyses import (
    BaseModelResults,
    compute_class_similarity,
    compute_confusion_percentage,
    compute_mean_curve,
    find_convergence_iteration,
)
from mmsmile.experiments.report.statistics import (
    MetricFunction,
    estimate_paired_difference,
    get_difference_bounds,
    iterate_comparisons,
)
from mmsmile.experiments.report.table_formats import (
    DIFFERENCE_KEY_COLUMNS,
    MEAN_KEY_COLUMNS,
    Column,
    Table,
)
from mmsmile.experiments.runs import GroupedRuns, Run

AP_METRICS = ("nAP50", "bAP50", "nAP", "bAP", "nAP75")
COSINE_BOUNDS = (-1.0, 1.0)
CONVERGENCE_TITLES = (
    "Baseline's last nAP50",
    "Method reaches it",
    "Baseline reaches it",
    "Iterations",
)

MetricColumns = dict[Column, MetricFunction]


def build_detection_tables(grouped_runs: GroupedRuns) -> list[Table]:
    """Build the accuracy, analysis and convergence tables.

    Args:
        grouped_runs: Detection runs by cell and row.

    Returns:
        The tables that have at least one row, without their empty columns.
    """
    rows = [
        (cell, name, runs)
        for cell, cell_rows in grouped_runs.items()
        for name, runs in cell_rows.items()
    ]
    few_shot_rows = [
        (cell, name, runs) for cell, name, runs in rows if runs[0].results.novel_classes
    ]
    metric_names = list(AP_METRICS)
    if len(few_shot_rows) < len(rows):
        metric_names.append("AP50")
    accuracy: MetricColumns = {
        Column(name): partial(_get_metric, name=name) for name in metric_names
    }
    analyses = _build_analysis_columns(grouped_runs)
    tables = [
        _build_mean_table("accuracy", "Accuracy", rows, accuracy),
        _build_difference_table("differences", "Paired differences", grouped_runs, accuracy),
        _build_mean_table(
            "analyses", "Forgetting, confusion and embeddings", few_shot_rows, analyses
        ),
        _build_difference_table(
            "analysis_differences",
            "Paired differences in forgetting, confusion and embeddings",
            grouped_runs,
            analyses,
        ),
        _build_convergence_table(grouped_runs),
    ]
    return [table.drop_empty_columns() for table in tables if table.rows]


def _get_metric(run: Run, name: str) -> float | None:
    return getattr(run.results, name)


def _build_analysis_columns(grouped_runs: GroupedRuns) -> MetricColumns:
    forgetting = Column("bAP50 forgotten", bounds=get_difference_bounds(PERCENTAGE_BOUNDS))
    cosine_within = Column("Cosine within", decimals=3, bounds=COSINE_BOUNDS)
    cosine_between = Column("Cosine between", decimals=3, bounds=COSINE_BOUNDS)
    return {
        forgetting: BaseModelResults(grouped_runs).compute_forgetting,
        Column("Base as novel, %"): partial(compute_confusion_percentage, from_novel=False),
        Column("Novel as base, %"): partial(compute_confusion_percentage, from_novel=True),
        cosine_within: partial(compute_class_similarity, within_class=True),
        cosine_between: partial(compute_class_similarity, within_class=False),
    }


def _build_mean_table(
    name: str, title: str, rows: list[tuple[str, str, list[Run]]], metrics: MetricColumns
) -> Table:
    body = []
    for cell, row_name, runs in rows:
        means = [
            estimate_mean_over_runs(map(compute_metric, runs), column.bounds)
            for column, compute_metric in metrics.items()
        ]
        body.append([cell, row_name, len(runs), *means])
    return Table(name, title, [*MEAN_KEY_COLUMNS, *metrics], body)


def _build_difference_table(
    name: str, title: str, grouped_runs: GroupedRuns, metrics: MetricColumns
) -> Table:
    body = []
    for cell, row_name, baseline, pairs in iterate_comparisons(grouped_runs):
        differences = [
            estimate_paired_difference(pairs, compute_metric, column.bounds)
            for column, compute_metric in metrics.items()
        ]
        body.append([cell, row_name, baseline, len(pairs), *differences])
    signed_columns = [column._replace(signed=True) for column in metrics]
    return Table(name, title, [*DIFFERENCE_KEY_COLUMNS, *signed_columns], body)


def _build_convergence_table(grouped_runs: GroupedRuns) -> Table:
    """Tabulate when each mean curve first reaches the baseline's final nAP50."""
    body: list[list[Any]] = []
    for cell, row_name, baseline, all_pairs in iterate_comparisons(grouped_runs):
        pairs = [pair for pair in all_pairs if all(run.results.curve for run in pair)]
        method_curve = compute_mean_curve([run for run, _ in pairs], "nAP50")
        baseline_curve = compute_mean_curve([run for _, run in pairs], "nAP50")
        if not (method_curve and baseline_curve):
            continue
        last_iteration = max(baseline_curve)
        target = baseline_curve[last_iteration]
        iterations = [
            find_convergence_iteration(curve, target.mean) or "never"
            for curve in (method_curve, baseline_curve)
        ]
        body.append([cell, row_name, baseline, len(pairs), target, *iterations, last_iteration])
    columns = [*DIFFERENCE_KEY_COLUMNS, *map(Column, CONVERGENCE_TITLES)]
    return Table("convergence", "Iterations to converge", columns, body)
