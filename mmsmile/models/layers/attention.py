"""Self-attention with the fastest kernel for its device and its sequence length.

B sequences of N tokens of width D, in H heads of width d.
"""

import torch
from timm.layers import Attention
from torch import Tensor

from mmsmile.models.layers.linear import compute_linear_by_convolution
from mmsmile.ops.short_attention import attend_short, supports_short_attention

# Bounds the memory of the attention weights.
QUERY_CHUNK_SIZE = 512
MIN_CONVOLUTION_TOKEN_COUNT = 1024


class CpuAwareAttention(Attention):
    """timm's `Attention`, with faster kernels for CPUs and for short sequences on a GPU.

    torch's fused CPU kernel gains nothing from bfloat16, and in float32 it always uses MKL.
    """

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """Apply self-attention.

        Args:
            x: (B, N, D) tokens.
            attn_mask: timm's attention mask. A mask selects timm's implementation.
            is_causal: Whether attention is causal, which also selects timm's implementation.

        Returns:
            (B, N, D) tokens.
        """
        is_unmasked = attn_mask is None and not is_causal
        if is_unmasked and supports_short_attention(x, self.head_dim):
            qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1))
            return self.proj(attend_short(qkv).flatten(2))
        if not is_unmasked or not x.is_cpu or torch.compiler.is_compiling():
            return super().forward(x, attn_mask, is_causal)
        if torch.is_autocast_enabled("cpu"):
            attend = _attend_by_matmul
        # For a backward pass, autograd would save all attention weights, unlike the fused kernel.
        elif x.shape[1] >= MIN_CONVOLUTION_TOKEN_COUNT and not x.requires_grad:
            attend = _attend_by_convolution
        else:
            return super().forward(x, attn_mask, is_causal)
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        output = attend(qkv[0] * self.scale, *qkv[1:])
        return self.proj(output.transpose(1, 2).flatten(2))


def _attend_by_matmul(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute attention on (B, H, N, d) tensors, one chunk of scaled `queries` at a time."""
    transposed_keys = keys.mT.contiguous()
    values = values.contiguous()
    chunks = queries.split(QUERY_CHUNK_SIZE, dim=2)
    outputs = [(chunk @ transposed_keys).softmax(dim=-1) @ values for chunk in chunks]
    return torch.cat(outputs, dim=2)


def _attend_by_convolution(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute attention on (B, H, N, d) tensors, with `keys` and `values` as 1×1 kernels."""
    per_head = [tensor.flatten(0, 1).contiguous() for tensor in (queries, keys, values.mT)]
    outputs = []
    for head_queries, head_keys, head_values in zip(*per_head, strict=True):
        for chunk in head_queries.split(QUERY_CHUNK_SIZE):
            weights = compute_linear_by_convolution(chunk, head_keys).softmax(dim=-1)
            outputs.append(compute_linear_by_convolution(weights, head_values))
    return torch.cat(outputs).view(queries.shape)
