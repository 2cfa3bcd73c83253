"""The four-block encoder, and SoSN's second-order pooling.

N images, and feature maps of K channels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.utils.precision import upcast_tensor

ENCODER_CHANNELS = 64
POWER_NORMALIZATION_ETA = 100
PIXEL_CHUNK_SIZE = 2**15


class ConvBlock(nn.Module):
    """A 3×3 convolution to 64 channels, BatchNorm, ReLU and optional 2×2 max pooling.

    Args:
        in_channels: The number of input channels.
        padding: The convolution's padding.
        pool: Whether to apply max pooling.
    """

    def __init__(self, in_channels: int, padding: int, pool: bool) -> None:
        super().__init__()
        self.conv = build_convolution(in_channels, padding)
        self.norm = nn.BatchNorm2d(ENCODER_CHANNELS)
        self.padding = padding
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        """Apply the block.

        Args:
            maps: (N, in_channels, H, W) inputs.

        Returns:
            (N, 64, h, w) feature maps.
        """
        return self.apply_norm_and_activation(self.conv(maps))

    def apply_norm_and_activation(self, convolved: Tensor) -> Tensor:
        """Apply the layers after the convolution.

        ReLU commutes with max pooling, so it runs last, on a quarter of the values.

        Args:
            convolved: The (N, 64, H, W) output of the convolution.

        Returns:
            (N, 64, h, w) feature maps.
        """
        normalized = self.norm(convolved)
        return F.relu(F.max_pool2d(normalized, 2) if self.pool else normalized)

    def compute_output_size(self, input_size: int) -> int:
        """Compute the block's output size along one spatial axis.

        Args:
            input_size: The input's height or width.

        Returns:
            The output's height or width.
        """
        return (input_size - 2 + 2 * self.padding) // (2 if self.pool else 1)


class FusedInputBlock(ConvBlock):
    """A `ConvBlock` for few input channels, whose large output is memory-bound on a CPU.

    BatchNorm's statistics follow from the moments of the input patches. On a CPU it is therefore
    folded into the convolution, and the images are processed in chunks. That path requires
    `padding=0` and `pool=True`.
    """

    def forward(self, maps: Tensor) -> Tensor:
        """Apply the block, with BatchNorm folded into the convolution on a CPU.

        Args:
            maps: (N, in_channels, H, W) inputs.

        Returns:
            (N, 64, h, w) feature maps.
        """
        norm: Any = self.norm
        if not maps.is_cpu:
            return super().forward(maps)
        chunks = maps.split(max(1, PIXEL_CHUNK_SIZE // maps[0, 0].numel()))
        with torch.autocast("cpu", enabled=False):
            if norm.training:
                mean, variance = self._compute_batch_statistics(chunks)
            else:
                mean, variance = norm.running_mean, norm.running_var
            scale = norm.weight * (variance + norm.eps).rsqrt()
            weight = self.conv.weight * scale[:, None, None, None]
            bias = norm.bias - mean * scale
        outputs = [F.max_pool2d(F.conv2d(chunk, weight, bias), 2) for chunk in chunks]
        return torch.cat(outputs).relu_()

    def _compute_batch_statistics(self, chunks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the convolution output's (K,) mean and variance, and update the running ones."""
        norm: Any = self.norm
        sums = []
        products = []
        patch_count = 0
        for chunk in chunks:
            patches = F.unfold(chunk, 3)
            sums.append(patches.sum(dim=2))
            products.append(patches @ patches.mT)
            patch_count += patches[:, 0].numel()
        patch_mean = torch.cat(sums).double().sum(dim=0) / patch_count
        second_moments = torch.cat(products).double().sum(dim=0) / patch_count
        weight = self.conv.weight.flatten(1).double()
        covariance = second_moments - patch_mean.outer(patch_mean)
        variance = (weight @ covariance * weight).sum(dim=1).clamp(min=0)
        mean = (weight @ patch_mean).to(norm.weight.dtype)
        variance = variance.to(norm.weight.dtype)
        if norm.track_running_stats:
            norm.num_batches_tracked += 1
            norm.running_mean.lerp_(mean.detach(), norm.momentum)
            unbiased_variance = variance.detach() * patch_count / (patch_count - 1)
            norm.running_var.lerp_(unbiased_variance, norm.momentum)
        return mean, variance


def build_convolution(in_channels: int, padding: int) -> nn.Conv2d:
    """Build a 3×3 convolution to 64 channels, without a bias because BatchNorm follows.

    Args:
        in_channels: The number of input channels.
        padding: The padding on each side.

    Returns:
        The layer, with Kaiming-normal weights.
    """
    conv = nn.Conv2d(in_channels, ENCODER_CHANNELS, 3, padding=padding, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return conv


def build_encoder(channels: int) -> nn.Sequential:
    """Build the four-block encoder.

    Args:
        channels: The number of image channels.

    Returns:
        An encoder that maps 84×84 images to 19×19 feature maps, and 28×28 images to 5×5.
    """
    return nn.Sequential(
        FusedInputBlock(channels, padding=0, pool=True),
        ConvBlock(ENCODER_CHANNELS, padding=0, pool=True),
        ConvBlock(ENCODER_CHANNELS, padding=1, pool=False),
        ConvBlock(ENCODER_CHANNELS, padding=1, pool=False),
    )


def pool_second_order(maps: Tensor) -> Tensor:
    """Apply SoSN's second-order pooling.

    Args:
        maps: (N, K, h, w) feature maps.

    Returns:
        (N, 1, K, K) power-normalized autocorrelation matrices, in at least float32.
    """
    with torch.autocast(maps.device.type, enabled=False):
        features = upcast_tensor(maps.flatten(2))
        moments = features @ features.mT / features.shape[2]
        trace = moments.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
        return torch.tanh(POWER_NORMALIZATION_ETA * moments / (2 * trace + 1e-12))[:, None]
