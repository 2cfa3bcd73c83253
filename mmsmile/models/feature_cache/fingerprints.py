"""Hashes of the weights, settings and source code that determine a module's output."""

import inspect
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch
from torch import nn

from mmsmile.utils.tensor_hash import digest_tensors

# The attributes that torch and mmengine set on every module.
FRAMEWORK_ATTRIBUTES = {*vars(nn.Module()), "_is_init", "_params_init_info"}


@cache
def hash_model_sources() -> str:
    """Return the SHA-256 of `list_model_source_files`, for outputs of more than one module."""
    return sha256(b"".join(map(Path.read_bytes, list_model_source_files()))).hexdigest()


def list_model_source_files() -> list[Path]:
    """List the source files whose code can change a cached feature."""
    root = Path(__file__).parents[2]
    paths = [path for name in ("models", "ops") for path in (root / name).rglob("*.py")]
    return sorted([*paths, root / "utils/precision.py"])


class ModuleFingerprinter:
    """A hash function for modules, which memoizes its last result until a weight changes."""

    def __init__(self) -> None:
        self._state: object = None
        self._fingerprint = ""

    def __call__(self, module: nn.Module) -> str:
        """Hash a module's weights, settings and source code, and the version of torch.

        Args:
            module: The module, with its submodules.

        Returns:
            A hexadecimal digest.
        """
        tensors = [*module.parameters(), *module.buffers()]
        state = module, [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if state != self._state:
            module_types = dict.fromkeys(type(submodule) for submodule in module.modules())
            sources = [
                inspect.getsource(inspect.getmodule(module_type) or module_type)
                for module_type in module_types
            ]
            settings = [_collect_settings(submodule) for submodule in module.modules()]
            self._fingerprint = digest_tensors(
                f"{torch.__version__} {module} {settings} {sources}", *tensors
            )
            self._state = state
        return self._fingerprint


def _collect_settings(module: nn.Module) -> dict[str, object]:
    """Return the attributes of primitive types, which `repr(module)` may omit."""
    primitive_types = (bool, int, float, str, list, tuple, dict)
    return {
        name: value
        for name, value in vars(module).items()
        if name not in FRAMEWORK_ATTRIBUTES and isinstance(value, primitive_types)
    }
