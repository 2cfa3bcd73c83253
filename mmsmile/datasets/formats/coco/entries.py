"""Parses the entries of COCO annotation, result and prediction files."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mmsmile.utils.errors import UserError

Item = TypeVar("Item")


def parse_entries(
    path: Path, section: str, entries: Iterable[Any], parse_entry: Callable[[Any], Item]
) -> list[Item]:
    """Parse each entry of a JSON list.

    Args:
        path: The file, for error messages.
        section: The key of the list, for error messages.
        entries: The list.
        parse_entry: Converts one entry. It may raise `KeyError`, `TypeError` or `ValueError`.

    Returns:
        The result for each entry.

    Raises:
        UserError: If `parse_entry` fails. The message names the file and the entry's index.
    """
    items: list[Item] = []
    try:
        for entry in entries:
            items.append(parse_entry(entry))
    except KeyError as error:
        raise UserError(f"{path}, {section}[{len(items)}]: the key {error} is missing.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{path}, {section}[{len(items)}]: {error}.") from error
    return items


def parse_bbox(bbox: Any) -> list[float]:
    """Parse the `bbox` of an entry.

    Args:
        bbox: The JSON value. Its numbers may be strings.

    Returns:
        x, y, width and height in pixels.

    Raises:
        ValueError: If it is not a list of four numbers.
    """
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox!r}")
    return [float(value) for value in bbox]


def normalize_id(value: object) -> str:
    """Convert an ID to a string, so that 7, 7.0 and "7" are equal.

    Args:
        value: An image ID or a category ID.

    Returns:
        The key under which the ID is looked up.
    """
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def look_up_id(table: Mapping[str, Item], value: object, key: str, table_name: str) -> Item:
    """Look up an ID that an entry refers to.

    Args:
        table: Items by `normalize_id`.
        value: The ID.
        key: The entry's key for the ID, such as "image_id", for the error message.
        table_name: Such as "the images", for the error message.

    Returns:
        The item with that ID.

    Raises:
        ValueError: If `table` lacks the ID.
    """
    try:
        return table[normalize_id(value)]
    except KeyError:
        raise ValueError(f"{key} {value!r} is not among {table_name}") from None
