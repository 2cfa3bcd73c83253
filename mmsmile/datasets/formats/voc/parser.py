"""Parses one PASCAL VOC XML file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from mmsmile.datasets.formats.box_forms import enclose_rotated_boxes, parse_rotation
from mmsmile.structures.annotations import Record, find_invalid_box
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import MAX_SMALL_FILE_BYTES, require_max_file_size
from mmsmile.utils.image_files import read_upright_size

# VOC's corners are 1-based and inclusive. Adding this gives the coordinates of a `Record`.
FROM_VOC_CORNERS = np.array([-1.0, -1.0, 0.0, 0.0])
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
FLAG_VALUES = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _Object(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool
    rotation: float


def read_voc_xml(path: Path, image_id: str, locate_image: Callable[[str], Path]) -> Record:
    """Read one image's annotations.

    Args:
        path: The XML file.
        image_id: The ID of the record.
        locate_image: Returns the image file, given the file name that the XML states, or "".

    Returns:
        The record. Its size is read from the image if the XML states none.

    Raises:
        UserError: If the file is invalid. The message names it and the object.
    """
    try:
        require_max_file_size(path, MAX_SMALL_FILE_BYTES)
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not VOC's <annotation>")
        # Direct children only: a person's head and hands are nested, with separate boxes.
        nodes = root.findall("object")
        objects = [_parse_object(node, number) for number, node in enumerate(nodes, start=1)]
        if not objects and root.find("*/object") is not None:
            raise ValueError("each <object> must be a direct child of <annotation>")
        image_path = locate_image(PureWindowsPath(root.findtext("filename", "").strip()).name)
        width = _parse_side(root, "width")
        height = _parse_side(root, "height")
        if width <= 0 or height <= 0:
            width, height = read_upright_size(image_path)
    except (ElementTree.ParseError, OSError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    corners = np.array([item.corners for item in objects], dtype=np.float64).reshape(-1, 4)
    invalid_index = find_invalid_box(corners)
    if invalid_index is not None:
        raise UserError(
            f"{path}, object {invalid_index + 1}: {corners[invalid_index].tolist()} is not "
            "xmin, ymin, xmax, ymax."
        )
    boxes = corners if _has_zero_based_corners(root) else corners + FROM_VOC_CORNERS
    boxes = enclose_rotated_boxes(boxes, np.array([item.rotation for item in objects]))
    names = [item.name for item in objects]
    record = Record.from_boxes(image_id, str(image_path), width, height, boxes, names)
    return replace(record, difficult=np.array([item.difficult for item in objects], dtype=bool))


def _parse_side(root: ElementTree.Element, tag: str) -> int:
    """Return the stated width or height in pixels, or 0 if there is none."""
    return int(float(root.findtext(f"size/{tag}", "").strip() or 0))


def _has_zero_based_corners(root: ElementTree.Element) -> bool:
    """Return whether CVAT or Label Studio wrote the file: both write x and x + width."""
    source = root.find("source")
    source_fields = [] if source is None else [(node.tag, node.text) for node in source]
    is_cvat = source_fields == [(tag, "Unknown") for tag in ("database", "annotation", "image")]
    return is_cvat or root.findtext("owner/name") == "Label Studio"


def _parse_object(node: ElementTree.Element, number: int) -> _Object:
    name = normalize_class_name(node.findtext("name", ""))
    box = node.find("bndbox")
    if not name or box is None:
        raise ValueError(f"object {number} needs a <name> and a <bndbox>")
    texts = [box.findtext(corner, "") for corner in CORNER_TAGS]
    try:
        corners = [float(text) for text in texts]
    except ValueError:
        raise ValueError(
            f"object {number} needs numbers for xmin, ymin, xmax and ymax, not {texts}"
        ) from None
    difficult = node.findtext("difficult", "").strip().lower()
    if difficult not in FLAG_VALUES:
        raise ValueError(f"object {number} has <difficult> {difficult!r}, not 0 or 1")
    rotation = 0.0
    if node.find("attributes") is not None:
        rotation = parse_rotation(node.findtext("attributes/attribute[name='rotation']/value"))
    return _Object(name, corners, FLAG_VALUES[difficult], rotation)
