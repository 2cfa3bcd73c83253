"""Resolves the paths that a YOLO `data.yaml` or image list states."""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_json

# Where Linux, macOS and Windows keep an application's settings, relative to the home directory.
CONFIG_DIRECTORIES = (".config", "Library/Application Support", "AppData/Roaming")


def resolve_path(entry: object, file: Path, root: object = "") -> Path:
    """Resolve a path that a file states, also if it is a path on the machine that made the export.

    Args:
        entry: A value of `train`, `val` or `test`, or a line of an image list.
        file: The file that states it.
        root: The file's `path`, which `entry` is relative to.

    Returns:
        The first candidate that exists.

    Raises:
        UserError: If `entry` or `root` is not a string, or no candidate exists.
    """
    if not isinstance(entry, str) or not isinstance(root, str):
        raise UserError(f"{file}: `path`, `train`, `val` and `test` must be paths.")
    for candidate in _list_candidates(entry, file.parent, root):
        if os.path.exists(candidate):
            return candidate
    location = f"{entry} in {root}" if Path(root).parts else entry
    raise UserError(f"{file} names {location}, which is neither there nor under {file.parent}.")


def _list_candidates(entry: str, directory: Path, root: str) -> Iterator[Path]:
    exact_entry = _parse_path(entry)
    exact_root = _parse_path(root)
    if ".." in exact_entry.parts:
        # Roboflow's `../train/images` is beside the file, even if the parent has one too.
        yield from _list_suffixes(PureWindowsPath(entry), directory)[:1]
    yield directory / exact_root / exact_entry
    if exact_root.parts:
        for datasets_directory in _list_datasets_directories(directory):
            yield Path(os.path.normpath(datasets_directory / exact_root)) / exact_entry
    yield directory / exact_entry
    if exact_root.parts:
        yield exact_root / exact_entry
    yield from _list_suffixes(PureWindowsPath(root, entry), directory)


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text.replace("\\", "/")))


def _list_suffixes(path: PureWindowsPath, directory: Path) -> list[Path]:
    """Join `directory` with the trailing components of `path`, the longest suffix first."""
    components = [name for name in path.parts if name not in (path.anchor, "..")]
    suffixes = [components[start:] for start in range(len(components))]
    # `images` alone would hold every split.
    return [directory.joinpath(*tail) for tail in suffixes if "/".join(tail).lower() != "images"]


def _list_datasets_directories(directory: Path) -> Iterator[Path]:
    """Yield where Ultralytics' datasets directory is by default, and then by its settings."""
    directory = directory.resolve()
    if directory.parent.name == "datasets":
        yield directory.parent
    yield from (base / "datasets" for base in (directory, directory.parent, Path.cwd()))
    configured = map(os.environ.get, ("YOLO_CONFIG_DIR", "XDG_CONFIG_HOME"))
    defaults = (os.path.expanduser(f"~/{name}") for name in CONFIG_DIRECTORIES)
    for config_directory in filter(None, (*configured, *defaults)):
        settings_path = Path(config_directory, "Ultralytics", "settings.json")
        settings = read_json(settings_path) if os.path.isfile(settings_path) else None
        if isinstance(settings, dict) and isinstance(settings.get("datasets_dir"), str):
            yield Path(settings["datasets_dir"])
