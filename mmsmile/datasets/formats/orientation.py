"""Applies EXIF orientations to annotations.

Most annotation tools show a photo upright, but some show its pixels as stored. `read_annotations`
converts such annotations, so that records, predictions and decoded images are all upright.
"""

from dataclasses import replace

import numpy as np

from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.exif_orientation import INVERSE_ORIENTATIONS, orient_boxes
from mmsmile.utils.image_files import TRANSPOSING_ORIENTATIONS, get_exif_orientation, read_header


def convert_to_upright(boxes: np.ndarray, record: Record) -> np.ndarray:
    """Convert boxes from the coordinates of the annotation file to those of the upright image.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        record: The image, as `orient_annotations` returned it.

    Returns:
        (N, 4) x1, y1, x2, y2 in pixels.
    """
    return orient_boxes(boxes, record.applied_orientation, record.width, record.height)


def convert_to_annotated(boxes: np.ndarray, record: Record) -> np.ndarray:
    """Convert boxes from the coordinates of the upright image to those of the annotation file.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        record: The image, as `orient_annotations` returned it.

    Returns:
        (N, 4) x1, y1, x2, y2 in pixels.
    """
    orientation = record.applied_orientation
    inverse = INVERSE_ORIENTATIONS.get(orientation, orientation)
    return orient_boxes(boxes, inverse, *_orient_size(record, orientation))


def orient_annotations(annotations: Annotations) -> Annotations:
    """Convert the records that were annotated on stored pixels to upright coordinates.

    The annotated size of a non-square image with a transposing orientation shows which pixels were
    annotated. The other rotated or flipped images follow those, and are upright if there are none.

    Args:
        annotations: A dataset in the coordinates of its annotation files.

    Returns:
        The dataset in upright coordinates, with `applied_orientation` set on converted records.

    Raises:
        UserError: If both conventions occur, so that the undetermined images are ambiguous.
    """
    orientations: dict[Record, int] = {}
    stored: list[Record] = []
    upright: list[Record] = []
    undetermined: list[Record] = []
    for record in annotations.records:
        header = read_header(record.path)
        orientation = 1 if header is None else get_exif_orientation(header)
        if header is None or orientation == 1:
            continue
        orientations[record] = orientation
        if orientation not in TRANSPOSING_ORIENTATIONS or record.width == record.height:
            if record.names:
                undetermined.append(record)
        elif header.size == (record.width, record.height):
            stored.append(record)
        elif header.size == (record.height, record.width) and record.names:
            upright.append(record)
    if not stored:
        return annotations
    if upright and undetermined:
        paths = format_items((record.path for record in undetermined), 5)
        raise UserError(
            f"{annotations.source}: {stored[0].path} was annotated as stored and "
            f"{upright[0].path} after its EXIF rotation, so the coordinates of these images are "
            f"ambiguous: {paths}. Remove the EXIF orientation of each that was annotated as "
            "stored, and rotate the pixels of the others."
        )
    converted = {
        record: _orient_record(record, orientations[record]) for record in (*stored, *undetermined)
    }
    return replace(
        annotations, records=[converted.get(record, record) for record in annotations.records]
    )


def _orient_size(record: Record, orientation: int) -> tuple[int, int]:
    size = record.width, record.height
    return size[::-1] if orientation in TRANSPOSING_ORIENTATIONS else size


def _orient_record(record: Record, orientation: int) -> Record:
    width, height = _orient_size(record, orientation)
    boxes = orient_boxes(record.boxes, orientation, width, height)
    return replace(record, width=width, height=height, boxes=boxes, applied_orientation=orientation)
