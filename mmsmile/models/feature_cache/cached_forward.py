"""Training of a Faster R-CNN on the cached outputs of its frozen prefix.

The frozen prefix is the backbone, the backbone and the neck, or, as in TFA, everything except the
box head's classifier and regressor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from mmsmile.models.data_preprocessors.lazy_preprocessor import LazyImages
from mmsmile.models.dense_heads.anchors import LevelSizes
from mmsmile.models.dense_heads.rpn_head import AnchorOutputs
from mmsmile.models.feature_cache.fingerprints import hash_model_sources
from mmsmile.models.feature_cache.stores import Entry
from mmsmile.models.task_modules.padding import (
    GroundTruth,
    Proposals,
    collect_ground_truth,
    collect_sizes,
    copy_to_device,
    stack_padded,
)

# In training mode, their output depends on random numbers or on the rest of the batch.
NONDETERMINISTIC_MODULE_TYPES = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class CachedForward:
    """A detector's training forward pass, with the frozen prefix read from its feature cache.

    Args:
        detector: A `FewShotRCNN` in training mode, whose backbone `is_frozen_and_deterministic`.

    Attributes:
        frozen_prefix: The modules whose output is cached.
        caches_neck: Whether they include the neck.
        caches_heads: Whether they also include the RPN and the RoI head's trunk.
    """

    def __init__(self, detector: Any) -> None:
        self.detector = detector
        self.frozen_prefix = nn.ModuleList([detector.data_preprocessor, detector.backbone])
        self.caches_neck = is_frozen_and_deterministic(detector.neck)
        self.caches_heads = False
        self._level_sizes: dict[tuple[int, ...], LevelSizes] = {}
        if self.caches_neck:
            self.frozen_prefix.append(detector.neck)
            trunk = detector.roi_head.get_trunk()
            if trunk and all(map(is_frozen_and_deterministic, [detector.rpn_head, *trunk])):
                self.caches_heads = True
                self.frozen_prefix.extend([detector.rpn_head, *trunk])

    def compute_losses(
        self, images: LazyImages, samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """Compute the detector's losses, running the frozen prefix only on cache misses.

        Args:
            images: The batch, of which only the cache misses are preprocessed.
            samples: Each image's ground truth, with its `pixels_digest` and `boxes_digest`.

        Returns:
            The losses by name, as the detector's `loss` returns them.
        """
        detector = self.detector
        entries = detector.feature_cache.fetch_entries(
            self.frozen_prefix,
            self._build_input_keys(images, samples),
            lambda index: self._compute_entry(images.prepare_batch(index), samples[index]),
            detector.data_preprocessor.device,
        )
        fields = list(zip(*entries, strict=True))
        if not self.caches_heads:
            maps = [torch.stack(level).permute(0, 3, 1, 2) for level in fields]
            return detector.compute_losses(maps, samples, run_neck=not self.caches_neck)
        roi_features, *rpn_fields, stored_sizes = fields
        device = roi_features[0].device
        gt = collect_ground_truth(samples, device)
        boxes, valid, logits, deltas = map(torch.stack, rpn_fields)
        roi_count = boxes.shape[1] + gt.valid.shape[1]
        features = stack_padded(roi_features, (roi_count, roi_features[0].shape[1]))
        level_sizes = self._get_level_sizes(images.padded_size, stored_sizes[0])
        detector.roi_head.update_schedule()
        return detector.graphs["last layers"](
            self._run_last_layers,
            [detector.rpn_head, detector.roi_head],
            features,
            Proposals(boxes, valid),
            AnchorOutputs(logits, deltas, level_sizes),
            gt,
            collect_sizes(samples, "pad_shape", device),
        )

    def _build_input_keys(self, images: LazyImages, samples: Sequence[DetDataSample]) -> list[str]:
        # Padding affects the features, so an image has one entry for each padded size.
        keys = [
            f"{hash_model_sources()} {sample.pixels_digest} {images.padded_size}"
            for sample in samples
        ]
        if not self.caches_heads:
            return keys
        settings = f"{self.detector.proposal_cfg} {self.detector.rpn_settings}"
        return [
            f"{key} {sample.boxes_digest} {settings}"
            for key, sample in zip(keys, samples, strict=True)
        ]

    def _get_level_sizes(self, image_size: tuple[int, ...], stored_sizes: Tensor) -> LevelSizes:
        """Read an entry's (levels, 2) sizes once for each padded size, since that synchronizes."""
        if image_size not in self._level_sizes:
            self._level_sizes[image_size] = tuple(map(tuple, stored_sizes.tolist()))
        return self._level_sizes[image_size]

    def _run_last_layers(
        self,
        features: Tensor,
        proposals: Proposals,
        outputs: AnchorOutputs,
        gt: GroundTruth,
        pad_sizes: Tensor,
    ) -> dict[str, Tensor]:
        losses = self.detector.rpn_head.compute_losses(outputs, gt, pad_sizes)
        return losses | self.detector.roi_head.compute_feature_losses(features, proposals, gt)

    def _compute_entry(self, image: Tensor, sample: DetDataSample) -> Entry:
        """Run the frozen prefix on one (1, 3, H, W) `image`.

        Returns:
            The (h, w, C) feature maps. With `caches_heads`, instead the RoI features, the
            proposals' boxes and validity mask, the RPN's logits and deltas, and the level sizes.
        """
        detector = self.detector
        maps = detector.run_backbone(image)
        maps = detector.neck(maps) if self.caches_neck else maps
        if not self.caches_heads:
            return [level[0].permute(1, 2, 0).contiguous() for level in maps]
        outputs = detector.rpn_head.score_anchors(maps)
        sizes = collect_sizes([sample], "img_shape", image.device)
        proposals = detector.rpn_head.generate_proposals(outputs, sizes, detector.proposal_cfg)
        gt_boxes = copy_to_device(sample.gt_instances.bboxes, image.device)
        features = detector.roi_head.extract_features(
            maps, torch.cat([proposals.boxes[0], gt_boxes])
        )
        rpn_fields = [tensor[0] for tensor in (*proposals, outputs.logits, outputs.deltas)]
        return [features, *rpn_fields, torch.tensor(outputs.level_sizes)]


def is_frozen_and_deterministic(module: nn.Module) -> bool:
    """Check whether a module's output for an image is the same in every training step.

    Args:
        module: The module, in the mode in which it will run.

    Returns:
        False if it has trainable parameters, uses random numbers or uses batch statistics.
    """
    if any(parameter.requires_grad for parameter in module.parameters()):
        return False
    return not any(
        isinstance(submodule, NONDETERMINISTIC_MODULE_TYPES) or getattr(submodule, "drop_prob", 0)
        for submodule in module.modules()
        if submodule.training
    )
