"""The convolutional trunk that computes features for pairs of images.

G grids, each of A left and B right images. An image has a (C, h, w) descriptor, and a vector of V
predictions from the absolute heads.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.classification.encoder import (
    ENCODER_CHANNELS,
    ConvBlock,
    FusedInputBlock,
    build_convolution,
)


class PairTrunk(nn.Module):
    """Convolutional blocks on each pair of descriptors, concatenated along the channels.

    Args:
        channels: C.
        input_size: The height and width of a descriptor.
        depth: The number of blocks.
        padding: The padding of each convolution.
        feedback_size: V, for the last block to also read both images' absolute predictions, tiled
            over its input. 0 disables this.

    Attributes:
        out_features: F, the length of a pair's feature vector.
    """

    def __init__(
        self, channels: int, input_size: int, depth: int, padding: int, feedback_size: int
    ) -> None:
        super().__init__()
        first_block_type = FusedInputBlock if channels == 1 else ConvBlock
        blocks = [first_block_type(2 * channels, padding, pool=True)]
        blocks += [ConvBlock(ENCODER_CHANNELS, padding, pool=True) for _ in range(depth - 1)]
        self.blocks = nn.ModuleList(blocks)
        self.feedback = build_convolution(2 * feedback_size, padding) if feedback_size else None
        output_size = input_size
        for block in blocks:
            output_size = block.compute_output_size(output_size)
        self.out_features = ENCODER_CHANNELS * output_size**2

    def forward(self, left: Tensor, right: Tensor, *predictions: Tensor) -> Tensor:
        """Compute the features of all pairs in each grid.

        Args:
            left: (G, A, C, h, w) descriptors.
            right: (G, B, C, h, w) descriptors.
            *predictions: The (G, A, V) absolute predictions of `left`, then the (G, B, V) ones of
                `right`.

        Returns:
            (G, A, B, F) pair features.
        """
        first_block, *middle_blocks, last_block = cast(list[ConvBlock], self.blocks)
        if isinstance(first_block, FusedInputBlock) and left.is_cpu:
            # Convolving 2 channels per pair is faster than adding 64 channels per pair.
            maps = first_block(stack_pairs(left, right))
        else:
            convolved = convolve_pairs(first_block.conv, left, right)
            maps = first_block.apply_norm_and_activation(convolved)
        for block in middle_blocks:
            maps = block(maps)
        convolved = last_block.conv(maps)
        if self.feedback is not None:
            # Without padding, a tiled vector convolves to the same value at every position.
            size = maps.shape[2:] if last_block.padding else (3, 3)
            tiled = [tensor[..., None, None].expand(*tensor.shape, *size) for tensor in predictions]
            convolved = convolved + convolve_pairs(self.feedback, *tiled)
        maps = last_block.apply_norm_and_activation(convolved)
        return maps.reshape(*left.shape[:2], right.shape[1], -1)


def stack_pairs(left: Tensor, right: Tensor) -> Tensor:
    """Concatenate the two descriptors of each pair along the channels.

    Args:
        left: (G, A, C, h, w) descriptors.
        right: (G, B, C, h, w) descriptors.

    Returns:
        A channels-last (G·A·B, 2C, h, w) tensor.
    """
    operands = torch.broadcast_tensors(left[:, :, None], right[:, None])
    stacked = torch.cat([operand.movedim(3, 5) for operand in operands], dim=5)
    return stacked.flatten(0, 2).movedim(3, 1)


def convolve_pairs(conv: nn.Conv2d, left: Tensor, right: Tensor) -> Tensor:
    """Compute `conv(stack_pairs(left, right))` as a sum of one convolution per image.

    Args:
        conv: A convolution from 2C to K channels, without a bias.
        left: (G, A, C, h, w) descriptors.
        right: (G, B, C, h, w) descriptors.

    Returns:
        A channels-last (G·A·B, K, h', w') tensor.
    """

    def convolve_images(maps: Tensor, weight: Tensor) -> Tensor:
        convolved = F.conv2d(maps.flatten(0, 1), weight, padding=conv.padding)
        return convolved.permute(0, 2, 3, 1).contiguous().unflatten(0, maps.shape[:2])

    left_weight, right_weight = conv.weight.chunk(2, dim=1)
    left_output = convolve_images(left, left_weight)
    right_output = convolve_images(right, right_weight)
    return (left_output[:, :, None] + right_output[:, None]).flatten(0, 2).permute(0, 3, 1, 2)
