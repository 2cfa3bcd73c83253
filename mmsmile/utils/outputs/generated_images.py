"""Recognition of the images that mmsmile generated, so that they are never read as data."""

import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec

from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_typed_json

# A directory of generated visualizations contains a file of this name.
OUTPUT_MARKER = ".mmsmile-output"
VISUALIZATION_NAME = re.compile(r"\d{4,}_.*\.jpg")
ARRAY_NAME = re.compile(r"array\d+\.png")


class _Image(msgspec.Struct):
    file_name: str


class _Predictions(msgspec.Struct):
    info: dict[str, Any]
    images: list[_Image]


def find_unmarked_outputs(directory: Path, file_names: Collection[str]) -> set[str]:
    """Find the images that a release before `OUTPUT_MARKER` wrote into `directory`.

    Those releases also wrote into a user's existing `pictures` directory, so the decision is made
    for each file.

    Args:
        directory: Any directory.
        file_names: The names of the files in it.

    Returns:
        The subset of `file_names` that `fit --val` or `predict --out` generated.
    """
    if directory.name not in ("pictures", "arrays"):
        return set()
    pattern = VISUALIZATION_NAME if directory.name == "pictures" else ARRAY_NAME
    candidates = set(filter(pattern.fullmatch, file_names))
    parent = directory.parent
    if not candidates or (parent.name == "val_results" and (parent / "results.json").is_file()):
        return candidates
    inputs = _read_predicted_paths(parent / "predictions.json")
    if directory.name == "arrays":
        return candidates.intersection(path.name for path in inputs)
    generated = {f"{index:04d}_{path.stem}.jpg" for index, path in enumerate(inputs)} & candidates
    # An earlier `predict` leaves visualizations that the current predictions.json does not list.
    other_files = {name for name in file_names if name[0] != "."} - candidates
    has_user_files = other_files or any(path.name in candidates for path in inputs)
    return candidates if generated and not has_user_files else generated


def _read_predicted_paths(path: Path) -> list[PureWindowsPath]:
    """Read the input images that a `predictions.json` lists, or none if it is another tool's."""
    try:
        content = read_typed_json(path, _Predictions, "a file of predictions")
    except UserError:
        return []
    provenance = content.info.get("mmsmile")
    # The releases that write this key mark their directories.
    is_unmarked = isinstance(provenance, dict) and "low_score_detections" not in provenance
    images = content.images if is_unmarked else []
    return [PureWindowsPath(image.file_name) for image in images]
