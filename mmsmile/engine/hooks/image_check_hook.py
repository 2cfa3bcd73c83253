"""Validates the image files before training."""

from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmsmile.datasets.validation import ImageSizes, compute_image_digest, require_readable_images
from mmsmile.evaluation.metrics.task_metric import TaskMetric


class ImageCheckHook(Hook):
    """Decode each image before the first iteration, and record the training images' digests.

    Each rank processes one shard of the images.

    Args:
        validated_sizes: Images that have already passed `require_readable_images`, with the sizes
            that were checked. They are decoded again only if the run has an `intensity_scale`,
            which can reject a 16-bit image.
    """

    priority = "HIGHEST"

    def __init__(self, validated_sizes: ImageSizes | None = None) -> None:
        self._validated_sizes = validated_sizes or {}

    def before_train(self, runner: Any) -> None:
        """Validate the training and validation images, and exclude the former from the metrics."""
        intensity_scale = runner.cfg.get("intensity_scale")
        train_sizes = _get_shard_image_sizes(runner.train_dataloader.dataset, runner)
        self._validate_images(train_sizes, intensity_scale)
        shard_digests = list(map(compute_image_digest, train_sizes))
        runner.training_images.update(*all_gather_object(shard_digests))
        if runner.val_loop is None:
            return
        val_sizes = _get_shard_image_sizes(runner.val_dataloader.dataset, runner)
        self._validate_images(val_sizes, intensity_scale)
        for metric in runner.val_evaluator.metrics:
            if isinstance(metric, TaskMetric):
                metric.exclude_training_images(runner.training_images)

    def _validate_images(self, image_sizes: ImageSizes, intensity_scale: int | None) -> None:
        if intensity_scale is None:
            validated = self._validated_sizes.items()
            image_sizes = dict(item for item in image_sizes.items() if item not in validated)
        require_readable_images(image_sizes, intensity_scale)


def _get_shard_image_sizes(dataset: Any, runner: Runner) -> ImageSizes:
    infos = map(dataset.get_data_info, range(runner.rank, len(dataset), runner.world_size))
    return {info["img_path"]: (info["width"], info["height"]) for info in infos}
