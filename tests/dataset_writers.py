"""Writes datasets as annotation tools do, independently of mmsmile's readers and writers."""

import json
from pathlib import PurePosixPath

from helpers import format_voc_object
from PIL import Image


def write_files(directory, files):
    """Write text, JSON for a dict, an image for a (width, height), or a 100×80 image for None."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, tuple):
            Image.new("RGB", content or (100, 80)).save(path)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_bytes(text.encode())
    return directory


def format_voc(objects, size=(100, 80), file_name="", extra="", origin=1):
    """Each object is (name, 0-based corners), and may have more XML as a third item."""
    object_xml = "".join(
        format_voc_object(name, (x1 + origin, y1 + origin, x2, y2), *extra_xml)
        for name, (x1, y1, x2, y2), *extra_xml in objects
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{file_name}</filename>{extra}{size_xml}{object_xml}</annotation>"


def format_yolo(objects, size, classes, row_format="box"):
    rows = []
    for track_id, (name, box) in enumerate(objects):
        x1, y1, x2, y2 = (value / side for value, side in zip(box, size * 2, strict=True))
        center_and_size = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        values = {
            "box": center_and_size,
            "pose": [*center_and_size, x1, y1, 2, 0, 0, 0],
            "segment": [x1, y1, x2, y1, x2, y2, (x1 + x2) / 2, y2, x1, (y1 + y2) / 2],
            "obb": [x2, y1, x2, y2, x1, y2, x1, y1],
        }[row_format.removesuffix("+track")]
        suffix = f" {track_id}" if row_format.endswith("+track") else ""
        coordinates = " ".join(f"{value:.6f}" for value in values)
        rows.append(f"{classes.index(name)} {coordinates}{suffix}\n")
    return "".join(rows)


def format_coco(images, classes):
    """`images` maps a file name to its size and its objects."""
    category_ids = {name: 3 * index for index, name in enumerate(reversed(classes))}
    content = {"images": [], "annotations": []}
    for image_id, (file_name, ((width, height), objects)) in enumerate(images.items()):
        image = {"id": image_id, "file_name": file_name, "width": width, "height": height}
        content["images"].append(image)
        for name, (x1, y1, x2, y2) in objects:
            ids = {"image_id": image_id, "category_id": category_ids[name]}
            content["annotations"].append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    return content | {"categories": categories}


def strip_suffix(file_name):
    return str(PurePosixPath(file_name).with_suffix(""))
