"""Parses one LabelMe JSON file."""

import math
from collections.abc import Sequence
from os.path import isfile, normpath
from pathlib import Path
from typing import Any

import msgspec

from mmsmile.datasets.formats.coco.entries import parse_entries
from mmsmile.datasets.formats.image_lookup import build_image_locator, list_image_directories
from mmsmile.datasets.formats.shapes import (
    AnnotationBuilder,
    Shape,
    UnsupportedShape,
    enclose_ellipse,
    enclose_points,
    parse_label,
    resolve_image_size,
)
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import read_typed_json, require_max_file_size

# A file may embed its image.
MAX_JSON_BYTES = 500_000_000
# X-AnyLabeling's "rotation", "quadrilateral" and "cuboid" store their corners, like the others.
TYPES_WITH_CORNERS = (
    *("rectangle", "polygon", "oriented_rectangle", "mask"),
    *("rotation", "quadrilateral", "cuboid"),
)
# LabelMe's converters reserve these labels for regions that are no objects.
RESERVED_LABELS = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    label: Any
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    difficult: bool | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: Any = None
    image_height: Any = None


def add_labelme_file(builder: AnnotationBuilder, path: Path, siblings: Sequence[Path]) -> Path:
    """Read one image's annotations.

    Args:
        builder: Receives the image.
        path: The JSON file.
        siblings: The images beside the file that have its stem.

    Returns:
        The image file.

    Raises:
        UserError: If the file is invalid. The message names it and the shape.
    """
    require_max_file_size(path, MAX_JSON_BYTES)
    content = read_typed_json(path, _File, "a LabelMe file")
    shapes = parse_entries(path, "shapes", content.shapes, _parse_shape)
    try:
        image_path = _locate_image(path, (content.image_path or "").replace("\\", "/"), siblings)
        size = resolve_image_size(image_path, content.image_width, content.image_height)
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    builder.add_image(image_path, size, shapes)
    return Path(image_path)


def _locate_image(path: Path, stated_path: str, siblings: Sequence[Path]) -> str:
    """Locate an image by its stem first, since `imagePath` is stale after a file is renamed."""
    if len(siblings) > 1:
        suffix = Path(stated_path).suffix.lower()
        matches = [image for image in siblings if image.suffix.lower() == suffix]
        if len(matches) != 1:
            raise ValueError(f"its imagePath must name one of {format_items(siblings)}")
        return str(matches[0])
    if siblings:
        return str(siblings[0])
    if not stated_path or "\0" in stated_path:
        raise ValueError(f"its imagePath is {stated_path!r}, and no image has its stem")
    image_path = build_image_locator(list_image_directories(path))(stated_path)
    return normpath(image_path) if isfile(normpath(image_path)) else image_path


def _parse_shape(shape: _Shape) -> Shape | UnsupportedShape:
    # Early releases had only polygons, and wrote no type.
    shape_type = shape.shape_type or "polygon"
    if shape.label in RESERVED_LABELS:
        return UnsupportedShape(shape.label, marks_object=False)
    if shape_type == "circle":
        if len(shape.points) != 2:
            raise ValueError(f"a circle needs its center and one point, not {shape.points}")
        radius = math.dist(*shape.points)
        box = enclose_ellipse(shape.points[0], (radius, radius))
    elif shape_type in TYPES_WITH_CORNERS:
        box = enclose_points(shape.points)
    else:
        return UnsupportedShape(shape_type)
    if shape_type == "mask":
        # Its points are its first and last pixel.
        box = (box[0], box[1], box[2] + 1, box[3] + 1)
    is_grouped = shape_type in ("polygon", "mask") and shape.group_id is not None
    flags = shape.flags or {}
    return Shape(
        parse_label(shape.label),
        box,
        str(shape.group_id) if is_grouped else None,
        bool(shape.difficult or flags.get("difficult")),
        bool(flags.get("iscrowd")),
    )
