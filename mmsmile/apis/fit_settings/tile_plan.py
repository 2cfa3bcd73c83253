"""Heuristics that choose the tiling and the detection limits of `fit` from annotations."""

from collections.abc import Sequence
from math import ceil, log
from statistics import median
from typing import Any

import numpy as np

from mmsmile.apis.fit_settings import plan
from mmsmile.datasets.transforms.tiles import MAX_TILE_VIEWS
from mmsmile.datasets.transforms.views import VIEW_SCALES
from mmsmile.models.backbones.dinov2 import PATCH_SIZE
from mmsmile.ops.tiling import BORDER_MARGIN, LEVEL_RATIO, MAX_LEVEL_COUNT, Tiling
from mmsmile.structures.annotations import Record

TILE_INPUT_SIZE = plan.MIN_LONG_SIDE
# A class is too small if its median box is below this size in the largest whole-image input.
MIN_OBJECT_SIZE = 1.5 * PATCH_SIZE
# The median of fewer boxes may be an outlier, so it must be below half of that size.
MIN_RELIABLE_BOX_COUNT = 5
# Objects are scaled to `plan.TARGET_OBJECT_PATCHES` patches if the whole image then has at most
# `MAX_SCALED_PIXELS`. In larger images they are scaled to fewer, down to `MIN_OBJECT_PATCHES`.
MAX_SCALED_PIXELS = 6_000_000
MIN_OBJECT_PATCHES = 2
# Further upsampling adds cost and no detail.
MAX_SCALE = 2
# Tiles must show objects this many times as large as the whole-image input does.
MIN_SCALE_GAIN = 1.5
# Crops show less of the other classes, so a small minority of the classes must gain more.
MINORITY_CLASS_FRACTION = 1 / 3
MIN_MINORITY_SCALE_GAIN = 2.5
# Objects at inference may be this many times as large as the largest annotated one.
OBJECT_SIZE_HEADROOM = 1.5
OVERLAP_RANGE = (0.15, 0.25)
VIEWS_PER_BOX = 4
# Limits per annotated box of the densest image or tile.
DETECTIONS_PER_BOX = 2
CANDIDATES_PER_PROPOSAL = 5
MAX_DETECTION_LIMIT = 3000


def choose_tile_size(records: Sequence[Record]) -> int | None:
    """Choose the size of the tiles, if a class would be too small in whole images.

    Args:
        records: The training images. At least one must have a box.

    Returns:
        The side, in the images' pixels, of a tile that is resized to `TILE_INPUT_SIZE`. None if the
        images need no tiling.
    """
    sizes_by_class = plan.collect_box_sizes(records)
    scales = []
    gains = []
    for boxes in sizes_by_class.values():
        min_size = MIN_OBJECT_SIZE if len(boxes) >= MIN_RELIABLE_BOX_COUNT else MIN_OBJECT_SIZE / 2
        untiled_scales = [plan.MAX_LONG_SIDE / max(item.width, item.height) for _, item in boxes]
        sizes = [size for size, _ in boxes]
        if np.median(np.multiply(sizes, untiled_scales)) >= min_size:
            continue
        affordable_scale = (MAX_SCALED_PIXELS / median(r.width * r.height for _, r in boxes)) ** 0.5
        scale_per_patch = PATCH_SIZE / median(sizes)
        scale = max(affordable_scale, MIN_OBJECT_PATCHES * scale_per_patch)
        scale = min(scale, plan.TARGET_OBJECT_PATCHES * scale_per_patch, MAX_SCALE)
        scales.append(scale)
        gains.append(scale / median(untiled_scales))
    is_minority = len(scales) < MINORITY_CLASS_FRACTION * len(sizes_by_class)
    if max(gains, default=0) < (MIN_MINORITY_SCALE_GAIN if is_minority else MIN_SCALE_GAIN):
        return None
    return round(TILE_INPUT_SIZE / max(scales))


def choose_overlap(records: Sequence[Record], tile_size: int) -> float:
    """Choose the smallest overlap within `OVERLAP_RANGE` at which a tile holds each object whole.

    Args:
        records: The training images.
        tile_size: The side of a tile of the first level, in the images' pixels.

    Returns:
        The overlap as a fraction of `tile_size`.
    """
    overlap = _estimate_max_box_side(records) / tile_size + 2 * BORDER_MARGIN
    return float(np.clip(ceil(100 * overlap) / 100, *OVERLAP_RANGE))


def choose_level_count(records: Sequence[Record], tiling: Tiling) -> int:
    """Choose the number of levels that the largest objects need.

    Args:
        records: The training images.
        tiling: The tiling, whose `levels` is ignored.

    Returns:
        The level count. The last level's tiles hold each object whole, or else each image.
    """
    max_image_side = max(max(record.width, record.height) for record in records)
    last_size = min(_estimate_max_box_side(records) / tiling.max_object_fraction, max_image_side)
    level_count = 1 + ceil(log(last_size / tiling.tile_size, LEVEL_RATIO) - 1e-9)
    return min(max(level_count, 1), MAX_LEVEL_COUNT)


def choose_tile_view_count(records: Sequence[Record], input_size: int) -> int:
    """Choose the number of training crops per image.

    Args:
        records: The training images.
        input_size: The side of a crop in input pixels.

    Returns:
        The crop count: at least 2, and no more than fit `ENCODING_BUDGET` or suit the boxes.
    """
    crop_cost = plan.estimate_encoding_cost((input_size / PATCH_SIZE) ** 2)
    affordable_count = int(plan.ENCODING_BUDGET / crop_cost / len(records))
    boxes_per_image = sum(len(record.names) for record in records) / len(records)
    useful_count = max(len(VIEW_SCALES), round(VIEWS_PER_BOX * boxes_per_image))
    return max(2, min(affordable_count, useful_count, MAX_TILE_VIEWS))


def count_densest_boxes(records: Sequence[Record], tiling: Tiling | None) -> int:
    """Count the boxes of the densest detector input.

    Args:
        records: The training images.
        tiling: The tiling, or None for whole images.

    Returns:
        The maximum number of boxes in an image, or of box centers in a tile of the first level.
    """
    if tiling is None:
        return max(len(record.names) for record in records)
    max_count = 0
    for record in records:
        tiles = tiling.compute_tiles(record.height, record.width)
        centers = (record.boxes[:, :2] + record.boxes[:, 2:]) / 2
        for window in tiles.windows[tiles.tile_sizes == tiling.tile_size].numpy():
            is_inside = ((centers >= window[:2]) & (centers < window[2:])).all(axis=1)
            max_count = max(max_count, int(is_inside.sum()))
    return max_count


def raise_detection_limits(test_cfg: Any, box_count: int) -> None:
    """Raise the limits on proposals and detections that are too low for a dense scene.

    Args:
        test_cfg: The model's `test_cfg`, modified in place.
        box_count: The result of `count_densest_boxes`.
    """
    limit = min(DETECTIONS_PER_BOX * box_count, MAX_DETECTION_LIMIT)
    test_cfg.rcnn.max_per_img = max(test_cfg.rcnn.max_per_img, limit)
    if limit > test_cfg.rpn.max_per_img:
        test_cfg.rpn.max_per_img = limit
        test_cfg.rpn.nms_pre = max(test_cfg.rpn.nms_pre, CANDIDATES_PER_PROPOSAL * limit)


def _estimate_max_box_side(records: Sequence[Record]) -> float:
    sides = np.concatenate([record.boxes[:, 2:] - record.boxes[:, :2] for record in records])
    return OBJECT_SIZE_HEADROOM * float(sides.max())
