"""Heuristics that choose the image size, view count and step count of `fit` from annotations."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from mmsmile.datasets.transforms.views import VIEW_SCALES
from mmsmile.models.backbones.dinov2 import PATCH_SIZE
from mmsmile.structures.annotations import Record

# Target side length, in patches, of the median object of the smallest class.
TARGET_OBJECT_PATCHES = 3
MIN_LONG_SIDE = 32 * PATCH_SIZE
MAX_LONG_SIDE = 60 * PATCH_SIZE
# In the units of `estimate_encoding_cost`: under a minute on two cores with bfloat16.
ENCODING_BUDGET = 750_000
# At this token count, attention costs as much as the rest of the encoder.
ATTENTION_PARITY_TOKENS = 1200
# Steps per training image, for a minimum schedule of `REFERENCE_STEPS`.
STEPS_PER_IMAGE = 15
REFERENCE_STEPS = 1000
MAX_STEP_FACTOR = 10


def collect_box_sizes(records: Sequence[Record]) -> dict[str, list[tuple[float, Record]]]:
    """Measure each box as the square root of its area.

    Args:
        records: The training images.

    Returns:
        By class name, the size in pixels and the image of each box.
    """
    sizes_by_class = defaultdict(list)
    for record in records:
        box_sizes = (record.boxes[:, 2:] - record.boxes[:, :2]).prod(axis=1) ** 0.5
        for name, box_size in zip(record.names, box_sizes.tolist(), strict=True):
            sizes_by_class[name].append((box_size, record))
    return sizes_by_class


def choose_long_side(records: Sequence[Record]) -> int:
    """Choose the input size at which the smallest class spans `TARGET_OBJECT_PATCHES` patches.

    Args:
        records: The training images. At least one must have a box.

    Returns:
        The long side in pixels: a multiple of the patch size, from `MIN_LONG_SIDE` to
        `MAX_LONG_SIDE`.
    """
    min_median_size = min(
        median(size / max(record.width, record.height) for size, record in boxes)
        for boxes in collect_box_sizes(records).values()
    )
    long_side = PATCH_SIZE * round(TARGET_OBJECT_PATCHES / min_median_size)
    return min(max(long_side, MIN_LONG_SIDE), MAX_LONG_SIDE)


def choose_view_count(records: Sequence[Record], long_side: int) -> int:
    """Choose the number of augmented views per image that fits `ENCODING_BUDGET`.

    Args:
        records: The training images.
        long_side: The input size in pixels.

    Returns:
        The view count. It is at least 2, so that each image has a horizontally flipped view.
    """
    view_costs = (
        sum(estimate_encoding_cost(_count_tokens(record, scale * long_side)) for record in records)
        for scale in VIEW_SCALES
    )
    return max(2, sum(total <= ENCODING_BUDGET for total in accumulate(view_costs)))


def choose_step_count(records: Sequence[Record], min_steps: int) -> int:
    """Choose the number of training steps, in proportion to the number of images.

    Args:
        records: The training images.
        min_steps: The step count for a small dataset.

    Returns:
        The step count, from `min_steps` to `MAX_STEP_FACTOR` times that.
    """
    step_count = STEPS_PER_IMAGE * len(records) * min_steps // REFERENCE_STEPS
    return min(max(min_steps, step_count), MAX_STEP_FACTOR * min_steps)


def estimate_encoding_cost(token_count: float) -> float:
    """Estimate the relative cost of encoding one view.

    Args:
        token_count: The number of patches in the view.

    Returns:
        The token count plus a quadratic term for attention.
    """
    return token_count * (1 + token_count / ATTENTION_PARITY_TOKENS)


def _count_tokens(record: Record, long_side: float) -> float:
    short_edge, long_edge = sorted((record.width, record.height))
    return (long_side / PATCH_SIZE) ** 2 * short_edge / long_edge
