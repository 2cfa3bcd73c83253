"""Assembly of the self-contained HTML report, and of its table and figure files."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader

from mmsmile import __version__
from mmsmile.experiments.report import figures
from mmsmile.experiments.report.analyses import BaseModelResults
from mmsmile.experiments.report.episode_tables import build_episode_tables
from mmsmile.experiments.report.statistics import estimate_paired_difference, iterate_comparisons
from mmsmile.experiments.report.tables import build_detection_tables
from mmsmile.experiments.runs import GroupedRuns, Run, find_runs
from mmsmile.structures.results import EpisodeResults
from mmsmile.utils.errors import UserError
from mmsmile.utils.outputs.transaction import require_replaceable_file, stage_outputs
from mmsmile.visualization.thumbnails import encode_thumbnail

# A cell's figures show only its first rows. The tables contain all rows.
MAX_PLOTTED_ROWS = 4
THUMBNAIL_MAX_SIDE = 480
# The table and figure file names of release 0.2.0, which wrote no manifest.
LEGACY_FILE_PATTERN = re.compile(
    r"(accuracy|analyses|convergence|classification|(analysis_|classification_)?differences)"
    r"\.(md|csv|tex)|\d+_(differences|curves|confusion|embeddings)\.svg"
)


def write_report(directories: Sequence[Path], output_path: Path) -> Path:
    """Write an HTML report on tested runs.

    Args:
        directories: Run or sweep directories, searched recursively.
        output_path: The `.html` file to write. Only an earlier report is overwritten.

    Returns:
        The sibling directory with the tables (Markdown, CSV, LaTeX) and the figures (SVG).

    Raises:
        UserError: If a directory has no results, or an output would overwrite another file.
    """
    if output_path.suffix.lower() != ".html":
        raise UserError(f"--out must end in .html, got {output_path}.")
    require_replaceable_file(output_path, _is_report)
    grouped_runs, notes = find_runs(directories)
    detection_runs: GroupedRuns = {}
    episode_runs: GroupedRuns = {}
    for cell, rows in grouped_runs.items():
        if isinstance(_get_first_results(rows), EpisodeResults):
            episode_runs[cell] = rows
        else:
            detection_runs[cell] = rows

    tables = build_detection_tables(detection_runs) + build_episode_tables(episode_runs)
    files: dict[str, str] = {}
    for table in tables:
        files[f"{table.name}.md"] = table.to_markdown()
        files[f"{table.name}.csv"] = table.to_csv()
        files[f"{table.name}.tex"] = table.to_latex()

    base_results = BaseModelResults(detection_runs)
    sections: list[dict[str, Any]] = []
    for cell, rows in detection_runs.items():
        # A cell without novel classes gets figures only if it is the only cell.
        if not _get_first_results(rows).novel_classes and len(detection_runs) > 1:
            continue
        with matplotlib.rc_context(figures.RC_PARAMS):
            section = _build_section(cell, rows, base_results)
        sections.append(section)
        files |= {f"{len(sections)}_{kind}.svg": svg for kind, svg in section["figures"].items()}

    environment = Environment(
        loader=PackageLoader("mmsmile.experiments.report", ""), autoescape=True
    )
    environment.filters["base64"] = lambda text: b64encode(text.encode()).decode()
    page = environment.get_template("report.html").render(
        tables=tables, files=files, sections=sections, notes=notes, version=__version__
    )
    return _publish_report(output_path, page, files)


def _get_first_results(rows: Mapping[str, list[Run]]) -> Any:
    first_row = next(iter(rows.values()))
    return first_row[0].results


def _publish_report(path: Path, page: str, files: Mapping[str, str]) -> Path:
    """Replace an earlier report at `path`, and return the directory that receives `files`."""
    directory_name = f"{path.stem}_files"
    texts = {f"{directory_name}/{name}": text for name, text in files.items()} | {path.name: page}
    manifest_name = f"{directory_name}/.mmsmile-report.json"
    with stage_outputs(path.parent, f"report-{path.stem}", manifest_name) as stage:
        if not stage.has_manifest and path.exists():
            old_paths = (stage.output_directory / directory_name).glob("*")
            stage.adopt_files(old for old in old_paths if LEGACY_FILE_PATTERN.fullmatch(old.name))
            stage.adopt_files([path.absolute()])
        stage.require_replaceable(texts)
        (stage.path / directory_name).mkdir()
        for name, text in texts.items():
            (stage.path / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    return path.with_name(directory_name)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>mmsmile report</title>" in file.read(1024)


def _build_section(
    cell: str, rows: dict[str, list[Run]], base_results: BaseModelResults
) -> dict[str, Any]:
    """Build the template context for one cell's figures and example images."""
    plotted_rows = dict(list(rows.items())[:MAX_PLOTTED_ROWS])
    # Prefer a seed that all rows have, so that the compared runs were trained on the same shots.
    common_seeds = set.intersection(
        *({run.seeds for run in runs} for runs in plotted_rows.values())
    )
    representative_runs = {
        name: min(runs, key=lambda run: (run.seeds not in common_seeds, run.results.seed))
        for name, runs in plotted_rows.items()
    }
    differences = {}
    for comparison in iterate_comparisons({cell: rows}):
        difference = estimate_paired_difference(comparison.pairs, lambda run: run.results.nAP50)
        if difference:
            differences[f"{comparison.row} − {comparison.baseline}"] = difference
    plots = {
        "differences": figures.plot_differences(differences),
        "curves": figures.plot_curves(plotted_rows, base_results),
        "confusion": figures.plot_confusion_matrices(plotted_rows),
        "embeddings": figures.plot_embeddings(representative_runs),
    }
    return {
        "title": cell,
        "omitted_row_count": len(rows) - len(plotted_rows),
        "figures": {kind: figures.render_svg(plot) for kind, plot in plots.items() if plot},
        "examples": _build_examples(representative_runs),
    }


def _build_examples(runs: Mapping[str, Run]) -> list[dict[str, Any]]:
    """Build a ground-truth panel and one panel per run, for each of a cell's example images."""
    results = {name: run.results for name, run in runs.items() if run.results.examples}
    if not results:
        return []
    intensity_scale = next(iter(results.values())).intensity_scale
    contexts = []
    # The runs of one cell have the same example images, in the same order.
    for examples in zip(*(result.examples for result in results.values()), strict=False):
        first_example = examples[0]
        panels = [("Ground truth", first_example.ground_truth)]
        panels += zip(results, (example.detections for example in examples), strict=True)
        jpeg = encode_thumbnail(
            first_example.path, first_example.size, intensity_scale, THUMBNAIL_MAX_SIDE
        )
        contexts.append({"size": first_example.size, "jpeg": jpeg, "panels": panels})
    return contexts
