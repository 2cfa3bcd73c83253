"""PDC's calibrated proposals: boxes sampled around the ground truth.

An offset is (Δcx / w, Δcy / h, Δw / w, Δh / h), where w and h are the ground-truth box's width and
height.

Shapes: B images with G ground-truth boxes each, including padding.
"""

from collections.abc import Sequence
from math import ceil, sqrt

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor

from mmsmile.models.task_modules.assignment import compute_ious
from mmsmile.models.task_modules.padding import GroundTruth, Proposals
from mmsmile.ops.constants import get_constant
from mmsmile.utils.errors import UserError

MONTE_CARLO_SAMPLE_COUNT = 20_000


@TASK_UTILS.register_module()
class BoxJitter:
    """A generator of boxes with normally distributed offsets from each ground-truth box.

    Args:
        stds: The standard deviations of the x, y, width and height offsets.
        count: The number of boxes per ground-truth box.

    Raises:
        UserError: If `stds` is not four non-negative numbers.
    """

    def __init__(self, stds: Sequence[float], count: int = 50) -> None:
        if len(stds) != 4 or min(stds) < 0:
            raise UserError(
                "BoxJitter's stds must be four non-negative standard deviations, for x, y, width "
                f"and height, but got {stds}."
            )
        self.stds = tuple(stds)
        self.count = count

    def __call__(self, gt: GroundTruth) -> Proposals:
        """Sample jittered boxes.

        Args:
            gt: The ground truth.

        Returns:
            G · count boxes per image, not clipped to the image.
        """
        # An image without objects gets one random box, so that it yields background RoIs.
        corners = 100 * torch.rand(len(gt.boxes), 1, 2, 2, device=gt.boxes.device)
        fallback_boxes = torch.cat(corners.aminmax(dim=2), dim=2)
        boxes = gt.boxes.where(gt.valid[..., None], fallback_boxes)
        valid = gt.valid | (torch.arange(gt.valid.shape[1], device=boxes.device) == 0)
        noise = torch.randn(*valid.shape, self.count, 4, device=boxes.device)
        jittered = self._apply_noise(boxes[:, :, None], noise)
        return Proposals(jittered.flatten(1, 2), valid.repeat_interleave(self.count, dim=1))

    def estimate_negative_fraction(self, iou_threshold: float) -> float:
        """Estimate the fraction of negative boxes, which does not depend on the box size.

        Args:
            iou_threshold: The IoU with the ground-truth box below which a box is negative.

        Returns:
            A deterministic Monte Carlo estimate, from 0 to 1.
        """
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(
            1, MONTE_CARLO_SAMPLE_COUNT, 4, generator=generator, device=generator.device
        )
        unit_box = noise.new_tensor([[[0, 0, 1, 1]]])
        ious = compute_ious(unit_box, self._apply_noise(unit_box, noise))
        return (ious < iou_threshold).float().mean().item()

    def count_slots(self, gt_count: int, max_positive_count: int, negative_fraction: float) -> int:
        """Bound the number of sampler slots that one image's jittered boxes can fill.

        Args:
            gt_count: The number of ground-truth boxes.
            max_positive_count: The maximum number of positives that the sampler selects.
            negative_fraction: The result of `estimate_negative_fraction`.

        Returns:
            A slot count that holds the positives, and a number of negatives more than six standard
                deviations above the expected number.
        """
        expected_negative_count = negative_fraction * self.count * gt_count
        max_negative_count = ceil(expected_negative_count + 6 * sqrt(expected_negative_count)) + 8
        return max(self.count, max_positive_count + max_negative_count)

    def _apply_noise(self, boxes: Tensor, noise: Tensor) -> Tensor:
        """Offset (..., 4) `boxes` by standard normal (..., 4) `noise`, scaled by `stds`."""
        offsets = noise * get_constant(self.stds, noise.device)
        center_offsets, size_offsets = offsets.split(2, dim=-1)
        sizes = boxes[..., 2:] - boxes[..., :2]
        centers = boxes[..., :2] + sizes * (0.5 + center_offsets)
        # A large standard deviation can give a negative size.
        half_sizes = (sizes * (1 + size_offsets)).clamp(min=0) / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def compute_box_offsets(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Compute the offset of each box from its ground-truth box.

    Args:
        boxes: (N, 4) corners.
        gt_boxes: (N, 4) corners.

    Returns:
        (N, 4) x, y, width and height offsets, relative to the ground-truth box's size.
    """
    gt_cxcywh = bbox_xyxy_to_cxcywh(gt_boxes)
    return (bbox_xyxy_to_cxcywh(boxes) - gt_cxcywh) / gt_cxcywh[:, 2:].repeat(1, 2)
