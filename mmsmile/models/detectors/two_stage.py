"""A two-stage detector with static shapes, whose steps can be replayed as CUDA graphs.

Shapes: B images are padded to H×W.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models import TwoStageDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmsmile.models.cuda_graphs.cache import GraphCache
from mmsmile.models.data_preprocessors.lazy_preprocessor import LazyImages
from mmsmile.models.dense_heads.rpn_head import PyramidRPNHead
from mmsmile.models.roi_heads.detections import PaddedDetections, supports_detections
from mmsmile.models.roi_heads.few_shot_roi_head import FewShotRoIHead
from mmsmile.models.task_modules.padding import (
    GroundTruth,
    collect_ground_truth,
    collect_sizes,
    copy_to_device,
)


class StaticTwoStageDetector(TwoStageDetector):
    """A detector that runs `PyramidRPNHead` and `FewShotRoIHead` without device synchronization.

    It falls back to `TwoStageDetector` for other heads and for unsupported settings.

    Args:
        **kwargs: Arguments of `TwoStageDetector`.

    Attributes:
        graphs: The CUDA graphs of each section of a step, by section name.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graphs: defaultdict[str, GraphCache] = defaultdict(GraphCache)

    @property
    def proposal_cfg(self) -> Mapping[str, Any]:
        """The proposal config in training."""
        return self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)

    def supports_losses(self) -> bool:
        """Return whether `compute_losses` supports this detector's heads and settings."""
        return (
            self._supports_proposals(self.proposal_cfg)
            and self.rpn_head.supports_losses()
            and self.roi_head.supports_losses()
        )

    def loss(self, images: Any, samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Compute the losses of a batch.

        Args:
            images: A (B, 3, H, W) batch, or `LazyImages`.
            samples: The annotations of each image, which may be on the host.

        Returns:
            Scalar losses by name.
        """
        if isinstance(images, LazyImages):
            images = images.prepare_batch()
        if not self.supports_losses():
            return super().loss(images, [sample.to(images.device) for sample in samples])
        return self.compute_losses(self.run_backbone(images), samples)

    def run_backbone(self, images: Tensor) -> Sequence[Tensor]:
        """Run the backbone in training, as a CUDA graph where possible.

        Args:
            images: A (B, 3, H, W) batch.

        Returns:
            The (B, channels, h, w) features of each level.
        """
        return self.graphs["backbone"](self.backbone.__call__, [self.backbone], images)

    def compute_losses(
        self,
        feature_maps: Sequence[Tensor],
        samples: Sequence[DetDataSample],
        run_neck: bool = True,
    ) -> dict[str, Tensor]:
        """Compute the losses of a batch from its features.

        Args:
            feature_maps: The (B, channels, h, w) features of each level.
            samples: The annotations of each image, which may be on the host.
            run_neck: True if `feature_maps` are the backbone's outputs, False if the neck's.

        Returns:
            Scalar losses by name.
        """
        device = feature_maps[0].device
        image_sizes = collect_sizes(samples, "img_shape", device)
        pad_sizes = collect_sizes(samples, "pad_shape", device)
        gt = collect_ground_truth(samples, device)
        run_neck = run_neck and self.with_neck
        modules = [self.rpn_head, self.roi_head]
        if run_neck:
            modules.append(self.neck)
        self.roi_head.update_schedule()
        return self.graphs["heads"](
            self._run_heads, modules, feature_maps, gt, image_sizes, pad_sizes, run_neck
        )

    def predict(
        self, images: Any, samples: Sequence[DetDataSample], rescale: bool = True
    ) -> Sequence[DetDataSample]:
        """Detect objects, with results that do not depend on the other images of the batch.

        Padding affects the features, so only images with the same `pad_shape` run together.

        Args:
            images: A (B, 3, H, W) batch.
            samples: One data sample per image.
            rescale: Scale the boxes to the original images.

        Returns:
            `samples`, with `pred_instances` set.
        """
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            pad_shape = tuple(sample.get("pad_shape", images.shape[2:]))
            # On a CPU each image is a group: batching takes more memory and is no faster.
            group_key = (pad_shape, index if images.is_cpu else None)
            groups[group_key].append(index)
        is_static = (
            self._supports_proposals(self.rpn_head.test_cfg)
            and supports_detections(self.roi_head.bbox_head, self.roi_head.test_cfg)
            and not any("proposals" in sample for sample in samples)
        )
        pending = []
        for ((height, width), _), indices in groups.items():
            group_images = torch.stack([images[index, :, :height, :width] for index in indices])
            group_samples = [samples[index] for index in indices]
            if is_static:
                detections = self._detect_group(group_images, group_samples, rescale)
                pending.append((group_samples, detections))
            else:
                super().predict(group_images, group_samples, rescale)
        # Reading the counts synchronizes with the device, so it follows the last group's launch.
        for group_samples, detections in pending:
            for index, count in enumerate(detections.counts.tolist()):
                group_samples[index].pred_instances = InstanceData(
                    bboxes=detections.boxes[index, :count],
                    scores=detections.scores[index, :count],
                    labels=detections.labels[index, :count],
                )
        return samples

    def _supports_proposals(self, cfg: Mapping[str, Any]) -> bool:
        return (
            isinstance(self.roi_head, FewShotRoIHead)
            and isinstance(self.rpn_head, PyramidRPNHead)
            and self.rpn_head.supports_proposals(cfg)
        )

    def _run_heads(
        self,
        feature_maps: Sequence[Tensor],
        gt: GroundTruth,
        image_sizes: Tensor,
        pad_sizes: Tensor,
        run_neck: bool,
    ) -> dict[str, Tensor]:
        if run_neck:
            feature_maps = self.neck(feature_maps)
        outputs = self.rpn_head.score_anchors(feature_maps)
        proposals = self.rpn_head.generate_proposals(outputs, image_sizes, self.proposal_cfg)
        losses = self.rpn_head.compute_losses(outputs, gt, pad_sizes, feature_maps)
        return losses | self.roi_head.compute_losses(feature_maps, proposals, gt)

    def _detect_group(
        self, images: Tensor, samples: Sequence[DetDataSample], rescale: bool
    ) -> PaddedDetections:
        image_sizes = collect_sizes(samples, "img_shape", images.device)
        test_cfg_key = repr((self.rpn_head.test_cfg, self.roi_head.test_cfg))
        modules = [module for module in self.children() if module is not self.data_preprocessor]
        detections = self.graphs["predict"](
            self._run_inference, modules, images, image_sizes, test_cfg_key
        )
        if not rescale:
            return detections
        inverse_scales = torch.tensor(
            [[1 / factor for factor in sample.scale_factor] * 2 for sample in samples]
        )
        inverse_scales = copy_to_device(inverse_scales.float(), images.device)
        return detections._replace(boxes=detections.boxes * inverse_scales[:, None])

    def _run_inference(
        self, images: Tensor, image_sizes: Tensor, test_cfg_key: str
    ) -> PaddedDetections:
        """Detect objects. `test_cfg_key` only gives each test config separate CUDA graphs."""
        feature_maps = self.extract_feat(images)
        outputs = self.rpn_head.score_anchors(feature_maps)
        proposals = self.rpn_head.generate_proposals(outputs, image_sizes, self.rpn_head.test_cfg)
        return self.roi_head.detect_objects(feature_maps, proposals, image_sizes)
