"""Discovery of tested runs, and their grouping for a report.

A *cell* is one evaluation setting, such as "VOC split 1, 10 shots". A *row* is one method in a
cell. The runs of a row differ only in their seeds, and are averaged.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from mmsmile.datasets.subsets import OFFICIAL_SOURCE_PREFIX
from mmsmile.experiments.jobs import JOB_RESULTS_FILE, JOB_SPEC_FILE, is_done
from mmsmile.structures.results import Results, read_results, read_versioned_json
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.filenames import RESULTS_FILE
from mmsmile.utils.outputs.transaction import STAGING_SUFFIX

MANIFEST_FILE = "sweep.json"
MANIFEST_VERSION = 1
UNOFFICIAL_LABEL = "UNOFFICIAL SHOTS"
TRAINING_SET_LABEL = "SCORED ON THE TRAINING SET"
LABEL_NOTES = {
    UNOFFICIAL_LABEL: "These runs were not trained on the benchmark's official shots, so their "
    "metrics are not comparable with published ones.",
    TRAINING_SET_LABEL: "These models were evaluated on their training images, so their metrics "
    "do not measure generalization.",
}


class ManifestEntry(msgspec.Struct):
    """One run in `sweep.json`.

    Attributes:
        directory: The run directory, relative to the manifest.
        row: The run's row name, or None for an earlier stage.
        baseline: Name of the row that it is compared with.
    """

    directory: str = msgspec.field(name="folder")
    row: str | None = None
    baseline: str | None = None


class Manifest(msgspec.Struct):
    """The content of `sweep.json`: the runs that belong to a sweep."""

    runs: list[ManifestEntry]


@dataclass(frozen=True)
class Run:
    """One tested run.

    Attributes:
        row: The method name.
        baseline: Name of the row that it is compared with.
        results: `Results` or `EpisodeResults`. All runs of a cell have the same type.
        directory: The directory that contains `results.json`.
        manifest: The `sweep.json` that lists the run, if any. `baseline` refers to a run of the
            same manifest.
    """

    row: str
    baseline: str | None
    results: Any
    directory: Path
    manifest: Path | None = None

    @property
    def variant_key(self) -> tuple[str | None, ...]:
        """A key that separates runs which have the same name but must not be averaged."""
        return (
            self.results.settings,
            self.results.test_settings,
            (self.results.base_model or {}).get("settings"),
            *self.training_data_key,
        )

    @property
    def training_data_key(self) -> tuple[str | None, str | None]:
        """Identifiers of the data that the run and its base model trained on or sampled from."""
        base_model = self.results.base_model or {}
        return (
            _identify_training_data(self.results.training_pool, self.results.training_data),
            _identify_training_data(
                base_model.get("training_pool"), base_model.get("training_data")
            ),
        )

    @property
    def labels(self) -> list[str]:
        """The keys of `LABEL_NOTES` that apply to the run."""
        if not isinstance(self.results, Results):
            return []
        labels = []
        if _has_unofficial_shots(self.results):
            labels.append(UNOFFICIAL_LABEL)
        if self.results.on_training_set:
            labels.append(TRAINING_SET_LABEL)
        return labels

    @property
    def title(self) -> str:
        """The title of the run's cell."""
        return ", ".join([self.results.title, *self.labels])

    @property
    def seeds(self) -> tuple[int, int | None]:
        """The shot sampling seed and the training seed."""
        return self.results.seed, self.results.training_seed


# Runs by cell title, then by row name.
GroupedRuns = dict[str, dict[str, list[Run]]]


def find_runs(directories: Sequence[Path]) -> tuple[GroupedRuns, list[str]]:
    """Find the tested runs in directories, and group them by cell and row.

    Args:
        directories: Run or sweep directories, searched recursively.

    Returns:
        The grouped runs, and notes on runs that are excluded, unpaired or not comparable.

    Raises:
        UserError: If a directory is missing or contains no results.
    """
    runs: list[Run] = []
    notes: list[str] = []
    for directory in map(Path.resolve, directories):
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory.")
        directory_runs = list(_iterate_runs(directory, notes))
        if not directory_runs:
            hint = "Pass the output directory of `mmsmile test`, or one with a sweep.json."
            raise UserError(f"{directory} contains no results. {notes[-1] if notes else hint}")
        runs += directory_runs
    notes += (f"{label}: {LABEL_NOTES[label]}" for run in runs for label in run.labels)
    grouped_runs = _group_runs(runs, notes)
    return grouped_runs, list(dict.fromkeys(notes))


def read_manifest(path: Path) -> Manifest:
    """Read a sweep's manifest.

    Args:
        path: A `sweep.json` file.

    Returns:
        The parsed manifest.

    Raises:
        UserError: If the file has other content or an unsupported format version.
    """
    return read_versioned_json(path, Manifest, MANIFEST_VERSION, "a sweep's list")


def get_baseline_name(runs: Sequence[Run]) -> str | None:
    """Get the row that a row is compared with.

    Args:
        runs: The runs of one row.

    Returns:
        The first baseline name among `runs`, or None.
    """
    return next((run.baseline for run in runs if run.baseline), None)


def _identify_training_data(digest: str | None, source: str | None) -> str | None:
    """Return `digest`, or a seed-independent `source` for results up to 0.2.0, which have none."""
    return digest or (source and re.sub(f"{OFFICIAL_SOURCE_PREFIX}.*", "official shots", source))


def _has_unofficial_shots(results: Results) -> bool:
    if results.official_shots is not None:
        return not results.official_shots
    # Results up to 0.2.0 record it only in `training_data`. A converted model has no `iter`.
    if not results.benchmark or results.stage == "base" or results.iter is None:
        return False
    return results.training_data is not None and OFFICIAL_SOURCE_PREFIX not in results.training_data


def _iterate_runs(directory: Path, notes: list[str]) -> Iterator[Run]:
    for manifest in _find_files(directory, MANIFEST_FILE):
        # A superseded manifest is included only if its directory is requested explicitly.
        if manifest.parent == directory or not manifest.parent.match("*.superseded[0-9]*"):
            yield from _iterate_sweep_runs(manifest, notes)
    for path in _find_files(directory, RESULTS_FILE):
        # A sweep's root may contain jobs with outdated settings. So a job is included only through
        # a manifest, or if it is requested explicitly.
        job_directory = path.parent.parent
        is_job = (job_directory / JOB_SPEC_FILE).exists()
        is_requested = directory in (job_directory, path.parent)
        if not is_job or (is_requested and is_done(job_directory)):
            yield _read_run(path)


def _find_files(directory: Path, name: str) -> list[Path]:
    """Search `directory` recursively, except the staging directories of unfinished commands."""
    staging_pattern = f".mmsmile-*{STAGING_SUFFIX}"
    return sorted(
        path
        for path in directory.rglob(name)
        if not any(parent.match(staging_pattern) for parent in path.parents)
    )


def _iterate_sweep_runs(manifest: Path, notes: list[str]) -> Iterator[Run]:
    unfinished_rows = []
    for entry in read_manifest(manifest).runs:
        directory = (manifest.parent / entry.directory).resolve()
        if not is_done(directory):
            unfinished_rows.append(entry.row or "an earlier stage")
            continue
        run = _read_run(directory / JOB_RESULTS_FILE)
        if entry.row is not None:
            run = replace(run, row=entry.row, baseline=entry.baseline, manifest=manifest)
        yield run
    if unfinished_rows:
        row_names = format_items(dict.fromkeys(unfinished_rows))
        notes.append(
            f"{len(unfinished_rows)} runs of {manifest.parent.name} are not done, in: {row_names}."
        )


def _read_run(path: Path) -> Run:
    """Read `results.json`, and derive the row and baseline names from the method name."""
    results = read_results(path)
    if results.curve_split == "val" and isinstance(results, Results):
        # A report shows only test set curves.
        results.curve = None
    config = Path(results.config or "fit")
    method = results.method or f"{config.parent.name}/{config.stem}".strip("/")
    qualifiers = Path(results.checkpoint).stem, results.preset
    suffix = "".join(f" ({name})" for name in qualifiers if name not in (None, "final"))
    baseline_method = method.replace("_smile", "").replace("_arl", "")
    baseline = baseline_method + suffix if baseline_method != method else None
    return Run(method + suffix, baseline, results, path.parent)


def _group_runs(runs: Sequence[Run], notes: list[str]) -> GroupedRuns:
    """Group runs by cell and row, resolve their baselines, and drop duplicates."""
    titles = _disambiguate_names([run.title for run in runs], _identify_test_sets(runs))
    row_names = _disambiguate_names(
        [run.row for run in runs], [run.variant_key for run in runs], scopes=titles
    )
    named_runs = list(zip(titles, row_names, runs, strict=True))
    # (cell title, manifest, original row name) -> disambiguated row name -> training data key
    row_variants: dict[tuple[Any, ...], dict[str, object]] = defaultdict(dict)
    for title, name, run in named_runs:
        row_variants[title, run.manifest, run.row][name] = run.training_data_key
    grouped_runs: GroupedRuns = defaultdict(lambda: defaultdict(list))
    for title, name, run in named_runs:
        baselines = row_variants[title, run.manifest, run.baseline or ""]
        # A sweep file may deliberately compare runs on different training data.
        candidates = [
            baseline
            for baseline, training_data_key in baselines.items()
            if run.manifest or training_data_key == run.training_data_key
        ]
        if baselines and not candidates:
            notes.append(f"{title}: {name} is not paired, as its baseline has other training data.")
        if len(candidates) > 1:
            notes.append(f"{title}: {name} is not paired, as it has several baselines.")
        baseline_name = candidates[0] if len(candidates) == 1 else None
        _add_run(grouped_runs[title][name], replace(run, baseline=baseline_name), notes)
    return {title: dict(rows) for title, rows in grouped_runs.items()}


def _add_run(row: list[Run], run: Run, notes: list[str]) -> None:
    """Append `run` unless `row` has its seeds. Of two tests of a checkpoint, prefer a curve."""
    duplicate = next((other for other in row if other.seeds == run.seeds), None)
    if duplicate is None:
        row.append(run)
    elif duplicate.results.checkpoint_sha256 != run.results.checkpoint_sha256:
        notes.append(
            f"{run.directory} is excluded: {duplicate.directory} has the same settings and seeds."
        )
    elif run.results.curve:
        row[row.index(duplicate)] = replace(run, baseline=duplicate.baseline or run.baseline)


def _identify_test_sets(runs: Sequence[Run]) -> list[tuple[Any, ...]]:
    """Return a key for each run's test set, including the content of its images.

    Results up to 0.2.0 have no image digest. They match the other runs if those all agree.
    """
    image_digests: dict[tuple[Any, ...], set[str]] = defaultdict(set)
    for run in runs:
        if run.results.test_image_files:
            image_digests[run.results.comparison_key].add(run.results.test_image_files)
    keys = []
    for run in runs:
        comparison_key = run.results.comparison_key
        is_ambiguous = len(image_digests[comparison_key]) > 1
        keys.append((comparison_key, run.results.test_image_files if is_ambiguous else None))
    return keys


def _disambiguate_names(
    names: Sequence[str], keys: Sequence[Hashable], scopes: Sequence[str] | None = None
) -> list[str]:
    """Append " #1", " #2" and so on to each name that has several keys within one scope."""
    entries = list(zip(scopes or [""] * len(names), names, keys, strict=True))
    numbers_by_name: dict[tuple[str, str], dict[Hashable, int]] = defaultdict(dict)
    for scope, name, key in entries:
        numbers = numbers_by_name[scope, name]
        numbers.setdefault(key, len(numbers) + 1)
    unique_names = []
    for scope, name, key in entries:
        numbers = numbers_by_name[scope, name]
        unique_names.append(f"{name} #{numbers[key]}" if len(numbers) > 1 else name)
    return unique_names
