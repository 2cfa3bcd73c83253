"""`BBoxHead`'s decoding and per-class NMS for a padded batch.

Shapes: B images with R proposals and at most M detections each, and C foreground classes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mmdet.models import BBoxHead
from torch import Tensor
from torch.nn import functional as F

from mmsmile.models.dense_heads.proposals import is_standard_nms, suppress_boxes
from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.padding import Proposals
from mmsmile.ops.boxes import clip_batched_boxes, decode_boxes, is_standard_delta_coder


class PaddedDetections(NamedTuple):
    """The detections of a batch, in order of descending score and followed by padding.

    Attributes:
        boxes: (B, M, 4) corners in pixels.
        scores: (B, M) scores.
        labels: (B, M) labels.
        counts: (B,) number of detections in each image, without padding.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    counts: Tensor


def supports_detections(head: Any, cfg: Mapping[str, Any] | None) -> bool:
    """Check whether `select_detections` supports a box head.

    Args:
        head: The box head.
        cfg: The RoI head's test config.

    Returns:
        True if it gives the same detections as `head.predict_by_feat` with `cfg`.
    """
    method_names = ("predict_by_feat", "_predict_by_feat_single")
    return (
        all(getattr(type(head), name, None) is getattr(BBoxHead, name) for name in method_names)
        and is_standard_delta_coder(head.bbox_coder)
        and not head.custom_cls_channels
        and cfg is not None
        and is_standard_nms(cfg["nms"])
        and cfg["max_per_img"] > 0
    )


def select_detections(
    coder: Any,
    proposals: Proposals,
    logits: Tensor,
    deltas: Tensor,
    image_sizes: Tensor,
    cfg: Mapping[str, Any],
) -> PaddedDetections:
    """Decode the box head's outputs, and apply the score threshold and per-class NMS.

    Args:
        coder: The box coder.
        proposals: The RoIs.
        logits: (B, R, C + 1) logits, with background last.
        deltas: (B, R, 4C) regression outputs, or (B, R, 4) if they are class-agnostic.
        image_sizes: (B, 2) widths and heights in pixels, to which boxes are clipped.
        cfg: MMDetection's `score_thr`, `nms` and `max_per_img`.

    Returns:
        The highest-scoring detections of each image.
    """
    roi_count = logits.shape[1]
    class_count = logits.shape[2] - 1
    scores = logits.softmax(dim=2)[..., :-1].where(proposals.valid[..., None], -1)
    scores, order = scores.mT.sort(dim=2, descending=True, stable=True)
    class_deltas = deltas.unflatten(2, (-1, 4)).swapaxes(1, 2)
    boxes = decode_boxes(coder, proposals.boxes[:, None], class_deltas)
    boxes = boxes.expand(-1, class_count, -1, -1).gather(2, order[..., None].expand(-1, -1, -1, 4))
    boxes = clip_batched_boxes(boxes.flatten(1, 2), image_sizes)
    scores = scores.flatten(1)
    indices, valid = suppress_boxes(
        boxes,
        scores,
        valid=scores > cfg["score_thr"],
        segment_lengths=[roi_count] * class_count,
        iou_threshold=cfg["nms"]["iou_threshold"],
        max_count=cfg["max_per_img"],
    )
    return PaddedDetections(
        boxes=gather_rows(boxes, indices),
        scores=scores.gather(1, indices),
        labels=indices // roi_count,
        counts=valid.sum(1),
    )


def penalize_contained_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor, penalty: float
) -> Tensor:
    """Lower the score of a box that lies in a higher-scoring box of its class.

    Such a box is usually a part of the object, and its IoU with the whole is too low for NMS.

    Args:
        boxes: (M, 4) corners in pixels.
        scores: (M,) scores.
        labels: (M,) labels.
        penalty: The fraction of its score that a fully contained box loses. The loss is
            proportional to the squared fraction of the box's area that is contained.

    Returns:
        The (M,) new scores.
    """
    top_left = boxes[:, None, :2].maximum(boxes[:, :2])
    extents = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - top_left).clamp(min=0)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    fractions = extents[..., 0] * extents[..., 1] / areas[:, None].clamp(min=1)
    is_container = (labels[:, None] == labels) & (scores[:, None] < scores)
    # The extra column makes the maximum defined when there is no box.
    max_fractions = F.pad(fractions * is_container, (0, 1)).amax(dim=1)
    return scores * (1 - penalty * max_fractions.square())
