"""Image decoding, with EXIF orientation, transparency and 16-bit conversion."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from mmsmile.utils.errors import UserError
from mmsmile.utils.exif_orientation import orient_image
from mmsmile.utils.files import MAX_FILE_BYTES, require_max_file_size
from mmsmile.utils.image_files import (
    JPEG_SUFFIXES,
    get_exif_orientation,
    read_header,
    require_supported_type,
)

DECODE_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
# Cameras put 10, 12 or 14 bits in a 16-bit file, which would be near black as 16.
INTENSITY_SCALES = tuple(2**bit_depth - 1 for bit_depth in (8, 10, 12, 14, 16))
MAX_SCALE_SAMPLES = 256
# Hot pixels and highlights are a smaller fraction of an image.
MAX_CLIPPED_FRACTION = 0.01
# libjpeg's messages for lost pixel data. It also warns of padding and of nonstandard headers,
# which many cameras write.
JPEG_DATA_LOSS = re.compile(
    r"Corrupt JPEG data: (premature end|bad \w+ code|found marker)"
    r"|\d{3,} extraneous bytes before marker 0xd[0-7]"  # Most of a restart interval.
    r"|Unsupported marker|Unsupported JPEG process|Invalid JPEG file structure|Bogus"
)


def read_image(
    path: str, size: tuple[int, int] | None = None, intensity_scale: int | None = None
) -> np.ndarray:
    """Decode an image file. Transparent pixels are composited on white.

    Args:
        path: The image file.
        size: The annotated width and height, if any. The EXIF orientation is applied unless `size`
            matches only the stored pixels. Any other mismatch is an error.
        intensity_scale: See `convert_to_uint8`.

    Returns:
        (height, width, 3) BGR values of type uint8.

    Raises:
        UserError: If the file cannot be decoded, or does not match `size`.
    """
    decoded, header = _decode_file(path)
    stored = convert_to_uint8(decoded, intensity_scale, path)
    if header is not None and header.has_transparency_data:
        rgba = _decode_rgba(path)
        # OpenCV premultiplies the colors of some formats, and Pillow truncates 16-bit ones.
        colors = rgba[..., 2::-1] if decoded.dtype == np.uint8 else stored
        stored = composite_on_white(colors, rgba[..., 3])
    upright = orient_image(stored, 1 if header is None else get_exif_orientation(header))
    if size is None or upright.shape[1::-1] == size:
        return upright
    if stored.shape[1::-1] == size:
        return stored
    raise UserError(
        f"{path} is {stored.shape[1]}×{stored.shape[0]}, but its annotated size is "
        f"{size[0]}×{size[1]}. If it was resized after annotation, its boxes need the same scaling."
    )


def compute_intensity_scale(paths: Iterable[str]) -> int | None:
    """Determine one `intensity_scale` for the 16-bit images of a dataset.

    8-bit JPEG, PNG and TIFF files are not decoded. Of the others, at most `MAX_SCALE_SAMPLES` are,
    evenly spaced in order of path.

    Args:
        paths: The image files.

    Returns:
        The smallest of `INTENSITY_SCALES` that holds their maximum, or None for 8-bit data.
    """
    scales = set()
    for _, image in _sample_16_bit_images(paths):
        scales.add(_fit_intensity_scale(image))
        if INTENSITY_SCALES[-1] in scales:
            break
    return max(scales, default=None)


def find_clipped_image(paths: Iterable[str], intensity_scale: int) -> str | None:
    """Find a 16-bit image that is too bright for an intensity scale.

    Args:
        paths: The image files, which are sampled as in `compute_intensity_scale`.
        intensity_scale: The 16-bit value that becomes 255.

    Returns:
        The first sampled path with more than `MAX_CLIPPED_FRACTION` of its values above
        `intensity_scale`, or None.
    """
    for path, image in _sample_16_bit_images(paths):
        if (image > intensity_scale).mean() > MAX_CLIPPED_FRACTION:
            return path
    return None


def convert_to_uint8(
    image: np.ndarray, intensity_scale: int | None = None, name: str = "The image"
) -> np.ndarray:
    """Convert uint16 values to uint8. A uint8 image is returned unchanged.

    Args:
        image: Values of any shape.
        intensity_scale: The 16-bit value that becomes 255. Greater values are clipped. If None,
            it is the smallest of `INTENSITY_SCALES` that holds the maximum of `image`.
        name: Identifies the image in the error message.

    Returns:
        uint8 values with the shape of `image`.

    Raises:
        UserError: If over half of the values are above twice `intensity_scale`.
    """
    if image.dtype == np.uint8:
        return image
    scale = _fit_intensity_scale(image) if intensity_scale is None else intensity_scale
    if np.count_nonzero(image // 2 > scale) > image.size / 2:
        raise UserError(
            f"{name} has values up to {image.max()}, so it would be white at the model's "
            f"intensity_scale={scale}. Convert it to the training images' bit depth, or train "
            f"with intensity_scale={_fit_intensity_scale(image)}."
        )
    lookup_table = (np.arange(2**16) * 256 // (scale + 1)).clip(max=255).astype(np.uint8)
    return lookup_table[image]


def composite_on_white(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Alpha-blend an image with a white background.

    Args:
        colors: (H, W, 3) uint8 values.
        alpha: (H, W) uint8 opacity. A channel of all zeros is padding, as in many screenshots,
            and is ignored.

    Returns:
        (H, W, 3) uint8 values.
    """
    if not alpha.any() or alpha.min() == 255:
        return np.ascontiguousarray(colors)
    weighted_complement = (255 - colors).astype(np.uint16) * alpha[..., None]
    return (255 - (weighted_complement + 127) // 255).astype(np.uint8)


def resize_to_square(image: np.ndarray, size: int, channels: int) -> np.ndarray:
    """Resize an image to a square, without keeping its aspect ratio.

    Args:
        image: (H, W, 3) uint8 BGR values.
        size: The side length of the output, in pixels.
        channels: 3 for RGB, or 1 for grayscale.

    Returns:
        (channels, size, size) uint8 values.
    """
    if channels not in (1, 3):
        raise UserError(f"channels must be 3 (RGB) or 1 (grayscale), not {channels!r}.")
    resized = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
    converted = cv2.cvtColor(resized, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGR2GRAY)
    return converted.reshape(size, size, channels).transpose(2, 0, 1)


def _decode_file(path: str) -> tuple[np.ndarray, Image.Image | None]:
    """Return the (H, W, 3) stored BGR pixels, of type uint8 or uint16, and the header."""
    try:
        require_max_file_size(Path(path), MAX_FILE_BYTES)
        require_supported_type(Path(path))
        header = read_header(path)
        encoded = np.fromfile(path, dtype=np.uint8)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if header is not None and header.format in ("JPEG", "MPO"):
        # OpenCV and Pillow fill what they cannot decode with gray, and raise no error.
        try:
            return simplejpeg.decode_jpeg(encoded, "BGR", strict=True), header
        except ValueError as error:
            if JPEG_DATA_LOSS.search(str(error)):
                raise UserError(f"{path} is damaged: {error}.") from error
    try:
        image = cv2.imdecode(encoded, DECODE_FLAGS)
    except cv2.error:
        image = None
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise UserError(f"{path} is damaged, or is not an 8-bit or 16-bit image.")
    return image, header


def _decode_rgba(path: str) -> np.ndarray:
    """Return (H, W, 4) uint8 pixels, whether transparency is a channel, a palette or a key."""
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _sample_16_bit_images(paths: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
    candidates = sorted(filter(_may_be_16_bit, set(paths)))
    sample_count = min(len(candidates), MAX_SCALE_SAMPLES)
    for index in np.linspace(0, len(candidates) - 1, sample_count).round().astype(int):
        image, _ = _decode_file(candidates[index])
        if image.dtype == np.uint16:
            yield candidates[index], image


def _fit_intensity_scale(image: np.ndarray) -> int:
    max_value = image.max()
    return next(scale for scale in INTENSITY_SCALES if max_value <= scale)


def _may_be_16_bit(path: str) -> bool:
    if Path(path).suffix.lower() in JPEG_SUFFIXES:
        return False
    header = read_header(path)
    if header is None:
        return True
    if header.format not in ("PNG", "TIFF"):
        return header.format not in ("JPEG", "BMP", "GIF", "WEBP")
    # Pillow has no mode for 16-bit color. Only the decoder's raw mode shows it, as in "RGB;16B".
    return header.mode.startswith("I") or ";16" in str(header.tile[0].args)
