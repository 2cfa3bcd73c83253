"""Writes YOLO annotation files and `data.yaml`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from mmsmile.structures.annotations import Record
from mmsmile.structures.splits import Split
from mmsmile.utils.files import write_atomically


def write_yolo_rows(path: Path, record: Record, class_indices: Mapping[str, int]) -> None:
    """Write one image's boxes as a class index and the normalized center and size.

    Boxes are clipped to the image, because Ultralytics rejects values outside [0, 1]. YOLO has no
    flags, so crowds are omitted and difficult boxes become ordinary ones.

    Args:
        path: The text file.
        record: The image's size and boxes.
        class_indices: The index of each class name.
    """
    corners = (record.boxes / np.tile([record.width, record.height], 2)).clip(0, 1)
    centers = (corners[:, :2] + corners[:, 2:]) / 2
    sizes = corners[:, 2:] - corners[:, :2]
    boxes = np.hstack([centers, sizes])
    lines = []
    for name, box, is_crowd in zip(record.names, boxes, record.crowd, strict=True):
        if not is_crowd:
            coordinates = " ".join(f"{value:.8f}" for value in box)
            lines.append(f"{class_indices[name]} {coordinates}\n")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(lines), encoding="utf-8")


def write_data_yaml(
    path: Path, classes: Sequence[str], image_directories: Mapping[Split, str]
) -> None:
    """Write a `data.yaml`.

    Ultralytics requires `val` beside `train`, so a missing `val` repeats `test`, or else `train`.

    Args:
        path: The YAML file.
        classes: The class names, in index order.
        image_directories: The image directory of each split, relative to the file.
    """
    entries = {str(split): directory for split, directory in image_directories.items()}
    if "train" in entries:
        entries.setdefault("val", entries.get("test", entries["train"]))
    content = {**entries, "names": dict(enumerate(classes))}
    with write_atomically(path) as temporary_path:
        text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        temporary_path.write_text(text, encoding="utf-8")
