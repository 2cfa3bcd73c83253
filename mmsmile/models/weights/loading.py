"""Reading of weight files without code execution, and strict loading into a model."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from mmsmile.utils.errors import UserError, format_items

# Regular expressions and their replacements, applied in order.
RenameRules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


class PickleStub:
    """An inert replacement for a pickled object that is stored with the weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        """Discard the pickled state."""
        pass


# Globals in the checkpoints of MAE, detectron2 and mmengine. The real `getattr` could run code.
STUBBED_PICKLE_GLOBALS: list[Any] = [
    (PickleStub, name)
    for name in (
        "argparse.Namespace",
        "builtins.getattr",
        "mmengine.logging.history_buffer.HistoryBuffer",
        "numpy.core.multiarray._reconstruct",
        "numpy.core.multiarray.scalar",
        "numpy._core.multiarray._reconstruct",
        "numpy._core.multiarray.scalar",
        "numpy.dtype",
        "numpy.ndarray",
    )
]
UNSAFE_FILE_MESSAGE = (
    "is not a file of only tensors and primitive types. It was not loaded, because unpickling "
    "other objects could run code."
)


def read_torch_file(path: Path) -> dict[str, Any]:
    """Read a file of `torch.save` with `weights_only=True`.

    Args:
        path: The file.

    Returns:
        Its top-level dict, with tensors on the CPU and `STUBBED_PICKLE_GLOBALS` stubbed.

    Raises:
        UserError: The file is missing, corrupt or unsafe, or does not contain a dict.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with torch.serialization.safe_globals(STUBBED_PICKLE_GLOBALS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise UserError(f"{path} {UNSAFE_FILE_MESSAGE}") from error
    except Exception as error:  # The exception type depends on where the file is corrupt.
        raise UserError(f"Cannot read {path}. It may be damaged or truncated: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} contains a {type(content).__name__}, not a dict of weights.")
    return content


@contextmanager
def force_weights_only_load() -> Iterator[None]:
    """Apply `read_torch_file`'s restrictions to every `torch.load`, such as those of `init_cfg`.

    Raises:
        UserError: The block loads an unsafe file.
    """
    variables = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    try:
        with (
            _override_environment(variables),
            torch.serialization.safe_globals(STUBBED_PICKLE_GLOBALS),
        ):
            yield
    except UnpicklingError as error:
        raise UserError(f"A checkpoint in the model's init_cfg {UNSAFE_FILE_MESSAGE}") from error


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment `variables` within the block, then restore their previous values."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def rename_key(key: str, rules: RenameRules) -> str:
    """Rename a state dict key.

    Args:
        key: The original key.
        rules: Pairs of a regular expression and its replacement, applied in order.

    Returns:
        The renamed key.
    """
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def load_weights_strictly(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    source: object,
    optional_keys: Collection[str] = (),
) -> None:
    """Load a state dict that matches the model exactly, or raise without modifying the model.

    Args:
        model: The model to load into.
        weights: The state dict.
        source: The origin of `weights`, for the error message.
        optional_keys: Keys of `model` that keep their values if `weights` lacks them.

    Raises:
        UserError: A key is missing or unexpected, or a shape differs.
    """
    model_state_dict = model.state_dict()
    provided_keys = {*weights, *optional_keys}
    keys_by_problem = {
        "Missing keys": [key for key in model_state_dict if key not in provided_keys],
        "Unexpected keys": [key for key in weights if key not in model_state_dict],
        "Shape mismatches": [
            f"{key} ({list(value.shape)} in the file, "
            f"{list(model_state_dict[key].shape)} in the model)"
            for key, value in weights.items()
            if key in model_state_dict and value.shape != model_state_dict[key].shape
        ],
    }
    details = [
        f"{problem}: {format_items(keys, 4)}." for problem, keys in keys_by_problem.items() if keys
    ]
    if details:
        raise UserError(" ".join([f"{source} does not match this config's model.", *details]))
    model.load_state_dict({**model_state_dict, **weights})
