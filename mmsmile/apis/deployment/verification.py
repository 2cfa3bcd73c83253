"""Comparison of an exported model's detections with those of its checkpoint."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from mmsmile.apis.deployment.runtime import DetectionArrays
from mmsmile.ops.tiling import Tiling

# Detections of lower rank are near the cutoffs, where rounding decides whether they are kept.
COMPARED_DETECTION_COUNT = 20
IMAGE_WIDTH = 450
SHAPE_COUNT = 24


class Tolerance(NamedTuple):
    """The accepted difference between two models' detections.

    Attributes:
        min_iou: The minimum IoU of two matching detections, which must have the same label.
        max_score_difference: The maximum difference of their scores.
        min_matched_fraction: The fraction of the detections that must have a match. It is below 1,
            because NMS may keep either of two boxes with nearly equal scores.
    """

    min_iou: float
    max_score_difference: float
    min_matched_fraction: float


FLOAT32_TOLERANCE = Tolerance(min_iou=0.95, max_score_difference=0.005, min_matched_fraction=0.9)
INT8_TOLERANCE = Tolerance(min_iou=0.5, max_score_difference=0.1, min_matched_fraction=0.7)


def generate_verification_image(tiling: Tiling | None) -> np.ndarray:
    """Draw shapes of many sizes and colors on a smooth background.

    Args:
        tiling: The model's tiling, if any. The image then spans two tiles of the first level.

    Returns:
        (H, W, 3) uint8 pixels, always the same, and not of the shape that is used for tracing.
    """
    width = tiling.tile_size * 5 // 4 if tiling else IMAGE_WIDTH
    size = np.array([width, width * 5 // 8])
    generator = np.random.default_rng(0)
    background = generator.integers(60, 200, (6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(background).resize(size.tolist())
    canvas = ImageDraw.Draw(image)
    for index, fraction in enumerate(np.geomspace(0.4, 0.04, SHAPE_COUNT)):
        shape_size = fraction * size[1] * generator.uniform(0.7, 1.3, 2)
        top_left = generator.uniform(0, size - shape_size)
        draw_shape = canvas.ellipse if index % 2 else canvas.rectangle
        color = tuple(generator.integers(256, size=3).tolist())
        draw_shape([*top_left, *(top_left + shape_size)], color)
    return np.array(image)


def compute_matched_fraction(
    actual: DetectionArrays, expected: DetectionArrays, tolerance: Tolerance
) -> float:
    """Measure the agreement of two models on one image.

    Args:
        actual: One model's detections, by descending score.
        expected: The other model's detections, by descending score.
        tolerance: The definition of a match.

    Returns:
        The fraction of a model's best `COMPARED_DETECTION_COUNT` detections that match any
        detection of the other, for the model with the lower fraction. 0 if either has none.
    """
    actual_boxes, actual_scores, actual_labels = actual
    expected_boxes, expected_scores, expected_labels = expected
    if not (len(actual_scores) and len(expected_scores)):
        return 0.0
    # With a margin of one pixel, boxes that were clipped to no area have an IoU too.
    margin = torch.tensor([0, 0, 1, 1])
    ious = box_iou(torch.tensor(actual_boxes) + margin, torch.tensor(expected_boxes) + margin)
    is_match = (
        (ious.numpy() >= tolerance.min_iou)
        & (abs(actual_scores[:, None] - expected_scores) <= tolerance.max_score_difference)
        & (actual_labels[:, None] == expected_labels)
    )
    return float(min(is_match.any(axis)[:COMPARED_DETECTION_COUNT].mean() for axis in (0, 1)))
