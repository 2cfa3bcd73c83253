"""A plain ViT encoder with imTED's four-level pyramid.

B images of H×W pixels; D is the token width.
"""

import os

import numpy as np
import torch
from mmdet.registry import MODELS
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmsmile.models.layers.transformer import (
    build_sincos_position_embedding,
    build_transformer_blocks,
    resize_position_embedding,
)
from mmsmile.utils.errors import build_unknown_name_error

PATCH_SIZE = 16
# The float32 activations that autograd saves for each value of a block's input.
ACTIVATION_BYTES_PER_VALUE = 64


@MODELS.register_module()
class PyramidViT(nn.Module):
    """A ViT that builds every pyramid level from the last block's output, without a LayerNorm.

    Args:
        width: D.
        depth: The number of blocks.
        heads: The number of attention heads.
        drop_path: The last block's stochastic depth probability. It increases linearly from 0.
        checkpointing: Recompute each block in the backward pass, to save memory. "auto" does so
            if the blocks' activations would take over a quarter of the device's memory.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        drop_path: float = 0.0,
        checkpointing: bool | str = False,
    ) -> None:
        super().__init__()
        if checkpointing not in (True, False, "auto"):
            raise build_unknown_name_error(
                "value of checkpointing", checkpointing, ["True", "False", "auto"]
            )
        self.checkpointing = checkpointing
        self.patch_embed = PatchEmbed(None, PATCH_SIZE, embed_dim=width, flatten=False)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(build_sincos_position_embedding(width))
        self.blocks = build_transformer_blocks(
            width, heads, np.linspace(0, drop_path, depth).tolist()
        )
        self.fpn1 = nn.Sequential(
            _build_upsampling_layer(width),
            nn.BatchNorm2d(width),
            nn.GELU(),
            _build_upsampling_layer(width),
        )
        self.fpn2 = nn.Sequential(_build_upsampling_layer(width))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Compute the feature pyramid.

        Args:
            images: (B, 3, H, W) normalized images.

        Returns:
            (B, D, H/s, W/s) feature maps for the strides s = 4, 8, 16 and 32.
        """
        return self.build_pyramid(self.encode_images(images, self.cls_token, self.pos_embed))

    def needs_checkpointing(self, images: Tensor) -> bool:
        """Decide whether a forward pass uses activation checkpointing.

        Args:
            images: The (B, 3, H, W) input of that pass.

        Returns:
            Whether the blocks are recomputed in the backward pass.
        """
        if not torch.is_grad_enabled():
            return False
        if not any(parameter.requires_grad for parameter in self.blocks.parameters()):
            return False
        if self.checkpointing != "auto":
            return bool(self.checkpointing)
        token_count = images[:, 0].numel() // PATCH_SIZE**2
        value_count = token_count * self.cls_token.numel() * len(self.blocks)
        if images.is_cuda:
            memory_bytes = torch.cuda.get_device_properties(images.device).total_memory
        else:
            memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return ACTIVATION_BYTES_PER_VALUE * value_count > memory_bytes / 4

    def encode_images(self, images: Tensor, cls_token: Tensor, pos_embed: Tensor) -> Tensor:
        """Run the patch embedding and the blocks.

        Args:
            images: (B, 3, H, W) normalized images.
            cls_token: The (1, 1, D) class token.
            pos_embed: The (1, 1 + n·n, D) position embedding.

        Returns:
            The last block's (B, D, H/16, W/16) patch tokens.
        """
        patches = self.patch_embed(images)
        batch_size, _, height, width = patches.shape
        tokens = patches.flatten(2).transpose(1, 2) + resize_position_embedding(
            pos_embed, height, width
        )
        class_token = cls_token + pos_embed[:, :1]
        tokens = torch.cat([class_token.expand(batch_size, -1, -1), tokens], dim=1)
        use_checkpointing = self.needs_checkpointing(images)
        for block in self.blocks:
            if use_checkpointing:
                tokens = checkpoint(block, tokens, use_reentrant=False)
            else:
                tokens = block(tokens)
        # Keep the tokens' channels-last layout, in which the convolutions are faster.
        return tokens[:, 1:].contiguous().unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def build_pyramid(self, encoded: Tensor) -> tuple[Tensor, ...]:
        """Resample the encoder's output to the four pyramid levels.

        Args:
            encoded: The (B, D, H/16, W/16) result of `encode_images`.

        Returns:
            (B, D, H/s, W/s) feature maps for the strides s = 4, 8, 16 and 32.
        """
        return self.fpn1(encoded), self.fpn2(encoded), encoded, nn.functional.max_pool2d(encoded, 2)

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        """Group the pretrained parameters by layer, for layer-wise learning rate decay.

        Returns:
            The embeddings' parameters, then those of each block from input to output.
        """
        embedding = [*self.patch_embed.parameters(), self.cls_token, self.pos_embed]
        return [embedding, *(list(block.parameters()) for block in self.blocks)]


def _build_upsampling_layer(width: int) -> nn.Module:
    return nn.ConvTranspose2d(width, width, kernel_size=2, stride=2)
