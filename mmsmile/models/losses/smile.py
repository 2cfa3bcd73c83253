"""SMILe's combinatorial loss (Majee, Sharp and Iyer, ECCV 2024).

Shapes: N embeddings of dimension D.
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmsmile.models.losses.class_sets import ClassSets
from mmsmile.models.losses.kernels import KERNELS
from mmsmile.models.losses.set_functions import (
    INTER_FUNCTIONS,
    INTRA_FUNCTIONS,
    PADDING_AWARE_FUNCTIONS,
)
from mmsmile.utils.errors import UserError, build_unknown_name_error
from mmsmile.utils.precision import upcast_tensor


@MODELS.register_module()
class SMILeLoss(nn.Module):
    """The loss w · [(1 − η) Σ_k f(A_k) + η Σ_k Σ_{l novel, l ≠ k} I(A_k, A_l)].

    A_k is the set of embeddings of class k. Every label counts as a class, so the caller should
    exclude background. The defaults give the paper's equation. The shipped configs train with
    `reduction="mean"` and a temperature.

    Args:
        novel_labels: The labels of the novel classes.
        intra: The name of the set function f.
        inter: The name of the mutual information function I.
        eta: η, the weight of the inter-class term, from 0 to 1.
        lam: λ, which is passed to both functions.
        kernel: "cosine", "euclidean" or "rbf". Only "cosine" normalizes the embeddings.
        temperature: τ > 0 replaces each maximum by τ · log mean exp(S / τ).
        reduction: "sum", or "mean" to divide each sum by its number of summands.
        loss_weight: w, the factor applied to every term.
        sigma: The bandwidth of the RBF kernel.
        attraction: The weight of an additional term, which is not in the paper: the mean of −S_ij
            over the pairs within a class. Facility location alone only separates classes.

    Raises:
        UserError: If a name is unknown or a value is out of range.
    """

    def __init__(
        self,
        novel_labels: Sequence[int],
        intra: str = "fl",
        inter: str = "flmi",
        eta: float = 0.5,
        lam: float = 1.0,
        kernel: str = "cosine",
        temperature: float = 0.0,
        reduction: str = "sum",
        loss_weight: float = 1.0,
        sigma: float = 1.0,
        attraction: float = 0.0,
    ) -> None:
        super().__init__()
        for option, value, choices in (
            ("intra", intra, INTRA_FUNCTIONS),
            ("inter", inter, INTER_FUNCTIONS),
            ("kernel", kernel, KERNELS),
            ("reduction", reduction, ("sum", "mean")),
        ):
            if value not in choices:
                raise build_unknown_name_error(f"{option} for SMILeLoss", value, choices)
        if not (0 <= eta <= 1 and temperature >= 0 and sigma > 0):
            raise UserError(
                "SMILeLoss requires 0 ≤ eta ≤ 1, temperature ≥ 0 and sigma > 0, but got "
                f"eta={eta}, temperature={temperature} and sigma={sigma}."
            )
        self.novel_labels: Tensor
        labels = torch.tensor(list(novel_labels), dtype=torch.long)
        self.register_buffer("novel_labels", labels, persistent=False)
        self.intra = INTRA_FUNCTIONS[intra]
        self.inter = INTER_FUNCTIONS[inter]
        self.eta = eta
        self.lam = lam
        self.kernel = kernel
        self.sigma = sigma
        self.temperature = temperature
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.attraction = attraction

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            embeddings: (N, D) vectors.
            labels: (N,) labels.

        Returns:
            The sum of `terms`, a scalar in float32 or higher precision.
        """
        return torch.stack(list(self.terms(embeddings, labels).values())).sum()

    def terms(
        self, embeddings: Tensor, labels: Tensor, membership: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute each weighted term of the loss.

        Args:
            embeddings: (N, D) vectors.
            labels: (N,) labels.
            membership: (N, classes) one-hot labels, all False for embeddings to exclude. With it,
                all shapes are static, provided that both set functions support padding.

        Returns:
            The scalars `intra`, `inter` and, if its weight is not 0, `attraction`. A term without
                summands is 0, and so is its gradient.

        Raises:
            ValueError: If the shapes of `embeddings` and `labels` do not match.
        """
        if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
            raise ValueError(
                "Expected embeddings of shape (N, D) and labels of shape (N,), but got "
                f"{tuple(embeddings.shape)} and {tuple(labels.shape)}."
            )
        if membership is not None and not {self.intra, self.inter} <= PADDING_AWARE_FUNCTIONS:
            valid = membership.any(dim=1)
            embeddings = embeddings[valid]
            labels = labels[valid]
            membership = None
        if membership is None:
            classes = labels.unique()
            membership = labels[:, None] == classes
        else:
            classes = torch.arange(membership.shape[1], device=labels.device)
        is_novel = (classes[:, None] == self.novel_labels.to(labels.device)).any(dim=1)
        with torch.autocast(embeddings.device.type, enabled=False):
            sets = ClassSets(
                upcast_tensor(embeddings),
                membership,
                is_novel,
                self.kernel,
                self.sigma,
                self.temperature,
                mean=self.reduction == "mean",
            )
            terms = {
                "intra": self.loss_weight * (1 - self.eta) * self.intra(sets, self.lam),
                "inter": self.loss_weight * self.eta * self.inter(sets, self.lam),
            }
            if self.attraction:
                intra_pair_count = sets.sizes.square().sum().clamp(min=1)
                mean_similarity = sets.totals.diagonal().sum() / intra_pair_count
                terms["attraction"] = -self.loss_weight * self.attraction * mean_similarity
            return terms
