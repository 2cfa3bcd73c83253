"""Parsing of a YAML sweep file into run specifications."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from mmsmile.config.loading import CONFIG_ROOT
from mmsmile.config.options import parse_options
from mmsmile.utils.errors import UserError, build_unknown_name_error
from mmsmile.utils.files import read_text

SWEEP_ROOT = CONFIG_ROOT / "sweeps"
MAX_RUNS = 100_000


class RowSpec(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of `rows`. It expands to the product of `grid`, `splits`, `shots` and `seeds`.

    Attributes:
        name: The row name. Defaults to the config's name.
        config: The config file. "{shots}" in it is replaced by the shot count.
        baseline: Name of the row that this one is compared with.
        splits: Values of `task.split`.
        shots: Values of `task.shots`.
        seeds: Values of `task.seed` and `randomness.seed`. An integer N means 0 to N - 1.
        options: Config overrides.
        earlier_options: Config overrides for the earlier stages.
        grid: Values by config key. Each combination becomes a separate row.
    """

    name: str | None = None
    config: str | None = None
    baseline: str | None = None
    splits: list[int] | None = None
    shots: list[int] | None = None
    seeds: int | list[int] | None = None
    options: dict[str, Any] = {}
    earlier_options: dict[str, Any] = {}
    grid: dict[str, list[Any]] = {}


class SweepSpec(RowSpec, forbid_unknown_fields=True):
    """A sweep file. Its top-level `RowSpec` keys are the defaults of all `rows`."""

    rows: list[RowSpec] = []


@dataclass(frozen=True)
class RunSpec:
    """One requested run.

    Attributes:
        row: The row name. A report averages the runs of a row.
        baseline: Name of the row whose runs it is paired with.
        config: A config file, or the name of a built-in config.
        options: Config overrides, including the split, shots and seeds.
        earlier_options: Config overrides for the earlier stages.
    """

    row: str
    baseline: str | None
    config: str
    options: dict[str, Any]
    earlier_options: dict[str, Any]


def find_sweep(path: Path) -> Path:
    """Locate a sweep file.

    Args:
        path: A file path, or the name of a built-in sweep.

    Returns:
        The file. A file at `path` takes precedence over a built-in sweep.

    Raises:
        UserError: If there is no such sweep.
    """
    candidates = (path, CONFIG_ROOT.parent / path, SWEEP_ROOT / path, SWEEP_ROOT / f"{path}.yaml")
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    builtin_names = sorted(file.stem for file in SWEEP_ROOT.glob("*.yaml"))
    raise build_unknown_name_error("sweep file", str(path), builtin_names)


def read_sweep(path: Path) -> list[RunSpec]:
    """Read a sweep file and expand its rows.

    Args:
        path: The sweep file.

    Returns:
        The requested runs, in file order.

    Raises:
        UserError: If the file is invalid, names an unknown baseline, or expands to no runs or
            more than `MAX_RUNS`.
    """
    try:
        sweep = msgspec.yaml.decode(read_text(path), type=SweepSpec)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a sweep file: {error}.") from error
    runs: list[RunSpec] = []
    for row in sweep.rows or [RowSpec()]:
        for run in _expand_row(_apply_defaults(row, sweep), path):
            if len(runs) == MAX_RUNS:
                raise UserError(f"{path} expands to more than {MAX_RUNS} runs.")
            runs.append(run)
    if not runs:
        raise UserError(f"{path} expands to no runs: splits, shots, seeds or a grid list is empty.")
    row_names = dict.fromkeys(run.row for run in runs)
    for run in runs:
        if run.baseline is not None and run.baseline not in row_names:
            raise build_unknown_name_error(f"baseline in {path}", run.baseline, row_names)
    return runs


def _apply_defaults(row: RowSpec, sweep: SweepSpec) -> RowSpec:
    """Fill the unset fields of `row` from `sweep`, and merge their dict fields."""
    values: dict[str, Any] = {}
    for key, value in msgspec.structs.asdict(row).items():
        default = getattr(sweep, key)
        if isinstance(value, dict):
            values[key] = default | value
        else:
            values[key] = default if value is None else value
    return RowSpec(**values)


def _expand_row(row: RowSpec, path: Path) -> Iterator[RunSpec]:
    if row.config is None:
        raise UserError(f"{path}: the row {row.name!r} has no config.")
    if "{shots}" in row.config and row.shots is None:
        raise UserError(f"{path}: {row.config} needs a list of shots.")
    # `product` materializes its arguments, so cap the range just above the limit.
    seeds = range(min(row.seeds, MAX_RUNS + 1)) if isinstance(row.seeds, int) else row.seeds
    axes: list[Any] = [[None] if axis is None else axis for axis in (row.splits, row.shots, seeds)]
    for *grid_values, split, shots, seed in product(*row.grid.values(), *axes):
        grid_options = dict(zip(row.grid, grid_values, strict=True))
        labels = [f"{key.rpartition('.')[2]}={value}" for key, value in grid_options.items()]
        name = ", ".join([row.name or row.config.removesuffix(".py"), *labels])
        axis_options = {
            "task.split": split,
            "task.shots": shots,
            "task.seed": seed,
            "randomness.seed": seed,
        }
        options = _parse_string_values(row.options | grid_options)
        options |= {key: value for key, value in axis_options.items() if value is not None}
        config = row.config.replace("{shots}", str(shots))
        if (path.parent / config).is_file():
            config = str((path.parent / config).resolve())
        baseline = None if row.baseline == name else row.baseline
        yield RunSpec(name, baseline, config, options, _parse_string_values(row.earlier_options))


def _parse_string_values(options: dict[str, Any]) -> dict[str, Any]:
    """Parse string values as `--cfg-options` does, since YAML reads 1e-4 and None as strings."""
    pairs = [f"{key}={value}" for key, value in options.items() if isinstance(value, str)]
    return options | parse_options(pairs)
