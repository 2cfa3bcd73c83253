"""Filters a dataset's annotations for training, and reports what is excluded."""

from collections import Counter
from dataclasses import dataclass, replace
from os.path import basename

from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.errors import UserError, format_items

# The maximum number of empty images per image with objects. More would dominate the batches.
MAX_EMPTY_IMAGE_RATIO = 0.5


@dataclass(frozen=True)
class FilterResult:
    """The result of `filter_annotations`.

    Attributes:
        valid_annotations: The training set. Its classes and images are sorted by name, so that it
            does not depend on the annotation format or on the order in the file.
        exclusions: One line per exclusion reason, with a count and examples.
    """

    valid_annotations: Annotations
    exclusions: list[str]

    def format_summary(self) -> str:
        """Format the box and image counts of each class, and the exclusions.

        Returns:
            Several lines of text, without a final newline.
        """
        records = self.valid_annotations.records
        box_counts = Counter(name for record in records for name in record.names)
        image_counts = Counter(name for record in records for name in set(record.names))
        empty_count = sum(not record.names for record in records)
        empty_note = f" ({empty_count} without objects)" if empty_count else ""
        name_width = max(map(len, ("class", *box_counts)))
        lines = [
            f"Found {len(records)} images{empty_note} with {box_counts.total()} boxes in "
            f"{self.valid_annotations.source}",
            f"  {'class':{name_width}}  boxes  images",
        ]
        for name in sorted(box_counts):
            lines.append(f"  {name:{name_width}}  {box_counts[name]:5}  {image_counts[name]:6}")
        lines += [f"Excluded: {exclusion}" for exclusion in self.exclusions]
        return "\n".join(lines)


def filter_annotations(annotations: Annotations) -> FilterResult:
    """Exclude untrainable boxes, classes without a box, and surplus empty images.

    Args:
        annotations: A dataset as `read_annotations` returns it.

    Returns:
        The annotations to train on, and the exclusions.

    Raises:
        UserError: If no box remains.
    """
    records: list[Record] = []
    # One image file name or class name per excluded item.
    names_by_reason: dict[str, list[str]] = {}
    for record in sorted(annotations.records, key=lambda item: (basename(item.path), item.path)):
        file_name = basename(record.path)
        valid_indices = record.get_trainable_indices(annotations.classes)
        for box_index in sorted(set(range(len(record.names))).difference(valid_indices)):
            reason = _get_exclusion_reason(record, box_index, valid_indices)
            names_by_reason.setdefault(reason, []).append(file_name)
        if valid_indices or not record.names:
            records.append(record.select_boxes(valid_indices))
        else:
            names_by_reason.setdefault("images with no valid box", []).append(file_name)
    classes = sorted({name for record in records for name in record.names})
    if not classes:
        raise UserError(f"{annotations.source} has no box to train on.")

    surplus_records = _find_surplus_empty_images(records)
    surplus_set = set(surplus_records)
    records = [record for record in records if record not in surplus_set]
    names_by_reason["empty images beyond one per two images with objects"] = [
        basename(record.path) for record in surplus_records
    ]
    names_by_reason["classes with no box"] = [
        name for name in annotations.classes if name not in classes
    ]
    for reason, paths in annotations.excluded_files.items():
        names_by_reason[reason] = list(map(basename, paths))
    exclusions = [
        f"{reason}: {len(names)} ({format_items(dict.fromkeys(names), 3)})"
        for reason, names in names_by_reason.items()
        if names
    ]
    valid_annotations = replace(annotations, records=records, classes=tuple(classes), categories={})
    return FilterResult(valid_annotations, exclusions)


def _find_surplus_empty_images(records: list[Record]) -> list[Record]:
    empty_records = [record for record in records if not record.names]
    max_count = max(1, int(MAX_EMPTY_IMAGE_RATIO * (len(records) - len(empty_records))))
    return empty_records[max_count:]


def _get_exclusion_reason(record: Record, box_index: int, valid_indices: list[int]) -> str:
    if record.crowd[box_index]:
        return "crowd boxes"
    if (record.boxes[valid_indices] == record.boxes[box_index]).all(axis=1).any():
        return "duplicate boxes"
    return "boxes with no area in their image"
