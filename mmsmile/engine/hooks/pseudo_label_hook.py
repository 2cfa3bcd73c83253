"""Pseudo-labels the base-class instances in a few-shot stage's images with the base model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop
from torchvision.ops import box_iou, nms

from mmsmile.engine.inference import TrainedModel
from mmsmile.utils.errors import UserError
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.image_io import read_image

# A detection with this IoU with a ground truth box is treated as the same instance.
DUPLICATE_IOU_THRESHOLD = 0.4
NMS_IOU_THRESHOLD = 0.5


@HOOKS.register_module()
class BaseModelLabelsHook(Hook):
    """Adds the base model's detections to the training set as pseudo-labels.

    Unannotated base-class instances would otherwise be assigned to the background. The hook runs
    before `StreamTrainLoop` or `EpochBasedTrainLoop` starts the loader's workers, so they receive
    the pseudo-labels with their copy of the dataset.

    Args:
        threshold: The minimum score of a pseudo-label.
        labelled: The label indices of base classes that are fully annotated, and so get no
            pseudo-labels.
    """

    def __init__(self, threshold: float = 0.5, labelled: Sequence[int] = ()) -> None:
        self.threshold = threshold
        self.annotated_labels = labelled

    def before_train(self, runner: Any) -> None:
        """Run the base model on each training image, and set the dataset's `pseudo_labels`."""
        task = runner.task
        unannotated_classes = [
            name
            for label, name in enumerate(task.base_classes)
            if label not in self.annotated_labels
        ]
        if not unannotated_classes:
            return
        if type(runner.train_loop) is IterBasedTrainLoop and runner.train_dataloader.num_workers:
            raise UserError(
                "IterBasedTrainLoop starts the loader's workers before BaseModelLabelsHook adds "
                "its pseudo-labels. Set train_cfg.type=StreamTrainLoop or "
                "train_dataloader.num_workers=0."
            )
        base_model = _load_base_model(runner)
        label_map = {
            base_label: task.classes.index(name)
            for base_label, name in enumerate(base_model.classes)
            if name in unannotated_classes
        }
        dataset = runner.train_dataloader.dataset
        pseudo_labels = {}
        for index in range(len(dataset)):
            data_info = dataset.get_data_info(index)
            size = (data_info["width"], data_info["height"])
            image = read_image(data_info["img_path"], size, data_info.get("intensity_scale"))
            # In the training precision, so that training finds these features in the cache.
            with runner.optim_wrapper.optim_context(runner.model):
                detections = base_model(image)
            detections = self._filter_detections(detections, data_info["instances"])
            bboxes = detections.bboxes.tolist()
            pseudo_labels[index] = [
                {"bbox": bbox, "bbox_label": label_map[label], "ignore_flag": 0}
                for bbox, label in zip(bboxes, detections.labels.tolist(), strict=True)
                if label in label_map
            ]
        dataset.pseudo_labels = pseudo_labels
        runner.logger.info(f"Added {sum(map(len, pseudo_labels.values()))} pseudo-labels.")

    def _filter_detections(self, detections: Any, gt_instances: list[dict[str, Any]]) -> Any:
        """Remove low scores, duplicates across classes, and duplicates of the ground truth."""
        detections = detections[detections.scores >= self.threshold]
        detections = detections[nms(detections.bboxes, detections.scores, NMS_IOU_THRESHOLD)]
        gt_bboxes = torch.tensor([instance["bbox"] for instance in gt_instances]).view(-1, 4)
        ious = box_iou(detections.bboxes, gt_bboxes)
        return detections[(ious < DUPLICATE_IOU_THRESHOLD).all(dim=1)]


def _load_base_model(runner: Any) -> TrainedModel:
    """Load the checkpoint that the run started from, sharing the run's feature cache."""
    load_from = runner.cfg.get("load_from")
    path = Path(load_from or "")
    if not (path.is_file() and digest_file(path) == (runner.base_model or {}).get("sha256")):
        raise UserError(
            "BaseModelLabelsHook needs the base model that this run started from, and "
            f"load_from is {load_from}, which is not that model."
        )
    base_model = TrainedModel(path, runner.device)
    base_model.model.feature_cache = getattr(runner.detector, "feature_cache", None)
    return base_model
