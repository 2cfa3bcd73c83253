"""Writes the files of a PASCAL VOC directory."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mmsmile.datasets.formats.splits import DEFAULT_SUBSET
from mmsmile.datasets.formats.voc.parser import CORNER_TAGS, FROM_VOC_CORNERS
from mmsmile.datasets.formats.xml_files import add_text_elements, format_coordinate, write_xml
from mmsmile.structures.annotations import Record
from mmsmile.utils.files import write_atomically


def write_voc_xml(path: Path, record: Record, image_name: str) -> None:
    """Write one image's annotations.

    VOC has no crowd flag, so a crowd is written as difficult, which evaluation ignores too. Its
    corners are inclusive, so a side shorter than one pixel is extended to one.

    Args:
        path: The XML file.
        record: The image's size and boxes.
        image_name: The value of `<filename>`.
    """
    root = ElementTree.Element("annotation")
    add_text_elements(root, {"filename": image_name})
    size = {"width": record.width, "height": record.height, "depth": 3}
    add_text_elements(ElementTree.SubElement(root, "size"), size)
    corners = record.boxes - FROM_VOC_CORNERS
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2])
    is_ignored = record.difficult | record.crowd
    for name, box, is_difficult in zip(record.names, corners, is_ignored, strict=True):
        node = ElementTree.SubElement(root, "object")
        add_text_elements(node, {"name": name, "difficult": int(is_difficult)})
        texts = map(format_coordinate, box)
        box_node = ElementTree.SubElement(node, "bndbox")
        add_text_elements(box_node, dict(zip(CORNER_TAGS, texts, strict=True)))
    write_xml(path, root)


def write_voc_lists(directory: Path, keys: Sequence[str], classes: Sequence[str]) -> None:
    """Write the image set and the `labelmap.txt` of a dataset without splits, as CVAT does.

    Args:
        directory: The root of the dataset.
        keys: The stem of each XML file.
        classes: The class names.
    """
    lines_by_path = {directory / "ImageSets" / "Main" / f"{DEFAULT_SUBSET}.txt": keys}
    # A line is name:color:parts:actions, and "#" starts a comment. There is no escape sequence.
    if not any(":" in name or "\n" in name or name.startswith("#") for name in classes):
        lines_by_path[directory / "labelmap.txt"] = [f"{name}:::" for name in classes]
    for path, lines in lines_by_path.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
