"""Device selection and device capabilities."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmsmile.utils.errors import UserError, build_unknown_name_error

DEVICES = ("cpu", "cuda")


def choose_device(requested: str | None = None) -> str:
    """Validate the requested device, or select the default one.

    Args:
        requested: "cpu", "cuda", or None to use CUDA if it is available.

    Returns:
        "cpu" or "cuda".

    Raises:
        UserError: If `requested` is unknown or unavailable.
    """
    if requested is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if requested not in DEVICES:
        raise build_unknown_name_error("device", requested, DEVICES)
    if requested == "cuda" and not torch.cuda.is_available():
        raise UserError("The device is cuda, but torch detects no GPU. Use the device cpu.")
    return requested


def has_bfloat16(device: str) -> bool:
    """Check for native bfloat16 instructions, without which it is slower than float32.

    Args:
        device: "cpu" or "cuda".

    Returns:
        Whether the device has such instructions.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def allow_tf32() -> Iterator[None]:
    """Enable TF32 for CUDA float32 matrix products, as is the default for convolutions."""
    previous = torch.backends.cuda.matmul.allow_tf32
    # The flag also sets torch's global float32 matmul precision, so a CPU run must not set it.
    if torch.cuda.is_initialized():
        torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        if torch.backends.cuda.matmul.allow_tf32 != previous:
            torch.backends.cuda.matmul.allow_tf32 = previous
