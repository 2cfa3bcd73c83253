"""Writes a "CVAT for images 1.1" XML file."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from mmsmile.datasets.formats.cvat.parser import (
    CORNER_ATTRIBUTES,
    CROWD_ATTRIBUTE,
    DIFFICULT_ATTRIBUTE,
)
from mmsmile.datasets.formats.xml_files import (
    CVAT_ROOT_TAG,
    add_text_elements,
    format_coordinate,
    write_xml,
)
from mmsmile.structures.annotations import Annotations, Record


def write_cvat_xml(
    path: Path, annotations: Annotations, image_names: Sequence[str], box_source: str
) -> None:
    """Write a dataset's boxes. A flag that any box has becomes a checkbox attribute.

    Args:
        path: The XML file.
        annotations: The dataset.
        image_names: The file name of each record, by which CVAT matches it to a task's frame.
        box_source: The `source` of each box: "manual" or "auto".
    """
    records = annotations.records
    flag_names = [
        flag_name
        for flag_name in (DIFFICULT_ATTRIBUTE, CROWD_ATTRIBUTE)
        if any(any(_get_flags(record, flag_name)) for record in records)
    ]
    root = Element(CVAT_ROOT_TAG)
    add_text_elements(root, {"version": "1.1"})
    task = SubElement(SubElement(root, "meta"), "task")
    add_text_elements(task, {"size": len(records), "mode": "annotation"})
    labels = SubElement(task, "labels")
    for name in annotations.classes:
        _add_label(labels, name, flag_names)
    for index, (record, image_name) in enumerate(zip(records, image_names, strict=True)):
        size = {"width": str(record.width), "height": str(record.height)}
        image = SubElement(root, "image", {"id": str(index), "name": image_name, **size})
        for box_index, name in enumerate(record.names):
            texts = map(format_coordinate, record.boxes[box_index])
            corners = dict(zip(CORNER_ATTRIBUTES, texts, strict=True))
            attributes = {"label": name, "source": box_source, "occluded": "0", **corners}
            box = SubElement(image, "box", attributes, z_order="0")
            for flag_name in flag_names:
                is_set = _get_flags(record, flag_name)[box_index]
                SubElement(box, "attribute", name=flag_name).text = "true" if is_set else "false"
    write_xml(path, root)


def _get_flags(record: Record, flag_name: str) -> list[bool]:
    return (record.difficult if flag_name == DIFFICULT_ATTRIBUTE else record.crowd).tolist()


def _add_label(labels: Element, name: str, flag_names: Sequence[str]) -> None:
    label = SubElement(labels, "label")
    add_text_elements(label, {"name": name, "type": "any"})
    attributes = SubElement(label, "attributes")
    checkbox = {"mutable": False, "input_type": "checkbox", "default_value": "false"}
    for flag_name in flag_names:
        values = {"name": flag_name, **checkbox, "values": "false"}
        add_text_elements(SubElement(attributes, "attribute"), values)
