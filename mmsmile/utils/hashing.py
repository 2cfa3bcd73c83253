"""SHA-256 hashes of values and files."""

from hashlib import file_digest, sha256
from pathlib import Path

from mmsmile.utils.errors import UserError


def digest_values(*values: object) -> str:
    """Hash Python values.

    Args:
        *values: Values with a deterministic `repr`.

    Returns:
        The hexadecimal SHA-256 of the `repr` of `values`.
    """
    return sha256(repr(values).encode()).hexdigest()


def digest_file(path: Path) -> str:
    """Hash the content of a file.

    Args:
        path: The file.

    Returns:
        The hexadecimal SHA-256.

    Raises:
        UserError: If the file is unreadable.
    """
    try:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
