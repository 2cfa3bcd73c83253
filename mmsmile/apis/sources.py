"""Conversion of inference inputs (files, videos and in-memory images) to BGR arrays."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from mmsmile.apis.video.reader import VIDEO_SUFFIXES, Frame, is_video_file, iterate_frames
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_files import find_files, find_images
from mmsmile.utils.image_io import composite_on_white, convert_to_uint8, read_image

if TYPE_CHECKING:
    import torch

EncodedImage = bytes | bytearray | memoryview
Source: TypeAlias = (
    "str | Path | EncodedImage | io.IOBase | np.ndarray | Image.Image | torch.Tensor"
)
Sources: TypeAlias = "Source | Iterable[Source]"
CHANNEL_COUNTS = (1, 3, 4)
# Interpolation may take a float image slightly outside [0, 1].
FLOAT_RANGE_TOLERANCE = 0.01


class InputImage(NamedTuple):
    """One decoded image or video frame.

    Attributes:
        pixels: (H, W, 3) uint8 in BGR order.
        path: The image or video file, or None for an in-memory image.
        frame: The position in the video, or None for an image.
        load_pixels: Returns `pixels` again. Unless it is a frame's, it holds no decoded copy.
    """

    pixels: np.ndarray
    path: Path | None
    frame: Frame | None
    load_pixels: Callable[[], np.ndarray]


def iterate_images(
    sources: Sources,
    on_error: Callable[[str], object],
    intensity_scale: int | None = None,
    frame_stride: int = 1,
) -> Iterator[InputImage]:
    """Decode inference inputs, one image or video frame at a time.

    Args:
        sources: See `iterate_sources`.
        on_error: Receives the error message of each unreadable input, which is then skipped.
        intensity_scale: The 16-bit value that maps to 255. See `convert_to_uint8`.
        frame_stride: Every `frame_stride`-th frame of a video is yielded.

    Yields:
        The images, in input order.
    """
    for source in iterate_sources(sources):
        path = source if isinstance(source, Path) else None
        try:
            if is_video_file(source):
                for frame, pixels in iterate_frames(source, frame_stride):
                    yield InputImage(pixels, path, frame, pixels.copy)
            else:
                load_pixels = partial(load_source, source, intensity_scale)
                yield InputImage(load_pixels(), path, None, load_pixels)
        except UserError as error:
            on_error(str(error))


def iterate_sources(sources: Sources) -> Iterator[Any]:
    """Flatten inference inputs into single images and videos.

    Args:
        sources: An image or video file, a directory, encoded bytes, a binary file object, an
            array, a tensor, a Pillow image, a batch with four dimensions, or an iterable of single
            inputs.

    Yields:
        A `Path` for each file, the bytes of a file object, and any other input unchanged. A
        directory yields its images or, if it has none, its videos, except those that mmsmile
        generated.

    Raises:
        UserError: If a directory contains no image and no video.
    """
    if isinstance(sources, np.ndarray) or _is_tensor(sources):
        is_collection = getattr(sources, "ndim", 0) == 4
    else:
        is_single = isinstance(sources, str | EncodedImage | io.IOBase)
        is_collection = isinstance(sources, Iterable) and not is_single
    items: Any = sources if is_collection else [sources]
    for source in items:
        if isinstance(source, io.IOBase):
            yield source.read()
        elif not isinstance(source, str | Path):
            yield source
        elif Path(source).is_dir():
            paths = find_images(Path(source)) or find_files(Path(source), VIDEO_SUFFIXES)
            if not paths:
                raise UserError(f"The directory {source} contains no image files.")
            yield from paths
        else:
            yield Path(source)


def load_source(source: object, intensity_scale: int | None = None) -> np.ndarray:
    """Load one input image.

    Args:
        source: An item from `iterate_sources`.
        intensity_scale: The 16-bit value that maps to 255. See `convert_to_uint8`.

    Returns:
        (H, W, 3) uint8 in BGR order.
    """
    if isinstance(source, Path):
        return read_image(str(source), None, intensity_scale)
    if isinstance(source, EncodedImage):
        return _decode_bytes(source, intensity_scale)
    return convert_to_bgr(source, intensity_scale)


def convert_to_bgr(source: object, intensity_scale: int | None = None) -> np.ndarray:
    """Convert an in-memory image to BGR, compositing any transparency on white.

    Args:
        source: A Pillow image, or a grayscale, RGB or RGBA array of uint8 or uint16. A tensor
            may also have its channels first, and floats in [0, 1].
        intensity_scale: The 16-bit value that maps to 255. See `convert_to_uint8`.

    Returns:
        (H, W, 3) uint8 in BGR order.

    Raises:
        UserError: If `source` has an unsupported type, shape or dtype.
    """
    if isinstance(source, Image.Image):
        source = _convert_pillow_image(source)
    elif _is_tensor(source):
        source = _convert_tensor(source)
    if not isinstance(source, np.ndarray):
        raise UserError(
            "An image must be a path, encoded bytes, an array, a tensor or a Pillow image, got "
            f"{type(source)}."
        )
    pixels = source[..., None] if source.ndim == 2 else source
    has_valid_shape = pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS and pixels.size > 0
    if not has_valid_shape or pixels.dtype not in (np.uint8, np.uint16):
        raise UserError(
            "An image array must have shape (height, width) or (height, width, 3 or 4) in RGB "
            f"order, and dtype uint8 or uint16. Got shape {source.shape} and dtype {source.dtype}."
        )
    channel_indices = [2, 1, 0] if pixels.shape[2] > 1 else [0, 0, 0]
    colors = convert_to_uint8(np.ascontiguousarray(pixels[..., channel_indices]), intensity_scale)
    if pixels.shape[2] < 4:
        return colors
    alpha = convert_to_uint8(pixels[..., 3], np.iinfo(np.uint16).max)
    return composite_on_white(colors, alpha)


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    """Return an EXIF-oriented RGB, RGBA or 16-bit grayscale array in native byte order."""
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith("I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="))


def _is_tensor(source: object) -> bool:
    # A tensor exists only if the caller has imported torch, which takes seconds.
    torch_module = sys.modules.get("torch")
    return torch_module is not None and isinstance(source, torch_module.Tensor)


def _convert_tensor(tensor: Any) -> np.ndarray:
    """Return the (H, W) or (H, W, C) integer values of an image in torchvision's conventions."""
    tensor = tensor.detach().cpu()
    if tensor.ndim == 3 and tensor.shape[0] in CHANNEL_COUNTS:
        tensor = tensor.permute(1, 2, 0)
    if not tensor.is_floating_point():
        return tensor.numpy()
    values = tensor.float().numpy()
    if not (np.abs(values - 0.5) <= 0.5 + FLOAT_RANGE_TOLERANCE).all():
        raise UserError(
            "An image tensor of floats must have values in [0, 1], without normalization. Got "
            f"values from {values.min():g} to {values.max():g}."
        )
    return (255 * values.clip(0, 1)).round().astype(np.uint8)


def _decode_bytes(encoded: EncodedImage, intensity_scale: int | None) -> np.ndarray:
    """Decode through a file, so that bytes get the checks and conversions that files get."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "image")
        path.write_bytes(encoded)
        try:
            return read_image(str(path), None, intensity_scale)
        except UserError as error:
            name = f"An image of {len(encoded)} encoded bytes"
            raise UserError(str(error).replace(str(path), name)) from error
