"""A memory of pooled RoI features, stored in the checkpoint for replay in a later stage.

Shapes: C foreground classes. A pooled RoI has dimension D.
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmsmile.ops.constants import get_constant

# A slot holds two RoIs of its class and one background RoI.
ROIS_PER_SLOT = 3


@MODELS.register_module()
class RoIMemory(nn.Module):
    """One ring buffer per class, with pooled RoIs from the last iterations that contained it.

    No pixels are stored. The features remain valid while the layers before the pooling are frozen.

    Args:
        num_classes: The number of foreground classes, C.
        width: The dimension D of a pooled RoI.
        slots: The capacity of each ring buffer.

    Attributes:
        rows: (C, slots, 3, D) float16 features.
        writes: (C,) number of slots written so far for each class.
    """

    def __init__(self, num_classes: int, width: int, slots: int = 32) -> None:
        super().__init__()
        self.rows: Tensor
        self.writes: Tensor
        features = torch.zeros(num_classes, slots, ROIS_PER_SLOT, width, dtype=torch.half)
        self.register_buffer("rows", features)
        self.register_buffer("writes", torch.zeros(num_classes, dtype=torch.long))

    @torch.no_grad()
    def store_rois(self, pooled: Tensor, labels: Tensor, frozen_labels: Sequence[int] = ()) -> None:
        """Write random RoIs to one slot of each class in `labels`, if there is a background RoI.

        Args:
            pooled: (N, D) features.
            labels: (N,) labels, with C for background and −1 for padding.
            frozen_labels: The classes whose slots are not overwritten.
        """
        class_count, slot_count = self.rows.shape[:2]
        classes = torch.arange(class_count, device=labels.device)
        is_match = labels == self._build_slot_labels(classes)[..., None]
        roi_indices = torch.rand_like(is_match, dtype=torch.float).where(is_match, -1).argmax(dim=2)
        is_written = is_match.any(dim=2).all(dim=1) & ~self._build_class_mask(frozen_labels)
        slot_indices = self.writes % slot_count
        new_features = pooled[roi_indices].to(self.rows)
        old_features = self.rows[classes, slot_indices]
        self.rows[classes, slot_indices] = new_features.where(
            is_written[:, None, None], old_features
        )
        self.writes += is_written

    def sample_rois(self, labels: Sequence[int], slot_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sample filled slots with replacement, uniformly over their classes.

        Args:
            labels: The classes to sample from.
            slot_count: The number of slots to sample. They hold R = 3 · `slot_count` RoIs.

        Returns:
            (R, D) features, (R,) labels, and an (R,) mask that is False if no slot is filled.
        """
        is_filled = self._build_class_mask(labels) & (self.writes > 0)
        priorities = torch.rand(slot_count, len(is_filled), device=is_filled.device)
        classes = priorities.where(is_filled, -1).argmax(dim=1)
        filled_counts = self.writes[classes].clamp(max=self.rows.shape[1])
        slot_indices = (torch.rand_like(filled_counts, dtype=torch.float) * filled_counts).long()
        pooled = self.rows[classes, slot_indices].flatten(0, 1)
        roi_labels = self._build_slot_labels(classes).flatten()
        return pooled, roi_labels, is_filled.any().expand_as(roi_labels)

    def _build_slot_labels(self, classes: Tensor) -> Tensor:
        """Return the (n, 3) labels of the RoIs in a slot of each of the (n,) `classes`."""
        background = torch.full_like(classes, len(self.rows))
        return torch.stack([classes, classes, background], dim=1)

    def _build_class_mask(self, labels: Sequence[int]) -> Tensor:
        """Return a (C,) mask that is True at `labels`."""
        mask = tuple(label in labels for label in range(len(self.rows)))
        return get_constant(mask, self.rows.device, torch.bool)
