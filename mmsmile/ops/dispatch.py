"""Selection between an operator's Triton kernel and its portable implementation."""

import sysconfig
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import torch

# Triton builds its launcher as a C extension, and its bfloat16 kernels need Ampere or later.
_HAS_TRITON_TOOLCHAIN = (
    find_spec("triton") is not None
    and any(map(which, ("gcc", "clang")))
    and Path(sysconfig.get_path("include"), "Python.h").is_file()
)
MIN_COMPUTE_CAPABILITY = 8


@torch.compiler.assume_constant_result
def supports_triton(device: torch.device) -> bool:
    """Check whether the Triton kernels can run on a device.

    Args:
        device: The device of the operator's inputs.

    Returns:
        False if the operator must use its portable implementation, which synchronizes on a GPU.
    """
    return (
        _HAS_TRITON_TOOLCHAIN
        and device.type == "cuda"
        # Triton launches on the current device, regardless of its arguments' device.
        and device.index == torch.cuda.current_device()
        and torch.cuda.get_device_capability(device)[0] >= MIN_COMPUTE_CAPABILITY
    )
