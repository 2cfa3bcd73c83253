"""Inference from a checkpoint alone, without a config file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from mmsmile.config.build import build_detector, report_build_errors
from mmsmile.config.type_allowlist import require_registered_types
from mmsmile.datasets.transforms.tiles import TileView
from mmsmile.engine.checkpoint import (
    TRAINING_SUBMODULES,
    load_weights_by_class_name,
    read_checkpoint,
)
from mmsmile.ops.tiling import Tiling, merge_tile_detections
from mmsmile.utils.devices import allow_tf32


class TrainedModel:
    """A detector and its test pipeline, rebuilt from a checkpoint.

    Args:
        checkpoint_path: The detector's checkpoint.
        device: The device to run on.

    Attributes:
        model: The detector, in evaluation mode.
        classes: The class names, in label order.
        meta: The checkpoint's metadata.
        tiling: The tiles that the model predicts on, or None if it predicts on whole images.
    """

    def __init__(self, checkpoint_path: Path, device: str | torch.device) -> None:
        checkpoint = read_checkpoint(checkpoint_path)
        self.meta = ConfigDict(checkpoint["meta"])
        self.classes = tuple(self.meta.classes)
        for name in TRAINING_SUBMODULES:
            self.meta.model.roi_head.pop(name, None)
        require_registered_types([self.meta.model, self.meta.test_pipeline], checkpoint_path)
        self.model: Any = build_detector(self.meta.model).eval()
        load_weights_by_class_name(self.model, self.classes, checkpoint, checkpoint_path)
        self.model.to(device)
        with report_build_errors("test pipeline"), DefaultScope.overwrite_default_scope("mmdet"):
            # The first transform reads the file.
            self._pipeline = Compose(self.meta.test_pipeline[1:])
        resize = self._pipeline.transforms[0]
        self.tiling = resize.tiling if isinstance(resize, TileView) else None

    @torch.no_grad()
    @allow_tf32()
    def __call__(self, image: np.ndarray) -> InstanceData:
        """Detect the objects in one image.

        Args:
            image: (H, W, 3) uint8 pixels in BGR order.

        Returns:
            On the CPU: `bboxes` (N, 4) as (x1, y1, x2, y2) in the pixels of `image`, `scores` (N,)
            and `labels` (N,).
        """
        return self._detect_tiles(image, self.tiling) if self.tiling else self._detect_view(image)

    def _detect_view(self, image: np.ndarray, **tile_keys: list[int]) -> InstanceData:
        shape = image.shape[:2]
        sample = self._pipeline({"img": image, "img_shape": shape, "ori_shape": shape, **tile_keys})
        return self.model.test_step(pseudo_collate([sample]))[0].pred_instances.cpu()

    def _detect_tiles(self, image: np.ndarray, tiling: Tiling) -> InstanceData:
        # No training crop equals a tile, so a shared cache would only fill up.
        self.model.feature_cache = None
        height, width = image.shape[:2]
        image_size = torch.tensor([width, height])
        results = []
        for window, tile_size, input_shape in zip(
            *tiling.compute_tiles(height, width), strict=True
        ):
            detections = self._detect_view(
                image, tile_window=window.tolist(), tile_input_shape=input_shape.tolist()
            )
            boxes, indices = tiling.select_tile_boxes(
                detections.bboxes.float(), window, tile_size, image_size
            )
            results.append((boxes, detections.scores[indices].float(), detections.labels[indices]))
        boxes, scores, labels = map(torch.cat, zip(*results, strict=True))
        boxes, scores, labels = merge_tile_detections(boxes, scores, labels, image_size)
        return InstanceData(bboxes=boxes, scores=scores, labels=labels)
