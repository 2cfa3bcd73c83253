"""Finds a YOLO dataset's images and annotation files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmsmile.datasets.formats.sidecars import is_annotation_file
from mmsmile.datasets.formats.splits import (
    DEFAULT_SUBSET,
    find_split_prefix,
    index_subdirectories,
    list_subdirectories,
    parse_split,
    select_split,
    warn_unread_annotations,
)
from mmsmile.datasets.formats.yolo.class_names import LABELIMG_NAMES_FILE, read_names_file
from mmsmile.datasets.formats.yolo.matching import (
    match_annotation_files,
    require_no_misplaced_files,
)
from mmsmile.datasets.formats.yolo.paths import resolve_path
from mmsmile.structures.annotations import UNANNOTATED
from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_text
from mmsmile.utils.image_files import IMAGE_SUFFIXES, find_files, find_images, walk_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class YoloFiles:
    """The files of one split.

    Attributes:
        source: The image directories or image lists, joined.
        split: The split that was selected, or None if the dataset has no splits.
        names: The class names by index.
        annotation_paths: Each image's annotation file, or None for an image without objects.
        keypoint_value_count: The number of values that follow the box in a row, if `kpt_shape`
            is stated.
        excluded_files: The images that are not read, by exclusion reason.
    """

    source: str
    split: Split | None
    names: dict[int, str]
    annotation_paths: dict[Path, Path | None]
    keypoint_value_count: int | None
    excluded_files: dict[str, list[str]]


def find_yolo_files(path: Path, names_file: Path, purpose: Purpose) -> YoloFiles:
    """Find the images and the annotation files of one split.

    Args:
        path: An image list, the directory of the whole dataset, or that of one split.
        names_file: The class names file. Its split keys apply if `path` is its directory.
        purpose: Selects the split.

    Returns:
        The files, for `read_yolo`.

    Raises:
        UserError: If the split is missing or empty, or an annotation file has no unique image.
    """
    names, content = read_names_file(names_file)
    entries = _get_split_entries(content, names_file) if path.samefile(names_file.parent) else {}
    if entries:
        split, locations = _resolve_split(entries, content, names_file, purpose)
    elif path.is_dir():
        split, locations = _select_directories(path, purpose)
    else:
        split = None
        locations = [path]
    source = " + ".join(map(str, locations))
    images = list(dict.fromkeys(image for item in locations for image in _list_images(item)))
    if not images:
        raise UserError(f"{source} holds no image.")
    annotation_paths = match_annotation_files(images, locations, source)
    if not any(annotation_paths.values()):
        raise UserError(f"{source} has no annotation file for any image, such as {images[0]}.")
    if path.is_dir() and not entries:
        unread_paths = _find_unread_files(path, annotation_paths)
        warn_unread_annotations(path, unread_paths, "are outside its image directories")
    unannotated = [image for image in images if annotation_paths[image] is None]
    require_no_misplaced_files(unannotated, annotation_paths)
    # To Ultralytics no file means no objects. To LabelImg it means not yet annotated.
    excluded = unannotated if names_file.name == LABELIMG_NAMES_FILE else []
    for image in excluded:
        del annotation_paths[image]
    excluded_files = {UNANNOTATED: list(map(str, excluded))}
    value_count = _count_keypoint_values(content.get("kpt_shape"), names_file)
    return YoloFiles(source, split, names, annotation_paths, value_count, excluded_files)


def _count_keypoint_values(shape: Any, names_file: Path) -> int | None:
    if shape is None:
        return None
    values = shape if isinstance(shape, list) else []
    try:
        keypoint_count, dimension_count = map(int, values)
    except (TypeError, ValueError):
        raise UserError(f"{names_file}: `kpt_shape` must be two integers, not {shape!r}.") from None
    return keypoint_count * dimension_count


def _get_split_entries(content: dict[str, Any], names_file: Path) -> dict[str, list[Any]]:
    """Return the paths under each key that names a split.

    As in Ultralytics, `test` is the test split even beside a key such as `test2`.
    """
    keys = [key for key in content if parse_split(key) or key == DEFAULT_SUBSET]
    shadowed = [key for key in keys if parse_split(key) in keys and parse_split(key) != key]
    warn_unread_annotations(
        names_file, shadowed, "are under further keys than `train`, `val` and `test`"
    )
    return {
        key: content[key] if isinstance(content[key], list) else [content[key]]
        for key in keys
        if key not in shadowed
    }


def _resolve_split(
    entries: dict[str, list[Any]], content: dict[str, Any], names_file: Path, purpose: Purpose
) -> tuple[Split | None, list[Path]]:
    split, keys = select_split(((key, key) for key in entries), purpose, names_file)
    values = [value for key in keys for value in entries[key]]
    try:
        locations = [resolve_path(value, names_file, content.get("path", "")) for value in values]
    except UserError:
        # Roboflow states a test split even where it exports none.
        is_roboflow = "roboflow" in content or values == ["../test/images"]
        if not (is_roboflow and keys == ["test"] and "val" in entries):
            raise
        logger.warning(
            "%s was exported without a test split. Reading its validation split.", names_file
        )
        return _resolve_split(entries, content, names_file, "val")
    # Ultralytics requires `val`, so a dataset without splits repeats the value of `train`.
    is_undivided = split != "train" and entries.get("train") == values
    return None if is_undivided else split, locations


def _select_directories(directory: Path, purpose: Purpose) -> tuple[Split | None, list[Path]]:
    """Select a split's image directories in a dataset whose names file states no splits.

    This covers the layouts of Roboflow, Ultralytics, CVAT, Label Studio and LabelImg.
    """
    if directory.resolve().name.lower() == "labels":
        directory = index_subdirectories(directory.resolve().parent).get("images", directory)
    image_root = index_subdirectories(directory).get("images", directory)
    for parent in (directory, image_root):
        named_directories = [
            (_get_subset_name(path.name), path)
            for path in list_subdirectories(parent)
            if _is_subset_name(path.name) and any(walk_files(path, IMAGE_SUFFIXES))
        ]
        if any(parse_split(name) for name, _ in named_directories):
            break
    else:
        # Splits further down, as in `site_a/train` and `site_b/train`.
        depth = len(image_root.parts)
        parents = dict.fromkeys(image.parts[depth:-1] for image in find_images(image_root))
        prefixes = dict.fromkeys(filter(None, map(find_split_prefix, parents)))
        named_directories = [(prefix[-1], image_root.joinpath(*prefix)) for prefix in prefixes]
    if not named_directories:
        return None, [image_root]
    split, selected = select_split(named_directories, purpose, directory)
    return split, [index_subdirectories(path).get("images", path) for path in selected]


def _get_subset_name(directory_name: str) -> str:
    """Return the subset's name, also from CVAT's `obj_<subset>_data`."""
    return directory_name.lower().removeprefix("obj_").removesuffix("_data")


def _is_subset_name(directory_name: str) -> bool:
    name = _get_subset_name(directory_name)
    return name == DEFAULT_SUBSET or parse_split(name) is not None


def _list_images(location: Path) -> list[Path]:
    if location.is_dir():
        return find_images(location)
    lines = map(str.strip, read_text(location).splitlines())
    return [resolve_path(line, location) for line in lines if line]


def _find_unread_files(directory: Path, annotation_paths: dict[Path, Path | None]) -> list[Path]:
    """List the annotation files under `directory` that are neither read nor in a split."""
    read_directories = {path.parent for path in annotation_paths.values() if path}
    real_directories = {path.resolve() for path in read_directories}
    return [
        path
        for path in find_files(directory, {".txt"})
        if path.parent not in read_directories
        and not any(map(_is_subset_name, path.parts[len(directory.parts) : -1]))
        and path.parent.resolve() not in real_directories
        and is_annotation_file(path)
    ]
