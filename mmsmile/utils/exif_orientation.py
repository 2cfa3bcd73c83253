"""EXIF orientation transforms for images and boxes."""

import cv2
import numpy as np

from mmsmile.utils.image_files import TRANSPOSING_ORIENTATIONS

# Each orientation is a transposition (for `TRANSPOSING_ORIENTATIONS`), followed by these flips.
HORIZONTAL_FLIPS = (2, 3, 6, 7)
VERTICAL_FLIPS = (3, 4, 7, 8)
# Every other orientation is its own inverse.
INVERSE_ORIENTATIONS = {6: 8, 8: 6}


def orient_image(image: np.ndarray, orientation: int) -> np.ndarray:
    """Transform stored pixels into upright ones.

    Args:
        image: (H, W, C) stored pixels.
        orientation: The EXIF orientation, from 1 to 8.

    Returns:
        The upright image, which is (W, H, C) for a transposing orientation.
    """
    if orientation in TRANSPOSING_ORIENTATIONS:
        image = cv2.transpose(image)
    if orientation in HORIZONTAL_FLIPS:
        image = cv2.flip(image, 1)
    if orientation in VERTICAL_FLIPS:
        image = cv2.flip(image, 0)
    return image


def orient_boxes(boxes: np.ndarray, orientation: int, width: int, height: int) -> np.ndarray:
    """Apply the transform of `orient_image` to boxes.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        orientation: The EXIF orientation, from 1 to 8.
        width: The width of the transformed image.
        height: The height of the transformed image.

    Returns:
        A new (N, 4) array in the coordinates of the transformed image.
    """
    boxes = boxes[:, [1, 0, 3, 2] if orientation in TRANSPOSING_ORIENTATIONS else [0, 1, 2, 3]]
    if orientation in HORIZONTAL_FLIPS:
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    if orientation in VERTICAL_FLIPS:
        boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return boxes
