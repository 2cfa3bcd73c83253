"""Detects unreadable images before training, and training images in an evaluation set."""

import logging
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmsmile.structures.annotations import Annotations
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.image_io import read_image

logger = logging.getLogger(__name__)

MAX_DECODE_THREADS = 8
MAX_REPORTED_ERRORS = 5

# The annotated width and height of each image, if there are any, by path.
ImageSizes = Mapping[str, tuple[int, int] | None]


def compute_image_digest(path: str) -> str:
    """Hash an image file's content, which identifies it under any file name.

    Args:
        path: The image file.

    Returns:
        16 hexadecimal digits.
    """
    return digest_file(Path(path))[:16]


def require_readable_images(image_sizes: ImageSizes, intensity_scale: int | None = None) -> None:
    """Decode every image, and compare its size with the annotated one.

    Args:
        image_sizes: The annotated width and height in pixels, or None, by image path.
        intensity_scale: The 16-bit value that becomes 255, or None for a per-image scale.

    Raises:
        UserError: If any image fails. The message names the first few and counts the rest.
    """

    def get_decode_error(path: str) -> str | None:
        try:
            read_image(path, image_sizes[path], intensity_scale)
        except UserError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(min(MAX_DECODE_THREADS, os.cpu_count() or 1)) as pool:
        errors = list(filter(None, pool.map(get_decode_error, image_sizes)))
    if not errors:
        return
    lines = errors[:MAX_REPORTED_ERRORS]
    if len(errors) > MAX_REPORTED_ERRORS:
        lines.append(f"{len(errors) - MAX_REPORTED_ERRORS} more images cannot be used.")
    raise UserError("\n".join(lines))


def select_scored_images(
    annotations: Annotations, training_digests: Collection[str]
) -> tuple[list[int], bool]:
    """Select the images of an evaluation set that the model was not trained on.

    If those have no ground truth, the evaluation can only be meant to measure the training
    error, and all images are selected.

    Args:
        annotations: The evaluation set.
        training_digests: The `compute_image_digest` of each training image.

    Returns:
        The indices of the records to score, and whether they are the training set.
    """
    records = annotations.records
    digests = set(training_digests)
    all_indices = list(range(len(records)))
    if not digests:
        return all_indices, False
    is_seen = [compute_image_digest(record.path) in digests for record in records]
    if not any(is_seen):
        return all_indices, False
    unseen_indices = [index for index in all_indices if not is_seen[index]]
    # Training excludes some images without a valid box, so a training set may have unseen ones.
    if not any(records[i].get_trainable_indices(annotations.classes) for i in unseen_indices):
        logger.warning(
            "The model was trained on every image of %s that has an object, so its AP says "
            "nothing of new images.",
            annotations.source,
        )
        return all_indices, True
    seen_paths = [records[index].path for index in all_indices if is_seen[index]]
    logger.warning(
        "The model was trained on %d of the %d images of %s. They are not scored: %s.",
        len(seen_paths),
        len(records),
        annotations.source,
        format_items(seen_paths, 3),
    )
    return unseen_indices, False
