"""Exact batched greedy NMS that returns a mask, so that no shape is data-dependent.

B images with N boxes each. The boxes form segments, such as pyramid levels or classes, that do
not suppress each other.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torchvision.ops import nms

from mmsmile.ops.dispatch import supports_triton

# The Triton kernel holds a segment in the registers of one multiprocessor.
MAX_TRITON_SEGMENT_LENGTH = 2**14


@torch.library.custom_op("mmsmile::compute_nms_mask", mutates_args=())
def compute_nms_mask(
    boxes: Tensor,
    valid: Tensor,
    segment_lengths: Sequence[int],
    iou_threshold: float,
    max_count: int,
) -> Tensor:
    """Compute the mask of the boxes that greedy NMS keeps in each segment of each image.

    Args:
        boxes: (B, N, 4) boxes, in order of descending score within each segment.
        valid: (B, N) mask. An invalid box is not kept, and suppresses nothing.
        segment_lengths: The lengths of the consecutive segments, which add up to N.
        iou_threshold: A box is suppressed above this IoU with a kept one.
        max_count: At most this many boxes are kept in a segment.

    Returns:
        The (B, N) mask of the kept boxes.
    """
    bounds = (0, *accumulate(segment_lengths))
    if supports_triton(boxes.device) and max(segment_lengths) <= MAX_TRITON_SEGMENT_LENGTH:
        from mmsmile.ops.triton_kernels.nms import launch_nms

        return launch_nms(boxes, valid, bounds, iou_threshold, max_count)
    keep = valid.new_zeros(valid.shape)
    for image_boxes, image_valid, image_keep in zip(boxes.float(), valid, keep, strict=True):
        for start, end in pairwise(bounds):
            indices = image_valid[start:end].nonzero()[:, 0] + start
            kept_indices = nms(image_boxes[indices], -indices.float(), iou_threshold)
            image_keep[indices[kept_indices[:max_count]]] = True
    return keep


@compute_nms_mask.register_fake
def _allocate_mask(boxes: Tensor, valid: Tensor, *settings: object) -> Tensor:
    return valid.new_empty(valid.shape)
