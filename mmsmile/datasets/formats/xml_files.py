"""Recognizes and writes the XML files of VOC, CVAT and Label Studio."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mmsmile.datasets.formats.sidecars import read_file_prefix
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import write_atomically

CVAT_ROOT_TAG = "annotations"
LABEL_STUDIO_ROOT_TAG = "View"
# XML 1.0 has no escape sequence for these.
ILLEGAL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def read_root_tag(path: Path) -> str | None:
    """Determine the kind of an XML file from its first bytes.

    Args:
        path: The file.

    Returns:
        The tag of its root element, or None if the file does not start as XML.
    """
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(["start"])
    with suppress(ElementTree.ParseError, ValueError, LookupError):
        parser.feed(read_file_prefix(path).lstrip())
        for event in parser.read_events():
            return getattr(event[-1], "tag", None)
    return None


def format_coordinate(value: float) -> str:
    """Format a pixel coordinate.

    Args:
        value: The coordinate.

    Returns:
        Text with up to 6 decimals. An integral value has no decimal point, since many readers
        parse coordinates as integers.
    """
    return np.format_float_positional(value, precision=6, trim="-")


def add_text_elements(parent: ElementTree.Element, values: Mapping[str, object]) -> None:
    """Append elements that hold only text.

    Args:
        parent: The element to append to.
        values: The content of each new element, by tag.
    """
    for tag, value in values.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def write_xml(path: Path, root: ElementTree.Element) -> None:
    """Write an indented UTF-8 XML file.

    Args:
        path: The file.
        root: The root element.

    Raises:
        UserError: If a class name or a file name has a character that XML cannot represent.
    """
    for node in root.iter():
        for text in filter(ILLEGAL_CHARACTER.search, [node.text or "", *node.attrib.values()]):
            raise UserError(f"Cannot write {path.name}: XML cannot represent the name {text!r}.")
    ElementTree.indent(root)
    with write_atomically(path) as temporary_path:
        ElementTree.ElementTree(root).write(temporary_path, encoding="utf-8")
