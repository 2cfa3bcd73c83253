"""Flattened anchors of a feature pyramid, cached by the sizes of its levels.

Shapes: all levels together have N anchors, ordered by level, row, column and base anchor.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from mmdet.models.task_modules import AnchorGenerator
from torch import Tensor

from mmsmile.ops.constants import get_constant

LevelSizes = tuple[tuple[int, int], ...]


class Anchors(NamedTuple):
    """The anchors of all levels.

    Attributes:
        boxes: (N, 4) corners in pixels.
        origins: (N, 2) x and y of each anchor's grid position in pixels.
        level_indices: (N,) pyramid level of each anchor.
    """

    boxes: Tensor
    origins: Tensor
    level_indices: Tensor


def get_anchors(generator: AnchorGenerator, level_sizes: LevelSizes, reference: Tensor) -> Anchors:
    """Get the anchors of a pyramid, from the cache where possible.

    Args:
        generator: Provides the base anchors and the strides.
        level_sizes: The height and width of each level.
        reference: A tensor of the current computation. It determines the device, and whether
            the result can be cached.

    Returns:
        The anchors on the device of `reference`.
    """
    # A CUDA graph must not read memory that the cache can free, and a fake tensor must not
    # outlive its trace.
    is_capturing = reference.is_cuda and torch.cuda.is_current_stream_capturing()
    is_cacheable = type(reference) is Tensor and not (is_capturing or reference.is_inference())
    build_anchors = _build_anchors if is_cacheable else _build_anchors.__wrapped__
    return build_anchors(generator, level_sizes, reference.device)


@lru_cache(maxsize=16)
def _build_anchors(
    generator: AnchorGenerator, level_sizes: LevelSizes, device: torch.device
) -> Anchors:
    levels = []
    for level_index, (height, width) in enumerate(level_sizes):
        base_anchors = get_constant(_list_base_anchors(generator)[level_index], device)
        x_stride, y_stride = generator.strides[level_index]
        xs = torch.arange(0, width * x_stride, x_stride, dtype=base_anchors.dtype, device=device)
        ys = torch.arange(0, height * y_stride, y_stride, dtype=base_anchors.dtype, device=device)
        grid_x, grid_y = torch.meshgrid(xs, ys, indexing="xy")
        shifts = torch.stack([grid_x, grid_y, grid_x, grid_y], dim=2).view(-1, 1, 4)
        boxes = (shifts + base_anchors).flatten(0, 1)
        origins = shifts[..., :2].expand(-1, len(base_anchors), -1).flatten(0, 1)
        level_indices = torch.full([len(boxes)], level_index, device=device)
        levels.append(Anchors(boxes, origins, level_indices))
    return Anchors(*(torch.cat(field) for field in zip(*levels, strict=True)))


@lru_cache(maxsize=16)
def _list_base_anchors(generator: AnchorGenerator) -> list[tuple[tuple[float, ...], ...]]:
    return [tuple(map(tuple, level.tolist())) for level in generator.base_anchors]
