"""Box operations on any leading dimensions that export to ONNX and never synchronize.

MMDetection's coders and IoU losses copy constants from the host on every call, which a CUDA graph
cannot capture. Boxes are (..., 4) tensors of x1, y1, x2, y2.
"""

# ruff: noqa: E402

from mmsmile.ops.mmcv_adapter import install_mmcv_adapter

# MMDetection's models import mmcv's compiled operators as they load.
install_mmcv_adapter()

# isort: split
from collections.abc import Sequence
from math import log
from typing import Any

import torch
from mmdet.models.losses import GIoULoss
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmsmile.ops.constants import get_constant

MAX_LOG_RATIO = log(1000 / 16)


def clip_boxes(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Clip boxes to the bounds of one image.

    Args:
        boxes: (N, 4) boxes in pixels.
        size: The image's height and width.

    Returns:
        The (N, 4) clipped boxes.
    """
    x_coordinates = boxes[:, ::2].clamp(0, size[1])
    y_coordinates = boxes[:, 1::2].clamp(0, size[0])
    return torch.stack([x_coordinates, y_coordinates], dim=2).flatten(1)


def clip_batched_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip each image's boxes to the bounds of that image.

    Args:
        boxes: (B, N, 4) boxes in pixels.
        sizes: (B, 2) widths and heights of the images.

    Returns:
        The (B, N, 4) clipped boxes.
    """
    return boxes.clamp(min=0).unflatten(2, (2, 2)).minimum(sizes[:, None, None]).flatten(2)


def convert_to_rois(boxes: Tensor) -> Tensor:
    """Prefix each box with the index of its image, and flatten the batch.

    Args:
        boxes: (B, N, 4) boxes.

    Returns:
        (B·N, 5) RoIs of image index, x1, y1, x2, y2.
    """
    image_indices = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    image_indices = image_indices[:, None, None].expand_as(boxes[..., :1])
    return torch.cat([image_indices, boxes], dim=2).flatten(0, 1)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply regression deltas to boxes.

    Args:
        boxes: (..., 4) reference boxes.
        deltas: (..., 4) center shifts as fractions of the box size, then log size ratios.

    Returns:
        The (..., 4) regressed boxes.
    """
    sizes = boxes[..., 2:] - boxes[..., :2]
    shifts, log_ratios = deltas.split(2, dim=-1)
    centers = boxes[..., :2] + sizes * (0.5 + shifts)
    half_sizes = sizes * log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def is_standard_delta_coder(coder: Any) -> bool:
    """Check whether a box coder is a `DeltaXYWHBBoxCoder` with default settings.

    Args:
        coder: An MMDetection box coder. Its standard deviations may have any value.

    Returns:
        Whether `decode_boxes` and `encode_boxes` implement it without synchronization.
    """
    return (
        type(coder) is DeltaXYWHBBoxCoder
        and coder.clip_border
        and not (coder.add_ctr_clamp or any(coder.means))
    )


def decode_boxes(coder: Any, boxes: Tensor, deltas: Tensor) -> Tensor:
    """Compute `coder.decode` without clipping.

    Args:
        coder: An MMDetection box coder.
        boxes: (..., 4) reference boxes.
        deltas: (..., 4) deltas. They broadcast against `boxes` if `is_standard_delta_coder(coder)`.

    Returns:
        The (..., 4) decoded boxes.
    """
    if not is_standard_delta_coder(coder):
        decoded = coder.decode(boxes.flatten(0, -2), deltas.flatten(0, -2))
        return get_box_tensor(decoded).view_as(boxes)
    return apply_deltas(boxes, deltas * get_constant(tuple(coder.stds), deltas.device))


def encode_boxes(coder: Any, boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Compute `coder.encode`.

    Args:
        coder: An MMDetection box coder.
        boxes: (..., 4) reference boxes.
        gt_boxes: (..., 4) ground-truth boxes.

    Returns:
        The (..., 4) deltas that decode `boxes` to `gt_boxes`.
    """
    if not is_standard_delta_coder(coder):
        return coder.encode(boxes.flatten(0, -2), gt_boxes.flatten(0, -2)).view_as(boxes)
    sizes = boxes[..., 2:] - boxes[..., :2]
    corner_offsets = gt_boxes - boxes
    shifts = (corner_offsets[..., :2] + corner_offsets[..., 2:]) / (2 * sizes)
    log_ratios = ((gt_boxes[..., 2:] - gt_boxes[..., :2]) / sizes).log()
    return torch.cat([shifts, log_ratios], dim=-1) / get_constant(tuple(coder.stds), boxes.device)


def compute_giou_loss(boxes: Tensor, gt_boxes: Tensor, eps: float = 1e-6) -> Tensor:
    """Compute the GIoU loss of aligned pairs of boxes.

    Args:
        boxes: (..., 4) predicted boxes.
        gt_boxes: (..., 4) ground-truth boxes.
        eps: The lower bound of the areas in the denominators.

    Returns:
        The (...) values of 1 − GIoU.
    """
    # With x1 and y1 negated, the minimum is the intersection and the maximum the enclosing box.
    signs = get_constant((-1, -1, 1, 1), boxes.device)
    signed_boxes = boxes * signs
    signed_gt_boxes = gt_boxes * signs
    intersection_boxes = signed_boxes.minimum(signed_gt_boxes)
    enclosing_boxes = signed_boxes.maximum(signed_gt_boxes)
    extents = torch.stack([signed_boxes, signed_gt_boxes, intersection_boxes, enclosing_boxes])
    widths, heights = extents.unflatten(-1, (2, 2)).sum(dim=-2).clamp(min=0).unbind(dim=-1)
    area, gt_area, intersection, enclosing_area = widths * heights
    union = (area + gt_area - intersection).clamp(min=eps)
    return 2 - intersection / union - union / enclosing_area.clamp(min=eps)


def sum_regression_loss(
    loss: Any, predictions: Tensor, targets: Tensor, is_positive: Tensor
) -> Tensor:
    """Sum an MMDetection box loss over the positive samples.

    Args:
        loss: The loss module.
        predictions: (..., 4) deltas or boxes.
        targets: (..., 4) targets, which may have any value where `is_positive` is False.
        is_positive: (...) mask of the positive samples.

    Returns:
        A scalar, with the module's `loss_weight` applied.
    """
    mask = is_positive[..., None]
    # Every loss is finite on a unit box, and so is its gradient.
    unit_box = get_constant((0, 0, 1, 1), predictions.device)
    predictions = predictions.where(mask, unit_box).flatten(0, -2)
    targets = targets.where(mask, unit_box).flatten(0, -2)
    if type(loss) is GIoULoss:
        losses = loss.loss_weight * compute_giou_loss(predictions, targets, loss.eps)
    else:
        losses = loss(predictions, targets, reduction_override="none")
    return (losses.view(*is_positive.shape, -1) * mask).sum()
