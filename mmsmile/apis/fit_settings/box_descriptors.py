"""Appearance descriptors of annotated boxes, which are sensitive to flips and rotations.

They are histograms of oriented gradients. The encoder's features would not do: it was trained to
be invariant to horizontal flips.

N boxes are sampled, and a descriptor has D values.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from mmsmile.datasets.transforms.orientations import Orientation
from mmsmile.structures.annotations import Record
from mmsmile.utils.image_io import read_image

CROP_SIZE = 32
CELL_COUNT = 4
DIRECTION_COUNT = 8
# The context on each side of a box, as a fraction of its size. It keeps the object's outline.
CROP_MARGIN = 0.1
# The weight of the log aspect ratio, relative to the unit-length histogram.
ASPECT_RATIO_WEIGHT = 0.25
MAX_BOXES_PER_CLASS = 40
MAX_BOX_COUNT = 1200
# The number of boxes of a class that one image supplies, if the class has enough images.
BOXES_PER_IMAGE = 2


class BoxCrops(NamedTuple):
    """A sample of a dataset's boxes.

    Attributes:
        pixels: (`CROP_SIZE`, `CROP_SIZE`, N) grayscale crops.
        log_aspect_ratios: (N,) the logarithm of each box's width over its height.
        names: (N,) class names.
        image_indices: (N,) indices of the boxes' records.
    """

    pixels: np.ndarray
    log_aspect_ratios: np.ndarray
    names: np.ndarray
    image_indices: np.ndarray


def sample_box_crops(records: Sequence[Record]) -> BoxCrops:
    """Crop a bounded number of boxes of each class, from as many images as is useful.

    Args:
        records: The training images. At least one must have a box.

    Returns:
        The crops.
    """
    rows = []
    for image_index, box_indices in _select_boxes(records).items():
        record = records[image_index]
        image = read_image(record.path, (record.width, record.height))
        image = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_BGR2GRAY)
        for box_index in box_indices:
            box = record.boxes[box_index]
            size = box[2:] - box[:2]
            start = np.floor(box[:2] - CROP_MARGIN * size).astype(int).clip(min=0)
            end = np.ceil(box[2:] + CROP_MARGIN * size).astype(int)
            crop = image[start[1] : end[1], start[0] : end[0]].astype(np.float32)
            method = cv2.INTER_AREA if min(crop.shape) > CROP_SIZE else cv2.INTER_LINEAR
            resized = cv2.resize(crop, (CROP_SIZE, CROP_SIZE), interpolation=method)
            rows.append((resized, np.log(size[0] / size[1]), record.names[box_index], image_index))
    pixels, log_aspect_ratios, names, image_indices = map(np.array, zip(*rows, strict=True))
    return BoxCrops(pixels.transpose(1, 2, 0), log_aspect_ratios, names, image_indices)


def compute_descriptors(crops: BoxCrops, orientation: Orientation) -> np.ndarray:
    """Describe each crop in an orientation.

    Args:
        crops: The crops.
        orientation: The transform that is applied to each crop first.

    Returns:
        (N, D) descriptors, to be compared by Euclidean distance.
    """
    y_gradients, x_gradients = np.gradient(orientation.transform_image(crops.pixels), axis=(0, 1))
    # Triangular weights, so that a small shift changes the histogram only slightly.
    positions = (np.arange(CROP_SIZE) + 0.5) * CELL_COUNT / CROP_SIZE - 0.5
    cell_weights = np.float32(1 - abs(positions - np.arange(CELL_COUNT)[:, None])).clip(min=0)
    magnitudes = np.hypot(x_gradients, y_gradients)
    directions = np.arctan2(y_gradients, x_gradients) * np.float32(DIRECTION_COUNT / (2 * np.pi))
    half_count = DIRECTION_COUNT // 2
    histograms = []
    for direction in range(DIRECTION_COUNT):
        offsets = (directions - direction + half_count) % DIRECTION_COUNT - half_count
        votes = magnitudes * (1 - abs(offsets)).clip(min=0)
        histograms.append(
            np.einsum("ay,yxn,bx->nab", cell_weights, votes, cell_weights, optimize=True)
        )
    flat = np.stack(histograms, axis=1).reshape(len(crops.names), -1)
    normalized = np.sqrt(flat / flat.sum(axis=1, keepdims=True).clip(min=1e-6))
    aspect_weight = -ASPECT_RATIO_WEIGHT if orientation.transpose else ASPECT_RATIO_WEIGHT
    return np.column_stack([normalized, aspect_weight * crops.log_aspect_ratios])


def _select_boxes(records: Sequence[Record]) -> dict[int, list[int]]:
    """Return the sampled box indices by image index. Larger boxes of an image come first."""
    candidates = defaultdict(list)
    for image_index, record in enumerate(records):
        ranks: dict[str, int] = defaultdict(int)
        areas = (record.boxes[:, 2:] - record.boxes[:, :2]).prod(axis=1)
        for box_index in np.argsort(-areas.round(), kind="stable").tolist():
            name = record.names[box_index]
            candidates[name].append((ranks[name] // BOXES_PER_IMAGE, image_index, box_index))
            ranks[name] += 1
    class_limit = max(1, min(MAX_BOXES_PER_CLASS, MAX_BOX_COUNT // len(candidates)))
    box_indices = defaultdict(list)
    for class_candidates in candidates.values():
        for _, image_index, box_index in sorted(class_candidates)[:class_limit]:
            box_indices[image_index].append(box_index)
    return box_indices
