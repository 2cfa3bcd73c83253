"""Draws detections on their images."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import DEFAULT_SCORE_THRESHOLD, Detections
from mmsmile.utils.files import write_atomically
from mmsmile.utils.image_io import read_image
from mmsmile.utils.outputs.generated_images import find_unmarked_outputs
from mmsmile.utils.outputs.transaction import stage_outputs
from mmsmile.visualization.fonts import DEFAULT_FONT, choose_font

VISUALIZATION_DIRECTORY = "pictures"
# Smaller images are enlarged to this long side, so that the captions fit.
MIN_SIDE = 512


def publish_visualizations(
    folder: Path, data: Annotations, detections: Detections, intensity_scale: int | None = None
) -> None:
    """Replace the visualizations in `folder` or, if it holds other files, in its `pictures`."""
    with stage_outputs(folder, "visualizations") as stage:
        name = "." if stage.can_mark_directory(".") else VISUALIZATION_DIRECTORY
        write_visualizations(stage.create_image_directory(name), data, detections, intensity_scale)


def list_unmarked_images(directory: Path) -> list[Path]:
    """List the images that release 0.2.0, which wrote no manifest, generated in `directory`."""
    names = find_unmarked_outputs(directory, [path.name for path in directory.glob("*")])
    return [directory / name for name in names]


def write_visualizations(
    directory: Path, data: Annotations, detections: Detections, intensity_scale: int | None
) -> None:
    """Write one JPEG for each image, with its detections that reach `DEFAULT_SCORE_THRESHOLD`.

    Args:
        intensity_scale: The model's, so that 16-bit images look as it saw them.
    """
    shown = np.flatnonzero(detections.scores >= DEFAULT_SCORE_THRESHOLD)
    shown = shown[detections.image_indices[shown].argsort(kind="stable")]
    starts = np.searchsorted(detections.image_indices[shown], np.arange(1, len(data.records)))
    for place, (record, rows) in enumerate(zip(data.records, np.split(shown, starts), strict=True)):
        draw_detections_to_file(
            get_visualization_path(directory, place, record.path),
            read_image(record.path, (record.width, record.height), intensity_scale),
            detections.boxes[rows],
            detections.scores[rows],
            detections.labels[rows].tolist(),
            data.classes,
        )


def get_visualization_path(folder: Path, place: int, image: str) -> Path:
    """The number keeps the pictures from replacing each other, or the images themselves."""
    return folder / f"{place:04d}_{Path(image).stem}.jpg"


def draw_detections_to_file(
    path: Path,
    pixels: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: Sequence[int],
    classes: Sequence[str],
) -> None:
    """Draw (M, 4) boxes with M scores and labels on (H, W, 3) BGR bytes, the best on top."""
    image = Image.fromarray(pixels[..., ::-1])
    zoom = max(1.0, MIN_SIDE / max(image.size))
    image = image.resize((round(zoom * image.width), round(zoom * image.height)))
    pen = ImageDraw.Draw(image)
    load_font = cache(partial(ImageFont.truetype, size=max(image.size) // 40))
    for row in scores.argsort(kind="stable").tolist():
        label = labels[row]
        x1, y1, x2, y2 = (zoom * boxes[row]).tolist()
        # Steps of the golden ratio keep neighboring labels' hues far apart.
        color = tuple(int(255 * part) for part in hsv_to_rgb(label * 0.618 % 1, 0.6, 1))
        corners = x1, y1, max(x1, x2), max(y1, y2)
        pen.rectangle(corners, outline=color, width=max(image.size) // 256)
        # The font for a script may have no digits.
        for font_path, text in (choose_font(classes[label]), (DEFAULT_FONT, f" {scores[row]:.2f}")):
            font = load_font(font_path)
            right = pen.textbbox((x1, y1), text, font)[2]
            pen.rectangle((x1, y1, max(x1, right), y1 + 1.2 * font.size), fill=color)
            pen.text((x1, y1), text, "black", font)
            x1 = right
    with write_atomically(path) as scratch:
        image.save(scratch, "JPEG", quality=90)
