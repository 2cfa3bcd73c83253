"""Discovery and selection of a classification task's classes, each a directory of images."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, require_known_names
from mmsmile.utils.files import MAX_SMALL_FILE_BYTES, read_text
from mmsmile.utils.image_files import find_images

# The image files of each class, by its name.
ClassImages = dict[str, list[Path]]
SLICE_PATTERN = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?")


def find_class_images(directory: Path) -> ClassImages:
    """Find the classes under a directory.

    Args:
        directory: Every subdirectory of it that contains images, at any depth, is a class.

    Returns:
        The images of each class, sorted by class name. The name is the subdirectory's POSIX path
        relative to `directory`.

    Raises:
        UserError: If there is no image, or an image lies beside the class directories.
    """
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    class_images: ClassImages = {}
    for path in find_images(directory):
        name = normalize_class_name(path.parent.relative_to(directory).as_posix())
        class_images.setdefault(name, []).append(path)
    if not class_images:
        raise UserError(f"{directory} contains no image.")
    if "." in class_images and len(class_images) > 1:
        raise UserError(f"{class_images['.'][0]} is not in a class directory. Move it into one.")
    return dict(sorted(class_images.items()))


def select_classes(root: Path, image_directory: str, selector: str | Sequence[str]) -> ClassImages:
    """Find the classes of one split.

    Args:
        root: The task's `data_root`, to which the other paths are relative.
        image_directory: The task's `images`.
        selector: A directory of class directories. Or a subset of the classes in
            `image_directory`: a slice such as "0::2", a list of names, or a `.txt` file of names.

    Returns:
        The images of each selected class, sorted by class name.

    Raises:
        UserError: If `selector` selects no class, or names an unknown one.
    """
    class_root = root / get_class_root(image_directory, selector)
    class_images = find_class_images(class_root)
    if _is_directory_selector(selector):
        return class_images
    names = _resolve_selector(root, selector, list(class_images))
    if not names:
        raise UserError(
            f"{selector} selects none of the {len(class_images)} classes in {class_root}."
        )
    names = [normalize_class_name(name).replace("\\", "/") for name in names]
    require_known_names(f"class directory in {class_root}", names, class_images)
    return {name: class_images[name] for name in sorted(names)}


def get_class_root(image_directory: str, selector: str | Sequence[str]) -> str:
    """Get the directory to which the names of the selected classes are relative.

    Args:
        image_directory: The task's `images`.
        selector: See `select_classes`.

    Returns:
        `selector` if it is a directory, otherwise `image_directory`.
    """
    return str(selector) if _is_directory_selector(selector) else image_directory


def resolve_class_directory(image_paths: list[Path]) -> str:
    """Identify a class by its directory, which unlike its name does not depend on the selector.

    Args:
        image_paths: The images of one class.

    Returns:
        The absolute path of their directory, with symbolic links resolved.
    """
    return str(image_paths[0].parent.resolve())


def read_class_names(path: Path) -> list[str]:
    """Read a text file with one class name per line.

    Args:
        path: The file. If its lines are numbered from 1, as in CUB, the numbers are dropped.

    Returns:
        The normalized names, in file order.
    """
    text = read_text(path, MAX_SMALL_FILE_BYTES)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    split_lines = [line.split(maxsplit=1) for line in lines]
    is_numbered = all(
        len(fields) == 2 and fields[0] == str(line_number)
        for line_number, fields in enumerate(split_lines, start=1)
    )
    if is_numbered:
        lines = [name for _, name in split_lines]
    return list(map(normalize_class_name, lines))


def _is_directory_selector(selector: str | Sequence[str]) -> bool:
    if not isinstance(selector, str):
        return False
    return not (SLICE_PATTERN.fullmatch(selector) or selector.endswith(".txt"))


def _resolve_selector(root: Path, selector: str | Sequence[str], all_names: list[str]) -> list[str]:
    """Return the class names that a list, a slice of `all_names` or a text file selects."""
    if not isinstance(selector, str):
        return list(selector)
    match = SLICE_PATTERN.fullmatch(selector)
    if match is None:
        return read_class_names(root / selector)
    start, stop, step = (int(group) if group else None for group in match.groups())
    return all_names[start:stop:step]
