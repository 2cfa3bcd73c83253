"""The GPU kernel of `roi_align`: one program for each row of bins, vectorized over channels.

R RoIs of P×P bins on a channels-last (B, h, w, C) map.
"""

import triton
import triton.language as tl
from torch import Tensor

CHANNEL_BLOCK_SIZE = 256


def launch_roi_align(
    level: Tensor,
    pooled: Tensor,
    rois: Tensor,
    level_indices: Tensor,
    level_index: int,
    sample_count: int,
    backward: bool,
) -> None:
    """Pool the RoIs of one level into `pooled`, or accumulate their gradient into `level`.

    Args:
        level: A contiguous (B, h, w, C) map, or its gradient.
        pooled: Contiguous (R, P, P, C) features, or their gradient.
        rois: (R, 5) RoIs of image index, x1, y1, x2, y2, in cells.
        level_indices: (R,) each RoI's level.
        level_index: The index of `level`.
        sample_count: Sampling points per bin along each axis. 0 uses one per cell of the bin.
        backward: Whether to apply the transposed operator.
    """
    roi_count, size, _, channel_count = pooled.shape
    _transfer_bins[roi_count, size, triton.cdiv(channel_count, CHANNEL_BLOCK_SIZE)](
        level,
        pooled,
        rois.float(),
        level_indices,
        level_index,
        level.shape[1],
        level.shape[2],
        sample_count,
        channel_count,
        size,
        CHANNEL_BLOCK_SIZE,
        backward,
        num_warps=1,
    )


@triton.jit
def _find_cell_range(edge: tl.tensor, bin_size: tl.tensor, cell_count: tl.tensor) -> tuple:
    """Return the half-open range of cells that a bin from `edge` to `edge + bin_size` reads."""
    first = tl.minimum(tl.maximum(edge, 0.0), cell_count - 1.0)
    last = tl.minimum(tl.maximum(edge + bin_size, 0.0), cell_count - 1.0)
    return first.to(tl.int32), tl.ceil(last).to(tl.int32) + 1


@triton.jit
def _compute_cell_weight(
    cell: tl.tensor,
    edge: tl.tensor,
    spacing: tl.tensor,
    point_count: tl.tensor,
    cell_count: tl.tensor,
) -> tl.tensor:
    """Sum a cell's linear interpolation weights over a bin's `point_count` sampling points."""
    weight = 0.0
    for sample in range(point_count):
        point = edge + (sample + 0.5) * spacing
        distance = tl.abs(tl.minimum(tl.maximum(point, 0.0), cell_count - 1.0) - cell)
        weight += tl.where((point >= -1) & (point <= cell_count), tl.maximum(1 - distance, 0.0), 0)
    return weight


@triton.jit
def _split_axis(corners: tl.tensor, sample_count: tl.tensor, size: tl.constexpr) -> tuple:
    """Return the first bin's start, the bin size, the points per bin and their spacing."""
    start = tl.load(corners) - 0.5
    bin_size = tl.div_rn(tl.load(corners + 2) - 0.5 - start, size * 1.0)
    point_count = tl.where(sample_count > 0, sample_count, tl.ceil(bin_size).to(tl.int32))
    return start, bin_size, point_count, bin_size / tl.maximum(point_count, 1)


@triton.jit(do_not_specialize=["level_index", "height", "width", "sample_count"])
def _transfer_bins(
    level: tl.tensor,
    pooled: tl.tensor,
    rois: tl.tensor,
    level_indices: tl.tensor,
    level_index: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    sample_count: tl.tensor,
    channel_count: tl.constexpr,
    size: tl.constexpr,
    block_size: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    """Visit each cell once for each bin that reads it."""
    roi = tl.program_id(0).to(tl.int64)
    if tl.load(level_indices + roi) == level_index:
        channels = tl.program_id(2) * block_size + tl.arange(0, block_size)
        is_in_bounds = channels < channel_count
        image = level + tl.load(rois + 5 * roi).to(tl.int64) * height * width * channel_count
        left, bin_width, x_count, x_spacing = _split_axis(rois + 5 * roi + 1, sample_count, size)
        top, bin_height, y_count, y_spacing = _split_axis(rois + 5 * roi + 2, sample_count, size)
        top += tl.program_id(1) * bin_height
        first_y, end_y = _find_cell_range(top, bin_height, height)
        scale = 1.0 / tl.maximum(x_count * y_count, 1)
        for column in range(size):
            edge = left + column * bin_width
            first_x, end_x = _find_cell_range(edge, bin_width, width)
            output = pooled + ((roi * size + tl.program_id(1)) * size + column) * channel_count
            values = tl.zeros([block_size], tl.float32)
            if backward:
                values = tl.load(output + channels, is_in_bounds)
            for y in range(first_y, end_y):
                y_weight = scale * _compute_cell_weight(y, top, y_spacing, y_count, height)
                for x in range(first_x, end_x):
                    weight = y_weight * _compute_cell_weight(x, edge, x_spacing, x_count, width)
                    cell = image + (y * width + x) * channel_count + channels
                    if backward:
                        if weight != 0:
                            tl.atomic_add(cell, weight * values, is_in_bounds, sem="relaxed")
                    else:
                        values += weight * tl.load(cell, is_in_bounds, other=0.0).to(tl.float32)
            if not backward:
                tl.store(output + channels, values, is_in_bounds)
