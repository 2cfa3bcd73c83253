"""AGCM's classifier: attentive proposal fusion, then cosine similarity with a margin.

Shapes: R RoIs with features of dimension D, and C foreground classes.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.roi_heads.cls_predictors.cosine import normalize_with_epsilon


@MODELS.register_module()
class CosineMarginClassifier(nn.Linear):
    """A classifier with logit_c = s · cos(f, w_c), where f is the RoI's fused feature.

    Args:
        in_features: The feature dimension D.
        out_features: The number of classes including background, C + 1.
        scale: The initial value of the learned scale s.
        margin: Subtracted in training from the cosine of a foreground RoI's ground-truth class.
        fusion: The fraction of f that comes from the other RoIs of the same group.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        scale: float = 20.0,
        margin: float = 0.2,
        fusion: float = 0.2,
    ) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.scale_factor = nn.Parameter(torch.tensor([float(scale)]))
        self.cosine_margin = margin
        self.fusion_weight = fusion

    def forward(self, features: Tensor, valid: Tensor | None = None) -> Tensor:
        """Fuse and classify RoIs.

        Args:
            features: (R, D) features.
            valid: The groups and their validity mask, as in `fuse_proposals`.

        Returns:
            (R, C + 1) float32 logits, without the margin.
        """
        with torch.autocast(features.device.type, enabled=False):
            fused = fuse_proposals(features.float(), self.fusion_weight, valid)
            cosines = F.linear(normalize_with_epsilon(fused), normalize_with_epsilon(self.weight))
            return self.scale_factor * cosines

    def apply_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Subtract the scaled margin from the logit of each foreground RoI's ground-truth class.

        Args:
            logits: (R, C + 1) logits.
            labels: (R,) labels, with C for background.

        Returns:
            (R, C + 1) logits for the loss.
        """
        is_gt_class = labels[:, None] == torch.arange(self.out_features - 1, device=labels.device)
        return logits - self.scale_factor * self.cosine_margin * F.pad(is_gt_class, (0, 1))


def fuse_proposals(features: Tensor, fusion_weight: float, valid: Tensor | None = None) -> Tensor:
    """Mix each normalized feature p_i with the normalized attention-weighted sum Σ_j w_ij p_j.

    Args:
        features: (R, D) features.
        fusion_weight: The weight of the sum, from 0 to 1.
        valid: A (groups, R / groups) mask. An RoI is fused with the valid RoIs of its group.
            By default, all RoIs are valid and form one group.

    Returns:
        (R, D) fused features.
    """
    if valid is None:
        valid = features.new_ones(1, len(features), dtype=torch.bool)
    normalized = normalize_with_epsilon(features)
    groups = normalized.unflatten(0, valid.shape)
    with torch.no_grad():
        # As in AGCM, dissimilar proposals get more weight, and w_ij is divided by the sum of row j.
        attention = (-groups @ groups.mT).exp_().mul_(valid[:, None])
        attention.diagonal(dim1=1, dim2=2).zero_()
        weights = attention.div_(attention.sum(dim=2)[:, None] + 1e-5)
    residual = (1 - fusion_weight) * normalized
    context = normalize_with_epsilon((weights @ groups).flatten(0, 1))
    return residual + fusion_weight * context
