"""Parses one Label Studio export."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmsmile.datasets.formats.coco.entries import parse_entries
from mmsmile.datasets.formats.label_studio.image_urls import ImageLocator, find_image_url
from mmsmile.datasets.formats.shapes import (
    AnnotationBuilder,
    Box,
    Shape,
    UnsupportedShape,
    enclose_ellipse,
    enclose_points,
    parse_label,
    parse_number,
    resolve_image_size,
)
from mmsmile.structures.annotations import Annotations
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import read_typed_json
from mmsmile.utils.garbage_collection import disable_gc

logger = logging.getLogger(__name__)

# A result's `value`, with its `original_width` and `original_height`, as JSON-MIN stores it.
Region = dict[str, Any]

# A key of `Annotations.excluded_files`.
NOT_SUBMITTED = "images with no submitted annotation"
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
SIZE_KEYS = ("original_width", "original_height")
GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")


class _Version(NamedTuple):
    """One annotation or prediction of a task. The one with the highest `priority` is read."""

    priority: tuple[bool, str]
    regions: list[Region]


class _Task(NamedTuple):
    url: str
    annotations: list[_Version]
    predictions: list[_Version]
    is_cancelled: bool = False


@disable_gc()
def read_label_studio(path: Path) -> Annotations:
    """Read the submitted annotations of a JSON or JSON-MIN export.

    Of several annotations of one image, the one marked as ground truth is read, or else the
    latest. Predictions are read only if no task of the file has an annotation.

    Args:
        path: The JSON file.

    Returns:
        One record per annotated image, with the classes sorted by name.

    Raises:
        UserError: If the file is invalid. The message names the task by its index.
    """
    tasks = _read_tasks(path)
    reads_predictions = not any(task.annotations or task.is_cancelled for task in tasks)
    versions_by_url: dict[str, list[_Version]] = {}
    for task in tasks:
        versions = task.predictions if reads_predictions else task.annotations
        versions_by_url.setdefault(task.url, []).extend(versions)
    if not any(versions_by_url.values()):
        raise UserError(f"{path} has no submitted annotation in any of its {len(tasks)} tasks.")
    if reads_predictions:
        logger.warning("%s has no annotations, so its unreviewed predictions are read.", path)
    repeated_urls = [url for url, versions in versions_by_url.items() if len(versions) > 1]
    if repeated_urls:
        logger.warning(
            "%s: %d images have several annotations, of which the one marked as ground truth, or "
            "else the latest, is read: %s.",
            path,
            len(repeated_urls),
            format_items(repeated_urls, 3),
        )
    builder = AnnotationBuilder(path)
    locator = ImageLocator(path)

    def add_task(task: _Task) -> None:
        if task.url not in versions_by_url:
            return
        versions = versions_by_url.pop(task.url)
        image_path = locator.locate_image(task.url)
        if not versions:
            builder.exclude_image(image_path, NOT_SUBMITTED)
            return
        regions = max(reversed(versions), key=lambda version: version.priority).regions
        size = _resolve_size(image_path, regions)
        builder.add_image(image_path, size, _parse_regions(regions, size))

    parse_entries(path, "tasks", tasks, add_task)
    return builder.build()


def has_annotations(path: Path) -> bool:
    """Determine whether a file has more than pre-annotations.

    Args:
        path: A JSON or JSON-MIN file.

    Returns:
        Whether any task has a submitted annotation.
    """
    return any(task.annotations for task in _read_tasks(path))


def _read_tasks(path: Path) -> list[_Task]:
    entries = read_typed_json(path, list[dict[str, Any]], "a list of Label Studio tasks")
    return parse_entries(path, "tasks", entries, _parse_task)


def _parse_task(entry: dict[str, Any]) -> _Task:
    if not isinstance(entry.get("data"), dict):
        return _parse_minimal_row(entry)
    # Releases before 1.0 wrote `completions`.
    annotations = entry.get("annotations") or entry.get("completions") or []
    submitted = [
        item for item in annotations if not (item.get("was_cancelled") or item.get("skipped"))
    ]
    # An export lists only the IDs of a task's predictions, unless it is asked to expand them.
    predictions = [item for item in entry.get("predictions") or [] if isinstance(item, dict)]
    return _Task(
        find_image_url(entry["data"]),
        list(map(_parse_version, submitted)),
        list(map(_parse_version, predictions)),
        is_cancelled=bool(annotations) and not submitted,
    )


def _parse_version(entry: dict[str, Any]) -> _Version:
    regions = [
        {
            **result.get("value", {}),
            **{key: result[key] for key in ("type", *SIZE_KEYS) if key in result},
        }
        for result in entry["result"] or []
    ]
    return _Version(_get_priority(entry), regions)


def _parse_minimal_row(row: dict[str, Any]) -> _Task:
    """Parse JSON-MIN, which has one row per annotation, and a list of regions per control."""
    regions = [
        item
        for value in row.values()
        if isinstance(value, list)
        for item in value
        if isinstance(item, dict) and any(key in item for key in (*SIZE_KEYS, *LABEL_KEYS))
    ]
    is_annotated = regions or row.get("annotation_id") is not None
    versions = [_Version(_get_priority(row), regions)] if is_annotated else []
    return _Task(find_image_url(row), versions, [])


def _get_priority(entry: dict[str, Any]) -> tuple[bool, str]:
    timestamp = entry.get("updated_at") or entry.get("created_at") or ""
    return bool(entry.get("ground_truth")), str(timestamp)


def _resolve_size(image_path: str, regions: Sequence[Region]) -> tuple[int, int]:
    for region in regions:
        width, height = (parse_number(region.get(key) or 0) for key in SIZE_KEYS)
        # The editor states 1×1 if a task is submitted before its image has loaded.
        if width > 1 or height > 1:
            return resolve_image_size(image_path, width, height)
    return resolve_image_size(image_path, None, None)


def _parse_regions(
    regions: Sequence[Region], size: tuple[int, int]
) -> list[Shape | UnsupportedShape]:
    # A separate label, choice or text of a shape is a further region with the shape's geometry.
    labeled_geometries = {_get_geometry(region) for region in regions if _get_labels(region)}
    shapes: list[Shape | UnsupportedShape] = []
    for region in regions:
        labels = _get_labels(region)
        box = _enclose_region(region, size)
        if box is None:
            label_keys = [key for key in region if key.endswith("labels")]
            kind = str(region.get("type") or next(iter(label_keys), "region"))
            marks_object = kind != "relation" and bool(
                label_keys or "x" in region or "rle" in region
            )
            shapes.append(UnsupportedShape(kind, marks_object))
        elif labels:
            shapes += [Shape(parse_label(label), box) for label in labels]
        elif _get_geometry(region) not in labeled_geometries:
            shapes.append(UnsupportedShape("shape without a label"))
    return shapes


def _get_labels(region: Region) -> list[Any]:
    labels: Any = next((region[key] for key in LABEL_KEYS if region.get(key)), [])
    return labels if isinstance(labels, list) else [labels]


def _get_geometry(region: Region) -> str:
    return repr([region.get(key) for key in GEOMETRY_KEYS])


def _enclose_region(region: Region, size: tuple[int, int]) -> Box | None:
    """Return the enclosing box in pixels, or None for a keypoint, a brush mask or a choice."""

    def convert_to_pixels(x: Any, y: Any) -> tuple[float, float]:
        return parse_number(x) * size[0] / 100, parse_number(y) * size[1] / 100

    if "points" in region:
        return enclose_points(convert_to_pixels(*point) for point in region["points"])
    is_rectangle = "height" in region or "rectanglelabels" in region
    if not is_rectangle and "radiusX" not in region:
        return None
    x, y = convert_to_pixels(region["x"], region["y"])
    angle = parse_number(region.get("rotation") or 0)
    if not is_rectangle:
        radii = convert_to_pixels(region["radiusX"], region["radiusY"])
        return enclose_ellipse((x, y), radii, angle)
    # The rotation is clockwise about (x, y). A flipped rectangle has a negative width or height.
    width, height = convert_to_pixels(region["width"], region["height"])
    cosine = math.cos(math.radians(angle))
    sine = math.sin(math.radians(angle))
    return enclose_points(
        (x + right * cosine - down * sine, y + right * sine + down * cosine)
        for right in (0, width)
        for down in (0, height)
    )
