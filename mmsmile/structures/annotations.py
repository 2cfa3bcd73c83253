"""The in-memory form of a dataset's annotations, which every annotation format is read into.

N is the number of boxes in one image.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from os.path import basename
from typing import Self

import numpy as np

from mmsmile.structures.splits import Split
from mmsmile.utils.class_names import map_case_variants
from mmsmile.utils.errors import UserError, format_items, require_known_names

# A key of `Annotations.excluded_files`.
UNANNOTATED = "images with no annotation file"


@dataclass(frozen=True, eq=False, slots=True)
class Record:
    """One image and its boxes.

    Attributes:
        image_id: The image's ID, which is unique in its dataset.
        path: The image file. It need not exist, since scoring saved detections reads no pixels.
        width: The image width in pixels.
        height: The image height in pixels.
        boxes: (N, 4) x1, y1, x2, y2 in pixels. The image's top left corner is (0, 0).
        names: The N class names.
        difficult: (N,) VOC's flag. Such a box is trained on, but ignored in evaluation.
        crowd: (N,) COCO's flag for a region of many objects, which is never trained on.
        areas: (N,) the object areas in square pixels if the file states them, else the box areas.
        applied_orientation: The EXIF orientation by which the size and the boxes were converted
            from those in the annotation file. It is 1 unless the stored pixels were annotated.
    """

    image_id: int | str
    path: str
    width: int
    height: int
    boxes: np.ndarray
    names: tuple[str, ...]
    difficult: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    applied_orientation: int = 1

    @classmethod
    def from_boxes(
        cls,
        image_id: int | str,
        path: str,
        width: int,
        height: int,
        boxes: np.ndarray,
        names: Sequence[str],
    ) -> Self:
        """Build a record whose boxes are neither difficult nor crowds.

        Args:
            image_id: The image's ID.
            path: The image file.
            width: The image width in pixels.
            height: The image height in pixels.
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            names: The N class names.

        Returns:
            The record, with the box areas as `areas`.
        """
        flags = np.zeros(len(names), dtype=bool)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return cls(image_id, path, width, height, boxes, tuple(names), flags, flags, areas)

    def select_boxes(self, box_indices: Sequence[int]) -> Self:
        """Select a subset of the boxes.

        Args:
            box_indices: Indices into `boxes`, in output order.

        Returns:
            A record of the same image with only the selected boxes.
        """
        if list(box_indices) == list(range(len(self.names))):
            return self
        index_array = np.asarray(box_indices, dtype=np.intp)
        return replace(
            self,
            boxes=self.boxes.take(index_array, axis=0),
            names=tuple([self.names[index] for index in box_indices]),
            difficult=self.difficult[index_array],
            crowd=self.crowd[index_array],
            areas=self.areas[index_array],
        )

    def get_trainable_indices(self, classes: Collection[str]) -> list[int]:
        """Find the boxes to train on: all but crowds, duplicates and those without area.

        Args:
            classes: The names of the classes to include.

        Returns:
            Indices into `boxes`, in ascending order.
        """
        index_by_box: dict[tuple[object, ...], int] = {}
        instances = zip(self.names, self.boxes.tolist(), self.crowd.tolist(), strict=True)
        for index, (name, (x1, y1, x2, y2), is_crowd) in enumerate(instances):
            if is_crowd or name not in classes:
                continue
            # The size within the image. Calls to min and max would double the time on COCO.
            width = (x2 if x2 < self.width else self.width) - (x1 if x1 > 0 else 0)
            height = (y2 if y2 < self.height else self.height) - (y1 if y1 > 0 else 0)
            # An accidental click in a VOC tool is 1×1 pixel, since VOC's corners are inclusive.
            if width > 0 and height > 0 and (width > 1 or height > 1):
                index_by_box.setdefault((name, x1, y1, x2, y2), index)
        return list(index_by_box.values())


@dataclass(frozen=True, eq=False)
class Annotations:
    """The annotated images of a dataset or of one split.

    Attributes:
        records: One record per image.
        classes: The class names, including any that have no box.
        source: What was read, for messages and for a run's metadata.
        metric: The default evaluation metric of the annotation format.
        categories: Class names by category ID, as a string, if the format has IDs.
        excluded_files: The paths of the dataset's files that were not read, by exclusion reason.
        split: The split that was selected, or None if the source is not divided into splits.
    """

    records: Sequence[Record]
    classes: tuple[str, ...]
    source: str
    metric: str
    categories: Mapping[str, str] = field(default_factory=dict)
    excluded_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    split: Split | None = None

    def require_classes(self, names: Sequence[str]) -> None:
        """Check that the dataset has the requested classes.

        Args:
            names: The requested class names.

        Raises:
            UserError: If a name is not in `classes`.
        """
        require_known_names(f"class in {self.source}", names, self.classes)

    def match_class_name_case(self, names: Sequence[str]) -> Self:
        """Rename each class that differs from one of `names` only in letter case.

        Args:
            names: The class names in their expected letter case.

        Returns:
            The annotations with `records`, `classes` and `categories` renamed.
        """
        new_names = map_case_variants(self.classes, names)
        if not new_names:
            return self
        records = [
            replace(record, names=tuple(new_names.get(name, name) for name in record.names))
            for record in self.records
        ]
        classes = tuple(new_names.get(name, name) for name in self.classes)
        categories = {key: new_names.get(name, name) for key, name in self.categories.items()}
        return replace(self, records=records, classes=classes, categories=categories)

    def select_images(self, image_indices: Sequence[int]) -> Self:
        """Select a subset of the images.

        Args:
            image_indices: Indices into `records`, in output order.

        Returns:
            The selected records, with unchanged classes and category IDs.
        """
        records = [self.records[index] for index in image_indices]
        return replace(self, records=records)

    def compute_digest(self) -> str:
        """Hash the boxes and the image file names, independently of the dataset's directory.

        Returns:
            A hexadecimal SHA-256 digest.
        """
        hasher = sha256()
        for record in self.records:
            hasher.update(repr((basename(record.path), record.names)).encode())
            for array in (record.boxes, record.difficult, record.crowd):
                hasher.update(array.tobytes())
        return hasher.hexdigest()

    def get_category_ids(self) -> dict[str, int]:
        """Map each class name to an integer category ID.

        Returns:
            The annotation file's IDs if all are integers, else 1, 2, ... in class order.
        """
        if self.categories and all(key.isdecimal() for key in self.categories):
            return {name: int(key) for key, name in self.categories.items()}
        return {name: category_id for category_id, name in enumerate(self.classes, start=1)}


def concatenate_annotations(datasets: Sequence[Annotations]) -> Annotations:
    """Concatenate datasets of distinct images, such as VOC 2007 and 2012.

    Args:
        datasets: At least one dataset.

    Returns:
        All the records in order, with the union of the classes.

    Raises:
        UserError: If two images have the same ID.
    """
    if len(datasets) == 1:
        return datasets[0]
    records = [record for dataset in datasets for record in dataset.records]
    source = " + ".join(dataset.source for dataset in datasets)
    id_counts = Counter(record.image_id for record in records)
    duplicate_ids = [str(image_id) for image_id, count in id_counts.items() if count > 1]
    if duplicate_ids:
        raise UserError(
            f"{source}: these datasets share image IDs, so they cannot be joined: "
            f"{format_items(duplicate_ids, 3)}."
        )
    classes = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    return Annotations(records, classes, source, datasets[0].metric)


def find_invalid_box(boxes: np.ndarray) -> int | None:
    """Find the first box that is non-finite or inverted.

    Args:
        boxes: (N, 4) x1, y1, x2, y2.

    Returns:
        The index of that box, or None if all are valid.
    """
    is_valid = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    return None if is_valid.all() else int(is_valid.argmin())
