"""Small constant tensors, copied to each device once."""

from typing import Any

import torch
from torch import Tensor

# Never evicted: CUDA graphs hold the addresses of these tensors.
_CONSTANTS: dict[tuple[Any, ...], Tensor] = {}


def get_constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `torch.tensor(values)` without a copy from the host, which would synchronize.

    Args:
        values: A number, or nested tuples of numbers.
        device: The device of the result.
        dtype: The data type of the result.

    Returns:
        A tensor that all callers share. Do not modify it.
    """
    key = values, device, dtype
    if key in _CONSTANTS:
        return _CONSTANTS[key]
    with torch.inference_mode(False):
        constant = torch.tensor(values, dtype=dtype, device=device)
    # Tracing gives a fake tensor, which must not outlive the trace.
    if type(constant) is Tensor:
        _CONSTANTS[key] = constant
    return constant
