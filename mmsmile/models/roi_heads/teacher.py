"""Self-distillation, as in DiGeo's second stage."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.layers.frozen_copy import FrozenCopy
from mmsmile.models.roi_heads.box_losses import compute_masked_mean
from mmsmile.models.roi_heads.cls_predictors.margins import apply_training_margins


@MODELS.register_module()
class Teacher(FrozenCopy):
    """A frozen copy of the box head from the start of the stage.

    The classification loss becomes (1 − share) · cross-entropy + share · KL(teacher ‖ student).

    Args:
        student: The box head to copy.
        share: The weight of the distillation term, from 0 to 1.
    """

    def __init__(self, student: nn.Module, share: float = 0.5) -> None:
        super().__init__(student)
        self.distillation_weight = share

    def compute_losses(
        self, pooled: Tensor, logits: Tensor, labels: Tensor, cross_entropy: Tensor, valid: Tensor
    ) -> dict[str, Tensor]:
        """Compute the two weighted terms of the classification loss.

        Args:
            pooled: (R, channels, s, s) RoI features.
            logits: (R, C + 1) logits of the student, with margins.
            labels: (R,) labels, with C for background.
            cross_entropy: The student's scalar classification loss.
            valid: (R,) mask that is False on padding.

        Returns:
            The scalars `loss_cls` and `loss_distill`.
        """
        with torch.no_grad():
            classifier = self.head.get_submodule("fc_cls")
            teacher_logits = self.head(pooled)[0].float()
            teacher_logits = apply_training_margins(classifier, teacher_logits, labels)
        divergences = F.kl_div(
            logits.log_softmax(dim=1),
            teacher_logits.log_softmax(dim=1),
            reduction="none",
            log_target=True,
        )
        weight = self.distillation_weight
        return {
            "loss_cls": (1 - weight) * cross_entropy,
            "loss_distill": weight * compute_masked_mean(divergences.sum(dim=1), valid),
        }
