"""MAE's decoder as a box head.

Shapes: R RoIs of N = s×s tokens with dimension D, and C foreground classes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from mmdet.models import BBoxHead
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmsmile.models.layers.transformer import (
    build_layer_norm,
    build_sincos_position_embedding,
    build_transformer_blocks,
    resize_position_embedding,
)

# From this many elements in the inputs of all blocks, a training pass is compiled on a GPU and
# uses activation checkpointing on a CPU. Autograd would otherwise save 16 times as many elements.
LARGE_PASS_ELEMENT_COUNT = 2**24
# The number of token elements per chunk on a CPU, which is fastest while they fit in its cache.
CPU_ELEMENT_CHUNK_SIZE = 2**20


@MODELS.register_module()
class DecoderBBoxHead(BBoxHead):
    """A transformer over the positions of a pooled RoI, whose mean token feeds the output layers.

    Args:
        in_channels: The encoder's token dimension.
        width: The decoder's token dimension D.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        **kwargs: Arguments of `BBoxHead`, such as the class count, the box coder and the losses.
    """

    def __init__(self, in_channels: int, width: int, depth: int, heads: int, **kwargs: Any) -> None:
        # An empty init_cfg keeps the default initialization of the output layers, as in imTED.
        super().__init__(in_channels=width, roi_feat_size=1, init_cfg=[], **kwargs)
        self.norm = build_layer_norm(in_channels)
        self.decoder_embed = nn.Linear(in_channels, width)
        self.decoder_pos_embed: Tensor
        self.register_buffer("decoder_pos_embed", build_sincos_position_embedding(width))
        self.decoder_blocks = build_transformer_blocks(width, heads, [0.0] * depth)
        self.decoder_box_norm = build_layer_norm(width)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Classify and regress RoIs.

        Args:
            features: (R, in_channels, s, s) pooled features.

        Returns:
            (R, C + 1) logits and (R, 4C) deltas.
        """
        tokens = features.flatten(2).transpose(1, 2)
        pos_embed = resize_position_embedding(self.decoder_pos_embed, *features.shape[2:])
        element_count = len(tokens) * pos_embed.numel() * len(self.decoder_blocks)
        is_large_pass = element_count >= LARGE_PASS_ELEMENT_COUNT and torch.is_grad_enabled()
        block_runner: Callable[..., Tensor]
        if tokens.is_cpu:
            block_runner = partial(run_block, use_checkpointing=is_large_pass)
            chunks = tokens.split(max(1, CPU_ELEMENT_CHUNK_SIZE // pos_embed.numel()))
            mean_tokens = torch.cat(
                [self._decode_tokens(chunk, pos_embed, block_runner) for chunk in chunks]
            )
        else:
            block_runner = _run_compiled_block if is_large_pass else run_block
            mean_tokens = self._decode_tokens(tokens, pos_embed, block_runner)
        return super().forward(self.decoder_box_norm(mean_tokens))

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        """Group the pretrained parameters for layer-wise learning rate decay.

        Returns:
            The parameters of each layer, from input to output.
        """
        embedding_parameters = [*self.norm.parameters(), *self.decoder_embed.parameters()]
        return [embedding_parameters, *(list(block.parameters()) for block in self.decoder_blocks)]

    def _decode_tokens(
        self, tokens: Tensor, pos_embed: Tensor, block_runner: Callable[..., Tensor]
    ) -> Tensor:
        """Map (R, N, in_channels) `tokens` to the (R, D) mean of the last block's output."""
        tokens = self.decoder_embed(self.norm(tokens)) + pos_embed
        for block in self.decoder_blocks:
            tokens = block_runner(block, tokens, return_mean=block is self.decoder_blocks[-1])
        return tokens


def run_block(
    block: Any, tokens: Tensor, return_mean: bool, use_checkpointing: bool = False
) -> Tensor:
    """Run a transformer block.

    Args:
        block: A timm `Block`.
        tokens: (R, N, D) tokens.
        return_mean: Average the tokens. Averaging before the last linear layer saves arithmetic.
        use_checkpointing: Save 2 instead of 16 activations per input element, for 20% more
            arithmetic. Recomputation stops at the input of each residual branch's last layer.

    Returns:
        (R, N, D) tokens, or their (R, D) mean.
    """

    def apply_attention(x: Tensor) -> Tensor:
        return block.attn(block.norm1(x))

    def apply_mlp(x: Tensor) -> Tensor:
        hidden = block.mlp.act(block.mlp.fc1(block.norm2(x)))
        return block.mlp.fc2(hidden.mean(dim=1) if return_mean else hidden)

    def run_branch(branch: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return checkpoint(branch, x, use_reentrant=False) if use_checkpointing else branch(x)

    tokens = tokens + run_branch(apply_attention, tokens)
    shortcut = tokens.mean(dim=1) if return_mean else tokens
    return shortcut + run_branch(apply_mlp, tokens)


def _run_compiled_block(block: Any, tokens: Tensor, return_mean: bool) -> Tensor:
    """Call `run_block`, compiled once for all blocks and any R."""
    torch._dynamo.maybe_mark_dynamic(tokens, 0)
    return _compile_run_block()(block, tokens, return_mean)


@cache
def _compile_run_block() -> Callable[..., Tensor]:
    """Compile `run_block`. If compilation fails, torch warns and runs it eagerly."""
    return torch._dynamo.config.patch(suppress_errors=True)(torch.compile(run_block))
