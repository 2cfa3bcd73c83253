"""Writes one LabelMe JSON file."""

from pathlib import Path

from mmsmile.structures.annotations import Record
from mmsmile.utils.files import write_json

# The release of LabelMe whose keys are written.
FORMAT_VERSION = "5.0.1"


def write_labelme_json(path: Path, record: Record, image_name: str) -> None:
    """Write one image's boxes as rectangles, without embedding the image.

    Args:
        path: The JSON file.
        record: The image's size and boxes. `difficult` and `crowd` become shape flags.
        image_name: The image file, relative to `path`.
    """
    shapes = []
    for index, name in enumerate(record.names):
        flags = {"difficult": record.difficult[index], "iscrowd": record.crowd[index]}
        shape = {
            "label": name,
            "points": record.boxes[index].reshape(2, 2).tolist(),
            "group_id": None,
            "shape_type": "rectangle",
            "flags": {key: True for key, is_set in flags.items() if is_set},
        }
        shapes.append(shape)
    content: dict[str, object] = {
        "version": FORMAT_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image_name,
        "imageData": None,
        "imageHeight": record.height,
        "imageWidth": record.width,
    }
    write_json(path, content, indent=2)
