"""Parses one COCO JSON file.

N is the number of annotations in the file.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mmsmile.datasets.formats.box_forms import (
    TOP_LEFT_AND_SIZE,
    enclose_rotated_boxes,
    parse_rotation,
    require_box_form,
    require_pixel_units,
)
from mmsmile.datasets.formats.coco.entries import look_up_id, normalize_id, parse_entries
from mmsmile.datasets.formats.image_lookup import build_image_locator, list_image_directories
from mmsmile.structures.annotations import UNANNOTATED, Annotations, Record, find_invalid_box
from mmsmile.utils.class_names import map_case_variants, normalize_class_name
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_typed_json
from mmsmile.utils.garbage_collection import disable_gc
from mmsmile.utils.image_files import read_upright_size

Id = int | float | str
Size = tuple[int, int]
Number = float | str
Flag = bool | int | float | str | None

SHOT_FILE_VERSION = 1
FLAG_VALUES = {None: False, 0: False, "0": False, 1: True, "1": True}


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[Number, Number, Number, Number]
    area: Number | None = None
    iscrowd: Flag = None
    difficult: Flag = None
    attributes: Any = None


class _Mask(msgspec.Struct):
    segmentation: Any = None


class _Masks(msgspec.Struct):
    annotations: list[_Mask]


class _File(msgspec.Struct):
    """The fields that are decoded. Masks, which are most of COCO's bytes, are skipped."""

    images: list[dict[str, Any]]
    annotations: list[_Annotation]
    categories: list[dict[str, Any]]
    info: Any = None


class _Image(NamedTuple):
    image_id: int | str
    file_name: str
    stated_size: Size | None


@disable_gc()
def read_coco(path: Path, image_directories: Sequence[Path] = ()) -> Annotations:
    """Read a COCO file. IDs only link its entries: their order and values have no meaning.

    Args:
        path: The JSON file.
        image_directories: Where to search for the images, in order of precedence. Defaults to
            `list_image_directories(path)`.

    Returns:
        One record per image, in the order of the file.

    Raises:
        UserError: If the file is invalid. The message names the entry.
    """
    content = read_typed_json(path, _File, "a COCO annotation file")
    info = content.info if isinstance(content.info, dict) else {}
    _require_supported_version(path, info)
    is_mmsmile_file = "mmsmile" in info
    is_label_studio = info.get("contributor") == "Label Studio"

    categories = _parse_categories(path, content.categories)
    images = parse_entries(path, "images", content.images, _parse_image)
    parse_column = partial(_parse_column, path, content.annotations)
    look_up_image = partial(look_up_id, _index_images(path, images), table_name="the images")
    look_up_category = partial(look_up_id, categories, table_name="the categories")
    image_indices = parse_column("image_id", look_up_image, np.intp)
    names = parse_column("category_id", look_up_category, object)

    locate_image = build_image_locator(
        image_directories or list_image_directories(path), is_mmsmile_file, is_label_studio
    )
    image_paths = [locate_image(image.file_name) for image in images]
    box_counts = np.bincount(image_indices, minlength=len(images)).tolist()

    def resolve_size(index: int) -> Size | None:
        stated_size = images[index].stated_size
        return _resolve_size(image_paths[index], stated_size, box_counts[index], is_label_studio)

    sizes = parse_entries(path, "images", range(len(images)), resolve_size)

    bbox_values, boxes, areas = _parse_boxes(path, content.annotations)
    rotations = _read_rotations(path, content.annotations)
    if not is_mmsmile_file:
        image_sizes = np.array([size or (0, 0) for size in sizes]).reshape(-1, 2)[image_indices]
        require_pixel_units(bbox_values, path)
        is_aligned = rotations == 0
        require_box_form(bbox_values[is_aligned], image_sizes[is_aligned], TOP_LEFT_AND_SIZE, path)

    # Sorted by image, each record's arrays are views of one slice.
    order = image_indices.argsort(kind="stable")
    boxes = enclose_rotated_boxes(boxes, rotations)[order]
    areas = areas[order]
    names = names[order]
    difficult = parse_column("difficult", _parse_flag, bool)[order]
    crowd = parse_column("iscrowd", _parse_flag, bool)[order]
    records = []
    unannotated_paths = []
    end = 0
    for image, image_path, size, count in zip(images, image_paths, sizes, box_counts, strict=True):
        box_slice = slice(end, end + count)
        end += count
        if size is None:
            unannotated_paths.append(image_path)
            continue
        record = Record(
            image_id=image.image_id,
            path=image_path,
            width=size[0],
            height=size[1],
            boxes=boxes[box_slice],
            names=tuple(names[box_slice].tolist()),
            difficult=difficult[box_slice],
            crowd=crowd[box_slice],
            areas=areas[box_slice],
        )
        records.append(record)

    # Roboflow adds an unused parent category, whose name may be "Fish" beside the class "fish".
    new_names = map_case_variants(categories.values(), set(names.tolist()))
    categories = {key: new_names.get(name, name) for key, name in categories.items()}
    classes = tuple(dict.fromkeys(categories.values()))
    excluded_files = {UNANNOTATED: unannotated_paths}
    return Annotations(records, classes, str(path), "coco", categories, excluded_files)


def _require_supported_version(path: Path, info: dict[str, Any]) -> None:
    provenance = info.get("mmsmile")
    if isinstance(provenance, dict) and provenance.get("format_version") != SHOT_FILE_VERSION:
        raise UserError(
            f"{path} is a shot file of format {provenance.get('format_version')!r}, and this "
            f"release reads format {SHOT_FILE_VERSION}. Upgrade mmsmile."
        )


def _parse_categories(path: Path, entries: list[dict[str, Any]]) -> dict[str, str]:
    """Return the class names by normalized category ID."""
    categories: dict[str, str] = {}
    for key, name in parse_entries(path, "categories", entries, _parse_category):
        if categories.setdefault(key, name) != name:
            raise UserError(f"{path}: category id {key} is both {categories[key]!r} and {name!r}.")
    return categories


def _parse_category(entry: dict[str, Any]) -> tuple[str, str]:
    name = "" if entry["name"] is None else normalize_class_name(entry["name"])
    if not name:
        raise ValueError("its name is empty")
    return normalize_id(entry["id"]), name


def _parse_image(entry: dict[str, Any]) -> _Image:
    image_id = entry["id"] if isinstance(entry["id"], int) else normalize_id(entry["id"])
    width, height = entry.get("width"), entry.get("height")
    size = None if width is None or height is None else (int(float(width)), int(float(height)))
    return _Image(image_id, entry["file_name"].replace("\\", "/"), size)


def _index_images(path: Path, images: Sequence[_Image]) -> dict[str, int]:
    """Return the indices into `images` by normalized image ID."""
    indices: dict[str, int] = {}
    for index, image in enumerate(images):
        if indices.setdefault(normalize_id(image.image_id), index) != index:
            raise UserError(f"{path}: two images have the id {image.image_id!r}.")
    return indices


def _parse_column(
    path: Path, entries: list[_Annotation], key: str, parse_value: Callable[..., Any], dtype: type
) -> np.ndarray:
    """Return the (N,) values of one field. Each distinct value is parsed once."""
    values = map(attrgetter(key), entries)
    parse_cached = cache(partial(parse_value, key=key))
    return np.array(parse_entries(path, "annotations", values, parse_cached), dtype=dtype)


def _parse_flag(value: Any, key: str) -> bool:
    if value not in FLAG_VALUES:
        raise ValueError(f"{key} is {value!r}, not 0 or 1")
    return FLAG_VALUES[value]


def _resolve_size(
    image_path: str, stated_size: Size | None, box_count: int, is_label_studio: bool
) -> Size | None:
    """Return the width and height that an image's boxes refer to.

    The result is None for an image with no size, no file and no boxes, which is how Label Studio
    exports an unannotated task.
    """
    if stated_size and min(stated_size) > 0:
        # Label Studio states the size as stored, but its boxes are on the upright image.
        is_rotated = (
            is_label_studio
            and isfile(image_path)
            and read_upright_size(Path(image_path)) == stated_size[::-1]
        )
        return stated_size[::-1] if is_rotated else stated_size
    if isfile(image_path):
        return read_upright_size(Path(image_path))
    if stated_size is None and box_count == 0:
        return None
    size_text = "×".join(map(str, stated_size)) if stated_size else "not stated"
    raise ValueError(f"its size is {size_text}, and {image_path} does not exist")


def _parse_boxes(
    path: Path, entries: list[_Annotation]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N, 4) `bbox` values, their (N, 4) corners and the (N,) areas."""
    values = parse_entries(path, "annotations", entries, _parse_bbox_and_area)
    table = np.fromiter(chain.from_iterable(values), np.float64).reshape(-1, 5)
    bbox_values = table[:, :4]
    areas = table[:, 4]
    boxes = np.hstack([bbox_values[:, :2], bbox_values[:, :2] + bbox_values[:, 2:]])
    invalid_index = find_invalid_box(boxes)
    if invalid_index is not None:
        bbox = list(entries[invalid_index].bbox)
        raise UserError(f"{path}, annotations[{invalid_index}]: {bbox} is not x, y, width, height.")
    is_valid_area = np.isfinite(areas) & (areas >= 0)
    if not is_valid_area.all():
        invalid_index = int(is_valid_area.argmin())
        raise UserError(
            f"{path}, annotations[{invalid_index}]: its area is {areas[invalid_index]}, but must "
            "be finite and non-negative."
        )
    return bbox_values, boxes, areas


def _parse_bbox_and_area(entry: _Annotation) -> tuple[float, ...]:
    x, y, width, height = map(float, entry.bbox)
    area = width * height if entry.area is None else float(entry.area)
    return x, y, width, height, area


def _read_rotations(path: Path, entries: list[_Annotation]) -> np.ndarray:
    """Return the (N,) angles in degrees by which CVAT's rectangles are rotated."""
    rotations = np.zeros(len(entries))
    for index, entry in enumerate(entries):
        if isinstance(entry.attributes, dict):
            rotations[index] = parse_rotation(entry.attributes.get("rotation"))
    if rotations.any():
        # The `bbox` of a mask or polygon already encloses the rotated shape.
        masks = read_typed_json(path, _Masks, "a COCO annotation file").annotations
        rotations[[bool(mask.segmentation) for mask in masks]] = 0
    return rotations
