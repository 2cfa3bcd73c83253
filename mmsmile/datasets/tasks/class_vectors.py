"""The reader for tables of class vectors: attributes or word embeddings."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsmile.datasets.tasks.class_directories import read_class_names
from mmsmile.utils.class_names import casefold_name, normalize_class_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import read_text

MAX_MAGNITUDE = 1e15


def read_class_vectors(
    path: Path, classes: Sequence[str], names_file: Path | None = None
) -> np.ndarray:
    """Read the vectors of C classes from a table.

    Args:
        path: A `.csv`, `.tsv` or whitespace-separated file. Each row is a class name followed by
            V numbers. Other rows, such as a header, are skipped.
        classes: The class names, which match in any letter case.
        names_file: A file with the name of each row, if the rows have only numbers.

    Returns:
        (C, V) float32 values, in the order of `classes`.

    Raises:
        UserError: If a class has no row, several rows or an invalid row.
    """
    rows = _read_rows(path)
    if names_file is not None:
        names = read_class_names(names_file)
        if len(names) != len(rows):
            raise UserError(
                f"{path} has {len(rows)} rows, but {names_file} has {len(names)} names."
            )
        rows = [
            (line_number, [name, *fields])
            for name, (line_number, fields) in zip(names, rows, strict=True)
        ]
    expected_keys = {casefold_name(name) for name in classes}
    vectors: dict[str, np.ndarray] = {}
    vector_size = None
    for line_number, (name, *fields) in rows:
        key = casefold_name(normalize_class_name(name))
        if key not in expected_keys:
            continue
        if key in vectors:
            raise UserError(f"{path}, line {line_number}: {name!r} has a row already.")
        try:
            vectors[key] = _parse_vector(fields, vector_size)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}.") from error
        vector_size = len(vectors[key])
    missing_classes = [name for name in classes if casefold_name(name) not in vectors]
    if missing_classes:
        raise UserError(f"{path} has no row for these classes: {format_items(missing_classes)}.")
    return np.array([vectors[casefold_name(name)] for name in classes], dtype=np.float32)


def _parse_vector(fields: list[str], expected_size: int | None) -> np.ndarray:
    """Convert the fields after a class name, which may end with a trailing delimiter."""
    if fields[-1:] == [""]:
        fields = fields[:-1]
    vector = np.array(list(map(float, fields)))
    if not (len(vector) and (np.abs(vector) < MAX_MAGNITUDE).all()):
        raise ValueError("it needs finite numbers after the name")
    if expected_size is not None and len(vector) != expected_size:
        raise ValueError(
            f"it has {len(vector)} numbers, but the previous rows have {expected_size}"
        )
    return vector


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the fields of each non-empty row."""
    lines = read_text(path).splitlines()
    default_delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    if default_delimiter is None:
        rows = [line.split() for line in lines]
    else:
        # Spreadsheets in many locales write semicolons to a .csv file.
        candidates = [default_delimiter, ";", "\t"]
        delimiter = max(candidates, key=lambda candidate: sum(candidate in line for line in lines))
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error as error:
            raise UserError(f"{path} is not a valid table: {error}.") from error
    return [(number, fields) for number, fields in enumerate(rows, start=1) if any(fields)]
