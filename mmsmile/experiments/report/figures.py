"""The report's figures."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from mmsmile.evaluation.functional.confidence_interval import (
    Estimate,
    estimate_mean,
    estimate_mean_over_runs,
)
from mmsmile.experiments.report.analyses import (
    BaseModelResults,
    compute_class_similarity,
    compute_mean_curve,
    sum_confusion_matrices,
)
from mmsmile.experiments.runs import Run
from mmsmile.structures.results import read_embeddings

RunsByRow = Mapping[str, Sequence[Run]]
# Text stays literal text for the browser to render, and the output is deterministic.
RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,
    "font.size": 9,
}
# With more classes, the class names would overlap.
MAX_LABELED_CLASSES = 30
MIN_TSNE_SAMPLES = 4


def render_svg(figure: Figure) -> str:
    """Render a figure without time-dependent metadata.

    Args:
        figure: The figure.

    Returns:
        The SVG document.
    """
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def plot_differences(differences: Mapping[str, Estimate]) -> Figure | None:
    """Plot paired differences in novel AP50, with their confidence intervals or ranges.

    Args:
        differences: The mean differences, by comparison label.

    Returns:
        The figure, or None if `differences` is empty.
    """
    if not differences:
        return None
    estimates = list(differences.values())
    positions = range(len(estimates))
    figure = Figure((8, 0.9 + 0.22 * len(estimates)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="gray", linewidth=1)
    means = [estimate.mean for estimate in estimates]
    half_widths = [
        np.nan if estimate.half_width is None else estimate.half_width for estimate in estimates
    ]
    axes.errorbar(means, positions, xerr=half_widths, fmt="o", capsize=3)
    for position, estimate in enumerate(estimates):
        if estimate.half_width is None and estimate.extremes:
            axes.plot(estimate.extremes, [position] * 2, ":x", color="gray")
    labels = [f"{name} (n = {estimate.sample_count})" for name, estimate in differences.items()]
    axes.set_yticks(positions, labels)
    axes.set(xlabel="Paired difference in novel AP50", ylim=(len(estimates) - 0.5, -0.5))
    return figure


def plot_curves(rows: RunsByRow, base_results: BaseModelResults) -> Figure | None:
    """Plot base and novel AP50 against the iteration.

    Args:
        rows: Runs by row name. A row that was not evaluated during training gives one point.
        base_results: Provides the base model's AP50 for a reference line.

    Returns:
        The figure, or None if there is no base AP50 to plot.
    """
    figure = Figure((9, 3.6), layout="constrained")
    base_axes, novel_axes = figure.subplots(1, 2)
    colors = matplotlib.color_sequences["tab10"]
    for color, (name, runs) in zip(colors, rows.items(), strict=False):
        for axes, metric in ((base_axes, "bAP50"), (novel_axes, "nAP50")):
            curve = compute_mean_curve(runs, metric) or _compute_final_point(runs, metric)
            _plot_curve(axes, curve, name, color)
    references = [estimate_mean(map(base_results.get_base_ap50, runs)) for runs in rows.values()]
    for index, ap50 in enumerate({reference.mean for reference in references if reference}):
        label = "Base model" if index == 0 else None
        base_axes.axhline(ap50, color="black", linestyle="--", label=label)
    base_axes.set(title="Forgetting", xlabel="Iteration", ylabel="Base AP50", xlim=(0, None))
    novel_axes.set(title="Convergence", xlabel="Iteration", ylabel="Novel AP50", xlim=(0, None))
    if not base_axes.lines:
        return None
    figure.legend(*base_axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def plot_confusion_matrices(rows: RunsByRow) -> Figure | None:
    """Plot one confusion matrix per row, normalized by ground-truth class.

    Args:
        rows: Runs by row name.

    Returns:
        The figure, or None if no run has a confusion matrix.
    """
    matrices = {}
    for name, runs in rows.items():
        confusion = sum_confusion_matrices(runs)
        if confusion:
            matrices[name] = confusion
    if not matrices:
        return None
    figure, panels = _create_panels(len(matrices))
    for axes, (name, (classes, counts)) in zip(panels, matrices.items(), strict=True):
        percentages = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        # On a linear scale, only the diagonal would be visible.
        norm = matplotlib.colors.PowerNorm(0.5, 0, 100)
        image = axes.imshow(percentages, cmap="Blues", norm=norm, interpolation="none")
        if len(classes) <= MAX_LABELED_CLASSES:
            axes.set_xticks(range(len(classes) + 1), [*classes, "missed"], rotation=90, size=7)
            axes.set_yticks(range(len(classes)), classes, size=7)
        novel_boundary = len(classes) - len(rows[name][0].results.novel_classes) - 0.5
        axes.axhline(novel_boundary, color="darkorange", linewidth=1)
        axes.axvline(novel_boundary, color="darkorange", linewidth=1)
        axes.set(title=name, xlabel="Predicted class", ylabel="Ground-truth class")
    figure.colorbar(image, ax=panels, shrink=0.6, label="% of the class's objects")
    return figure


def plot_embeddings(runs: Mapping[str, Run]) -> Figure | None:
    """Plot a t-SNE projection of each run's ground-truth box embeddings.

    Args:
        runs: One run per row name.

    Returns:
        The figure, or None if no run has at least `MIN_TSNE_SAMPLES` embeddings.
    """
    embeddings_by_row = {}
    for name, run in runs.items():
        embeddings = read_embeddings(run.directory)
        if embeddings and len(embeddings[0]) >= MIN_TSNE_SAMPLES:
            embeddings_by_row[name] = embeddings
    if not embeddings_by_row:
        return None
    figure, panels = _create_panels(len(embeddings_by_row))
    for axes, (name, embeddings) in zip(panels, embeddings_by_row.items(), strict=True):
        _plot_tsne(axes, runs[name], *embeddings)
        within = _format_similarity(compute_class_similarity(runs[name], within_class=True))
        between = _format_similarity(compute_class_similarity(runs[name], within_class=False))
        axes.set(title=name, xlabel=f"Cosine within {within}, between {between}")
        axes.set(xticks=[], yticks=[])
    return figure


def _plot_tsne(axes: Axes, run: Run, class_names: np.ndarray, features: np.ndarray) -> None:
    """Project (N, D) `features` to 2D, and color them by their (N,) `class_names`."""
    perplexity = min(15, (len(class_names) - 1) / 3)
    points = TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(features)
    for label, class_name in enumerate(run.results.per_class):
        class_points = points[class_names == class_name]
        if not len(class_points):
            continue
        marker = "^" if class_name in run.results.novel_classes else "o"
        axes.plot(*class_points.T, marker, color=matplotlib.colormaps["tab20"](label % 20), ms=4)
        if len(run.results.per_class) <= MAX_LABELED_CLASSES:
            axes.annotate(class_name, tuple(np.median(class_points, axis=0)), size=7, ha="center")


def _format_similarity(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _create_panels(panel_count: int) -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, 2)
    row_count = (panel_count + 1) // 2
    figure = Figure((4.6 * column_count, 4.3 * row_count), layout="constrained")
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, panels


def _compute_final_point(runs: Sequence[Run], metric: str) -> dict[int, Estimate]:
    """Return a one-point curve from the runs' test results."""
    iteration = estimate_mean(run.results.iter for run in runs)
    value = estimate_mean_over_runs(getattr(run.results, metric) for run in runs)
    return {round(iteration.mean): value} if iteration and value else {}


def _plot_curve(axes: Axes, curve: dict[int, Estimate], name: str, color: Any) -> None:
    if not curve:
        return
    iterations = list(curve)
    means = [estimate.mean for estimate in curve.values()]
    half_widths = [estimate.half_width or 0 for estimate in curve.values()]
    label = f"{name} (n = {curve[iterations[0]].sample_count})"
    axes.plot(iterations, means, "o-", color=color, label=label, markersize=4)
    axes.errorbar(iterations, means, half_widths, fmt="none", color=color, capsize=3, alpha=0.5)
