"""The projection head on which SMILe, or any other embedding loss, is computed.

Shapes: B images with R sampler slots each. The loss receives N RoIs.
"""

from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmengine.logging import MessageHub
from torch import Tensor, nn

from mmsmile.models.losses.kernels import normalize_vectors
from mmsmile.models.roi_heads.embedding_bank import EmbeddingBank
from mmsmile.utils.precision import upcast_tensor


class LabeledRoIs(NamedTuple):
    """RoI features with their assignment. The leading dimensions are (B, R) or (N,).

    Attributes:
        features: (..., D) features.
        labels: (...) labels, including background.
        ious: (...) maximum IoU with a ground-truth box.
        valid: (...) mask that is False on padding.
    """

    features: Tensor
    labels: Tensor
    ious: Tensor
    valid: Tensor


@MODELS.register_module()
class CombHead(nn.Module):
    """A training-only head that projects foreground RoIs to unit vectors and applies a loss.

    Args:
        in_channels: The dimension of the features that the box head's classifier reads.
        loss: Config of a module called as `loss(embeddings, labels)`. If it has a method `terms`
            with these arguments, each term that the method returns is logged by name. If it has a
            parameter `membership`, it receives a static number of embeddings, and an (N, classes)
            one-hot mask that is all False for the embeddings to exclude.
        embed_channels: The embedding dimension. None omits the projection, so that the loss
            applies to the normalized features.
        iou_threshold: RoIs with a lower IoU with their ground-truth box are excluded.
        skip_single_label: Skip a set of RoIs that all have the same label, with background
            counted as a label, as PDC does.
        contrast_all: Pass every RoI to the loss, including background, as FSCE does. A third
            argument, `anchors`, marks those that reach `iou_threshold`.
        halve_at: Fractions of the training iterations. The loss weight is halved at each.
        with_background: Pass background RoIs to the loss too, as an additional class.
        others: Arguments of an `EmbeddingBank`, whose embeddings are appended to the batch's.

    Raises:
        ValueError: If both `contrast_all` and `others` are set.
    """

    def __init__(
        self,
        in_channels: int,
        loss: dict[str, Any],
        embed_channels: int | None = 128,
        iou_threshold: float = 0.5,
        skip_single_label: bool = False,
        contrast_all: bool = False,
        halve_at: Sequence[float] = (),
        with_background: bool = False,
        others: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if contrast_all and others:
            raise ValueError(
                f"CombHead got contrast_all=True and others={others}, which are mutually "
                "exclusive. Remove one of them."
            )
        self.iou_threshold = iou_threshold
        self.skip_single_label = skip_single_label
        self.contrast_all = contrast_all
        self.halve_at = halve_at
        self.with_background = with_background
        self.head = (
            _build_projection(in_channels, embed_channels) if embed_channels else nn.Identity()
        )
        embedding_dim = embed_channels or in_channels
        self.others = EmbeddingBank(embedding_dim, **others) if others else None
        self.loss_comb = MODELS.build(loss)
        loss_function = getattr(self.loss_comb, "terms", self.loss_comb.forward)
        self.loss_takes_membership = "membership" in signature(loss_function).parameters
        self.weight_factor = 1.0

    def forward(self, features: Tensor) -> Tensor:
        """Project RoI features to embeddings.

        Args:
            features: (N, in_channels) features.

        Returns:
            (N, embed_channels) unit vectors, in float32 or higher precision.
        """
        return normalize_vectors(upcast_tensor(self.head(features)))

    def update_schedule(self) -> None:
        """Set `weight_factor` from the current iteration and `halve_at`."""
        message_hub = MessageHub.get_current_instance()
        progress = message_hub.get_info("iter", 0) / message_hub.get_info("max_iters", 1)
        self.weight_factor = 0.5 ** sum(progress >= fraction for fraction in self.halve_at)

    def compute_losses(
        self,
        rois: LabeledRoIs,
        background_label: int,
        max_positive_count: int,
        replayed_rois: LabeledRoIs | None = None,
    ) -> dict[str, Tensor]:
        """Select RoIs, embed them and compute the loss.

        Args:
            rois: (B, R) sampled RoIs, with each image's positives first.
            background_label: The label of background, which is the highest label.
            max_positive_count: No slot at or after this index is positive.
            replayed_rois: Additional RoIs from the memory, with one leading dimension.

        Returns:
            The scalar `loss_comb`, or `loss_<name>` for each of the loss's `terms`.
        """
        has_multiple_labels = ((rois.labels != rois.labels[:1, :1]) & rois.valid).any()
        if not (self.contrast_all or self.with_background):
            rois = LabeledRoIs(*(field[:, :max_positive_count] for field in rois))
        rois = LabeledRoIs(*(field.flatten(0, 1) for field in rois))
        if replayed_rois is not None:
            has_multiple_labels = has_multiple_labels | replayed_rois.valid.any()
            rois = LabeledRoIs(*(torch.cat(pair) for pair in zip(rois, replayed_rois, strict=True)))
        features, labels, ious, valid = rois
        is_accurate = ious >= self.iou_threshold
        embeddings = self(features)
        if self.contrast_all:
            loss_inputs = [embeddings, labels, is_accurate]
        else:
            valid = valid & is_accurate.where(labels != background_label, self.with_background)
            if self.skip_single_label:
                valid = valid & has_multiple_labels
            if self.others is not None:
                embeddings, labels, valid = self.others(embeddings, labels, valid)
            loss_inputs = [embeddings, labels]

        loss_function = getattr(self.loss_comb, "terms", self.loss_comb)
        if self.loss_takes_membership:
            classes = torch.arange(background_label + 1, device=valid.device)
            membership = (labels[:, None] == classes) & valid[:, None]
            terms = loss_function(*loss_inputs, membership=membership)
        else:
            terms = loss_function(*(tensor[valid] for tensor in loss_inputs))
        if not isinstance(terms, dict):
            terms = {"comb": terms}
        return {f"loss_{name}": self.weight_factor * value for name, value in terms.items()}


def _build_projection(in_channels: int, out_channels: int) -> nn.Module:
    hidden_layer = nn.Linear(in_channels, in_channels)
    output_layer = nn.Linear(in_channels, out_channels)
    for layer in (hidden_layer, output_layer):
        nn.init.kaiming_uniform_(layer.weight, a=1)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(hidden_layer, nn.ReLU(), output_layer)
