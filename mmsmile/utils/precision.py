"""Helpers for mixed precision."""

import torch
from torch import Tensor


def upcast_tensor(tensor: Tensor) -> Tensor:
    """Convert a tensor to at least float32.

    Args:
        tensor: A tensor of any shape.

    Returns:
        A float32 copy of a half-precision tensor. A float32 or float64 tensor is not copied.
    """
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Get the dtype in which matrix products run on a device.

    Args:
        device: The device whose autocast state is queried.

    Returns:
        The autocast dtype if autocast is enabled, otherwise float32.
    """
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else torch.float32
