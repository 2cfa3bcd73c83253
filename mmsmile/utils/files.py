"""Text and JSON file I/O, with errors that name the file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mmsmile.utils.errors import UserError

Content = TypeVar("Content")
MAX_FILE_BYTES = 4_000_000_000
# For a file that holds settings or the annotations of a single image.
MAX_SMALL_FILE_BYTES = 10_000_000


def require_max_file_size(path: Path, max_bytes: int) -> None:
    """Check the size of a file before it is read into memory.

    Args:
        path: An existing file.
        max_bytes: The size limit.

    Raises:
        UserError: If the file is larger than `max_bytes`.
    """
    size = path.stat().st_size
    if size > max_bytes:
        raise UserError(
            f"{path} has {size:,} bytes, and the limit for such a file is {max_bytes:,}."
        )


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Read a UTF-8 text file.

    Args:
        path: The file.
        max_bytes: The size limit.

    Returns:
        The text, without a byte order mark.

    Raises:
        UserError: If the file is unreadable, too large or not UTF-8.
    """
    try:
        require_max_file_size(path, max_bytes)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    """Read a JSON file.

    Args:
        path: The file.

    Returns:
        The decoded value.

    Raises:
        UserError: If the file is unreadable or not valid JSON.
    """
    try:
        return json.loads(read_text(path))
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be read.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def read_typed_json(path: Path, schema: type[Content], description: str) -> Content:
    """Read a JSON file and validate it against a schema.

    Args:
        path: The file.
        schema: A type that msgspec supports. Keys that it does not declare are skipped, and
            numeric strings are converted to numbers.
        description: The expected kind of file, as in "<path> is not <description>".

    Returns:
        An instance of `schema`.

    Raises:
        UserError: If the file is unreadable, is not valid JSON, or does not match `schema`.
    """
    try:
        try:
            return msgspec.json.decode(read_text(path), type=schema, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            if isinstance(error, msgspec.ValidationError):
                raise
            # Many datasets have NaN in empty fields. Python's `json` accepts it; msgspec does not.
            return msgspec.convert(read_json(path), schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not {description}: {error}.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file through a temporary one, so that no reader sees partial content.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        The temporary path to write. It replaces `path` if the block raises no exception.

    Raises:
        UserError: If writing or renaming raises an `OSError`.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write a JSON file atomically.

    Args:
        path: The destination.
        content: A JSON-serializable value.
        indent: The number of spaces per nesting level, or None for a single line.
    """
    with write_atomically(path) as temporary_path:
        text = json.dumps(content, indent=indent, ensure_ascii=False)
        # Surrogates from a file name that is not UTF-8 become JSON escape sequences.
        temporary_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
