"""A detection task as an MMDetection dataset."""

# First, because it installs the adapter that `mmdet.datasets` needs.
import mmsmile.datasets.transforms  # noqa: F401

# isort: split
import logging
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset
from mmengine.dist import is_main_process
from mmengine.logging import print_log

from mmsmile.datasets.sample_cache import SampleCache, add_digests, is_flip_only_pipeline
from mmsmile.datasets.subsets import (
    load_test_set,
    load_training_set,
    require_image_files,
    uses_official_shots,
)
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.transforms.tiles import RandomTileView
from mmsmile.datasets.transforms.views import RandomView
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.ground_truth import GroundTruth
from mmsmile.structures.splits import Purpose
from mmsmile.utils.garbage_collection import disable_gc


@DATASETS.register_module()
class TaskDataset(BaseDataset):
    """The training, validation or test samples of a detection task.

    Labels follow the task's class order, whatever the order and the category IDs in the files.

    Args:
        task: The config's `task` block.
        pipeline: The transforms, or their configs.
        test_mode: Load `split` without instances, instead of the training set.
        recur: Use a `SampleCache` if the only random transform is a horizontal flip.
        split: "test" or "val". Used only with `test_mode`.
        intensity_scale: The 16-bit value that becomes 255, for the transform that loads images.

    Attributes:
        source: A description of the files that the annotations were read from.
        shots: The boxes sampled for fine-tuning, or None.
        shot_counts: The number of boxes of each class in `shots`, or None.
        is_wide: (samples,) whether each image is wider than it is tall.
        pseudo_labels: Additional instances by sample index, which `BaseModelLabelsHook` may set.
        box_counts: (samples, classes) numbers of training boxes.
        sample_cache: The cache that `recur` enables, or None.
    """

    def __init__(
        self,
        task: dict[str, Any],
        pipeline: Sequence[Any],
        test_mode: bool = False,
        recur: bool = False,
        split: Purpose = "test",
        intensity_scale: int | None = None,
    ) -> None:
        self.intensity_scale = intensity_scale
        self.split = split
        self.task = Task.from_dict(task)
        self.source = ""
        self.shots: Annotations | None = None
        self.shot_counts: dict[str, int] | None = None
        self.pseudo_labels: dict[int, list[dict[str, Any]]] = {}
        super().__init__(
            metainfo={"classes": self.task.classes}, pipeline=pipeline, test_mode=test_mode
        )
        self.sample_cache = None
        transforms = self.pipeline.transforms
        if recur and is_flip_only_pipeline(transforms):
            self.sample_cache = SampleCache(transforms, self.get_data_info, len(self))

    @disable_gc()
    def load_data_list(self) -> list[dict[str, Any]]:
        """Read the task's annotations, and list each sample's index, path and size."""
        if self.test_mode:
            annotations = load_test_set(self.task, purpose=self.split)
        else:
            annotations, self.shots = load_training_set(self.task)
        records = annotations.records
        self.source = annotations.source
        require_image_files(annotations)
        self._log_dataset_size(annotations)
        if self.shots is not None:
            counts = Counter(name for record in self.shots.records for name in record.names)
            self.shot_counts = {name: counts[name] for name in self.shots.classes}
            self._log_shots(self.shot_counts)

        self.is_wide = np.array([record.width > record.height for record in records])
        # Forked DataLoader workers share flat arrays. Python objects would be copied on access.
        ground_truth = GroundTruth.from_annotations(annotations)
        self._boxes = ground_truth.boxes
        self._labels = ground_truth.labels
        self._box_offsets = np.searchsorted(ground_truth.image_indices, np.arange(len(records) + 1))
        self.box_counts = np.zeros((len(records), self.task.num_classes), dtype=np.int32)
        if not self.test_mode:
            np.add.at(self.box_counts, (ground_truth.image_indices, ground_truth.labels), 1)
        return [
            {
                "img_id": index,
                "img_path": record.path,
                "width": record.width,
                "height": record.height,
            }
            for index, record in enumerate(records)
        ]

    def _log_dataset_size(self, annotations: Annotations) -> None:
        phase = "Training"
        if self.test_mode:
            phase = "Validating" if self.split == "val" else "Testing"
        image_count = len({record.path for record in annotations.records})
        box_count = sum(len(record.names) for record in annotations.records)
        print_log(f"{phase} on {image_count} images, {box_count} boxes: {self.source}", "current")

    def _log_shots(self, shot_counts: dict[str, int]) -> None:
        summary = ", ".join(f"{name} {count}" for name, count in shot_counts.items())
        print_log(f"Shots per class: {summary}", "current")
        if uses_official_shots(self.task, self.source) is False and is_main_process():
            print_log(
                f"UNOFFICIAL SHOTS: this run does not use the {self.task.benchmark} benchmark's "
                "official shot files, so its metrics are not comparable with published ones. "
                "results.json will have official_shots=false.",
                "current",
                logging.WARNING,
            )

    def get_data_info(self, index: int) -> dict[str, Any]:
        """Build the pipeline's input for a sample, with its ground truth and its pseudo-labels."""
        data_info = super().get_data_info(index)
        instances = []
        # In test mode the metric reads the ground truth itself, so that no transform alters it.
        if not self.test_mode:
            image_index = data_info["img_id"]
            start, end = self._box_offsets[image_index : image_index + 2]
            boxes = self._boxes[start:end].tolist()
            labels = self._labels[start:end].tolist()
            instances = [
                {"bbox": box, "bbox_label": label, "ignore_flag": 0}
                for box, label in zip(boxes, labels, strict=True)
            ]
        data_info["intensity_scale"] = self.intensity_scale
        return data_info | {"instances": instances + self.pseudo_labels.get(index, [])}

    def __getitem__(self, item: int | tuple[int, int]) -> dict[str, Any]:
        """Load a sample by its index, or by its index and the seed for its augmentation."""
        if isinstance(item, tuple):
            item, seed = item
            np.random.seed(seed)
            random.seed(seed)
        if self.sample_cache:
            return self.sample_cache.sample_variant(item)
        sample = super().__getitem__(item)
        transforms = self.pipeline.transforms
        has_views = any(isinstance(item, RandomView | RandomTileView) for item in transforms)
        return add_digests(sample) if has_views else sample
