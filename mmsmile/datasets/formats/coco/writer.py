"""Writes annotations as COCO JSON, which is also the format of shot and prediction files."""

from collections.abc import Mapping, Sequence
from os.path import abspath
from pathlib import Path
from typing import Any

import numpy as np

from mmsmile.datasets.formats.coco.parser import SHOT_FILE_VERSION
from mmsmile.structures.annotations import Annotations
from mmsmile.utils.files import write_json


def write_coco(
    path: Path,
    annotations: Annotations,
    provenance: Mapping[str, Any],
    scores: Sequence[np.ndarray] = (),
) -> None:
    """Write a COCO file that names its images by absolute path, so that it can be moved.

    `CocoFormat.write` writes a dataset that includes its images.

    Args:
        path: The JSON file.
        annotations: The dataset.
        provenance: How the file was made. It is stored under `info.mmsmile`.
        scores: The (N,) scores of each record's boxes, if they are detections.
    """
    file_names = [abspath(record.path) for record in annotations.records]
    info = {"mmsmile": {"format_version": SHOT_FILE_VERSION, **provenance}}
    write_json(path, {"info": info, **build_coco_content(annotations, file_names, scores)})


def build_coco_content(
    annotations: Annotations, file_names: Sequence[str], scores: Sequence[np.ndarray] = ()
) -> dict[str, Any]:
    """Convert annotations to the lists of a COCO file.

    Image IDs are kept if all are integers. Otherwise the images are numbered from 1.

    Args:
        annotations: The dataset.
        file_names: The `file_name` of each record.
        scores: The (N,) scores of each record's boxes, if they are detections.

    Returns:
        The `categories`, `images` and `annotations`, ready for JSON serialization.
    """
    category_ids = annotations.get_category_ids()
    has_integer_ids = all(isinstance(record.image_id, int) for record in annotations.records)
    images: list[dict[str, Any]] = []
    entries: list[dict[str, Any]] = []
    for image_index, record in enumerate(annotations.records):
        image_id = record.image_id if has_integer_ids else image_index + 1
        size = {"width": record.width, "height": record.height}
        images.append({"id": image_id, "file_name": file_names[image_index], **size})
        for box_index, (x1, y1, x2, y2) in enumerate(record.boxes.tolist()):
            entry = {
                # From 1, because pycocotools counts a match with ID 0 as a miss.
                "id": len(entries) + 1,
                "image_id": image_id,
                "category_id": category_ids[record.names[box_index]],
                "bbox": [x1, y1, round(x2 - x1, 8), round(y2 - y1, 8)],
                "area": float(record.areas[box_index]),
                "iscrowd": int(record.crowd[box_index]),
                "difficult": int(record.difficult[box_index]),
            }
            if scores:
                entry["score"] = float(scores[image_index][box_index])
            entries.append(entry)
    categories = [{"id": category_ids[name], "name": name} for name in annotations.classes]
    return {"categories": categories, "images": images, "annotations": entries}
