"""Recognizes per-image annotation files by their content, so that none is skipped silently."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from pathlib import Path

from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.image_files import walk_files

PREFIX_BYTES = 4096
# The start of a YOLO file, of a VOC file, and of a LabelMe or CreateML file.
SIGNATURES = {
    ".txt": re.compile(rb"\A\s*\d[\d.]*([ \t,;]+[-+.\d][-+.\deE]*){4}"),
    ".xml": re.compile(rb"<annotation[\s>]"),
    ".json": re.compile(rb'"(shapes|annotations)"\s*:'),
}


def read_file_prefix(path: Path, byte_count: int = PREFIX_BYTES) -> bytes:
    """Read the start of a file.

    Args:
        path: The file.
        byte_count: The maximum number of bytes to read.

    Returns:
        The bytes without a UTF-8 byte order mark, or none if `path` is not a file.
    """
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(byte_count).removeprefix(BOM_UTF8)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def is_annotation_file(path: Path) -> bool:
    """Determine whether a file starts like one image's annotations.

    Args:
        path: A `.txt`, `.xml` or `.json` file.

    Returns:
        Whether it matches the signature of its suffix.
    """
    return SIGNATURES[path.suffix.lower()].search(read_file_prefix(path)) is not None


def has_yolo_annotations(directory: Path) -> bool:
    """Search a directory for YOLO annotation files.

    Args:
        directory: It is searched recursively.

    Returns:
        Whether any text file starts with a YOLO row.
    """
    return any(map(is_annotation_file, walk_files(directory, {".txt"})))


def require_single_format(
    unannotated_images: Iterable[Path],
    format_name: str,
    annotation_directory: Path | None = None,
    ignored_suffix: str | None = None,
) -> None:
    """Check that no image is annotated only in another format than the rest of its dataset.

    That happens when LabelImg's format is switched partway through a directory.

    Args:
        unannotated_images: The images without annotations in the dataset's format.
        format_name: The dataset's format, for the error message.
        annotation_directory: Searched in addition to each image's directory.
        ignored_suffix: The suffix of files that were already read.

    Raises:
        UserError: If one of the images has an annotation file.
    """
    candidates = dict.fromkeys(
        directory / f"{image.stem}{suffix}"
        for image in unannotated_images
        for directory in filter(None, (image.parent, annotation_directory))
        for suffix in SIGNATURES
        if suffix != ignored_suffix
    )
    paths = list(filter(is_annotation_file, candidates))
    if paths:
        raise UserError(
            f"The dataset is in {format_name} format, but some of its images are annotated only "
            f"in another: {format_items(paths, 5)}. Convert these files, or move them and their "
            "images."
        )
