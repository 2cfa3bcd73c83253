"""Merges the files or directories that together form one split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsmile.datasets.formats.splits import select_split
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.splits import Purpose
from mmsmile.utils.errors import UserError, format_items


def merge_annotations(
    subsets: Sequence[Annotations], allow_shared_images: bool = False
) -> Annotations:
    """Merge annotations by class name.

    Image IDs and category IDs are kept if they do not conflict. Otherwise each image's path is its
    ID, and there are no category IDs.

    Args:
        subsets: At least one.
        allow_shared_images: Whether several subsets may each hold some of one image's boxes.

    Returns:
        One record per image, with the union of the classes.

    Raises:
        UserError: If an image occurs twice in one subset, or in two unless that is allowed.
    """
    if len(subsets) == 1:
        return subsets[0]
    source = " + ".join(subset.source for subset in subsets)
    records_by_path: dict[str, list[Record]] = {}
    excluded_files: dict[str, list[str]] = {}
    for subset in subsets:
        seen_paths = set() if allow_shared_images else set(records_by_path)
        for record in subset.records:
            if record.path in seen_paths:
                raise UserError(
                    f"{subset.source}: the image with id {record.image_id!r} is {record.path}, "
                    "which is already in the split. Annotate it once, or give the images distinct "
                    "file names."
                )
            seen_paths.add(record.path)
            records_by_path.setdefault(record.path, []).append(record)
        for reason, paths in subset.excluded_files.items():
            excluded_files.setdefault(reason, []).extend(paths)
    records = [merge_records(group) for group in records_by_path.values()]
    if len({str(record.image_id) for record in records}) < len(records):
        records = [replace(record, image_id=record.path) for record in records]
    classes = tuple(dict.fromkeys(name for subset in subsets for name in subset.classes))
    categories = {key: name for subset in subsets for key, name in subset.categories.items()}
    has_consistent_ids = all(
        subset.categories and subset.categories.items() <= categories.items() for subset in subsets
    )
    if not has_consistent_ids:
        categories = {}
    return Annotations(records, classes, source, subsets[0].metric, categories, excluded_files)


def read_split_files(
    directory: Path,
    paths: Sequence[Path],
    purpose: Purpose,
    read_file: Callable[[Path], Annotations],
) -> Annotations:
    """Read a directory's only dataset file, or merge those that are named after one split.

    Args:
        directory: The dataset, for messages.
        paths: Its files. At least one.
        purpose: Selects the split.
        read_file: Reads one file.

    Returns:
        The annotations.

    Raises:
        UserError: If the split is missing, or there are several files and none names a split.
    """
    split, paths = select_split(((path.stem, path) for path in paths), purpose, directory)
    if split is None and len(paths) > 1:
        raise UserError(f"{directory} holds several exports. Pass one: {format_items(paths)}.")
    annotations = merge_annotations([read_file(path) for path in paths])
    return replace(annotations, split=split or annotations.split)


def merge_records(records: Sequence[Record]) -> Record:
    """Concatenate the boxes of several records of the same image.

    Args:
        records: At least one.

    Returns:
        The first record's image with all the boxes.
    """
    arrays: dict[str, Any] = {
        key: np.concatenate([getattr(record, key) for record in records])
        for key in ("boxes", "difficult", "crowd", "areas")
    }
    names = tuple(name for record in records for name in record.names)
    return replace(records[0], names=names, **arrays)
