"""The eight flips and 90-degree rotations of an image and its boxes."""

from typing import NamedTuple

import numpy as np


class Orientation(NamedTuple):
    """A symmetry of the square. The default is the identity.

    Attributes:
        flip_x: Whether to flip horizontally.
        flip_y: Whether to flip vertically.
        transpose: Whether to swap the axes, after the flips.
    """

    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        """Reorient an image.

        Args:
            image: (H, W, ...) values.

        Returns:
            A view of `image`, which may have negative strides.
        """
        flipped = image[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]
        return flipped.swapaxes(0, 1) if self.transpose else flipped

    def transform_boxes(self, boxes: np.ndarray, height: int, width: int) -> np.ndarray:
        """Reorient boxes with their image.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            height: The image height before the transform.
            width: The image width before the transform.

        Returns:
            (N, 4) new boxes.
        """
        boxes = boxes.copy()
        if self.flip_x:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if self.flip_y:
            boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
        return boxes[:, [1, 0, 3, 2]] if self.transpose else boxes


IDENTITY = Orientation()
HORIZONTAL_FLIP = Orientation(flip_x=True)
VERTICAL_FLIP = Orientation(flip_y=True)
HALF_TURN = Orientation(flip_x=True, flip_y=True)
QUARTER_TURN = Orientation(flip_x=True, transpose=True)
THREE_QUARTER_TURN = Orientation(flip_y=True, transpose=True)
DIAGONAL_FLIP = Orientation(transpose=True)
ANTIDIAGONAL_FLIP = Orientation(flip_x=True, flip_y=True, transpose=True)


def list_orientations(flip: bool, vertical_flip: bool, rotate: bool) -> list[Orientation]:
    """List all the combinations of the enabled transforms.

    Args:
        flip: Whether horizontal flips are enabled.
        vertical_flip: Whether vertical flips are enabled.
        rotate: Whether rotations by multiples of 90 degrees are enabled.

    Returns:
        The orientations. The identity is first, and each prefix is as diverse as possible.
    """
    if rotate and (flip or vertical_flip):
        first_half = [IDENTITY, DIAGONAL_FLIP, HALF_TURN, ANTIDIAGONAL_FLIP]
        return [*first_half, QUARTER_TURN, HORIZONTAL_FLIP, THREE_QUARTER_TURN, VERTICAL_FLIP]
    if rotate:
        return [IDENTITY, QUARTER_TURN, HALF_TURN, THREE_QUARTER_TURN]
    if flip and vertical_flip:
        return [IDENTITY, HORIZONTAL_FLIP, VERTICAL_FLIP, HALF_TURN]
    return [IDENTITY] + [HORIZONTAL_FLIP] * bool(flip) + [VERTICAL_FLIP] * bool(vertical_flip)
