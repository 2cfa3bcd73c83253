"""Builds annotations from the shapes that annotation tools draw.

A shape with an area becomes its enclosing box. The others are reported, and not read.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.splits import Split
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.image_files import read_upright_size

logger = logging.getLogger(__name__)

# x1, y1, x2, y2 in pixels.
Box = tuple[float, float, float, float]
# A key of `Annotations.excluded_files`. Their objects would be learned as background.
ONLY_UNSUPPORTED_SHAPES = "images whose shapes cannot be converted to boxes"


class Shape(NamedTuple):
    """One shape with an area.

    Attributes:
        name: The class name.
        box: The enclosing box.
        group: Shapes with the same name and a group other than None are parts of one object.
        difficult: See `Record`.
        crowd: See `Record`.
    """

    name: str
    box: Box
    group: str | None = None
    difficult: bool = False
    crowd: bool = False


class UnsupportedShape(NamedTuple):
    """An annotation that has no box.

    Attributes:
        kind: Its type, for the warning.
        marks_object: False for an annotation of the whole image, such as a tag.
    """

    kind: str
    marks_object: bool = True


class AnnotationBuilder:
    """Collects the images of one dataset.

    Args:
        source: The annotation file or directory.
    """

    def __init__(self, source: Path) -> None:
        self._source = source
        self._records: dict[str, Record] = {}
        self._excluded_files: dict[str, list[str]] = {}
        self._unsupported_shapes: dict[str, list[str]] = {}

    def add_image(
        self, path: str, size: tuple[int, int], shapes: Sequence[Shape | UnsupportedShape]
    ) -> None:
        """Add an annotated image.

        Args:
            path: The image file.
            size: Its width and height in pixels.
            shapes: All its annotations.

        Raises:
            UserError: If the image was already added.
        """
        if path in self._records:
            raise UserError(
                f"{self._source} annotates {path} twice. Keep one entry, or give the images "
                "distinct file names."
            )
        unsupported = [shape for shape in shapes if isinstance(shape, UnsupportedShape)]
        for shape in unsupported:
            self._unsupported_shapes.setdefault(shape.kind, []).append(path)
        objects = _merge_groups([shape for shape in shapes if isinstance(shape, Shape)])
        if not objects and any(shape.marks_object for shape in unsupported):
            self.exclude_image(path, ONLY_UNSUPPORTED_SHAPES)
            return
        boxes = np.array([item.box for item in objects], dtype=np.float64).reshape(-1, 4)
        names = [item.name for item in objects]
        self._records[path] = replace(
            Record.from_boxes(Path(path).stem, path, *size, boxes, names),
            difficult=np.array([item.difficult for item in objects], dtype=bool),
            crowd=np.array([item.crowd for item in objects], dtype=bool),
        )

    def exclude_image(self, path: str, reason: str) -> None:
        """Record an image that is not read.

        Args:
            path: The image file.
            reason: A key of `Annotations.excluded_files`.
        """
        self._excluded_files.setdefault(reason, []).append(path)

    def build(
        self, declared_classes: Sequence[str] = (), split: Split | None = None
    ) -> Annotations:
        """Finish the dataset, and log the shapes that were not read.

        Args:
            declared_classes: The file's class list. Other classes follow it, sorted by name.
            split: The split that was selected.

        Returns:
            The annotations. An image's ID is its file stem or, if stems repeat, its path.
        """
        for kind, paths in self._unsupported_shapes.items():
            logger.warning(
                "%s: annotations of type %r cannot be converted to boxes and are not read: %d "
                "(in %s).",
                self._source,
                kind,
                len(paths),
                format_items(dict.fromkeys(paths), 3),
            )
        records = list(self._records.values())
        if len({record.image_id for record in records}) < len(records):
            records = [replace(record, image_id=record.path) for record in records]
        used_classes = sorted({name for record in records for name in record.names})
        classes = tuple(dict.fromkeys([*declared_classes, *used_classes]))
        source = str(self._source)
        return Annotations(records, classes, source, "coco", {}, self._excluded_files, split)


def parse_label(value: Any) -> str:
    """Parse a shape's class name.

    Args:
        value: The label in the file.

    Returns:
        The normalized name.

    Raises:
        ValueError: If the label is empty, or is neither text nor an integer.
    """
    name = normalize_class_name(value) if type(value) in (str, int) else ""
    if not name:
        raise ValueError(f"a shape needs a class name, not {value!r}")
    return name


def parse_number(value: Any) -> float:
    """Parse a coordinate or an angle.

    Args:
        value: A number, or its text.

    Returns:
        The number.

    Raises:
        ValueError: If `value` is not a finite number.
    """
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"expected a finite number, not {value!r}")
    return number


def resolve_image_size(path: str, width: Any, height: Any) -> tuple[int, int]:
    """Determine the size of the image that was annotated.

    Args:
        path: The image file. Its header is read if no size is stated.
        width: The stated width in pixels. None, "" and 0 mean that it is not stated.
        height: The stated height in pixels.

    Returns:
        The width and the height in pixels.

    Raises:
        ValueError: If no size is stated and the file is missing.
    """
    size = int(parse_number(width or 0)), int(parse_number(height or 0))
    if min(size) > 0:
        return size
    if not isfile(path):
        raise ValueError(f"its image size is not stated, and {path} does not exist")
    return read_upright_size(Path(path))


def enclose_points(points: Iterable[Sequence[Any]]) -> Box:
    """Compute the box that encloses points.

    Args:
        points: x, y pairs in pixels, in any order.

    Returns:
        The box, rounded to 6 decimals to remove floating-point error.

    Raises:
        ValueError: If there are fewer than two points, or one is not a pair of numbers.
    """
    pairs = list(points)
    if len(pairs) < 2 or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"expected at least two x, y points, not {format_items(pairs, 4)!r}")
    xs = [round(parse_number(pair[0]), 6) for pair in pairs]
    ys = [round(parse_number(pair[1]), 6) for pair in pairs]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_ellipse(center: Sequence[float], radii: Sequence[float], angle: float = 0) -> Box:
    """Compute the box that encloses an ellipse.

    Args:
        center: x, y in pixels.
        radii: The horizontal and the vertical radius in pixels, before the rotation.
        angle: The rotation about the center, in degrees.

    Returns:
        The box.
    """
    cosine = math.cos(math.radians(angle))
    sine = math.sin(math.radians(angle))
    half_width = math.hypot(radii[0] * cosine, radii[1] * sine)
    half_height = math.hypot(radii[0] * sine, radii[1] * cosine)
    x, y = center
    return enclose_points([(x - half_width, y - half_height), (x + half_width, y + half_height)])


def _merge_groups(shapes: Sequence[Shape]) -> list[Shape]:
    """Replace the parts of each object, such as an occluded one's polygons, with one shape."""
    objects: dict[object, Shape] = {}
    for index, shape in enumerate(shapes):
        key = index if shape.group is None else (shape.name, shape.group)
        first = objects.setdefault(key, shape)
        if first is not shape:
            corners = [first.box[:2], first.box[2:], shape.box[:2], shape.box[2:]]
            objects[key] = first._replace(box=enclose_points(corners))
    return list(objects.values())
