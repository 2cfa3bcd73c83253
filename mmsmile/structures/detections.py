"""The detections on a dataset, as flat arrays.

M is the number of detections.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmsmile.utils.errors import UserError

# The box as x1, y1, x2, y2, the score, and the class name.
Detection = tuple[list[float], float, str]

# The minimum score for visualizations, the confusion matrix and, by default, `predict`.
DEFAULT_SCORE_THRESHOLD = 0.3


@dataclass(frozen=True, eq=False)
class Detections:
    """Detections on the images of one `Annotations`.

    Attributes:
        image_indices: (M,) indices into `Annotations.records`.
        labels: (M,) indices into `Annotations.classes`.
        boxes: (M, 4) x1, y1, x2, y2 in pixels, as in a `Record`. An inverted box overlaps nothing.
        scores: (M,) confidence scores.
    """

    image_indices: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_array(cls, values: Any) -> Self:
        """Build detections from one array.

        Args:
            values: (M, 7) array-like of image index, label, x1, y1, x2, y2 and score.

        Returns:
            The detections, in the same order.
        """
        array = np.asarray(values, dtype=np.float64).reshape(-1, 7)
        image_indices, labels = array[:, :2].astype(np.intp).T
        return cls(image_indices, labels, array[:, 2:6], array[:, 6])

    @classmethod
    def from_images(
        cls, detections_per_image: Iterable[Iterable[Detection]], classes: Sequence[str]
    ) -> Self:
        """Build detections from one list for each image.

        Args:
            detections_per_image: The detections of each record, in record order.
            classes: The class names, in label order.

        Returns:
            The detections whose class name is in `classes`.
        """
        label_by_name = {name: label for label, name in enumerate(classes)}
        return cls.from_array(
            [
                (image_index, label_by_name[name], *box, score)
                for image_index, detections in enumerate(detections_per_image)
                for box, score, name in detections
                if name in label_by_name
            ]
        )

    def select_images(self, image_indices: Sequence[int]) -> "Detections":
        """Select the detections on a subset of the images.

        Args:
            image_indices: Indices into `Annotations.records`, in ascending order.

        Returns:
            The detections, re-indexed to match `Annotations.select_images(image_indices)`.
        """
        mask = np.isin(self.image_indices, image_indices)
        new_indices = np.searchsorted(image_indices, self.image_indices[mask])
        return Detections(new_indices, self.labels[mask], self.boxes[mask], self.scores[mask])


def require_score_threshold(threshold: float) -> None:
    """Check a score threshold.

    Args:
        threshold: The minimum score of a detection.

    Raises:
        UserError: If `threshold` is outside [0, 1].
    """
    if not 0 <= threshold <= 1:
        raise UserError(f"threshold must be between 0 and 1, not {threshold}.")
