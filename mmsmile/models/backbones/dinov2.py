"""DINOv2 as a frozen encoder.

An image of H×W pixels has h×w patches, and each block's tokens have width D.
"""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import timm
import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.layers.attention import CpuAwareAttention
from mmsmile.models.layers.linear import replace_linear_layers
from mmsmile.models.layers.transformer import resize_grid
from mmsmile.models.weights.input_normalization import IMAGENET_NORMALIZATION
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.models.weights.pretrained import read_pretrained_weights
from mmsmile.utils.errors import UserError, build_unknown_name_error

PATCH_SIZE = 14
# name -> (timm model name, block count)
DINOV2_ARCHITECTURES = {
    "dinov2_s": ("vit_small_patch14_dinov2.lvd142m", 12),
    "dinov2_b": ("vit_base_patch14_dinov2.lvd142m", 12),
    "dinov2_l": ("vit_large_patch14_dinov2.lvd142m", 24),
}


@MODELS.register_module()
class FrozenDINOv2(nn.Module):
    """A frozen DINOv2 encoder that concatenates the tokens of several blocks.

    Early blocks localize edges, and late blocks carry the semantics.

    Args:
        architecture: A key of `DINOV2_ARCHITECTURES`.
        depths: The increasing fractions of the encoder's depth after which tokens are output.
            Blocks after the last are not built.
    """

    def __init__(self, architecture: str, depths: Sequence[float] = (0.25, 0.5, 0.75, 1)) -> None:
        super().__init__()
        if architecture not in DINOV2_ARCHITECTURES:
            raise build_unknown_name_error("task.backbone", architecture, DINOV2_ARCHITECTURES)
        self.timm_name, block_count = DINOV2_ARCHITECTURES[architecture]
        self.output_depths = [round(fraction * block_count) for fraction in depths]
        valid_depths = sorted(set(self.output_depths) & set(range(1, block_count + 1)))
        if not self.output_depths or self.output_depths != valid_depths:
            raise UserError(
                "model.backbone.depths must be increasing fractions in (0, 1] that select distinct "
                f"blocks of {architecture}'s {block_count}, not {depths}."
            )
        vit: Any = timm.create_model(
            self.timm_name,
            depth=self.output_depths[-1],
            attn_layer=CpuAwareAttention,
            weight_init="skip",
        )
        # The only parameters that weight_init="skip" leaves uninitialized.
        for embedding in (vit.cls_token, vit.pos_embed):
            nn.init.zeros_(embedding)
        self.vit = replace_linear_layers(vit)
        self.out_channels = len(self.output_depths) * vit.embed_dim
        self.requires_grad_(False)
        self.scaling: Tensor
        mean_and_std = torch.stack(IMAGENET_NORMALIZATION.convert_to_rgb_tensors())
        self.register_buffer("scaling", mean_and_std, persistent=False)

    def load_pretrained(self, source: str) -> None:
        """Load DINOv2's weights strictly, except those of the blocks that are not built.

        Args:
            source: "dinov2" to download timm's weights, or a copy of them in any form that
                `read_pretrained_weights` accepts.
        """
        source = f"timm/{self.timm_name}" if source == "dinov2" else source
        weights = {
            key: value
            for key, value in read_pretrained_weights(source).items()
            if not (key.startswith("blocks.") and int(key.split(".")[1]) >= self.output_depths[-1])
        }
        load_weights_strictly(self.vit, weights, source)

    def forward(self, image: Tensor) -> Tensor:
        """Encode one image. Images are not batched, since a ViT would attend to the padding.

        Args:
            image: A (3, H, W) uint8 image in BGR order.

        Returns:
            (h, w, len(depths) · D) patch tokens.
        """
        mean, std = self.scaling[:, :, None, None].unbind()
        pixels = (image.flip(0) - mean) / std
        pixels = F.pad(pixels, (0, -image.shape[2] % PATCH_SIZE, 0, -image.shape[1] % PATCH_SIZE))
        patches = self.vit.patch_embed.proj(pixels[None])
        embedding = self.vit.pos_embed
        grid_size = isqrt(embedding.shape[1] - 1)
        identity = torch.eye(grid_size, device=embedding.device)[None, None]
        row_weights, column_weights = (
            F.interpolate(identity, size=(length, grid_size), mode="bicubic")[0, 0]
            for length in patches.shape[2:]
        )
        tokens = patches.flatten(2).mT + resize_grid(embedding[0, 1:], row_weights, column_weights)
        tokens = torch.cat([self.vit.cls_token + embedding[:, :1], tokens], dim=1)
        outputs = []
        for depth, block in enumerate(self.vit.blocks, start=1):
            tokens = block(tokens)
            if depth in self.output_depths:
                outputs.append(self.vit.norm(tokens[0, 1:]))
        return torch.cat(outputs, dim=1).reshape(*patches.shape[2:], self.out_channels)
