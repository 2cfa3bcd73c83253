"""Pillow's fixed-point bilinear resizing, in operators that export to ONNX.

Floating-point interpolation rounds some pixels differently, which changes a detector's proposals.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Pillow's weights are fixed-point numbers with this denominator.
WEIGHT_SCALE = 2**22


def resize_like_pillow(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Compute `Image.resize` with the bilinear filter, horizontally and then vertically.

    The result is identical, except where Pillow swaps the passes, as version 13 does to shrink an
    image that is over twice as tall as wide. Values may then differ by 1.

    Args:
        image: An (H, W, 3) uint8 image.
        shape: The output height and width in pixels, which may be symbolic.

    Returns:
        The (h, w, 3) uint8 image.
    """
    image = _resize_first_axis(image.transpose(0, 1), shape[1])
    return _resize_first_axis(image.transpose(0, 1), shape[0])


def _resize_first_axis(image: Tensor, output_length: int) -> Tensor:
    """Apply a triangular filter, whose radius is one pixel of the coarser of the two grids."""
    input_length = image.shape[0]
    one = torch.ones(1, dtype=torch.float64)
    scale = (one * input_length) / (one * output_length)
    radius = scale.maximum(one)
    centers = (torch.arange(output_length)[:, None].double() + 0.5) * scale
    tap_count = 2 * ((input_length + output_length - 1) // output_length) + 1
    indices = (centers - radius + 0.5).long().clamp(min=0) + torch.arange(tap_count)
    distances = (indices.double() - centers + 0.5).abs() / radius
    weights = (1 - distances).clamp(min=0) * (indices < input_length)
    weights = (weights / weights.sum(dim=1, keepdim=True) * WEIGHT_SCALE + 0.5).int()
    taps = image.flatten(1)[indices.clamp(max=input_length - 1)]
    values = (weights[:, None] @ taps.int() + WEIGHT_SCALE // 2) // WEIGHT_SCALE
    return values.to(torch.uint8).reshape(output_length, *image.shape[1:])
