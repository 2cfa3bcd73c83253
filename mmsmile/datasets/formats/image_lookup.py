"""Locates the image files that an annotation file names."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path


def get_subset_name(path: Path) -> str:
    """Derive a subset's name from the name of its annotation file.

    Args:
        path: A file such as `instances_val2017.json` or `val2017.json`.

    Returns:
        A name such as `val2017`.
    """
    return path.stem.removeprefix("instances_").removeprefix("person_keypoints_")


def list_image_directories(path: Path) -> list[Path]:
    """List where COCO, Roboflow, CVAT, Label Studio and FiftyOne put an annotation file's images.

    Args:
        path: The annotation file.

    Returns:
        The candidate directories, in order of precedence. They need not exist.
    """
    name = get_subset_name(path)
    parent = path.parent
    grandparent = path.resolve().parent.parent
    return [
        parent,
        parent / name,
        parent / "images" / name,
        grandparent / name,
        grandparent / "images" / name,
        parent / "images",
        grandparent / "images",
        grandparent,
        parent / "data",
    ]


def build_image_locator(
    directories: Sequence[Path], is_mmsmile_file: bool = False, is_label_studio: bool = False
) -> Callable[[str], str]:
    """Build a function that maps a file name to its path in the first directory that holds it.

    A name that points outside the export, or any of Label Studio's, is a path on the exporting
    machine. If it does not exist, its trailing components are tried, the longest suffix first.

    Args:
        directories: The candidates, in order of precedence.
        is_mmsmile_file: Whether mmsmile wrote the annotation file. Its images are unrelated to its
            location, so a file of the same name beside it is no fallback.
        is_label_studio: Whether Label Studio wrote the annotation file.

    Returns:
        The function. It maps a missing image to a path in the first existing directory.
    """
    search_paths = [str(path) for path in directories if path.is_dir()] or [str(directories[0])]

    def locate_image(file_name: str) -> str:
        names = [file_name]
        is_external = is_label_studio or file_name.startswith(("/", "../")) or ":/" in file_name
        if is_external and not is_mmsmile_file:
            components = [name for name in file_name.split("/") if name not in ("", "..")]
            names += ["/".join(components[start:]) for start in range(len(components))]
        for name in names:
            for directory in search_paths:
                path = os.path.join(directory, name)
                if os.path.exists(path):
                    return path
        return os.path.join(search_paths[0], file_name)

    return locate_image
