"""Image resizing in torch, so that an exported model and `predict` get identical pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

STRIP_HEIGHT = 512


def resize_to_fit(image: Tensor, image_size: Sequence[int]) -> Tensor:
    """Resize an image to the largest size within the limits, keeping its aspect ratio.

    Args:
        image: A (3, H, W) uint8 image.
        image_size: The maximum long side and short side in pixels, in either order.

    Returns:
        The (3, h, w) uint8 image.
    """
    _, height, width = image.shape
    long_side = torch.sym_max(height, width)
    short_side = torch.sym_min(height, width)
    size: list[Any] = []
    for length in (height, width):
        long_side_limit = length * max(image_size) // long_side
        short_side_limit = length * min(image_size) // short_side
        size.append(torch.sym_max(torch.sym_min(long_side_limit, short_side_limit), 1))
    return resize_image(image, size)


def resize_image(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize an image with antialiased bilinear interpolation.

    Args:
        image: A (3, H, W) image with values from 0 to 255.
        shape: The output height and width in pixels.

    Returns:
        The (3, h, w) uint8 image.
    """
    # Many values end in exactly .5, where floating-point error would decide the rounding.
    return (_interpolate(image, shape) + 0.501).to(torch.uint8)


def resize_in_strips(image: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resize like `resize_image`, without a floating-point copy of the whole input.

    Args:
        image: (H, W, 3) uint8 pixels.
        shape: The output height and width in pixels.

    Returns:
        The (3, h, w) uint8 image.
    """
    strips = []
    for row in range(0, len(image), STRIP_HEIGHT):
        strip = torch.from_numpy(image[row : row + STRIP_HEIGHT].astype(np.float32))
        strips.append(_interpolate(strip.permute(2, 0, 1), (len(strip), shape[1])))
    return resize_image(torch.cat(strips, dim=1), shape)


def _interpolate(image: Tensor, shape: Sequence[int]) -> Tensor:
    return F.interpolate(image[None].float(), list(shape), mode="bilinear", antialias=True)[0]
