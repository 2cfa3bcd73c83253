"""TFA's cosine classifier."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F


def normalize_with_epsilon(vectors: Tensor) -> Tensor:
    """Divide each vector by its L2 norm plus 1e-5, as the reference implementations do.

    Args:
        vectors: (N, D) vectors.

    Returns:
        (N, D) vectors of approximately unit norm.
    """
    return vectors / (vectors.norm(dim=1, keepdim=True) + 1e-5)


@MODELS.register_module()
class CosineClassifier(nn.Linear):
    """A classifier with logit_c = scale · cos(x, w_c).

    Each training step first normalizes the stored weight in place, outside autograd. This gives a
    different update than normalizing within the autograd graph.

    Args:
        in_features: The feature dimension D.
        out_features: The number of classes including background, C + 1.
        scale: The factor applied to the cosine similarities.
    """

    def __init__(self, in_features: int, out_features: int, scale: float = 20.0) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        """Classify RoIs.

        Args:
            features: (R, D) features.

        Returns:
            (R, C + 1) float32 logits.
        """
        with torch.no_grad():
            weight = normalize_with_epsilon(self.weight)
            if self.training:
                weight = self.weight.copy_(weight)
        # The scale would amplify the rounding error of half precision.
        with torch.autocast(features.device.type, enabled=False):
            return self.scale * F.linear(normalize_with_epsilon(features.float()), weight)
