"""`BBoxHead.loss` for a padded batch, with masks instead of boolean indexing.

Shapes: B images with R sampler slots each, and C foreground classes.
"""

from typing import Any

import torch
from mmdet.models import BBoxHead
from torch import Tensor

from mmsmile.models.task_modules.batch_random_sampler import SampledBoxes, gather_rows
from mmsmile.ops.boxes import convert_to_rois, decode_boxes, encode_boxes, sum_regression_loss


def compute_box_losses(
    head: Any,
    sampled: SampledBoxes,
    labels: Tensor,
    logits: Tensor,
    deltas: Tensor,
    pos_weight: float,
) -> dict[str, Tensor]:
    """Compute the classification and regression losses of a box head.

    Args:
        head: A `BBoxHead`.
        sampled: The RoIs and their assigned ground truth.
        labels: (B·R,) labels, with C for background.
        logits: (B·R, C + 1) logits.
        deltas: (B, R, 4C) regression outputs, or (B, R, 4) if they are class-agnostic.
        pos_weight: MMDetection's classification weight of positives, or −1 for the default.

    Returns:
        The scalars `loss_cls`, `acc` (in percent) and `loss_bbox`, averaged over the valid slots.
    """
    valid = sampled.valid.flatten()
    targets = sampled.gt_boxes
    if not head.reg_decoded_bbox:
        targets = encode_boxes(head.bbox_coder, sampled.boxes, targets)
    if type(head).loss is not BBoxHead.loss or head.custom_cls_channels:
        # A custom loss does not support padding, so it receives the valid slots only.
        is_positive = sampled.positive[..., None].expand_as(targets)
        padded_arguments = [
            logits,
            deltas.flatten(0, 1),
            convert_to_rois(sampled.boxes),
            labels,
            sampled.compute_label_weights(pos_weight).flatten(),
            targets.where(is_positive, 0).flatten(0, 1),
            is_positive.float().flatten(0, 1),
        ]
        return head.loss(*(argument[valid] for argument in padded_arguments))

    if not head.reg_class_agnostic:
        class_deltas = deltas.flatten(0, 1).unflatten(1, (-1, 4))
        deltas = gather_rows(class_deltas, sampled.gt_labels.view(-1, 1)).view_as(targets)
    if head.reg_decoded_bbox:
        deltas = decode_boxes(head.bbox_coder, sampled.boxes, deltas)
    losses = compute_classification_losses(head, sampled, labels, logits, pos_weight)
    loss_sum = sum_regression_loss(head.loss_bbox, deltas, targets, sampled.positive)
    return losses | {"loss_bbox": loss_sum / valid.sum().clamp(min=1)}


def compute_classification_losses(
    head: Any, sampled: SampledBoxes, labels: Tensor, logits: Tensor, pos_weight: float
) -> dict[str, Tensor]:
    """Compute the classification loss of a box head.

    Args:
        head: A `BBoxHead`.
        sampled: The RoIs.
        labels: (B·R,) labels, with C for background.
        logits: (B·R, C + 1) logits.
        pos_weight: MMDetection's classification weight of positives, or −1 for the default.

    Returns:
        The scalars `loss_cls` and `acc` (in percent), averaged over the valid slots.
    """
    valid = sampled.valid.flatten()
    valid_count = valid.sum().clamp(min=1)
    label_weights = sampled.compute_label_weights(pos_weight).flatten()
    with torch.no_grad():
        accuracy = 100 * ((logits.argmax(dim=1) == labels) & valid).sum() / valid_count
    loss_cls = head.loss_cls(logits, labels, label_weights, avg_factor=valid_count)
    return {"loss_cls": loss_cls, "acc": accuracy}


def compute_masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Average the valid values.

    Args:
        values: (N,) finite values.
        valid: (N,) mask.

    Returns:
        A scalar, which is 0 if no value is valid.
    """
    return (values * valid).sum() / valid.sum().clamp(min=1)
