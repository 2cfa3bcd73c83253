"""Writes Label Studio's tasks and labeling config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from mmsmile.datasets.formats.label_studio.image_urls import LOCAL_FILES_URL
from mmsmile.datasets.formats.xml_files import LABEL_STUDIO_ROOT_TAG, write_xml
from mmsmile.structures.annotations import Record
from mmsmile.utils.files import write_json

# The names in Label Studio's object detection template, so that the tasks suit such a project.
IMAGE_NAME = "image"
CONTROL_NAME = "label"


def write_tasks(
    path: Path,
    records: Sequence[Record],
    image_names: Sequence[str],
    scores: Sequence[np.ndarray] | None,
) -> None:
    """Write one task per image.

    Args:
        path: The JSON file.
        records: The images and their N boxes.
        image_names: The path of each image, relative to the document root of local file storage.
        scores: The (N,) scores of each record's boxes, to write `predictions`, or None to write
            `annotations`.
    """
    tasks = []
    for index, (record, image_name) in enumerate(zip(records, image_names, strict=True)):
        url = LOCAL_FILES_URL + quote(image_name, errors="surrogateescape")
        task: dict[str, Any] = {"id": index + 1, "data": {IMAGE_NAME: url}}
        box_indices = np.flatnonzero(~record.crowd).tolist()
        results = [_build_result(record, box_index) for box_index in box_indices]
        if scores is None:
            task["annotations"] = [{"result": results}]
        else:
            box_scores = scores[index][box_indices].tolist()
            for result, score in zip(results, box_scores, strict=True):
                result["score"] = score
            mean_score = float(np.mean(box_scores or [0]))
            task["predictions"] = [
                {"model_version": "mmsmile", "score": mean_score, "result": results}
            ]
        tasks.append(task)
    write_json(path, tasks)


def write_label_config(path: Path, classes: Sequence[str]) -> None:
    """Write the labeling interface that the results of `write_tasks` refer to.

    Args:
        path: The XML file.
        classes: The class names.
    """
    root = Element(LABEL_STUDIO_ROOT_TAG)
    SubElement(root, "Image", name=IMAGE_NAME, value=f"${IMAGE_NAME}", zoom="true")
    control = SubElement(root, "RectangleLabels", name=CONTROL_NAME, toName=IMAGE_NAME)
    for name in classes:
        SubElement(control, "Label", value=name)
    write_xml(path, root)


def _build_result(record: Record, box_index: int) -> dict[str, Any]:
    # Label Studio rejects percentages outside [0, 100].
    percentages = 100 * record.boxes[box_index] / np.tile([record.width, record.height], 2)
    x1, y1, x2, y2 = percentages.clip(0, 100).tolist()
    geometry = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
    return {
        "id": f"box{box_index}",
        "type": "rectanglelabels",
        "from_name": CONTROL_NAME,
        "to_name": IMAGE_NAME,
        "original_width": record.width,
        "original_height": record.height,
        "image_rotation": 0,
        "value": {**geometry, "rectanglelabels": [record.names[box_index]]},
    }
