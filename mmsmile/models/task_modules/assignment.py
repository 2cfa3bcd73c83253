"""`MaxIoUAssigner` for a padded batch.

Shapes: B images, each with N candidate boxes and G ground-truth boxes.
"""

from typing import Any

import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner
from torch import Tensor

from mmsmile.models.task_modules.padding import GroundTruth, Proposals

# The number of IoUs computed at a time. A CPU is fastest while they fit in its cache.
CPU_PAIR_CHUNK_SIZE = 2**19
GPU_PAIR_CHUNK_SIZE = 2**26
# The assigned ground-truth index of a candidate that is not positive.
NEGATIVE = -1
IGNORED = -2


def supports_assigner(assigner: Any) -> bool:
    """Check whether `assign_batch` supports an assigner.

    Args:
        assigner: Any MMDetection assigner.

    Returns:
        True if it gives the same assignment as `assigner.assign`.
    """
    return (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.gt_max_assign_all
        and assigner.ignore_iof_thr <= 0
        and assigner.perm_repeat_gt_cfg is None
    )


def assign_batch(
    assigner: MaxIoUAssigner, candidates: Proposals, gt: GroundTruth
) -> tuple[Tensor, Tensor]:
    """Assign ground-truth boxes to candidates.

    Args:
        assigner: Provides the IoU thresholds.
        candidates: Anchors or proposals.
        gt: The ground truth.

    Returns:
        The (B, N) index of each candidate's ground-truth box, or `NEGATIVE` or `IGNORED`, and the
            (B, N) maximum IoU of each candidate.
    """
    pairs_per_chunk = CPU_PAIR_CHUNK_SIZE if gt.boxes.is_cpu else GPU_PAIR_CHUNK_SIZE
    pairs_per_image = candidates.valid.shape[1] * gt.valid.shape[1]
    images_per_chunk = max(1, pairs_per_chunk // pairs_per_image)
    tensors = (candidates.boxes, candidates.valid, gt.boxes, gt.valid)
    chunks = zip(*(tensor.split(images_per_chunk) for tensor in tensors), strict=True)
    results = [_assign_chunk(assigner, *chunk) for chunk in chunks]
    matches, max_ious = zip(*results, strict=True)
    return torch.cat(matches), torch.cat(max_ious)


def _assign_chunk(
    assigner: MaxIoUAssigner, boxes: Tensor, valid: Tensor, gt_boxes: Tensor, gt_valid: Tensor
) -> tuple[Tensor, Tensor]:
    ious = compute_ious(gt_boxes, boxes).where(gt_valid[:, :, None] & valid[:, None], -1)
    max_ious, gt_indices = ious.max(dim=1)
    matches = torch.where(max_ious < assigner.neg_iou_thr, NEGATIVE, IGNORED)
    matches = gt_indices.where(max_ious >= assigner.pos_iou_thr, matches)
    if assigner.match_low_quality:
        gt_max_ious = ious.amax(dim=2, keepdim=True)
        is_matchable = gt_max_ious >= max(assigner.min_pos_iou, 0)
        is_best_candidate = ious == gt_max_ious.where(is_matchable, torch.nan)
        # The best candidate of several ground-truth boxes is assigned to the last of them.
        # These indices start at 1, so that 0 means none.
        gt_numbers = torch.arange(1, gt_valid.shape[1] + 1, device=boxes.device, dtype=torch.int32)
        last_gt_numbers = (is_best_candidate * gt_numbers[:, None]).amax(dim=1)
        matches = matches.where(last_gt_numbers == 0, last_gt_numbers - 1)
    return matches.where(valid, IGNORED), max_ious.clamp(min=0)


def compute_ious(gt_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Compute the same IoUs as `bbox_overlaps`, faster, by processing each coordinate separately.

    Args:
        gt_boxes: (B, G, 4) corners.
        boxes: (B, N, 4) corners.

    Returns:
        (B, G, N) IoUs.
    """
    gt_x1, gt_y1, gt_x2, gt_y2 = gt_boxes[..., None].unbind(dim=2)
    x1, y1, x2, y2 = boxes.permute(2, 0, 1).contiguous()[:, :, None]
    intersection = (gt_x2.minimum(x2) - gt_x1.maximum(x1)).clamp_(min=0)
    intersection *= (gt_y2.minimum(y2) - gt_y1.maximum(y1)).clamp_(min=0)
    union = (gt_x2 - gt_x1) * (gt_y2 - gt_y1) + (x2 - x1) * (y2 - y1) - intersection
    return intersection / union.clamp_(min=1e-6)
