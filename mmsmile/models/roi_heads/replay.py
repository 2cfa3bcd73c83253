"""Distillation on the RoIs of a `RoIMemory`, against forgetting the base classes.

Shapes: an iteration replays R pooled RoIs of dimension D. There are C foreground classes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from mmsmile.models.layers.frozen_copy import FrozenCopy
from mmsmile.ops.constants import get_constant


@MODELS.register_module()
class Replay(FrozenCopy):
    """A frozen copy of a `ProbedBBoxHead` from the start of the stage, as a teacher on stored RoIs.

    Training on the RoIs' labels instead would overfit, because the memory is small.

    Args:
        student: The box head to copy.
        novel_labels: The labels of the novel classes, whose target probability is 0.
        slots: The number of memory slots to sample in each iteration.
    """

    def __init__(self, student: Any, novel_labels: Sequence[int], slots: int = 43) -> None:
        super().__init__(student)
        self.novel_labels = list(novel_labels)
        self.slot_count = slots
        self.base_labels = [
            label for label in range(student.num_classes) if label not in novel_labels
        ]

    def compute_loss(
        self, pooled: Tensor, logits: Tensor, probe_logits: Tensor, deltas: Tensor
    ) -> Tensor:
        """Compute the distillation loss of both classifiers and the regressor.

        Args:
            pooled: (R, D) RoIs from the memory.
            logits: (R, C + 1) logits of the student's classifier.
            probe_logits: (R, C + 1) logits of the student's probe.
            deltas: (R, 4) regression outputs of the student.

        Returns:
            The cross-entropy with the teacher's probabilities plus the L1 loss to its deltas,
                as a scalar mean over the RoIs.
        """
        with torch.no_grad():
            teacher_logits, teacher_deltas = self.head(pooled)
            teacher_probe_logits = self.head.compute_probe_logits(pooled)
            target_logits = torch.cat([teacher_logits.float(), teacher_probe_logits])
            novel_labels = get_constant(tuple(self.novel_labels), target_logits.device, torch.long)
            target_logits.index_fill_(1, novel_labels, -torch.inf)
        student_logits = torch.cat([logits, probe_logits])
        loss_cls = F.cross_entropy(student_logits, target_logits.softmax(1), reduction="sum")
        loss_bbox = (deltas - teacher_deltas).abs().sum() / 4
        return (loss_cls + loss_bbox) / max(len(pooled), 1)


class ProposalReplay(FrozenCopy):
    """A frozen copy of a `CentreRPN`, as a teacher on the stored RoIs' feature grids.

    The grids serve as crops of the RPN's input feature map.
    """

    source_module_path = "rpn_head"

    def compute_loss(self, student: Any, grids: Tensor) -> Tensor:
        """Compute the distillation loss, without the border of each grid.

        Args:
            student: The `CentreRPN` in training.
            grids: (R, channels, s, s) feature grids.

        Returns:
            The scalar squared error of the outputs, weighted by the teacher's objectness.
        """
        interior = (..., slice(2, -2), slice(2, -2))
        with torch.no_grad():
            teacher_outputs = self.head.compute_output_maps(grids)[interior]
        weights = teacher_outputs[:, 0].sigmoid()
        student_outputs = student.compute_output_maps(grids)[interior]
        squared_errors = (student_outputs - teacher_outputs).square().sum(dim=1)
        return (weights * squared_errors).sum() / weights.sum().clamp(min=1)
