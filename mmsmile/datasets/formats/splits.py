"""Selects among a dataset's training, validation and test splits by their names."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.errors import UserError, format_items

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

# Training and selection never read the test split, and no score reads the training split.
SPLITS_BY_PURPOSE: dict[Purpose, tuple[Split, ...]] = {
    "train": ("train",),
    "val": ("val",),
    "test": ("test", "val"),
    "report": ("val", "test"),
}
SPLIT_PATTERNS: dict[Split, str] = {
    "train": "train(ing)?",
    "val": "val(id|idation)?",
    "test": "test(ing)?",
}
# CVAT's name for the images that were assigned to no split.
DEFAULT_SUBSET = "default"


class MissingSplitError(UserError):
    """A dataset is divided into splits, but lacks the requested one."""


def parse_split(name: str) -> Split | None:
    """Determine which split a name denotes.

    Args:
        name: A directory name, file stem or key, such as `Train`, `valid`, `val2017` or `test_2`.

    Returns:
        The split, or None if `name` denotes none.
    """
    for split, pattern in SPLIT_PATTERNS.items():
        if re.fullmatch(rf"{pattern}([-_ ]?\d+)?", name, re.IGNORECASE):
            return split
    return None


def find_split_prefix(directory_names: Sequence[str]) -> Sequence[str]:
    """Find the leading components of a path that lead to a split directory.

    Args:
        directory_names: The components of a relative path.

    Returns:
        The components up to and including the first that denotes a split, or an empty sequence.
    """
    for index, name in enumerate(directory_names):
        if parse_split(name):
            return directory_names[: index + 1]
    return ()


def select_split(
    named_items: Iterable[tuple[str, Item]], purpose: Purpose, source: Path
) -> tuple[Split | None, list[Item]]:
    """Select all the files, directories or keys of the split that suits `purpose`.

    Items that belong to no split are logged. `DEFAULT_SUBSET` is the training split if `source`
    has other splits but none named so.

    Args:
        named_items: A (name, item) pair for each item that holds annotations.
        purpose: What the annotations are read for.
        source: The dataset, for messages.

    Returns:
        The split and its items, or None and all items if no name denotes a split.

    Raises:
        MissingSplitError: If the dataset has splits, but none that suits `purpose`.
    """
    named_items = list(named_items)
    splits = [parse_split(name) for name, _ in named_items]
    if not any(splits):
        return None, [item for _, item in named_items]
    has_train_split = "train" in splits
    groups: dict[Split | None, list[Item]] = {}
    for split, (name, item) in zip(splits, named_items, strict=True):
        is_train_fallback = name.lower() == DEFAULT_SUBSET and not has_train_split
        groups.setdefault("train" if is_train_fallback else split, []).append(item)
    unassigned = groups.pop(None, [])
    for split in SPLITS_BY_PURPOSE[purpose]:
        if split in groups:
            warn_unread_annotations(source, unassigned, "belong to no split")
            return split, groups[split]
    raise MissingSplitError(
        f"{source} has no set named {' or '.join(SPLITS_BY_PURPOSE[purpose])}, only "
        f"{format_items(groups)}. To use one of those, pass its directory or file."
    )


def warn_unread_annotations(source: object, items: Collection[object], reason: str) -> None:
    """Log the annotation files or directories that are not read, if there are any.

    Args:
        source: The dataset.
        items: The files, directories or keys.
        reason: A predicate that follows "these annotations", such as "belong to no split".
    """
    if items:
        logger.warning(
            "%s: these annotations %s and are not read: %s.", source, reason, format_items(items, 5)
        )


def list_subdirectories(directory: Path) -> list[Path]:
    """List the subdirectories that are not hidden.

    Args:
        directory: The parent directory.

    Returns:
        The sorted paths. A split that is linked under two names is listed once.
    """
    paths: dict[tuple[Path, str], Path] = {}
    for path in sorted(directory.glob("[!.]*/")):
        paths.setdefault((path.resolve(), parse_split(path.name) or path.name), path)
    return list(paths.values())


def index_subdirectories(directory: Path) -> dict[str, Path]:
    """Index the subdirectories case-insensitively, as Windows and macOS do.

    Args:
        directory: The parent directory.

    Returns:
        The paths by lower-case name, without hidden directories.
    """
    return {path.name.lower(): path for path in sorted(directory.glob("[!.]*/"))}
