"""Combines separately annotated datasets, such as the rounds of a labeling project."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmsmile.datasets.formats.merging import merge_annotations, merge_records
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.hashing import digest_file

logger = logging.getLogger(__name__)


def combine_datasets(datasets: Sequence[Annotations]) -> Annotations:
    """Merge datasets by class name, with one record for an image that several of them hold.

    A class keeps the letter case of its first dataset. Images are identified by their content,
    since exports hold copies. For a shared image, a later dataset replaces the boxes of the
    classes that it has, so it can correct an earlier one or add classes to it.

    Args:
        datasets: At least one, the oldest first.

    Returns:
        The merged annotations. See `merge_annotations` for their IDs.

    Raises:
        UserError: If two datasets state different sizes for one image.
    """
    if len(datasets) == 1:
        return datasets[0]
    image_keys = _identify_images([record.path for item in datasets for record in item.records])
    class_names: list[str] = []
    subsets: list[Annotations] = []
    records: list[list[Record]] = []
    # The index of the dataset and of the record in which each image first occurs.
    positions: dict[str, tuple[int, int]] = {}
    for dataset_index, original in enumerate(datasets):
        dataset = original.match_class_name_case(class_names)
        class_names += dataset.classes
        subsets.append(dataset)
        records.append([])
        changed_paths = []
        for record in dataset.records:
            new_position = (dataset_index, len(records[-1]))
            first_index, record_index = positions.setdefault(image_keys[record.path], new_position)
            if first_index == dataset_index:
                records[-1].append(record)
                continue
            earlier = records[first_index][record_index]
            updated = _update_record(earlier, record, dataset)
            records[first_index][record_index] = updated
            if not _collect_boxes(earlier) <= _collect_boxes(updated):
                changed_paths.append(record.path)
        if changed_paths:
            logger.warning(
                "%s replaces an earlier dataset's boxes in %d images: %s.",
                dataset.source,
                len(changed_paths),
                format_items(changed_paths, 3),
            )
    merged = merge_annotations(
        [replace(subset, records=kept) for subset, kept in zip(subsets, records, strict=True)]
    )
    read_paths = set(map(os.path.realpath, image_keys))
    excluded_files = {
        reason: [path for path in dict.fromkeys(paths) if os.path.realpath(path) not in read_paths]
        for reason, paths in merged.excluded_files.items()
    }
    splits = {dataset.split for dataset in datasets}
    split = splits.pop() if len(splits) == 1 else None
    return replace(merged, excluded_files=excluded_files, split=split)


def _identify_images(paths: Sequence[str]) -> dict[str, str]:
    """Map each path to a key that copies share. Only files of equal size are hashed."""
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    size_counts = Counter(sizes.values())
    return {
        path: digest_file(Path(path))
        if path in sizes and size_counts[sizes[path]] > 1
        else os.path.realpath(path)
        for path in paths
    }


def _update_record(earlier: Record, later: Record, dataset: Annotations) -> Record:
    """Replace the boxes of `dataset.classes` in `earlier` with those of `later`."""
    if (earlier.width, earlier.height) != (later.width, later.height):
        raise UserError(
            f"{later.path} is {later.width}×{later.height} in {dataset.source}, but an earlier "
            f"dataset has the same image, {earlier.path}, as {earlier.width}×{earlier.height}."
        )
    kept_indices = [i for i, name in enumerate(earlier.names) if name not in dataset.classes]
    return merge_records([earlier.select_boxes(kept_indices), later])


def _collect_boxes(record: Record) -> set[tuple[object, ...]]:
    # Rounded, because a conversion between formats changes the last digits.
    boxes = record.boxes.round(2).tolist()
    return {(name, *box) for name, box in zip(record.names, boxes, strict=True)}
