"""A single-level neck for a frozen encoder."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F


@MODELS.register_module()
class DilatedNeck(nn.Module):
    """A linear projection of the encoder's tokens, followed by residual dilated convolutions.

    Args:
        in_channels: The dimension of the tokens.
        out_channels: The number of output channels.
        dilations: The dilation of each residual 3×3 convolution.
        dropout: The probability of dropping an input channel for a whole image in training.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dilations: Sequence[int] = (1, 2, 4),
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.project = nn.Linear(in_channels, out_channels)
        self.norm = nn.LayerNorm(out_channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(out_channels, out_channels, 3, padding=dilation, dilation=dilation),
                LayerNorm2d(out_channels),
                nn.ReLU(),
            )
            for dilation in dilations
        ).to(memory_format=torch.channels_last)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the feature map.

        Args:
            tokens: (B, h, w, in_channels) tokens.
            mask: (B, h, w) mask that is False on padding. Features are set to 0 there after each
                layer, which matches the convolutions' zero padding.

        Returns:
            (B, h, w, out_channels) features.
        """
        if self.training:
            # Dropout on the weight's columns equals dropout on the tokens, and is much cheaper.
            weight = self.project.weight
            channel_mask = F.dropout(weight.new_ones(len(tokens), 1, weight.shape[1]), self.dropout)
            image_weights = weight * channel_mask
            projected = torch.baddbmm(self.project.bias, tokens.flatten(1, 2), image_weights.mT)
            projected = projected.unflatten(1, tokens.shape[1:3])
        else:
            projected = self.project(tokens)
        features = self.norm(projected).permute(0, 3, 1, 2)
        if mask is not None:
            features = features * mask[:, None]
        for block in self.blocks:
            features = features + block(features)
            if mask is not None:
                features = features * mask[:, None]
        return features.permute(0, 2, 3, 1)
