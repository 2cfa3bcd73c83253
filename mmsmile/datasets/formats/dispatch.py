"""Loads annotations: detects the format, reads, validates and applies EXIF orientations."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence
from mmsmile.datasets.formats.coco.format import CocoFormat
from mmsmile.datasets.formats.combining import combine_datasets
from mmsmile.datasets.formats.cvat.format import CvatFormat
from mmsmile.datasets.formats.label_studio.format import LabelStudioFormat
from mmsmile.datasets.formats.labelme.format import LabelMeFormat
from mmsmile.datasets.formats.merging import merge_annotations
from mmsmile.datasets.formats.orientation import orient_annotations
from mmsmile.datasets.formats.sidecars import has_yolo_annotations
from mmsmile.datasets.formats.splits import (
    MissingSplitError,
    list_subdirectories,
    parse_split,
    select_split,
    warn_unread_annotations,
)
from mmsmile.datasets.formats.voc.format import VocFormat
from mmsmile.datasets.formats.yolo.format import YoloFormat
from mmsmile.structures.annotations import Annotations, find_invalid_box
from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.class_names import casefold_name
from mmsmile.utils.errors import UserError, format_items, require_known_names

logger = logging.getLogger(__name__)

# Of the formats that detect a path with the same confidence, the first is selected.
FORMATS: tuple[AnnotationFormat, ...] = (
    VocFormat(),
    YoloFormat(),
    CocoFormat(),
    CvatFormat(),
    LabelStudioFormat(),
    LabelMeFormat(),
)
FORMATS_HELP = "; or ".join(annotation_format.description for annotation_format in FORMATS)


def read_annotations(path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
    """Read a dataset in any of the `FORMATS`.

    Args:
        path: An annotation file or a dataset directory.
        purpose: Selects the split, if `path` is divided into splits: see `SPLITS_BY_PURPOSE`.
        shot_count: Selects among per-class shot files, if `path` holds them for several counts.

    Returns:
        Records of upright images. Their `split` is None if all of `path` was read.

    Raises:
        UserError: If `path` is in no supported format, lacks the split, or is invalid.
    """
    annotations = _read_dataset(path, purpose, shot_count)
    # `fit` prints these in its summary of the training set.
    for reason, paths in annotations.excluded_files.items():
        if paths and purpose != "train":
            logger.warning(
                "%s: %s are not scored: %s.", annotations.source, reason, format_items(paths, 3)
            )
    return annotations


def read_merged_annotations(paths: Sequence[Path], purpose: Purpose) -> Annotations:
    """Read several datasets, each in any format, and merge them by class name.

    Args:
        paths: At least one annotation file or dataset directory. For an image that several hold,
            the later one's boxes take precedence: see `combine_datasets`.
        purpose: Selects the split of each.

    Returns:
        Records of distinct upright images. For one path, the result of `read_annotations`.

    Raises:
        UserError: If `paths` is empty, or a dataset is invalid.
    """
    if not paths:
        raise UserError("Expected at least one dataset, got an empty list.")
    return combine_datasets([read_annotations(path, purpose) for path in paths])


def read_all_splits(path: Path) -> dict[Split | None, Annotations]:
    """Read every split of a dataset.

    Args:
        path: An annotation file or a dataset directory.

    Returns:
        The annotations of each split, or those of the whole dataset under the key None. A
        validation split is omitted if another holds all its images, as VOC's `trainval` does.

    Raises:
        UserError: If `path` is in no supported format, or is invalid.
    """
    splits: dict[Split | None, Annotations] = {}
    for split in ("train", "test", "val"):
        # Without a test split, the second iteration has read the validation split.
        if split in splits:
            break
        with suppress(MissingSplitError):
            annotations = _read_dataset(path, split, None)
            if annotations.split is None and splits.keys() <= {"train"}:
                return {None: splits.get("train", annotations)}
            if annotations.split is not None:
                splits[annotations.split] = annotations
    paths = {split: {record.path for record in item.records} for split, item in splits.items()}
    if "val" in paths and any(
        paths["val"] <= paths.get(other, set()) for other in ("train", "test")
    ):
        del splits["val"]
    return splits


def get_format(key: str) -> AnnotationFormat:
    """Look up one of the `FORMATS`.

    Args:
        key: A value of `--format`, such as "coco".

    Returns:
        The format.

    Raises:
        UserError: If no format has that key.
    """
    formats = {annotation_format.key: annotation_format for annotation_format in FORMATS}
    require_known_names("annotation format", [key], formats)
    return formats[key]


def read_evaluation_split(path: Path, purpose: Purpose) -> Annotations:
    """Read the validation or test split of a dataset that an experiment also trains on.

    Args:
        path: An annotation file or a dataset directory.
        purpose: Selects the split.

    Returns:
        The result of `read_annotations`.

    Raises:
        UserError: If the dataset has no splits, as with CVAT's single `default.txt`.
    """
    annotations = read_annotations(path, purpose)
    if annotations.split is None:
        raise UserError(
            f"{annotations.source} is not divided into splits, so it cannot be both the training "
            f"and the {purpose} data. Add a {purpose} split, or set task.{purpose}_data to other "
            "images."
        )
    return annotations


def detect_format(path: Path) -> tuple[AnnotationFormat | None, Confidence]:
    """Select the format that detects a path with the highest confidence.

    Args:
        path: An existing file or directory.

    Returns:
        The format and its confidence, or None and `Confidence.NONE`.
    """
    best_format = None
    best_confidence = Confidence.NONE
    for annotation_format in FORMATS:
        confidence = annotation_format.detect(path)
        if confidence > best_confidence:
            best_format = annotation_format
            best_confidence = confidence
        if best_confidence == Confidence.DECLARED:
            break
    return best_format, best_confidence


def _read_dataset(path: Path, purpose: Purpose, shot_count: int | None) -> Annotations:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".zip":
        raise UserError(f"{path} is an archive. Extract it, and pass the extracted directory.")
    annotations = _read_path(path, purpose, shot_count)
    _require_valid_boxes(annotations)
    _require_consistent_class_case(annotations)
    _require_distinct_images(annotations)
    return orient_annotations(annotations)


def _read_path(path: Path, purpose: Purpose, shot_count: int | None) -> Annotations:
    annotation_format, confidence = detect_format(path)
    if path.is_dir() and confidence < Confidence.CERTAIN and _list_split_datasets(path):
        return _read_split_directories(path, purpose, shot_count)
    if annotation_format is None:
        raise UserError(f"{path} has no annotations in a supported format. Pass {FORMATS_HELP}.")
    if path.is_dir():
        _warn_skipped_datasets(path, annotation_format)
    return annotation_format.read(path, purpose, shot_count)


def _read_split_directories(
    directory: Path, purpose: Purpose, shot_count: int | None
) -> Annotations:
    """Read and merge the subdirectories of one split, each in the format that it is detected as."""
    dataset_files = [path for other in FORMATS for path in other.list_dataset_files(directory)]
    warn_unread_annotations(directory, dataset_files, "belong to no split")
    named_directories = [
        (path.name, path)
        for path in list_subdirectories(directory)
        # YOLO files may take their class names from a parent directory.
        if _is_self_contained(path) or has_yolo_annotations(path)
    ]
    split, selected_directories = select_split(named_directories, purpose, directory)
    subsets = [_read_path(path, purpose, shot_count) for path in selected_directories]
    return replace(merge_annotations(subsets), split=split)


def _list_split_datasets(directory: Path) -> list[Path]:
    """List the subdirectories that are named after a split and are datasets by themselves."""
    subdirectories = list_subdirectories(directory)
    return [path for path in subdirectories if parse_split(path.name) and _is_self_contained(path)]


def _is_self_contained(directory: Path) -> bool:
    return any(annotation_format.is_self_contained(directory) for annotation_format in FORMATS)


def _warn_skipped_datasets(directory: Path, selected_format: AnnotationFormat) -> None:
    for other_format in FORMATS:
        if other_format is not selected_format:
            reason = f"are in {other_format.name} format, beside {selected_format.name} files,"
            warn_unread_annotations(directory, other_format.list_dataset_files(directory), reason)
    if not selected_format.reads_subdirectories:
        reason = f"are beside a {selected_format.name} export"
        warn_unread_annotations(directory, _list_split_datasets(directory), reason)


def _require_valid_boxes(annotations: Annotations) -> None:
    """Raise if a box is non-finite or inverted. A parser that knows the line may raise earlier."""
    records = annotations.records
    if not records or find_invalid_box(np.concatenate([item.boxes for item in records])) is None:
        return
    for record in records:
        box_index = find_invalid_box(record.boxes)
        if box_index is not None:
            raise UserError(
                f"{annotations.source}: the box {record.boxes[box_index].tolist()} of "
                f"{record.path} must be finite, with x1 <= x2 and y1 <= y2."
            )


def _require_consistent_class_case(annotations: Annotations) -> None:
    """Raise if two class names differ only in letter case."""
    example_paths = {name: record.path for record in annotations.records for name in record.names}

    def describe_class(name: str) -> str:
        return f"{name!r} (as in {example_paths[name]})" if name in example_paths else repr(name)

    first_names: dict[str, str] = {}
    for name in annotations.classes:
        first_name = first_names.setdefault(casefold_name(name), name)
        if first_name != name:
            raise UserError(
                f"{annotations.source} has the classes {describe_class(first_name)} and "
                f"{describe_class(name)}. Use one name for both, or names that differ in more "
                "than letter case."
            )


def _require_distinct_images(annotations: Annotations) -> None:
    """Raise if two image IDs have one path, as happens when annotation files are concatenated."""
    first_ids: dict[str, int | str] = {}
    for record in annotations.records:
        first_id = first_ids.setdefault(record.path, record.image_id)
        if first_id != record.image_id:
            raise UserError(
                f"{annotations.source}: the images with ids {first_id!r} and {record.image_id!r} "
                f"are both {record.path}. Annotate that file under one id, or give the images "
                "distinct file names."
            )
