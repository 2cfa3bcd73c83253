"""DiGeo's classifier: a simplex equiangular tight frame (ETF), with margins from the class prior.

Shapes: R RoIs with features of dimension D, and N classes including background.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.utils.errors import UserError


@MODELS.register_module()
class ETFClassifier(nn.Module):
    """A classifier with logits E (x + A x), where A is learned.

    The frame E is (N, D), with unit rows at pairwise cosine −1 / (N − 1). Training adds
    log_softmax(2 · sigmoid(m) ⊙ log π) to the logits, which equals log π while m is 0. The prior π
    is each class's fraction of the training boxes.

    Args:
        in_features: The feature dimension D.
        out_features: The number of classes including background, N.
        background_count: The box count of background in π. The default, a fifth of all boxes, is
            close to DiGeo's value on VOC.
        learn_frame: Train E.
        learn_margin: Train m.

    Raises:
        UserError: If `out_features` exceeds `in_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        background_count: float | None = None,
        learn_frame: bool = False,
        learn_margin: bool = False,
    ) -> None:
        super().__init__()
        if out_features > in_features:
            raise UserError(
                "ETFClassifier requires in_features ≥ out_features, but got "
                f"in_features={in_features} and out_features={out_features} (the classes and "
                "background). Increase the box head's feature dimension."
            )
        self.in_features = in_features
        self.out_features = out_features
        self.background_count = background_count
        simplex = (torch.eye(out_features) - 1 / out_features) / (1 - 1 / out_features) ** 0.5
        frame = F.pad(simplex, (0, in_features - out_features))
        self.frame = nn.Parameter(frame, requires_grad=learn_frame)
        self.margin = nn.Parameter(torch.zeros(out_features), requires_grad=learn_margin)
        self.mapping = nn.Linear(in_features, in_features, bias=False)
        nn.init.normal_(self.mapping.weight, std=0.01)
        self.log_prior: Tensor
        # NaN makes the loss non-finite if training starts without `set_class_counts`.
        self.register_buffer("log_prior", torch.full([out_features], torch.nan), persistent=False)

    def set_class_counts(self, counts: Tensor) -> None:
        """Set the class prior π.

        Args:
            counts: (N − 1,) number of training boxes of each foreground class.
        """
        counts = counts.float().clamp(min=1)
        background_count = self.background_count or counts.sum().item() / 5
        counts = F.pad(counts, (0, 1), value=background_count)
        self.log_prior.copy_((counts / counts.sum()).log())

    def forward(self, features: Tensor) -> Tensor:
        """Classify RoIs.

        Args:
            features: (R, D) features.

        Returns:
            (R, N) logits, without the margins.
        """
        return F.linear(features + self.mapping(features), self.frame)

    def apply_margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Add the margins that derive from the class prior.

        Args:
            logits: (R, N) logits.
            labels: Unused, since these margins are the same for every RoI.

        Returns:
            (R, N) logits for the loss.
        """
        return logits + (2 * self.margin.sigmoid() * self.log_prior).log_softmax(dim=0)
