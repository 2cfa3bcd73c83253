"""Detects boxes in another form than their file format specifies, and encloses rotated boxes.

N is the number of boxes.
"""

import math
from typing import Any

import numpy as np

from mmsmile.utils.errors import UserError

CORNERS = "corners (x1, y1, x2, y2)"
TOP_LEFT_AND_SIZE = "the top left corner and the size (x, y, width, height)"
CENTER_AND_SIZE = "the center and the size (cx, cy, width, height)"

# Few boxes fit as corners by chance, but most fit in the other forms: those need more evidence.
MIN_BOX_COUNTS = {CORNERS: 1, TOP_LEFT_AND_SIZE: 20, CENTER_AND_SIZE: 20}
# Distances outside the image, as fractions of its side.
ROUNDING_OVERHANG = 0.01
LARGE_OVERHANG = 0.05
# Fractions of the boxes.
MIN_OVERHANGING_FRACTION = 0.1
MIN_FITTING_FRACTION = 0.95


def require_pixel_units(values: np.ndarray, source: object) -> None:
    """Check that a dataset's boxes are in pixels.

    Args:
        values: (N, 4) as in the file.
        source: The dataset, for the error message.

    Raises:
        UserError: If the values are normalized coordinates.
    """
    if values.size and values.max() <= 1 + LARGE_OVERHANG and (values % 1).any():
        raise UserError(
            f"{source}: the boxes look normalized: none has a value above 1, as in "
            f"{values[0].tolist()}. Multiply them by each image's width and height."
        )


def require_box_form(
    values: np.ndarray, image_sizes: np.ndarray, expected_form: str, source: object
) -> None:
    """Check that a dataset's boxes are in the form that their file format specifies.

    Args:
        values: (N, 4) as in the file.
        image_sizes: (N, 2) or (2,) widths and heights, in the unit of `values`.
        expected_form: `CORNERS`, `TOP_LEFT_AND_SIZE` or `CENTER_AND_SIZE`.
        source: The dataset, for the error message.

    Raises:
        UserError: If many boxes extend beyond their images, and nearly all fit in another form.
    """
    normalized = values / np.tile(image_sizes, 2)
    is_overhanging = (
        _measure_overhang(_convert_to_corners(normalized, expected_form)) > LARGE_OVERHANG
    )
    if is_overhanging.sum() < max(1, MIN_OVERHANGING_FRACTION * len(values)):
        return
    for form, min_box_count in MIN_BOX_COUNTS.items():
        corners = _convert_to_corners(normalized, form)
        has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        fits = has_area & (_measure_overhang(corners) <= ROUNDING_OVERHANG)
        if len(values) >= min_box_count and fits.mean() >= MIN_FITTING_FRACTION:
            raise UserError(
                f"{source}: the boxes look like {form}, but the format specifies {expected_form}. "
                f"In that form, {is_overhanging.sum()} of {len(values)} extend beyond their image, "
                f"such as {values[is_overhanging.argmax()].tolist()}. Convert the boxes or, if "
                "their form is correct, clip them to their images."
            )


def parse_rotation(value: Any) -> float:
    """Parse CVAT's `rotation` attribute.

    Args:
        value: The attribute's value. A user-defined attribute of that name may be anything.

    Returns:
        The angle in degrees, or 0 if `value` is not a finite number.
    """
    try:
        angle = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return angle if math.isfinite(angle) and not isinstance(value, bool) else 0.0


def enclose_rotated_boxes(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Compute the axis-aligned boxes that enclose boxes rotated about their centers.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 before the rotation.
        angles: (N,) in degrees.

    Returns:
        (N, 4) x1, y1, x2, y2. A box with an angle of 0 is bitwise unchanged.
    """
    if not angles.any():
        return boxes
    radians = np.deg2rad(angles)[:, None]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sizes = (boxes[:, 2:] - boxes[:, :2]) / 2
    extents = half_sizes * np.abs(np.cos(radians)) + half_sizes[:, ::-1] * np.abs(np.sin(radians))
    enclosing = np.hstack([centers - extents, centers + extents]).round(6)
    return np.where(radians == 0, boxes, enclosing)


def _convert_to_corners(values: np.ndarray, form: str) -> np.ndarray:
    if form == CORNERS:
        return values
    top_left = values[:, :2] - (values[:, 2:] / 2 if form == CENTER_AND_SIZE else 0)
    return np.hstack([top_left, top_left + values[:, 2:]])


def _measure_overhang(corners: np.ndarray) -> np.ndarray:
    """Return how far each of (N, 4) normalized boxes extends beyond its image."""
    return np.maximum(-corners[:, :2], corners[:, 2:] - 1).max(axis=1)
