"""Reads and writes saved detections: COCO result files and directories of VOC devkit files."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsmile.datasets.formats.coco.entries import (
    look_up_id,
    normalize_id,
    parse_bbox,
    parse_entries,
)
from mmsmile.datasets.formats.orientation import convert_to_annotated, convert_to_upright
from mmsmile.datasets.formats.prediction_file import PREDICTIONS_FILENAME, PredictionFile
from mmsmile.datasets.formats.voc.parser import FROM_VOC_CORNERS
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.detections import Detections
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, build_unknown_name_error, format_items
from mmsmile.utils.files import read_json, read_text, write_json

logger = logging.getLogger(__name__)

MIN_INVERTED_FOR_ERROR = 10
DEVKIT_PREFIX = re.compile(r"comp\d+.*?_det_[^_]+_")


def read_saved_detections(path: Path, annotations: Annotations) -> Detections | PredictionFile:
    """Read saved detections, with the model's metadata if the file has any.

    Args:
        path: A COCO result file, a directory of devkit files, or the output of `predict`.
        annotations: The dataset whose images and classes the detections refer to.

    Returns:
        A `PredictionFile` for the output of `predict`, else the detections on upright images.

    Raises:
        UserError: If a file is invalid. The message names the line or entry.
    """
    if (path / PREDICTIONS_FILENAME).is_file():
        path = path / PREDICTIONS_FILENAME
    if path.is_dir():
        detections = _read_devkit_directory(path, annotations)
    else:
        content = read_json(path)
        if isinstance(content, dict) and "annotations" in content:
            return PredictionFile(path, content)
        detections = _parse_coco_results(path, content, annotations)
    _check_inverted_boxes(path, detections)
    return _convert_boxes(detections, annotations, convert_to_upright)


def write_detections(path: Path, detections: Detections, annotations: Annotations) -> None:
    """Write a COCO result file whose entries also have a `category_name`.

    Args:
        path: The JSON file.
        detections: The detections on upright images.
        annotations: The dataset whose records and classes `detections` indexes.
    """
    category_ids = annotations.get_category_ids()
    boxes = _convert_boxes(detections, annotations, convert_to_annotated).boxes
    bbox_values = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    arrays = (detections.image_indices, detections.labels, bbox_values, detections.scores)
    columns = [array.tolist() for array in arrays]
    entries = [
        {
            "image_id": annotations.records[image_index].image_id,
            "category_id": category_ids[annotations.classes[label]],
            "category_name": annotations.classes[label],
            "bbox": bbox,
            "score": score,
        }
        for image_index, label, bbox, score in zip(*columns, strict=True)
    ]
    write_json(path, entries)


def _convert_boxes(
    detections: Detections,
    annotations: Annotations,
    convert: Callable[[np.ndarray, Record], np.ndarray],
) -> Detections:
    """Convert between upright coordinates and the annotation file's, which result files use."""
    boxes = detections.boxes.copy()
    for image_index, record in enumerate(annotations.records):
        if record.applied_orientation != 1:
            is_on_image = detections.image_indices == image_index
            boxes[is_on_image] = convert(boxes[is_on_image], record)
    return replace(detections, boxes=boxes)


def _index_images(annotations: Annotations) -> dict[str, int]:
    """Return the record indices by normalized image ID."""
    indices = {
        normalize_id(record.image_id): index for index, record in enumerate(annotations.records)
    }
    # Tools that require integer IDs write VOC's "000090" as 90 and "2009_001208" as 2009001208.
    indices_by_integer = {
        str(int(key)): index for key, index in indices.items() if re.fullmatch(r"\d+(_\d+)?", key)
    }
    return indices_by_integer | indices


def _parse_coco_results(path: Path, content: Any, annotations: Annotations) -> Detections:
    if not isinstance(content, list):
        raise UserError(f"{path} is not a COCO result file, which is a list of detections.")
    image_indices = _index_images(annotations)
    labels_by_name = {name: label for label, name in enumerate(annotations.classes)}
    labels_by_id = {key: labels_by_name[name] for key, name in annotations.categories.items()}
    image_table_name = f"the images of {annotations.source}"
    class_table_name = f"the classes of {annotations.source}"

    def parse_detection(entry: dict[str, Any]) -> tuple[float, ...]:
        if "category_name" in entry:
            name = normalize_class_name(entry["category_name"])
            label = look_up_id(labels_by_name, name, "category_name", class_table_name)
        elif labels_by_id:
            label = look_up_id(labels_by_id, entry["category_id"], "category_id", class_table_name)
        else:
            raise ValueError(f"{annotations.source} has no category ids, so add a 'category_name'")
        x, y, width, height = parse_bbox(entry["bbox"])
        image_index = look_up_id(image_indices, entry["image_id"], "image_id", image_table_name)
        return image_index, label, x, y, x + width, y + height, float(entry["score"])

    detections = Detections.from_array(parse_entries(path, "detections", content, parse_detection))
    invalid_index = _find_non_finite_detection(detections)
    if invalid_index is not None:
        entry = content[invalid_index]
        raise UserError(
            f"{path}, detections[{invalid_index}]: it needs a finite score and x, y, width, "
            f"height, not {entry['score']} and {entry['bbox']}."
        )
    return detections


def _read_devkit_directory(directory: Path, annotations: Annotations) -> Detections:
    classes = annotations.classes
    paths_by_class: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*.[tT][xX][tT]")):
        name = normalize_class_name(DEVKIT_PREFIX.sub("", path.stem, count=1))
        if name not in classes:
            raise build_unknown_name_error(f"class in the name of {path}", name, classes)
        if paths_by_class.setdefault(name, path) != path:
            raise UserError(f"{paths_by_class[name]} and {path} both hold the class {name!r}.")
    if not paths_by_class:
        raise UserError(f"{directory} holds no result file such as comp4_det_test_<class>.txt.")
    missing_classes = [name for name in classes if name not in paths_by_class]
    if missing_classes:
        logger.warning(
            "%s has no file for %s: nothing was detected.", directory, format_items(missing_classes)
        )
    image_indices = _index_images(annotations)
    tables = [
        _read_devkit_file(path, classes.index(name), image_indices, annotations.source)
        for name, path in paths_by_class.items()
    ]
    return Detections.from_array(np.vstack(tables))


def _read_devkit_file(
    path: Path, label: int, image_indices: dict[str, int], source: str
) -> np.ndarray:
    """Return one class's detections as the (M, 7) array that `Detections.from_array` takes."""
    image_table_name = f"the images of {source}"
    values = []
    line_numbers = []
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        # From the right, because an image ID may contain spaces.
        fields = line.strip().rsplit(maxsplit=5)
        if not fields:
            continue
        try:
            if len(fields) != 6:
                raise ValueError("expected: image score xmin ymin xmax ymax")
            image_index = look_up_id(image_indices, fields[0], "image", image_table_name)
            values.append((image_index, label, *map(float, fields[2:]), float(fields[1])))
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}.") from error
        line_numbers.append(line_number)
    table = np.array(values, dtype=np.float64).reshape(-1, 7)
    table[:, 2:6] += FROM_VOC_CORNERS
    invalid_index = _find_non_finite_detection(Detections.from_array(table))
    if invalid_index is not None:
        raise UserError(
            f"{path}, line {line_numbers[invalid_index]}: it needs a finite score and "
            "xmin ymin xmax ymax."
        )
    return table


def _find_non_finite_detection(detections: Detections) -> int | None:
    """Return the index of the first detection whose score or box is NaN or infinite."""
    is_finite = np.isfinite(detections.scores) & np.isfinite(detections.boxes).all(axis=1)
    return None if is_finite.all() else int(is_finite.argmin())


def _check_inverted_boxes(path: Path, detections: Detections) -> None:
    """Warn of a few inverted boxes, which clipping causes. Raise if the format inverts most."""
    inverted_count = int((detections.boxes[:, 2:] < detections.boxes[:, :2]).any(axis=1).sum())
    message = f"{inverted_count} of the {len(detections.boxes)} boxes in {path} are inverted"
    if inverted_count >= MIN_INVERTED_FOR_ERROR and 2 * inverted_count > len(detections.boxes):
        raise UserError(
            f"{message}. Devkit files hold xmin ymin xmax ymax, and COCO results hold "
            "x, y, width, height."
        )
    if inverted_count:
        logger.warning("%s. They count as false positives.", message)
