"""Reduced images for self-contained HTML pages."""

import io
from base64 import b64encode

from PIL import Image

from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import read_image


def encode_thumbnail(
    path: str,
    size: tuple[int, int],
    intensity_scale: int | None,
    max_side: int,
    crop_box: tuple[int, int, int, int] | None = None,
) -> str | None:
    """Encode a reduced image for a data URL.

    Args:
        path: The image file.
        size: Its annotated width and height.
        intensity_scale: The model's 16-bit value for 255, so that the image looks like its input.
        max_side: The maximum width and height of the result, in pixels.
        crop_box: The x1, y1, x2, y2 of the region to encode. By default, the whole image.

    Returns:
        A JPEG in base64, or None if the file is missing, unreadable or of another size.
    """
    try:
        pixels = read_image(path, size, intensity_scale)
    except UserError:
        return None
    image = Image.fromarray(pixels[..., ::-1]).crop(crop_box)
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return b64encode(buffer.getvalue()).decode()
