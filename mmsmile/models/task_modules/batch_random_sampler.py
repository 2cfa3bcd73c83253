"""`RandomSampler` for a padded batch.

Shapes: B images, each with N candidate boxes, G ground-truth boxes and R slots for sampled boxes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import RandomSampler
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from mmsmile.models.task_modules.assignment import (
    IGNORED,
    NEGATIVE,
    assign_batch,
    supports_assigner,
)
from mmsmile.models.task_modules.padding import GroundTruth, Proposals, pad_sequences


class SampledBoxes(NamedTuple):
    """The sampled boxes of a batch: each image's positives, then its negatives, then padding.

    Attributes:
        indices: (B, R) indices into the N candidates followed by the G ground-truth boxes.
        valid: (B, R) mask that is False on padding, where an image had too few candidates.
        positive: (B, R) mask of the positives.
        boxes: (B, R, 4) corners in pixels, finite on padding too.
        gt_boxes: (B, R, 4) ground-truth box assigned to each positive.
        gt_labels: (B, R) label of that ground-truth box.
        ious: (B, R) maximum IoU with a ground-truth box.
        max_positive_count: No slot at or after this index is positive.
    """

    indices: Tensor
    valid: Tensor
    positive: Tensor
    boxes: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    ious: Tensor
    max_positive_count: int

    def compute_label_weights(self, pos_weight: float) -> Tensor:
        """Compute MMDetection's classification weights.

        Args:
            pos_weight: The weight of positives. A value of 0 or less means 1.

        Returns:
            (B, R) weights, which are 1 on negatives and 0 on padding.
        """
        weights = self.valid.float()
        return weights.masked_fill(self.positive, pos_weight) if pos_weight > 0 else weights


@TASK_UTILS.register_module()
class BatchRandomSampler(RandomSampler):
    """`RandomSampler` under the type name that configs and checkpoints store."""


def supports_batched_sampling(assigner: Any, sampler: Any) -> bool:
    """Check whether `sample_boxes` has static shapes for an assigner and a sampler.

    Args:
        assigner: Any MMDetection assigner.
        sampler: Any MMDetection sampler.

    Returns:
        False if `sample_boxes` falls back to calling them on each image.
    """
    return type(sampler) in (RandomSampler, BatchRandomSampler) and supports_assigner(assigner)


def sample_boxes(
    assigner: Any,
    sampler: Any,
    candidates: Proposals,
    gt: GroundTruth,
    slot_count: int | None = None,
    ignored_instances: Sequence[InstanceData | None] | None = None,
) -> SampledBoxes:
    """Assign ground truth to candidates, and sample positives and negatives, as MMDetection does.

    Args:
        assigner: Any MMDetection assigner.
        sampler: Any MMDetection sampler.
        candidates: Anchors or proposals.
        gt: The ground truth.
        slot_count: R, if fewer slots than `sampler.num` are known to suffice.
        ignored_instances: Each image's ignored instances, for an assigner that uses them.

    Returns:
        The sampled boxes and their assigned ground truth.
    """
    boxes = candidates.boxes
    if sampler.add_gt_as_proposals:
        boxes = torch.cat([boxes, gt.boxes], dim=1)
    if supports_batched_sampling(assigner, sampler):
        matches, ious = assign_batch(assigner, candidates, gt)
        if sampler.add_gt_as_proposals:
            gt_indices = torch.arange(gt.valid.shape[1], device=boxes.device)
            matches = torch.cat([matches, gt_indices.where(gt.valid, IGNORED)], dim=1)
            ious = torch.cat([ious, gt.valid], dim=1)
        slot_count = min(slot_count or sampler.num, sampler.num, boxes.shape[1])
        max_positive_count = min(int(sampler.num * sampler.pos_fraction), slot_count)
        priorities = sample_priorities(boxes)
        indices, valid = _select_slots(sampler, priorities, matches, max_positive_count, slot_count)
        matches = matches.gather(1, indices)
        ious = ious.gather(1, indices)
    else:
        indices, valid, matches, ious = _sample_per_image(
            assigner, sampler, candidates, gt, ignored_instances
        )
        max_positive_count = indices.shape[1]
    assigned_gt_indices = matches.clamp(min=0)
    return SampledBoxes(
        indices=indices,
        valid=valid,
        positive=valid & (matches >= 0),
        boxes=gather_rows(boxes, indices),
        gt_boxes=gather_rows(gt.boxes, assigned_gt_indices),
        gt_labels=gt.labels.gather(1, assigned_gt_indices),
        ious=ious,
        max_positive_count=max_positive_count,
    )


def gather_rows(matrices: Tensor, indices: Tensor) -> Tensor:
    """Select rows from each matrix of a batch.

    Args:
        matrices: (B, N, D) values.
        indices: (B, R) row indices.

    Returns:
        (B, R, D) values.
    """
    return matrices.gather(1, indices[..., None].expand(-1, -1, matrices.shape[2]))


def sample_priorities(boxes: Tensor) -> Tensor:
    """Sample a random priority for each box. The sampler selects the highest.

    Args:
        boxes: (B, N, 4) corners.

    Returns:
        (B, N) values, uniform in [0, 1).
    """
    return torch.rand(boxes.shape[:2], device=boxes.device)


def _select_slots(
    sampler: RandomSampler,
    priorities: Tensor,
    matches: Tensor,
    max_positive_count: int,
    slot_count: int,
) -> tuple[Tensor, Tensor]:
    """Return the (B, R) indices of the sampled candidates, and the mask of the filled slots."""
    # Adding 2 ranks the sampled positives above all negatives.
    positives = (priorities + 2).where(matches >= 0, -1).topk(max_positive_count, sorted=False)
    priorities = priorities.where(matches == NEGATIVE, -1)
    priorities.scatter_reduce_(1, positives.indices, positives.values, "amax")
    slots = priorities.topk(slot_count)
    valid = slots.values >= 0
    if sampler.neg_pos_ub >= 0:
        positive_counts = (positives.values >= 0).sum(dim=1, keepdim=True)
        max_negative_counts = (sampler.neg_pos_ub * positive_counts.clamp(min=1)).long()
        slot_indices = torch.arange(slot_count, device=priorities.device)
        valid &= slot_indices < positive_counts + max_negative_counts
    return slots.indices, valid


def _sample_per_image(
    assigner: Any,
    sampler: Any,
    candidates: Proposals,
    gt: GroundTruth,
    ignored_instances: Sequence[InstanceData | None] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Call `assigner` and `sampler` per image. Return (B, R) indices, mask, matches and IoUs."""
    indices_per_image = []
    matches_per_image = []
    ious_per_image = []
    for image_index, (boxes, valid) in enumerate(zip(*candidates, strict=True)):
        candidate_indices = valid.nonzero()[:, 0]
        gt_indices = gt.valid[image_index].nonzero()[:, 0]
        priors = InstanceData(priors=boxes[candidate_indices])
        gt_instances = InstanceData(bboxes=gt.boxes[image_index], labels=gt.labels[image_index])
        gt_instances = gt_instances[gt_indices]
        ignored = ignored_instances[image_index] if ignored_instances else None
        assign_result = assigner.assign(priors, gt_instances, ignored)
        sampling_result = sampler.sample(assign_result, priors, gt_instances)
        # The sampler has prepended the ground truth to the candidates, in `assign_result` too.
        if sampler.add_gt_as_proposals:
            candidate_indices = torch.cat([len(boxes) + gt_indices, candidate_indices])
        sampled_indices = torch.cat([sampling_result.pos_inds, sampling_result.neg_inds])
        indices_per_image.append(candidate_indices[sampled_indices])
        matches_per_image.append(assign_result.gt_inds[sampled_indices] - 1)
        ious_per_image.append(assign_result.max_overlaps[sampled_indices])
    slot_count = max(1, *map(len, indices_per_image))
    device = gt.boxes.device
    indices, valid = pad_sequences(indices_per_image, slot_count, device)
    matches, _ = pad_sequences(matches_per_image, slot_count, device)
    ious, _ = pad_sequences(ious_per_image, slot_count, device)
    return indices, valid, matches, ious
