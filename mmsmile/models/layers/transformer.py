"""MAE's blocks and position embeddings, shared by the ViT encoder and the decoder box head.

D is the token width.
"""

from collections.abc import Sequence
from functools import partial
from math import isqrt
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.layers.attention import CpuAwareAttention
from mmsmile.models.layers.linear import replace_linear_layers

MAE_GRID_SIZE = 14

build_layer_norm: Any = partial(nn.LayerNorm, eps=1e-6)


def build_transformer_blocks(width: int, heads: int, drop_paths: Sequence[float]) -> nn.ModuleList:
    """Build a stack of transformer blocks.

    Args:
        width: D.
        heads: The number of attention heads.
        drop_paths: The stochastic depth probability of each block.

    Returns:
        One block for each of `drop_paths`.
    """
    options: Any = {
        "qkv_bias": True,
        "norm_layer": build_layer_norm,
        "attn_layer": CpuAwareAttention,
    }
    blocks = nn.ModuleList(
        Block(width, heads, drop_path=drop_path, **options) for drop_path in drop_paths
    )
    return replace_linear_layers(blocks)


def build_sincos_position_embedding(width: int) -> Tensor:
    """Build MAE's 2D sine-cosine position embedding.

    The first half of the channels encodes x. timm's builder encodes y there.

    Args:
        width: D.

    Returns:
        The (1, 1 + 14·14, D) embedding: zeros for the class token, then the row-major grid.
    """
    frequencies = 10000.0 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    cell_indices = torch.arange(MAE_GRID_SIZE**2)
    x = (cell_indices % MAE_GRID_SIZE)[:, None] * frequencies
    y = (cell_indices // MAE_GRID_SIZE)[:, None] * frequencies
    grid = torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=1)
    return F.pad(grid, (0, 0, 1, 0)).float()[None]


def resize_position_embedding(embedding: Tensor, height: int, width: int) -> Tensor:
    """Resize the grid of a position embedding by bicubic interpolation.

    Args:
        embedding: A (1, 1 + n·n, D) embedding, whose first entry is for the class token.
        height: The target height in tokens.
        width: The target width in tokens.

    Returns:
        The (1, height·width, D) embedding of the grid, without the class token.
    """
    grid = embedding[:, 1:]
    grid_size = isqrt(embedding.shape[1] - 1)
    if (height, width) == (grid_size, grid_size):
        return grid
    identity = torch.eye(grid_size, dtype=embedding.dtype, device=embedding.device)[None, None]
    # imTED was trained with these scale factors, which sample other points than `size=` does.
    row_scale = (height + 0.1) / grid_size
    column_scale = (width + 0.1) / grid_size
    row_weights = F.interpolate(identity, scale_factor=(row_scale, 1.0), mode="bicubic")[0, 0]
    column_weights = F.interpolate(identity, scale_factor=(column_scale, 1.0), mode="bicubic")[0, 0]
    return resize_grid(grid[0], row_weights, column_weights)[None]


def resize_grid(grid: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Resize a grid of embeddings with two interpolation matrices.

    torch's bicubic kernel on a GPU loops over the channels, and is far slower.

    Args:
        grid: (n·n, D) embeddings in row-major order.
        row_weights: The (h, n) vertical interpolation matrix.
        column_weights: The (w, n) horizontal interpolation matrix.

    Returns:
        The (h·w, D) resized embeddings.
    """
    with torch.autocast(grid.device.type, enabled=False):
        grid_size = row_weights.shape[1]
        resized_rows = (row_weights @ grid.reshape(grid_size, -1)).unflatten(1, (grid_size, -1))
        return (column_weights @ resized_rows).flatten(0, 1)
