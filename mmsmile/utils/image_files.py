"""Discovery of image files, and parsing of their headers without decoding."""

import os
import struct
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageFile

from mmsmile.utils.errors import UserError
from mmsmile.utils.outputs.generated_images import OUTPUT_MARKER, find_unmarked_outputs

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
IMAGE_SUFFIXES = JPEG_SUFFIXES | {
    *(".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".avif", ".gif"),
    *(".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"),
}
# These are listed as images too, so that reading one raises an error that names it.
UNSUPPORTED_SUFFIXES = {
    *(".heic", ".heif", ".hif", ".jxl", ".tga", ".qoi", ".pcx", ".exr", ".hdr", ".pfm", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
# The EXIF orientations that swap width and height.
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# Pillow warns from half the pixel count at which it raises an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def find_images(directory: Path, recursive: bool = True) -> list[Path]:
    """List the image files under a directory.

    A file of an unsupported type is omitted only if a supported one has the same stem, as after
    a conversion or in a camera's RAW + JPEG mode.

    Args:
        directory: The directory to search, as in `walk_files`.
        recursive: Whether to search subdirectories.

    Returns:
        The sorted paths.
    """
    paths = find_files(directory, IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES, recursive)
    unsupported = {path for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES}
    if not unsupported:
        return paths
    stems = {path.with_suffix("") for path in paths if path not in unsupported}
    return [path for path in paths if path not in unsupported or path.with_suffix("") not in stems]


def find_files(directory: Path, suffixes: Collection[str], recursive: bool = True) -> list[Path]:
    """List the files that `walk_files` yields.

    Args:
        directory: The directory to search.
        suffixes: Lowercase suffixes with the dot. File names match in any letter case.
        recursive: Whether to search subdirectories.

    Returns:
        The sorted paths.
    """
    return sorted(walk_files(directory, suffixes, recursive), key=lambda path: path.parts)


def walk_files(
    directory: Path, suffixes: Collection[str], recursive: bool = True
) -> Iterator[Path]:
    """Iterate over the files under a directory that have one of the given suffixes.

    Hidden files, hidden directories and generated visualizations below `directory` are skipped.
    A directory that several symbolic links lead to is visited once.

    Args:
        directory: The directory to search.
        suffixes: Lowercase suffixes with the dot. File names match in any letter case.
        recursive: Whether to search subdirectories.

    Yields:
        The paths, in file system order within each directory.
    """
    visited: set[str] = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        is_root = not visited
        real_path = os.path.realpath(parent)
        if real_path in visited or (OUTPUT_MARKER in file_names and not is_root):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if recursive and name[0] != ".")
        outputs = () if is_root else find_unmarked_outputs(Path(parent), file_names)
        for name in file_names:
            suffix = os.path.splitext(name)[1].lower()
            if suffix in suffixes and name[0] != "." and name not in outputs:
                yield Path(parent, name)


def require_supported_type(path: Path) -> None:
    """Check the suffix of an image file.

    Args:
        path: The image file. It is not opened.

    Raises:
        UserError: If the suffix is that of an image format without a decoder.
    """
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{path}: {path.suffix[1:].upper()} images are not supported. "
            "Convert it to JPEG or PNG."
        )


def read_header(path: str | Path) -> ImageFile.ImageFile | None:
    """Parse the header of an image file, and reject an image with too many pixels.

    Args:
        path: The image file.

    Returns:
        A closed Pillow image, or None if the file is missing or Pillow cannot parse it. Such a
        failure is left to the decoder, which supports more variants of TIFF.
    """
    try:
        with suppress(OSError, ValueError), Image.open(path) as image:
            return image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large to be read. {error}") from error
    return None


def get_exif_orientation(header: Image.Image) -> int:
    """Get the EXIF orientation that is still to be applied after decoding.

    Args:
        header: A Pillow image, such as the result of `read_header`.

    Returns:
        A value from 1 to 8. It is 1 for TIFF, which the decoders return upright. As in browsers,
        an orientation in XMP metadata or in a malformed EXIF block is ignored.
    """
    exif = Image.Exif()
    with suppress(SyntaxError, ValueError, OSError, struct.error):
        exif.load(header.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1


def read_upright_size(path: Path) -> tuple[int, int]:
    """Read the size of an image from its header.

    Args:
        path: The image file.

    Returns:
        The width and the height in pixels, after the EXIF orientation is applied.

    Raises:
        UserError: If the file is missing, damaged or of an unsupported type.
    """
    require_supported_type(path)
    header = read_header(path)
    if header is None:
        cause = "it is damaged, or is not an image" if path.exists() else "it does not exist"
        raise UserError(f"Cannot read the image {path}: {cause}.")
    width, height = header.size
    return (
        (height, width)
        if get_exif_orientation(header) in TRANSPOSING_ORIENTATIONS
        else (width, height)
    )
