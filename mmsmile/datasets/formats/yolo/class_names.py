"""Finds and parses a YOLO dataset's class names file: a `data.yaml` or a plain list."""

import re
from pathlib import Path
from typing import Any

import yaml

from mmsmile.datasets.formats.sidecars import read_file_prefix
from mmsmile.datasets.formats.splits import index_subdirectories
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import MAX_SMALL_FILE_BYTES, read_text

YAML_SUFFIXES = (".yaml", ".yml")
LABELIMG_NAMES_FILE = "classes.txt"
# The others are CVAT's and Roboflow's for Darknet.
NAME_LIST_FILES = (LABELIMG_NAMES_FILE, "obj.names", "_darknet.labels")
YAML_NULLS = ("", "null", "~", "None")
MAX_YAML_CHARACTERS = 1_000_000


def is_names_file(path: Path) -> bool:
    """Determine from its name whether a file may hold YOLO class names.

    Args:
        path: The file.

    Returns:
        Whether it is a YAML file or one of `NAME_LIST_FILES`.
    """
    return path.suffix.lower() in YAML_SUFFIXES or path.name in NAME_LIST_FILES


def find_names_file(directory: Path) -> Path | None:
    """Find the class names file that applies to a directory.

    Args:
        directory: It is searched first, then a `labels` directory in or beside it, then its
            parent and its grandparent.

    Returns:
        The first file found, or None.

    Raises:
        UserError: If a directory has several dataset YAML files, none of them `data.yaml`.
    """
    ancestors = directory.resolve().parents[:2]
    label_directories = [
        index_subdirectories(parent).get("labels") for parent in (directory, *ancestors[:1])
    ]
    for parent in (directory, *filter(None, label_directories), *ancestors):
        yaml_paths = [
            path
            for path in sorted(parent.glob("[!.]*"))
            if path.suffix.lower() in YAML_SUFFIXES and _is_dataset_yaml(path)
        ]
        default_path = parent / "data.yaml"
        if len(yaml_paths) > 1 and default_path not in yaml_paths:
            raise UserError(
                f"{parent} has several YOLO dataset files. Pass one: {format_items(yaml_paths)}."
            )
        for path in (default_path, *yaml_paths, *(parent / name for name in NAME_LIST_FILES)):
            if path.is_file():
                return path
    return None


def read_names_file(path: Path) -> tuple[dict[int, str], dict[str, Any]]:
    """Read a class names file.

    Args:
        path: A YAML file, or a text file with one name per line.

    Returns:
        The class names by index, and the other keys of a YAML file. All scalars are strings.

    Raises:
        UserError: If the file is invalid.
    """
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    content = _read_yaml(path) if is_yaml else {"names": _read_name_list(path)}
    raw_names = content.pop("names")
    entries = raw_names.items() if isinstance(raw_names, dict) else enumerate(raw_names)
    names = {}
    for key, name in entries:
        if not (str(key).isdecimal() and isinstance(name, str) and normalize_class_name(name)):
            raise UserError(f"{path}: class {key} needs a number and a name.")
        names[int(key)] = normalize_class_name(name)
    if content.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{path}: `nc` is not {len(names)}, the number of class names.")
    return dict(sorted(names.items())), content


def _is_dataset_yaml(path: Path) -> bool:
    """Distinguish a dataset's YAML file from a model's, which has an `nc` too but no split."""
    prefix = read_file_prefix(path, MAX_SMALL_FILE_BYTES)
    keys = set(re.findall(rb"(?<!\w)(names|nc|train|val|test)['\" ]*:", prefix))
    return b"names" in keys or (b"nc" in keys and len(keys) > 1)


def _read_name_list(path: Path) -> list[str]:
    return read_text(path, MAX_SMALL_FILE_BYTES).strip().splitlines()


def _build_default_names(path: Path, class_count: object) -> list[str]:
    """Name the classes of a YAML file with only `nc`: by a list beside it, else as Ultralytics."""
    if not (isinstance(class_count, str) and re.fullmatch(r"[1-9][0-9]{0,4}", class_count)):
        raise UserError(
            f"{path} is not a YOLO data file: it has no list `names`, and no `nc` from 1 to 99,999."
        )
    for name_list in map(path.with_name, NAME_LIST_FILES):
        if name_list.is_file():
            return _read_name_list(name_list)
    return [f"class_{index}" for index in range(int(class_count))]


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SMALL_FILE_BYTES)
    if len(text) > MAX_YAML_CHARACTERS:
        raise UserError(f"{path} is longer than {MAX_YAML_CHARACTERS:,} characters.")
    try:
        # Every scalar stays a string: implicit typing reads `no` as false and `010` as 8.
        content = yaml.load(text, yaml.BaseLoader)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be read.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        content = {}
    content = {key: value for key, value in content.items() if value not in YAML_NULLS}
    if "names" not in content:
        content["names"] = _build_default_names(path, content.get("nc"))
    if not isinstance(content["names"], list | dict):
        raise UserError(f"{path}: `names` must be a list or a mapping, not {content['names']!r}.")
    return content
