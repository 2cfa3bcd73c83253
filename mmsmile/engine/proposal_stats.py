"""The standard deviations of a base model's proposal offsets, for PDC's `BoxJitter`."""

# First, because it installs the adapter that `mmdet.structures` needs.
import mmsmile.models  # noqa: F401

# isort: split
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

import torch
from mmdet.structures.bbox import bbox_overlaps
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import init_default_scope
from torch import Tensor

from mmsmile.config.build import build_detector
from mmsmile.datasets.subsets import load_training_set
from mmsmile.datasets.tasks.detection import Task
from mmsmile.engine.checkpoint import load_weights_by_class_name, read_checkpoint
from mmsmile.engine.testing import build_test_config
from mmsmile.models import FrozenEncoderRCNN
from mmsmile.models.task_modules.box_jitter import compute_box_offsets
from mmsmile.utils.errors import UserError


@torch.no_grad()
def measure_proposal_stds(
    config: str | Path,
    checkpoint_path: Path,
    options: Mapping[str, Any],
    min_iou: float,
    max_image_count: int,
) -> tuple[list[float], int]:
    """Measure the offsets of the RPN's proposals from the base classes' ground truth boxes.

    Args:
        config: The path or name of the base stage's config.
        checkpoint_path: The base model.
        options: Overrides of the config.
        min_iou: The minimum IoU of a proposal with a ground truth box.
        max_image_count: The maximum number of evenly spaced training images. They pass through the
            test pipeline.

    Returns:
        The standard deviations of the four offsets, and the number of matched proposals.

    Raises:
        UserError: If the model is fine-tuned, has no anchors, or matches fewer than 2 proposals.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    cfg = build_test_config(config, checkpoint, checkpoint_path, options)
    if cfg.task.stage != "base":
        raise UserError(
            f"{checkpoint_path} is fine-tuned. PDC's statistics come from the base model."
        )
    task = Task.from_dict(cfg.task)
    init_default_scope("mmdet")
    model: Any = build_detector(cfg.model).to(get_device()).eval()
    if isinstance(model, FrozenEncoderRCNN):
        raise UserError("proposal-stats is for detectors with anchors, not for dinov2_s configs.")
    load_weights_by_class_name(model, task.classes, checkpoint, checkpoint_path)
    records = load_training_set(task)[0].records
    pipeline = Compose(cfg.test_dataloader.dataset.pipeline)
    stride = ceil(len(records) / max_image_count)
    offsets_per_image = []
    for record in records[::stride]:
        data_info = {
            "img_path": record.path,
            "intensity_scale": cfg.intensity_scale,
            "width": record.width,
            "height": record.height,
        }
        batch = model.data_preprocessor(pseudo_collate([pipeline(data_info)]))
        features = model.extract_feat(batch["inputs"])
        proposals = model.rpn_head.predict(features, batch["data_samples"], rescale=True)[0].bboxes
        gt_bboxes = torch.tensor(record.boxes).float()
        offsets_per_image.append(compute_matched_offsets(proposals.cpu(), gt_bboxes, min_iou))
    offsets = torch.cat(offsets_per_image)
    if len(offsets) < 2:
        raise UserError(
            f"Too few proposals of {checkpoint_path} reach IoU {min_iou}: {len(offsets)}, and at "
            "least 2 are required. Check that the model is trained."
        )
    return offsets.std(dim=0).tolist(), len(offsets)


def compute_matched_offsets(proposals: Tensor, gt_bboxes: Tensor, min_iou: float) -> Tensor:
    """Compute each proposal's offsets from the ground truth box with which it has the highest IoU.

    Args:
        proposals: (P, 4) boxes as (x1, y1, x2, y2).
        gt_bboxes: (G, 4) boxes as (x1, y1, x2, y2).
        min_iou: Proposals with a lower IoU are omitted.

    Returns:
        (N, 4) offsets, as `compute_box_offsets` defines them.
    """
    ious, gt_indices = bbox_overlaps(proposals, gt_bboxes).max(dim=1)
    return compute_box_offsets(proposals, gt_bboxes[gt_indices])[ious >= min_iou]
