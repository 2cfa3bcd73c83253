"""The images of the error report, with the boxes to draw on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor

import numpy as np

from mmsmile.evaluation.functional.annotation_errors import AnnotationError
from mmsmile.evaluation.functional.matching import Matches
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.visualization.thumbnails import encode_thumbnail

WORST_IMAGE_COUNT = 12
IMAGE_MAX_SIDE = 800
CROP_MAX_SIDE = 320
# The side of a crop, relative to the long side of its boxes, and its minimum in pixels.
CROP_SCALE = 1.8
CROP_MIN_SIDE = 64


@dataclass(frozen=True)
class DrawnBox:
    """A box with its caption.

    Attributes:
        corners: x1, y1, x2, y2 in pixels.
        caption: The class name, and a detection's score.
        status: The CSS class: "matched", "missed", "false", "ignored" or "annotation".
    """

    corners: list[float]
    caption: str
    status: str


@dataclass(frozen=True)
class Example:
    """A region of an image, with its boxes.

    Attributes:
        record: The image.
        region: x1, y1, x2, y2 of the displayed pixels.
        jpeg: The region in base64, or None if the image is unavailable or was not requested.
        gt_boxes: The ground truth.
        detections: The detections.
    """

    record: Record
    region: tuple[int, int, int, int]
    jpeg: str | None
    gt_boxes: list[DrawnBox]
    detections: list[DrawnBox]


@dataclass(frozen=True)
class ExampleBuilder:
    """Selects and crops the examples of one evaluation.

    Attributes:
        annotations: The ground truth.
        matches: The matched detections.
        error_types: (M,) TIDE's error type of each detection.
        threshold: The minimum score of a detection.
        intensity_scale: See `encode_thumbnail`.
    """

    annotations: Annotations
    matches: Matches
    error_types: np.ndarray
    threshold: float
    intensity_scale: int | None

    def build_worst_images(self) -> list[Example]:
        """Select the images with the most false positives and false negatives.

        Returns:
            At most `WORST_IMAGE_COUNT` images that have an error, the worst first.
        """
        ground_truth = self.matches.ground_truth
        detections = self.matches.detections
        is_missed = self.matches.find_false_negatives(self.threshold)
        is_false = self.matches.find_false_positives(self.threshold)
        error_counts = np.bincount(
            np.append(ground_truth.image_indices[is_missed], detections.image_indices[is_false])
        )
        gt_statuses = np.select(
            [is_missed, self.matches.is_gt_counted], ["missed", "matched"], "ignored"
        )
        ranking = np.argsort(-error_counts, kind="stable")[:WORST_IMAGE_COUNT]
        examples = []
        for image_index in ranking[error_counts[ranking] > 0].tolist():
            record = self.annotations.records[image_index]
            gt_indices = np.flatnonzero(ground_truth.image_indices == image_index).tolist()
            indices = np.flatnonzero(
                (detections.image_indices == image_index) & (detections.scores >= self.threshold)
            )
            gt_boxes = [self._build_gt_box(index, gt_statuses[index]) for index in gt_indices]
            ranked_indices = indices[np.argsort(-detections.scores[indices], kind="stable")]
            size = record.width, record.height
            jpeg = encode_thumbnail(record.path, size, self.intensity_scale, IMAGE_MAX_SIDE)
            detection_boxes = self._build_detection_boxes(ranked_indices.tolist())
            examples.append(Example(record, (0, 0, *size), jpeg, gt_boxes, detection_boxes))
        return examples

    def build_crop(self, error: AnnotationError, with_image: bool) -> Example:
        """Describe a likely annotation error.

        Args:
            error: Its location.
            with_image: Whether to read the image file.

        Returns:
            The region around the boxes of `error`.
        """
        record = self.annotations.records[error.image_index]
        gt_boxes = [self._build_gt_box(index, "annotation") for index in error.gt_indices]
        indices = [] if error.detection_index is None else [error.detection_index]
        detection_boxes = self._build_detection_boxes(indices, with_error_type=False)
        size = record.width, record.height
        region = _choose_crop_box([*gt_boxes, *detection_boxes], size)
        jpeg = None
        if with_image:
            jpeg = encode_thumbnail(record.path, size, self.intensity_scale, CROP_MAX_SIDE, region)
        return Example(record, region, jpeg, gt_boxes, detection_boxes)

    def _build_gt_box(self, index: int, status: str) -> DrawnBox:
        ground_truth = self.matches.ground_truth
        name = self.annotations.classes[ground_truth.labels[index]]
        return DrawnBox(ground_truth.boxes[index].tolist(), name, status)

    def _build_detection_boxes(
        self, indices: Iterable[int], with_error_type: bool = True
    ) -> list[DrawnBox]:
        detections = self.matches.detections
        boxes = []
        for index in indices:
            name = self.annotations.classes[detections.labels[index]]
            caption = f"{name} {detections.scores[index]:.2f}"
            status = "matched" if self.matches.is_true_positive[index] else "ignored"
            if self.matches.is_false_positive[index]:
                status = "false"
                if with_error_type:
                    caption += f" {self.error_types[index]}"
            boxes.append(DrawnBox(detections.boxes[index].tolist(), caption, status))
        return boxes


def _choose_crop_box(boxes: Sequence[DrawnBox], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return a square around the boxes, moved and cut to lie within the image."""
    points = np.reshape([box.corners for box in boxes], (-1, 2)).clip(0, size)
    side = max(CROP_SCALE * np.ptp(points, axis=0).max(), CROP_MIN_SIDE)
    sides = np.minimum(side, size)
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    x, y = (center - sides / 2).clip(0, size - sides)
    return floor(x), floor(y), min(ceil(x + sides[0]), size[0]), min(ceil(y + sides[1]), size[1])
