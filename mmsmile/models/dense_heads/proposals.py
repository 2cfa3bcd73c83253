"""Proposal selection from an RPN's outputs, with static shapes.

Shapes: B images with N anchors each. NMS receives K candidates and keeps at most P.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.padding import Proposals
from mmsmile.ops.boxes import clip_batched_boxes, decode_boxes
from mmsmile.ops.nms import compute_nms_mask


def select_proposals(
    anchors: Tensor,
    logits: Tensor,
    deltas: Tensor,
    level_lengths: Sequence[int],
    image_sizes: Tensor,
    coder: Any,
    cfg: Mapping[str, Any],
) -> Proposals:
    """Select the same proposals as `RPNHead`, padded to a static count.

    Args:
        anchors: (N, 4) corners in pixels.
        logits: (B, N) objectness logits.
        deltas: (B, N, 4) regression outputs.
        level_lengths: The number of anchors in each level.
        image_sizes: (B, 2) widths and heights in pixels, to which boxes are clipped.
        coder: The box coder.
        cfg: MMDetection's `nms_pre`, `min_bbox_size`, `nms` and `max_per_img`.

    Returns:
        P proposals per image in order of descending score, with zero boxes on padding.
    """
    nms_pre = cfg.get("nms_pre", -1)
    indices_per_level = []
    start = 0
    for length in level_lengths:
        candidate_count = nms_pre if 0 < nms_pre < length else length
        level_logits = logits[:, start : start + length]
        indices_per_level.append(level_logits.topk(candidate_count).indices + start)
        start += length
    indices = torch.cat(indices_per_level, dim=1)
    boxes = decode_boxes(coder, anchors[indices], gather_rows(deltas, indices))
    boxes = clip_batched_boxes(boxes, image_sizes)
    valid = (boxes[..., 2:] - boxes[..., :2] > cfg.get("min_bbox_size", -1)).all(dim=2)
    keep_indices, valid = suppress_boxes(
        boxes,
        logits.gather(1, indices),
        valid,
        segment_lengths=[level.shape[1] for level in indices_per_level],
        iou_threshold=cfg["nms"]["iou_threshold"],
        max_count=cfg["max_per_img"],
    )
    return Proposals(gather_rows(boxes, keep_indices).where(valid[..., None], 0), valid)


def is_standard_nms(cfg: Mapping[str, Any]) -> bool:
    """Check whether `suppress_boxes` implements an NMS config.

    Args:
        cfg: MMDetection's `nms` config.

    Returns:
        True for greedy NMS with no option other than `iou_threshold`.
    """
    return cfg.get("type", "nms") == "nms" and cfg.keys() <= {"type", "iou_threshold"}


def suppress_boxes(
    boxes: Tensor,
    scores: Tensor,
    valid: Tensor,
    segment_lengths: Sequence[int],
    iou_threshold: float,
    max_count: int,
) -> tuple[Tensor, Tensor]:
    """Run NMS within each segment, then keep each image's top boxes over all segments.

    Args:
        boxes: (B, K, 4) corners, in order of descending score within each segment.
        scores: (B, K) scores.
        valid: (B, K) mask that is False on padding.
        segment_lengths: The lengths of the segments, such as levels or classes. Their sum is K.
        iou_threshold: The IoU above which the lower-scoring box is suppressed.
        max_count: P, unless K is smaller.

    Returns:
        (B, P) indices into `boxes` in order of descending score, and their (B, P) validity mask.
    """
    keep = compute_nms_mask(boxes, valid, segment_lengths, iou_threshold, max_count)
    # `topk` would order equal scores differently on each device.
    order = scores.where(keep, -torch.inf).argsort(dim=1, descending=True, stable=True)
    indices = order[:, :max_count]
    return indices, keep.gather(1, indices)
