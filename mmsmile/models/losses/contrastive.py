"""The supervised contrastive loss of FSCE and PDC.

Shapes: N embeddings of dimension D.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmsmile.models.losses.kernels import normalize_vectors
from mmsmile.utils.precision import upcast_tensor

# Finite, because −∞ would give NaN in a row whose entries are all masked.
MASKED_LOGIT = -1e30


@MODELS.register_module()
class ContrastiveLoss(nn.Module):
    """The supervised contrastive loss, normalized as in FSCE.

    The mean over anchors i of −(1 / n_i) Σ_{j ≠ i, y_j = y_i} [s_ij − log Σ_{k ≠ i} exp s_ik].
    s_ij is the cosine similarity divided by the temperature. n_i is the number of embeddings with
    label y_i, including i.

    Args:
        temperature: The divisor of the cosine similarities.
        loss_weight: The factor applied to the loss.
    """

    def __init__(self, temperature: float = 0.2, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.loss_weight = loss_weight

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        anchors: Tensor | None = None,
        membership: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            embeddings: (N, D) vectors.
            labels: (N,) labels.
            anchors: (N,) mask of the anchors. By default, every embedding is an anchor.
            membership: (N, classes) one-hot labels, all False for embeddings to exclude.

        Returns:
            A scalar. It and its gradient are 0 without an anchor or a second embedding.
        """
        if membership is None:
            valid = torch.ones_like(labels, dtype=torch.bool)
        else:
            valid = membership.any(dim=1)
        anchors = valid if anchors is None else anchors & valid
        with torch.autocast(embeddings.device.type, enabled=False):
            normalized = normalize_vectors(upcast_tensor(embeddings))
            is_pair = valid & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
            logits = (normalized @ (normalized / self.temperature).T).where(is_pair, MASKED_LOGIT)
            is_positive = (labels[:, None] == labels) & is_pair
            positive_sums = logits.log_softmax(dim=1).where(is_positive, 0).sum(dim=1)
            log_likelihoods = positive_sums / (is_positive.sum(dim=1) + 1)
            anchor_count = anchors.sum().clamp(min=1)
            return -self.loss_weight * (log_likelihoods * anchors).sum() / anchor_count
