"""Hashes of tensors."""

from hashlib import sha256

import torch
from torch import Tensor


def digest_tensors(prefix: str, *tensors: Tensor) -> str:
    """Hash the dtypes, shapes and values of tensors.

    Args:
        prefix: Text that is hashed before the tensors.
        *tensors: Tensors on any device.

    Returns:
        The hexadecimal SHA-256.
    """
    hasher = sha256(prefix.encode())
    for tensor in tensors:
        hasher.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(get_tensor_bytes(tensor))
    return hasher.hexdigest()


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Get the raw bytes of a tensor.

    Args:
        tensor: A tensor on any device.

    Returns:
        Its values in row-major order. A contiguous CPU tensor is not copied.
    """
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
