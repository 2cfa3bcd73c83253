"""The exception for invalid user input, and validation helpers that raise it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 30


class UserError(Exception):
    """Invalid input or an invalid setting. The commands print its message without a traceback."""


def format_items(items: Iterable[object], limit: int = 8) -> str:
    """Format items as a comma-separated list for a message.

    Args:
        items: The values to list.
        limit: The maximum number of items to show.

    Returns:
        Text such as "a, b and 3 more".
    """
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def require_known_names(kind: str, names: Iterable[str], known_names: Collection[str]) -> None:
    """Check that every name is a known one.

    Args:
        kind: What the names denote, for the error message.
        names: The names to check.
        known_names: The valid names.

    Raises:
        UserError: For the first unknown name.
    """
    for name in names:
        if name not in known_names:
            raise build_unknown_name_error(kind, name, known_names)


def build_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> UserError:
    """Build the error for an unknown name.

    Args:
        kind: What the name denotes, such as "device".
        name: The invalid value.
        known_names: The valid names.

    Returns:
        An error that suggests the closest valid name or, if none is close, lists them.
    """
    choices = list(known_names)
    close_matches = get_close_matches(str(name), choices, n=1)
    if close_matches:
        hint = f"Did you mean {close_matches[0]!r}?"
    else:
        hint = f"Choose from: {format_items(choices, MAX_LISTED_CHOICES)}."
    return UserError(f"Unknown {kind}: {name!r}. {hint}")


def require_integer(key: str, value: object, minimum: int) -> None:
    """Check an integer setting.

    Args:
        key: The name of the setting, for the error message.
        value: The value to check. A boolean is rejected.
        minimum: The smallest valid value.

    Raises:
        UserError: If `value` is not an `int`, or is below `minimum`.
    """
    if type(value) is not int or value < minimum:
        raise UserError(f"{key} must be an integer of at least {minimum}, not {value!r}.")
