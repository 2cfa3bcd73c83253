"""Average precision on a detection task, as an MMEngine metric."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from os.path import basename, getsize, isfile
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from mmsmile.datasets.benchmarks.paths import get_coco_year
from mmsmile.datasets.subsets import load_test_set, read_task_annotations
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.validation import compute_image_digest, select_scored_images
from mmsmile.evaluation.functional.details import add_size_metrics
from mmsmile.evaluation.functional.scores import Scores, evaluate_detections
from mmsmile.structures.detections import Detections
from mmsmile.structures.splits import Purpose
from mmsmile.utils.errors import UserError, format_items

logger = logging.getLogger(__name__)

# A benchmark's published training and test sets may have a few images in common.
MAX_DUPLICATE_FRACTION = 0.01


@METRICS.register_module()
class TaskMetric(BaseMetric):
    """AP over all, base and novel classes.

    Args:
        task: The config's `task` block, from which the ground truth is read.
        split: "test" or "val".

    Attributes:
        annotations: The ground truth of the whole split.
        image_indices: The indices of the records of `annotations` to score.
        published_duplicates: The paths of the scored images that also occur in the benchmark's
            official training set.
        scored_annotations: The records at `image_indices`. Like `detections`, it is set by each
            evaluation, on rank 0 only.
        detections: The detections on `scored_annotations`.
    """

    default_prefix = ""
    _scores: Scores

    def __init__(self, task: dict[str, Any], split: Purpose = "test") -> None:
        # "gpu" gathers through the process group, also on gloo. "cpu" needs a shared directory.
        super().__init__(collect_device="gpu")
        self.task = Task.from_dict(task)
        self.annotations = load_test_set(self.task, purpose=split)
        self.split = split
        # Maps a label of the model to an index into `annotations.classes`.
        self._label_map = np.array(
            [self.annotations.classes.index(name) for name in self.task.classes]
        )
        self.image_indices = list(range(len(self.annotations.records)))
        self._on_training_set = False
        self.published_duplicates: list[str] = []
        task_paths = self.task.train_data, self.task.shot_data, self.task.test_data
        self._is_official = bool(self.task.benchmark) and not any(task_paths) and split == "test"

    @property
    def scores(self) -> Scores:
        """The metrics of `detections`. COCO's size metrics are added here, not per validation."""
        if self._scores.metric == "coco":
            self._scores = add_size_metrics(self._scores, self.scored_annotations, self.detections)
        return self._scores

    def reject_benchmark_leak(self, training_sources: Sequence[str]) -> None:
        """Check that the model was not trained on a COCO release that includes the test images.

        Args:
            training_sources: The `training_data` of the model and of its base model.

        Raises:
            UserError: If the official test set and a training set are from different releases.
        """
        if not self._is_official:
            return
        test_year = (
            get_coco_year(self.annotations.source) if self.task.benchmark == "coco" else None
        )
        for source in training_sources:
            if test_year and get_coco_year(source) not in (None, test_year):
                raise UserError(
                    f"The test images of {self.annotations.source} were trained on: the model's "
                    f"training data, {source}, is the other COCO release, whose training set "
                    "includes them. Train and test on one release."
                )

    def exclude_training_images(self, digests: Collection[str]) -> None:
        """Remove the model's training images from `image_indices`.

        Args:
            digests: The `compute_image_digest` of each training image.

        Raises:
            UserError: If the validation set has only training images, or if more than
                `MAX_DUPLICATE_FRACTION` of an official test set are training images.
        """
        if self._is_official:
            digests = set(digests) - self._find_published_duplicates(set(digests))
        self.image_indices, self._on_training_set = select_scored_images(self.annotations, digests)
        if self._on_training_set and self.split == "val":
            raise UserError(
                f"task.val_data, {self.annotations.source}, holds only images that this stage or "
                "an earlier one trains on. Set task.train_data to other images. VOC's `trainval` "
                "contains `val`, so use ImageSets/Main/train.txt there."
            )

    def _find_published_duplicates(self, digests: set[str]) -> set[str]:
        """Return the digests of images that the benchmark has in both splits, under two names.

        Published results score these few images. Too many leaked test images are an error.
        """
        test_paths = [record.path for record in self.annotations.records]
        leaked_paths = [
            path for path in test_paths if digests and compute_image_digest(path) in digests
        ]
        if len(leaked_paths) > MAX_DUPLICATE_FRACTION * len(test_paths):
            raise UserError(
                f"{len(leaked_paths)} of the {len(test_paths)} test images of "
                f"{self.annotations.source} were trained on: {format_items(leaked_paths, 3)}. "
                "The score would not be the benchmark's. Train on the benchmark's training set, "
                "or set task.test_data to score only the other images."
            )
        try:
            train_records = (
                read_task_annotations(self.task, "train").records if leaked_paths else ()
            )
        except UserError:
            return set()
        test_file_names = set(map(basename, test_paths))
        leaked_file_sizes = set(map(getsize, leaked_paths))
        candidate_digests = {
            compute_image_digest(record.path)
            for record in train_records
            if basename(record.path) not in test_file_names
            and isfile(record.path)
            and getsize(record.path) in leaked_file_sizes
        }
        self.published_duplicates = [
            path for path in leaked_paths if compute_image_digest(path) in candidate_digests
        ]
        if self.published_duplicates:
            logger.warning(
                "The benchmark's training set has copies of these test images, which are scored "
                "as in published results: %s.",
                format_items(self.published_duplicates, 3),
            )
        return candidate_digests

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Record each image's detections as an (M, 7) array for `Detections.from_array`."""
        for sample in data_samples:
            instances = {
                key: value.cpu().numpy() for key, value in sample["pred_instances"].items()
            }
            labels = self._label_map[instances["labels"]]
            image_indices = np.full_like(labels, sample["img_id"])
            columns = [image_indices, labels, instances["bboxes"], instances["scores"]]
            self.results.append(np.column_stack(columns))

    def compute_metrics(self, results: list[np.ndarray]) -> dict[str, float]:
        """Score the detections of all ranks, and return the defined values of the summary."""
        task = self.task
        novel_classes = [task.classes[label] for label in task.novel_labels]
        self.scored_annotations = self.annotations.select_images(self.image_indices)
        all_detections = Detections.from_array(np.vstack(results))
        self.detections = all_detections.select_images(self.image_indices)
        scores = evaluate_detections(
            self.scored_annotations, self.detections, task.metric, novel_classes, task.classes
        )
        self._scores = replace(scores, on_training_set=self._on_training_set)
        summary = scores.compute_summary()
        return {key: value for key, value in summary.items() if value is not None}
