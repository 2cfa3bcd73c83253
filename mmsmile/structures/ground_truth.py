"""The ground truth of a dataset, as flat arrays.

G is the number of boxes in the dataset.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mmsmile.structures.annotations import Annotations


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The boxes of all records of one `Annotations`, concatenated in record order.

    Attributes:
        image_indices: (G,) ascending indices into `Annotations.records`.
        labels: (G,) indices into `Annotations.classes`.
        boxes: (G, 4) x1, y1, x2, y2 in pixels.
        difficult: (G,) VOC's `difficult` flags.
        crowd: (G,) COCO's `iscrowd` flags.
        areas: (G,) object areas in square pixels.
    """

    image_indices: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray

    @classmethod
    def from_annotations(cls, annotations: Annotations) -> Self:
        """Flatten the annotations of a dataset.

        Args:
            annotations: A dataset with at least one record.

        Returns:
            Its ground truth.
        """
        records = annotations.records
        label_by_name = {name: label for label, name in enumerate(annotations.classes)}
        labels = [label_by_name[name] for record in records for name in record.names]
        box_counts = [len(record.names) for record in records]
        return cls(
            image_indices=np.repeat(np.arange(len(records)), box_counts),
            labels=np.array(labels, dtype=np.intp),
            boxes=np.concatenate([record.boxes for record in records]),
            difficult=np.concatenate([record.difficult for record in records]),
            crowd=np.concatenate([record.crowd for record in records]),
            areas=np.concatenate([record.areas for record in records]),
        )
