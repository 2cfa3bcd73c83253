"""Drawing of boxes and captions on an image in memory."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import cache, partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmsmile.visualization.fonts import DEFAULT_FONT, choose_font

# Smaller images are enlarged to this long side, so that the captions fit.
MIN_LONG_SIDE = 512
MIN_FONT_SIZE = 9


def draw_detections(
    pixels: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: Sequence[int],
    classes: Sequence[str],
    min_long_side: int = MIN_LONG_SIDE,
) -> Image.Image:
    """Draw M detections on a copy of an image, the highest score on top.

    Args:
        pixels: (H, W, 3) uint8 BGR values.
        boxes: (M, 4) x1, y1, x2, y2 in pixels.
        scores: (M,) confidence scores.
        labels: M indices into `classes`.
        classes: The class names.
        min_long_side: A smaller image is enlarged to this long side, in pixels.

    Returns:
        The RGB visualization.
    """
    image = Image.fromarray(pixels[..., ::-1])
    scale = max(1.0, min_long_side / max(image.size))
    image = image.resize((round(scale * image.width), round(scale * image.height)))
    canvas = ImageDraw.Draw(image)
    load_font = cache(partial(ImageFont.truetype, size=max(MIN_FONT_SIZE, max(image.size) // 40)))
    for index in scores.argsort(kind="stable").tolist():
        label = labels[index]
        x1, y1, x2, y2 = (scale * boxes[index]).tolist()
        # Steps of the golden ratio keep neighboring labels' hues far apart.
        color = tuple(int(255 * channel) for channel in hsv_to_rgb(label * 0.618 % 1, 0.6, 1))
        corners = x1, y1, max(x1, x2), max(y1, y2)
        canvas.rectangle(corners, outline=color, width=max(1, max(image.size) // 256))
        # The font for a script may have no digits.
        captions = [choose_font(classes[label]), (DEFAULT_FONT, f" {scores[index]:.2f}")]
        for font_path, text in captions:
            font = load_font(font_path)
            right = canvas.textbbox((x1, y1), text, font)[2]
            canvas.rectangle((x1, y1, max(x1, right), y1 + 1.2 * font.size), fill=color)
            canvas.text((x1, y1), text, "black", font)
            x1 = right
    return image
