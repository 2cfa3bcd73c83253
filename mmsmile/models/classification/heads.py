"""ArL's heads (Zhang, Koniusz, Jian, Li and Torr, CVPR 2021), and its soft relation label.

N images with K-channel feature maps, C training classes, semantic vectors of length V, and pair
features of length F.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.classification.encoder import ENCODER_CHANNELS


@dataclass(frozen=True)
class ArLConfig:
    """ArL's loss weights and feedback paths. A weight of None omits its head.

    Attributes:
        alpha: The weight of the semantic relation loss.
        beta: The weight of the image classification loss.
        gamma: The weight of the vector regression loss.
        absolute_feedback: Whether the pair trunk also reads the absolute heads' predictions.
        relative_feedback: Whether the class relation head also reads the semantic relation.
    """

    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    absolute_feedback: bool = False
    relative_feedback: bool = False


def compute_soft_relation(left: Tensor, right: Tensor, tau: float) -> Tensor:
    """Compute the soft relation label exp(−‖a − b‖² / τ) of all pairs of vectors.

    Args:
        left: (..., A, V) vectors a.
        right: (..., B, V) vectors b.
        tau: The temperature τ.

    Returns:
        (..., A, B) labels.
    """
    squared_distances = (left[..., None, :] - right[..., None, :, :]).square().sum(dim=-1)
    return (-squared_distances / tau).exp()


class AbsoluteHeads(nn.Module):
    """The heads that predict one image's class and semantic vector.

    Args:
        class_count: C. 0 omits the class head.
        vector_size: V. 0 omits the vector head.
        word_vectors: Whether the targets are unbounded word embeddings. Otherwise a sigmoid limits
            the predicted vector to [0, 1].
    """

    def __init__(self, class_count: int, vector_size: int, word_vectors: bool) -> None:
        super().__init__()
        self.of_class = nn.Linear(ENCODER_CHANNELS, class_count) if class_count else None
        self.of_vector = nn.Linear(ENCODER_CHANNELS, vector_size) if vector_size else None
        self.vector_activation = nn.Identity() if word_vectors else nn.Sigmoid()
        self.out_features = class_count + vector_size

    def forward(
        self, maps: Tensor, labels: Tensor | None = None, vectors: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the predictions, and a loss for each target that is provided.

        Args:
            maps: (N, K, h, w) feature maps.
            labels: (N,) ground-truth class indices.
            vectors: (N, V) ground-truth vectors.

        Returns:
            (N, C + V) class probabilities and vectors, and the losses "class" and "vector".
        """
        pooled = maps.mean(dim=(2, 3))
        losses = {}
        # The empty tensor gives an (N, 0) result when both heads are omitted.
        predictions = [pooled[:, :0]]
        if self.of_class is not None:
            logits = self.of_class(pooled)
            predictions.append(logits.softmax(dim=1))
            if labels is not None:
                losses["class"] = F.cross_entropy(logits, labels)
        if self.of_vector is not None:
            predicted_vectors = self.vector_activation(self.of_vector(pooled))
            predictions.append(predicted_vectors)
            if vectors is not None:
                losses["vector"] = (predicted_vectors - vectors).square().mean()
        return torch.cat(predictions, dim=1), losses


class RelativeHeads(nn.Module):
    """The heads that score a pair's class relation and semantic relation.

    Args:
        in_features: F.
        semantic: Whether to build the semantic relation head.
        feedback: Whether the class relation head also reads the semantic relation.
    """

    def __init__(self, in_features: int, semantic: bool, feedback: bool) -> None:
        super().__init__()
        self.feedback = semantic and feedback
        self.same_class = _build_relation_mlp(in_features + self.feedback)
        self.semantic = _build_relation_mlp(in_features) if semantic else None

    def forward(self, pair_features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Score pairs of images.

        Args:
            pair_features: (..., F) features.

        Returns:
            The (...) float32 logits of the class relation, and those of the semantic relation, or
            None without that head.
        """
        if self.semantic is None:
            return self.same_class(pair_features)[..., 0].float(), None
        semantic_logits = self.semantic(pair_features)
        if self.feedback:
            pair_features = torch.cat([pair_features, semantic_logits.sigmoid()], dim=-1)
        return self.same_class(pair_features)[..., 0].float(), semantic_logits[..., 0].float()


def _build_relation_mlp(in_features: int) -> nn.Module:
    hidden_layer = nn.Linear(in_features, 8)
    output_layer = nn.Linear(8, 1)
    for layer in (hidden_layer, output_layer):
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.ones_(layer.bias)
    return nn.Sequential(hidden_layer, nn.ReLU(), output_layer)
