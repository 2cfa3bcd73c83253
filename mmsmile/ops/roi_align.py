"""RoIAlign over all levels of a pyramid as one operator, on channels-last maps.

R RoIs of P×P bins. Each of L levels is a (B, h, w, C) map.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmsmile.ops.dispatch import supports_triton
from mmsmile.ops.sparse_roi_align import pool_level, scatter_gradient


def roi_align(
    levels: Sequence[Tensor], rois: Tensor, level_indices: Tensor, size: int, sample_count: int = 0
) -> Tensor:
    """Compute torchvision's RoIAlign with `aligned=True`, each RoI from its assigned level.

    Args:
        levels: L maps of shape (B, C, h, w). Channels-last ones are not copied.
        rois: (R, 5) RoIs of image index, x1, y1, x2, y2, in cells of the RoI's level.
        level_indices: (R,) indices into `levels`.
        size: P, the number of bins along each axis.
        sample_count: Sampling points per bin along each axis. 0 uses one per cell of the bin.

    Returns:
        (R, P, P, C) features in at least float32.
    """
    maps = [level.permute(0, 2, 3, 1).contiguous() for level in levels]
    return _pool_levels(maps, rois.contiguous(), level_indices.contiguous(), size, sample_count)


def _allocate_output(levels: list[Tensor], rois: Tensor, _: Tensor, size: int, *__: int) -> Tensor:
    dtype = torch.promote_types(levels[0].dtype, torch.float32)
    return levels[0].new_empty(rois.shape[0], size, size, levels[0].shape[3], dtype=dtype)


@torch.library.custom_op("mmsmile::roi_align", mutates_args=())
def _pool_levels(
    levels: list[Tensor], rois: Tensor, level_indices: Tensor, size: int, sample_count: int
) -> Tensor:
    pooled = _allocate_output(levels, rois, level_indices, size)
    for index, level in enumerate(levels):
        if _uses_triton(pooled):
            from mmsmile.ops.triton_kernels.roi_align import launch_roi_align

            launch_roi_align(level, pooled, rois, level_indices, index, sample_count, False)
            continue
        roi_indices = (level_indices == index).nonzero()[:, 0]
        if len(roi_indices):
            features = pool_level(level, rois[roi_indices], size, sample_count)
            if len(roi_indices) == len(rois):
                return features
            pooled.index_copy_(0, roi_indices, features)
    return pooled


@torch.library.custom_op("mmsmile::roi_align_backward", mutates_args=())
def _compute_level_gradient(
    gradient: Tensor,
    level: Tensor,
    rois: Tensor,
    level_indices: Tensor,
    index: int,
    sample_count: int,
) -> Tensor:
    """Backpropagate the (R, P, P, C) `gradient` to `level`, of which only the shape is read."""
    if _uses_triton(gradient):
        from mmsmile.ops.triton_kernels.roi_align import launch_roi_align

        level_gradient = gradient.new_zeros(level.shape)
        launch_roi_align(level_gradient, gradient, rois, level_indices, index, sample_count, True)
        return level_gradient
    roi_indices = (level_indices == index).nonzero()[:, 0]
    if len(roi_indices) == 0:
        return gradient.new_zeros(level.shape)
    return scatter_gradient(gradient[roi_indices], level, rois[roi_indices], sample_count)


def _uses_triton(features: Tensor) -> bool:
    return supports_triton(features.device) and features.dtype == torch.float32


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    levels, rois, level_indices, _, ctx.sample_count = inputs
    ctx.shapes = [level.shape for level in levels]
    ctx.save_for_backward(rois, level_indices)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    gradient = gradient.contiguous()
    scalar = gradient.new_empty(())
    gradients = [
        _compute_level_gradient(
            gradient, scalar.expand(shape), *ctx.saved_tensors, index, ctx.sample_count
        )
        for index, shape in enumerate(ctx.shapes)
    ]
    return gradients, None, None, None, None


_pool_levels.register_fake(_allocate_output)
_pool_levels.register_autograd(_compute_gradients, setup_context=_save_inputs)
_compute_level_gradient.register_fake(lambda gradient, level, *_: gradient.new_empty(level.shape))
