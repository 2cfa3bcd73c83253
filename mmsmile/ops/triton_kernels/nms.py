"""The GPU kernel of `compute_nms_mask`: one program for each segment of each image."""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmsmile.ops.constants import get_constant


def launch_nms(
    boxes: Tensor, valid: Tensor, bounds: tuple[int, ...], iou_threshold: float, max_count: int
) -> Tensor:
    """Launch the kernel of `compute_nms_mask`.

    Args:
        boxes: (B, N, 4) boxes, in order of descending score within each segment.
        valid: (B, N) mask of the boxes to consider.
        bounds: The start index of each segment, followed by N.
        iou_threshold: A box is suppressed above this IoU with a kept one.
        max_count: The maximum number of kept boxes per segment.

    Returns:
        The (B, N) mask of the kept boxes.
    """
    keep = valid.new_empty(valid.shape)
    block_size = max(
        32, triton.next_power_of_2(max(end - start for start, end in pairwise(bounds)))
    )
    _suppress_segment[len(bounds) - 1, len(boxes)](
        boxes.float().contiguous(),
        valid.contiguous(),
        keep,
        get_constant(bounds, boxes.device, torch.int32),
        bounds[-1],
        iou_threshold,
        max_count,
        block_size,
        num_warps=min(max(block_size // 128, 1), 16),
    )
    return keep


@triton.jit(do_not_specialize=["box_count", "max_count"])
def _suppress_segment(
    boxes: tl.tensor,
    valid: tl.tensor,
    keep: tl.tensor,
    bounds: tl.tensor,
    box_count: tl.tensor,
    iou_threshold: tl.tensor,
    max_count: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    """Keep the first remaining box and remove those that overlap it, until none remains."""
    start = tl.load(bounds + tl.program_id(0))
    indices = tl.arange(0, block_size)
    is_in_bounds = indices < tl.load(bounds + tl.program_id(0) + 1) - start
    start += tl.program_id(1) * box_count
    corners = boxes + 4 * (start + indices)
    x1 = tl.load(corners, is_in_bounds, other=0.0)
    y1 = tl.load(corners + 1, is_in_bounds, other=0.0)
    x2 = tl.load(corners + 2, is_in_bounds, other=0.0)
    y2 = tl.load(corners + 3, is_in_bounds, other=0.0)
    areas = (x2 - x1) * (y2 - y1)
    # A box's state is its index if undecided, `block_size` if suppressed, `block_size + 1` if kept.
    states = tl.where(
        tl.load(valid + start + indices, is_in_bounds, other=0) != 0, indices, block_size
    )
    best_index = tl.min(states, axis=0)
    kept_count = 0
    while (best_index < block_size) & (kept_count < max_count):
        best_corners = boxes + 4 * (start + best_index)
        left = tl.load(best_corners)
        top = tl.load(best_corners + 1)
        right = tl.load(best_corners + 2)
        bottom = tl.load(best_corners + 3)
        intersection = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
        intersection *= tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
        union = areas + (right - left) * (bottom - top) - intersection
        states = tl.where(
            (intersection > iou_threshold * union) & (states < block_size), block_size, states
        )
        states = tl.where(indices == best_index, block_size + 1, states)
        best_index = tl.min(states, axis=0)
        kept_count += 1
    tl.store(keep + start + indices, states > block_size, is_in_bounds)
