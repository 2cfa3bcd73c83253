"""Normalization and case-insensitive comparison of class names."""

from collections.abc import Iterable
from unicodedata import normalize


def normalize_class_name(value: object) -> str:
    """Convert a value to the canonical form in which class names are compared.

    Args:
        value: A name from a file, a directory or the command line.

    Returns:
        The stripped string in Unicode NFC. macOS stores é as two code points.
    """
    return normalize("NFC", str(value).strip())


def casefold_name(name: str) -> str:
    """Build the key for comparing a class name case-insensitively.

    Args:
        name: A normalized class name.

    Returns:
        The same key for "Cat" and "cat". A single letter keeps its case, which distinguishes
        classes in character and chess datasets.
    """
    if len(name) <= 1:
        return name
    return name.casefold().replace("\N{NO-BREAK SPACE}", " ")


def map_case_variants(names: Iterable[str], expected_names: Iterable[str]) -> dict[str, str]:
    """Find the names that differ from an expected name only in letter case.

    Args:
        names: The names to look up.
        expected_names: The canonical spellings.

    Returns:
        The expected name for each such variant. Exact matches are omitted.
    """
    expected_names = list(expected_names)
    expected_by_key = {casefold_name(name): name for name in expected_names}
    return {
        name: expected_by_key[casefold_name(name)]
        for name in names
        if casefold_name(name) in expected_by_key and name not in expected_names
    }
