"""Download and reading of pretrained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mmsmile.models.weights.loading import read_torch_file
from mmsmile.utils.errors import UserError

SAFETENSORS_FILE_NAME = "model.safetensors"
_loaded_files: ContextVar[dict[str, Path]] = ContextVar("loaded_files")


@contextmanager
def record_pretrained_files() -> Iterator[dict[str, Path]]:
    """Record which files `read_pretrained_weights` reads within the block.

    Yields:
        A dict from each source to its local file, filled as the sources are read.
    """
    token = _loaded_files.set({})
    try:
        yield _loaded_files.get()
    finally:
        _loaded_files.reset(token)


def read_pretrained_weights(source: str) -> dict[str, Tensor]:
    """Read pretrained weights, downloading them if necessary.

    Args:
        source: A `.pth` or `.safetensors` file, a directory that contains `model.safetensors`, a
            Hugging Face model name, or a URL.

    Returns:
        The state dict, on the CPU.

    Raises:
        UserError: The download fails, or the file is unreadable.
    """
    path = _resolve_source(source)
    _loaded_files.get({})[source] = path
    return read_weight_file(path)


def read_weight_file(path: Path) -> dict[str, Tensor]:
    """Read a local state dict.

    Args:
        path: A `.safetensors` file, or a file of `torch.save`.

    Returns:
        The tensors by name.

    Raises:
        UserError: If the file is missing, damaged or not a state dict.
    """
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error
    return extract_state_dict(read_torch_file(path), path)


def extract_state_dict(content: dict[str, object], path: Path) -> dict[str, Tensor]:
    """Extract the weights from a checkpoint.

    Args:
        content: A state dict, or a dict with one under "model" or "state_dict".
        path: The checkpoint's file, for the error message.

    Returns:
        The state dict.

    Raises:
        UserError: `content` has none of these forms.
    """
    weights = content.get("model", content.get("state_dict", content))
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise UserError(
            f"{path} must contain a dict of tensors, at the top level or under the key 'model' or "
            "'state_dict'."
        )
    return weights


def _resolve_source(source: str) -> Path:
    path = Path(source).expanduser()
    try:
        if source.startswith(("https://", "http://")):
            return _download_file(source)
        if path.is_dir():
            return path / SAFETENSORS_FILE_NAME
        if path.exists() or path.suffix in (".pth", ".pt", ".bin", ".safetensors"):
            return path
        return Path(hf_hub_download(source, SAFETENSORS_FILE_NAME))
    except (OSError, ValueError, RuntimeError, HTTPException) as error:
        raise UserError(
            f"{source} is not a local file, and downloading it failed: {error}\n"
            "Without a network, pass a local copy with --cfg-options model.pretrained=FILE."
        ) from error


def _download_file(url: str) -> Path:
    """Download `url` to torch's cache, unless it is cached.

    A file name such as `resnet-6cc46731.pth` includes a prefix of the SHA-256, which is verified.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # One process per machine downloads, and the others wait for its file.
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            hash_match = torch.hub.HASH_REGEX.search(path.name)
            hash_prefix = hash_match[1] if hash_match else None
            with TemporaryDirectory(dir=path.parent) as directory:
                temporary_path = Path(directory, path.name)
                torch.hub.download_url_to_file(url, str(temporary_path), hash_prefix)
                # torch accepts a truncated response, which would then stay in the cache.
                read_weight_file(temporary_path)
                temporary_path.replace(path)
    return path
