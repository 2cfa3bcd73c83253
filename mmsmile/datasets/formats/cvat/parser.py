"""Parses one CVAT XML file, of images or of video tracks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import isfile
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from mmsmile.datasets.formats.box_forms import enclose_rotated_boxes
from mmsmile.datasets.formats.image_lookup import build_image_locator, list_image_directories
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
from mmsmile.datasets.formats.splits import DEFAULT_SUBSET, select_split
from mmsmile.datasets.formats.xml_files import CVAT_ROOT_TAG
from mmsmile.structures.annotations import UNANNOTATED, Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import require_max_file_size
from mmsmile.utils.garbage_collection import disable_gc
from mmsmile.utils.image_files import find_images

# The element tree takes about ten times the file's size.
MAX_XML_BYTES = 1_000_000_000
CORNER_ATTRIBUTES = ("xtl", "ytl", "xbr", "ybr")
# The `<attribute>` names of the flags of a `Record`.
DIFFICULT_ATTRIBUTE = "difficult"
CROWD_ATTRIBUTE = "is_crowd"
LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")
# CVAT names a video's frames without a suffix, and exports them with one.
FRAME_SUFFIXES = (".PNG", ".png", ".jpg", ".JPG", ".jpeg")
FRAME_STEM = re.compile(r"frame_\d{6,}")


@disable_gc()
def read_cvat(path: Path, purpose: Purpose) -> Annotations:
    """Read a CVAT export.

    Args:
        path: The XML file.
        purpose: Selects among the subsets of a project export.

    Returns:
        One record per image, or per video frame on which a track is visible.

    Raises:
        UserError: If the file is invalid. The message names the image or the track.
    """
    try:
        require_max_file_size(path, MAX_XML_BYTES)
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    if root.tag != CVAT_ROOT_TAG:
        raise UserError(
            f"{path} is not a CVAT export: its root is <{root.tag}>, not <{CVAT_ROOT_TAG}>. "
            "For VOC annotations, pass their directory."
        )
    builder = AnnotationBuilder(path)
    images = root.findall("image")
    if root.find("track") is not None:
        _add_video_frames(builder, path, root)
    elif not images:
        raise UserError(f"{path} has no <image> and no <track>.")
    subsets = [image.get("subset", DEFAULT_SUBSET) for image in images]
    split, selected_subsets = select_split(((name, name) for name in set(subsets)), purpose, path)
    locators = {subset: _ImageLocator(path, subset) for subset in selected_subsets}
    for image, subset in zip(images, subsets, strict=True):
        if subset in locators:
            with _report_errors(path, f"image {image.get('name', image.get('id'))!r}"):
                image_path = locators[subset].locate_image(image.attrib["name"])
                size = resolve_image_size(image_path, image.get("width"), image.get("height"))
                shapes = [_parse_shape(node, node.get("label")) for node in image]
                builder.add_image(image_path, size, shapes)
    return builder.build(_read_declared_classes(root), split)


class _ImageLocator:
    """Locates the images of one subset, which a project export puts in `images/<subset>`."""

    def __init__(self, path: Path, subset: str) -> None:
        subset_directory = path.parent / "images" / Path(subset).name
        self.directories = [subset_directory, *list_image_directories(path)]
        self._locate_file = build_image_locator(self.directories)

    def locate_image(self, name: str) -> str:
        name = name.replace("\\", "/")
        candidates = (self._locate_file(name + suffix) for suffix in ("", *FRAME_SUFFIXES))
        return next(filter(isfile, candidates), None) or self._locate_file(name)


@contextmanager
def _report_errors(path: Path, location: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path}, {location}: the attribute {error} is missing.") from error
    except ValueError as error:
        raise UserError(f"{path}, {location}: {error}.") from error


def _read_declared_classes(root: Element) -> list[str]:
    names = [
        normalize_class_name(label.findtext("name", ""))
        for label in root.findall("meta/*/labels/label")
        if label.findtext("type") not in LABEL_TYPES_WITHOUT_AREA and not label.findtext("parent")
    ]
    return list(filter(None, names))


def _add_video_frames(builder: AnnotationBuilder, path: Path, root: Element) -> None:
    """Add the frames of "CVAT for video", whose tracks hold a shape for each frame."""
    original_size = root.find("meta//original_size")
    is_project = root.find("track[@task_id]") is not None and len(root.findall("meta//task")) > 1
    if original_size is None or is_project or root.find("image") is not None:
        raise UserError(
            f"{path} has tracks that are not those of a single video, so their frame numbers do "
            'not identify image files. Export it as "CVAT for images 1.1", with its images.'
        )
    shapes_by_frame: dict[int, list[Shape | UnsupportedShape]] = {}
    for track in root.findall("track"):
        with _report_errors(path, f"track {track.get('id')}"):
            for node in track:
                if node.tag != "attribute" and not _parse_flag(node.get("outside")):
                    frame_index = int(parse_number(node.attrib["frame"]))
                    shape = _parse_shape(node, track.get("label"))
                    shapes_by_frame.setdefault(frame_index, []).append(shape)
    locator = _ImageLocator(path, root.findall("track")[0].get("subset", DEFAULT_SUBSET))
    stated_size = original_size.findtext("width"), original_size.findtext("height")
    frame_paths = []
    for frame_index in sorted(shapes_by_frame):
        frame_path = locator.locate_image(f"frame_{frame_index:06d}")
        frame_paths.append(Path(frame_path))
        with _report_errors(path, f"frame {frame_index}"):
            size = resolve_image_size(frame_path, *stated_size)
        builder.add_image(frame_path, size, shapes_by_frame[frame_index])
    # People often annotate a part of a video, so a frame without a track is no negative.
    other_paths = set(find_images(frame_paths[0].parent, recursive=False) if frame_paths else ())
    for other_path in sorted(other_paths.difference(frame_paths)):
        if FRAME_STEM.fullmatch(other_path.stem):
            builder.exclude_image(str(other_path), UNANNOTATED)


def _parse_shape(node: Element, label: str | None) -> Shape | UnsupportedShape:
    box = _enclose_shape(node)
    if box is None:
        return UnsupportedShape(node.tag, marks_object=node.tag != "tag")
    attributes = {item.get("name"): item.text for item in node.findall("attribute")}
    group = node.get("group_id", "0")
    return Shape(
        parse_label(label),
        box,
        group if node.tag in ("polygon", "mask") and group != "0" else None,
        _parse_flag(attributes.get(DIFFICULT_ATTRIBUTE)),
        _parse_flag(attributes.get(CROWD_ATTRIBUTE)),
    )


def _parse_flag(text: str | None) -> bool:
    return (text or "").strip().lower() in ("1", "true")


def _enclose_shape(node: Element) -> Box | None:
    """Return the box that encloses a shape, or None if its type has no area."""

    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(node.attrib[name]) for name in names]

    angle = parse_number(node.get("rotation") or 0)
    if node.tag == "box":
        x1, y1, x2, y2 = parse_attributes(*CORNER_ATTRIBUTES)
        if x2 < x1 or y2 < y1:
            raise ValueError(f"{[x1, y1, x2, y2]} is not xtl, ytl, xbr, ybr")
        if angle:
            x1, y1, x2, y2 = enclose_rotated_boxes(np.array([[x1, y1, x2, y2]]), np.array([angle]))[
                0
            ]
        return x1, y1, x2, y2
    if node.tag == "polygon":
        return enclose_points(pair.split(",") for pair in node.attrib["points"].split(";") if pair)
    if node.tag == "ellipse":
        return enclose_ellipse(parse_attributes("cx", "cy"), parse_attributes("rx", "ry"), angle)
    if node.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return enclose_points([(left, top), (left + width, top + height)])
    if node.tag == "cuboid":
        corners = [corner + face for corner in ("tl", "bl", "tr", "br") for face in "12"]
        return enclose_points(parse_attributes(f"x{corner}", f"y{corner}") for corner in corners)
    return None
