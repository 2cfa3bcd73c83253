"""A synthetic detection dataset of colored shapes, for the demo and the tests."""

from colorsys import hsv_to_rgb
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.files import write_atomically

IMAGE_SIZE = 128
PLACEMENT_ATTEMPTS = 8
HUES = {"red": 0.0, "green": 0.33, "blue": 0.62}
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
# Polygon vertices in the unit square.
SHAPES = {
    "ball": 0.5 + 0.5 * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]),
    "box": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "cone": np.array([(0.5, 0), (1, 1), (0, 1)]),
}
# Every combination is a class, so neither color nor shape alone identifies one.
CLASSES = tuple(f"{color} {shape}" for color in HUES for shape in SHAPES)


def write_synthetic_dataset(
    output_directory: Path, train_count: int, test_count: int, seed: int = 0
) -> None:
    """Write the COCO files `train.json` and `test.json`, with their image directories.

    Args:
        output_directory: The destination.
        train_count: The number of images in `train`.
        test_count: The number of images in `test`.
        seed: Determines all images.
    """
    image_counts = {"train": train_count, "test": test_count}
    for split_index, (split, image_count) in enumerate(image_counts.items()):
        generator = np.random.default_rng([seed, split_index])
        records = [
            _write_image(generator, image_id, output_directory / split / f"{image_id:05d}.jpg")
            for image_id in range(1, image_count + 1)
        ]
        annotations = Annotations(records, CLASSES, "generated scenes", "coco")
        provenance = {"source": annotations.source, "seed": seed}
        write_coco(output_directory / f"{split}.json", annotations, provenance)


def _write_image(generator: np.random.Generator, image_id: int, path: Path) -> Record:
    """Draw non-overlapping shapes on a smooth random background, and return their record."""
    brightness = generator.integers(70, 190, (5, 5, 1))
    background = brightness + generator.integers(-20, 20, (5, 5, 3))
    image = Image.fromarray(background.astype(np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE))
    canvas = ImageDraw.Draw(image)
    boxes = np.empty((0, 4))
    names = []
    for _ in range(PLACEMENT_ATTEMPTS):
        size = (generator.uniform(30, 56) * generator.uniform(0.85, 1.15, 2)).round()
        top_left = generator.uniform(0, IMAGE_SIZE - size).round()
        bottom_right = top_left + size
        overlaps = ((top_left < boxes[:, 2:]) & (bottom_right > boxes[:, :2])).all(axis=1)
        if overlaps.any():
            continue
        name = CLASSES[generator.integers(len(CLASSES))]
        color, shape = name.split()
        hue = (HUES[color] + generator.uniform(-0.04, 0.04)) % 1
        saturation, value = generator.uniform(0.7, 1, 2)
        fill = tuple(int(255 * channel) for channel in hsv_to_rgb(hue, saturation, value))
        vertices = top_left + SHAPES[shape] * (size - 1)
        canvas.polygon(vertices.ravel().tolist(), fill)
        boxes = np.vstack([boxes, [*top_left, *bottom_right]])
        names.append(name)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=90)
    return Record.from_boxes(image_id, str(path), IMAGE_SIZE, IMAGE_SIZE, boxes, names)
