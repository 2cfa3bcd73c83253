"""GPU self-attention for short sequences, such as the tokens of one RoI.

torch's fused kernels work on tiles of 128 tokens or more, and are mostly idle on 49.
B sequences of N tokens, in H heads of width d.
"""

from typing import Any

import torch
from torch import Tensor

from mmsmile.ops.dispatch import supports_triton

MAX_TOKEN_COUNT = 64
HEAD_WIDTHS = (16, 32, 64)


def supports_short_attention(tokens: Tensor, head_width: int) -> bool:
    """Check whether `attend_short` supports an attention layer's input.

    Args:
        tokens: The (B, N, H·d) input of the layer.
        head_width: d.

    Returns:
        Whether the device, the data type, N and d are all supported.
    """
    return (
        tokens.is_cuda
        and tokens.shape[1] <= MAX_TOKEN_COUNT
        and head_width in HEAD_WIDTHS
        and tokens.dtype != torch.float64
        and supports_triton(tokens.device)
    )


def _allocate_output(qkv: Tensor) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], *qkv.shape[3:])


@torch.library.custom_op("mmsmile::attend_short", mutates_args=())
def attend_short(qkv: Tensor) -> Tensor:
    """Compute softmax(q kᵀ / √d) v with the Triton kernel.

    Args:
        qkv: (B, N, 3, H, d) queries, keys and values.

    Returns:
        The (B, N, H, d) attention output.
    """
    from mmsmile.ops.triton_kernels.attention import launch_attention

    output = _allocate_output(qkv)
    launch_attention(qkv.contiguous(), output, None)
    return output


@torch.library.custom_op("mmsmile::attend_short_backward", mutates_args=())
def _compute_gradient(qkv: Tensor, gradient: Tensor) -> Tensor:
    from mmsmile.ops.triton_kernels.attention import launch_attention

    qkv_gradient = qkv.new_empty(qkv.shape)
    launch_attention(qkv.contiguous(), gradient.contiguous(), qkv_gradient)
    return qkv_gradient


def _save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


attend_short.register_fake(_allocate_output)
attend_short.register_autograd(
    lambda ctx, gradient: _compute_gradient(*ctx.saved_tensors, gradient), setup_context=_save_input
)
_compute_gradient.register_fake(lambda qkv, _: qkv.new_empty(qkv.shape))
