"""The GPU kernel of `attend_short`: one program for each head of each sequence.

B sequences of N tokens, in H heads of width d.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch_attention(qkv: Tensor, output: Tensor, qkv_gradient: Tensor | None) -> None:
    """Launch the forward or the backward kernel on contiguous tensors.

    Args:
        qkv: (B, N, 3, H, d) queries, keys and values.
        output: (B, N, H, d). The forward pass writes the result to it, and the backward pass reads
            the result's gradient from it.
        qkv_gradient: The (B, N, 3, H, d) destination of the backward pass. None runs the forward
            pass.
    """
    sequence_count, token_count, _, head_count, head_width = qkv.shape
    is_full_precision = qkv.dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32
    _attend_head[(sequence_count * head_count,)](
        qkv,
        output,
        qkv if qkv_gradient is None else qkv_gradient,
        head_width**-0.5,
        token_count,
        head_count,
        head_width,
        max(16, triton.next_power_of_2(token_count)),
        "tf32x3" if is_full_precision else "tf32",
        qkv_gradient is not None,
    )


@triton.jit
def _attend_head(
    qkv: tl.tensor,
    output: tl.tensor,
    qkv_gradient: tl.tensor,
    scale: tl.tensor,
    token_count: tl.constexpr,
    head_count: tl.constexpr,
    head_width: tl.constexpr,
    block_size: tl.constexpr,
    precision: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    """Compute one head's attention matrix in registers. The backward pass recomputes it."""
    width = head_count * head_width
    first_token = (tl.program_id(0) // head_count).to(tl.int64) * token_count
    tokens = tl.arange(0, block_size)
    is_in_bounds = tokens[:, None] < token_count
    channels = (tl.program_id(0) % head_count) * head_width + tl.arange(0, head_width)[None, :]
    input_offsets = (first_token + tokens[:, None]) * (3 * width) + channels
    output_offsets = (first_token + tokens[:, None]) * width + channels
    queries = tl.load(qkv + input_offsets, is_in_bounds, other=0.0)
    keys = tl.load(qkv + input_offsets + width, is_in_bounds, other=0.0)
    values = tl.load(qkv + input_offsets + 2 * width, is_in_bounds, other=0.0)

    logits = scale * tl.dot(queries, tl.trans(keys), input_precision=precision)
    logits = tl.where(tokens[None, :] < token_count, logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, axis=1)[:, None])
    weights *= (1 / tl.sum(weights, axis=1))[:, None]
    cast_weights = weights.to(values.dtype)
    if backward:
        output_gradient = tl.load(output + output_offsets, is_in_bounds, other=0.0)
        value_gradient = tl.dot(tl.trans(cast_weights), output_gradient, input_precision=precision)
        weight_gradient = tl.dot(output_gradient, tl.trans(values), input_precision=precision)
        weight_gradient -= tl.sum(weight_gradient * weights, axis=1)[:, None]
        logit_gradient = (scale * weights * weight_gradient).to(values.dtype)
        query_gradient = tl.dot(logit_gradient, keys, input_precision=precision)
        key_gradient = tl.dot(tl.trans(logit_gradient), queries, input_precision=precision)
        tl.store(qkv_gradient + input_offsets, query_gradient, is_in_bounds)
        tl.store(qkv_gradient + input_offsets + width, key_gradient, is_in_bounds)
        tl.store(qkv_gradient + input_offsets + 2 * width, value_gradient, is_in_bounds)
    else:
        tl.store(
            output + output_offsets,
            tl.dot(cast_weights, values, input_precision=precision),
            is_in_bounds,
        )
