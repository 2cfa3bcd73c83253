"""A two-stage detector on a frozen encoder, small enough to train on a CPU.

Shapes: images are (3, H, W) uint8 in BGR order. Each is encoded separately, without padding, into
h×w tokens of dimension D. An image has M detections.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import nms

from mmsmile.models.data_preprocessors.lazy_preprocessor import HostPreprocessor
from mmsmile.models.detectors.rcnn import FewShotRCNN
from mmsmile.models.roi_heads.bbox_heads.prototype_head import PrototypeBBoxHead
from mmsmile.models.roi_heads.detections import penalize_contained_boxes
from mmsmile.models.roi_heads.replay import ProposalReplay
from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.feature_augmentation import Windows
from mmsmile.models.task_modules.padding import (
    GroundTruth,
    Proposals,
    collect_ground_truth,
    copy_to_device,
)
from mmsmile.models.task_modules.unannotated import find_unannotated_boxes, find_unannotated_points
from mmsmile.models.weights.pretrained_heads import load_pretrained_heads
from mmsmile.ops.boxes import clip_boxes
from mmsmile.ops.constants import get_constant
from mmsmile.utils.precision import get_compute_dtype
from mmsmile.utils.tensor_hash import digest_tensors

# The whitening is estimated during this many iterations, from every n-th token of each image.
WHITENING_ITERATION_COUNT = 100
WHITENING_TOKEN_STRIDE = 11


@MODELS.register_module()
class FrozenEncoderRCNN(FewShotRCNN):
    """A detector whose neck and heads train on windows of a frozen encoder's tokens.

    Args:
        windows: Config of a `FeatureWindows`, the augmentation in training.
        jitter: Config of a `BoxJitter`.
        jittered: The number of jittered boxes that are added to each image's proposals in training.
        pretrained_heads: The initial weights of the class-agnostic layers, as a `source` of
            `load_pretrained_heads`. Ignored without a pretrained encoder.
        partial_annotations: With a `PrototypeBBoxHead`, the class-agnostic losses always ignore
            negatives that resemble a class. True makes the classifiers ignore them too, and False
            lets them learn to reject similar objects of no class.
        **kwargs: Arguments of `FewShotRCNN`.
    """

    def __init__(
        self,
        windows: dict[str, Any],
        jitter: dict[str, Any],
        jittered: int,
        pretrained_heads: str | None = None,
        partial_annotations: bool = False,
        **kwargs: Any,
    ) -> None:
        # The cache keys and the windows are computed on the host.
        super().__init__(**{"data_preprocessor": HostPreprocessor(), **kwargs})
        self.windows = TASK_UTILS.build(windows)
        self.jitter = TASK_UTILS.build(jitter)
        self.jittered_box_count = jittered
        self.pretrained_heads = pretrained_heads
        self.partial_annotations = partial_annotations
        self.encoder_name = kwargs["backbone"].get("architecture")
        self.with_prototypes = isinstance(self.roi_head.bbox_head, PrototypeBBoxHead)
        if self.roi_head.replay is not None:
            self.roi_head.replay.proposals = ProposalReplay(self.rpn_head)

    def init_weights(self) -> None:
        """Initialize all weights, then load those of the encoder and of the pretrained heads."""
        super().init_weights()
        if self.pretrained is not None and self.pretrained_heads is not None:
            load_pretrained_heads(self, self.pretrained_heads, self.encoder_name)

    def encode_images(
        self, images: Sequence[Tensor], digests: Sequence[str | None] = ()
    ) -> list[Tensor]:
        """Run the encoder on each image, or fetch the result from the feature cache.

        Args:
            images: (3, H, W) images, which may differ in size.
            digests: The hash of each image's pixels. Missing hashes are computed.

        Returns:
            The (h, w, D) tokens of each image.
        """
        device = self.backbone.scaling.device

        def compute_entry(index: int) -> list[Tensor]:
            tokens = self.backbone(copy_to_device(images[index], device))
            return [tokens.to(get_compute_dtype(device))]

        if self.feature_cache is None:
            entries = [compute_entry(index) for index in range(len(images))]
        else:
            keys = [
                digest or digest_tensors("", image)
                for image, digest in zip_longest(images, digests)
            ]
            entries = self.feature_cache.fetch_entries(self.backbone, keys, compute_entry, device)
        return [entry[0] for entry in entries]

    def extract_feat(self, images: Any) -> tuple[Tensor, Tensor]:
        """Compute the two feature maps from which the RoI head pools.

        Args:
            images: B (3, H, W) images of the same size.

        Returns:
            The neck's output and the tokens of the encoder's last layer, each (B, h, w, channels).
        """
        tokens = torch.stack(self.encode_images(images))
        return self.neck(tokens), self._get_last_layer_tokens(tokens)

    def loss(self, images: Sequence[Tensor], samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Compute the losses on one random window of each image.

        Args:
            images: (3, H, W) images on the host.
            samples: Their annotations, on the host.

        Returns:
            Scalar losses by name.
        """
        token_maps = self.encode_images(images, [sample.get("pixels_digest") for sample in samples])
        windows = self.windows(token_maps, collect_ground_truth(samples, torch.device("cpu")))
        self.roi_head.update_schedule()
        if self.with_prototypes:
            self._update_whitening(token_maps)
        modules = [self.neck, self.rpn_head, self.roi_head]
        return self.graphs["heads"](self._compute_window_losses, modules, windows)

    def predict(
        self, images: Sequence[Tensor], samples: Sequence[DetDataSample], rescale: bool = True
    ) -> Sequence[DetDataSample]:
        """Detect objects in each image.

        Args:
            images: (3, H, W) images.
            samples: One data sample per image.
            rescale: Scale the boxes to each sample's `ori_shape`.

        Returns:
            `samples`, with `pred_instances` set.
        """
        for image, sample in zip(images, samples, strict=True):
            output_shape = sample.ori_shape if rescale else image.shape[1:]
            boxes, scores, labels = self.detect_objects(image, output_shape)
            sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        return samples

    def detect_objects(
        self, image: Tensor, output_shape: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Detect objects in one image, without data-dependent control flow, for ONNX export.

        Args:
            image: A (3, H, W) image.
            output_shape: The height and width in pixels to which the boxes are scaled.

        Returns:
            (M, 4) boxes, (M,) scores and (M,) labels, in order of descending score.
        """
        cfg = self.test_cfg.rcnn
        height, width = image.shape[1:]
        feature_map, tokens = self.extract_feat([image])
        predictions = self.rpn_head(feature_map)
        proposals, objectness = self.rpn_head.generate_image_proposals(predictions, (height, width))
        extractor = self.roi_head.bbox_roi_extractor
        boxes, scores = self.roi_head.bbox_head.score_proposals(
            proposals,
            objectness,
            pool_boxes=lambda boxes: extractor.pool_boxes(feature_map, tokens, boxes[None]),
            clip_to_image=lambda boxes: clip_boxes(boxes, (height, width)),
        )

        box_indices, labels = (scores > cfg.score_thr).nonzero().unbind(dim=1)
        boxes = boxes[box_indices]
        scores = scores[box_indices, labels]
        # With an offset per class, boxes of different classes never suppress each other.
        offset_boxes = boxes + labels[:, None] * (height + width)
        keep_indices = nms(offset_boxes, scores, cfg.iou_threshold)[: cfg.max_per_img]
        boxes = boxes[keep_indices]
        scores = scores[keep_indices]
        labels = labels[keep_indices]
        if cfg.get("containment_penalty"):
            scores = penalize_contained_boxes(boxes, scores, labels, cfg.containment_penalty)
            scores, order = scores.sort(descending=True)
            boxes = boxes[order]
            labels = labels[order]
        xs = boxes[:, ::2] * output_shape[1]
        ys = boxes[:, 1::2] * output_shape[0]
        boxes = torch.stack([xs / width, ys / height], dim=2).flatten(1)
        return boxes, scores, labels

    def _compute_window_losses(self, windows: Windows) -> dict[str, Tensor]:
        tokens, sizes, gt = windows
        ys = self.rpn_head.stride * torch.arange(tokens.shape[1], device=tokens.device)
        xs = self.rpn_head.stride * torch.arange(tokens.shape[2], device=tokens.device)
        is_valid_row = ys < sizes[:, 1:]
        is_valid_column = xs < sizes[:, :1]
        mask = is_valid_row[:, :, None] & is_valid_column[:, None]
        feature_map = self.neck(tokens, mask)
        predictions = self.rpn_head(feature_map, mask)
        last_layer_tokens = self._get_last_layer_tokens(tokens)
        ignored_points = None
        if self.with_prototypes:
            self._update_prototypes(last_layer_tokens, gt)
            ignored_points = self._find_ignored_points(predictions.points, last_layer_tokens, gt)
        losses = self.rpn_head.compute_losses(predictions, gt, ignored_points)
        if self.roi_head.replay is not None:
            losses["loss_rpn_replay"] = self._compute_rpn_replay_loss()
        rpn_proposals = self.rpn_head.generate_proposals(predictions, sizes)
        jittered_proposals = self._sample_jittered_boxes(gt)
        proposals = Proposals(
            boxes=torch.cat([rpn_proposals.boxes, jittered_proposals.boxes], dim=1),
            valid=torch.cat([rpn_proposals.valid, jittered_proposals.valid], dim=1),
        )
        if self.with_prototypes and self.partial_annotations:
            proposals = self._exclude_unannotated(proposals, last_layer_tokens, gt)
        feature_maps = [feature_map, last_layer_tokens]
        return losses | self.roi_head.compute_losses(feature_maps, proposals, gt)

    def _find_ignored_points(self, points: Tensor, tokens: Tensor, gt: GroundTruth) -> Tensor:
        """Return the (B, P) mask of the RPN's points that may be on an unannotated object."""
        is_similar = self.roi_head.bbox_head.match_prototypes(tokens)
        # The RPN has 2×2 points for each token.
        is_similar = is_similar.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
        return find_unannotated_points(points, is_similar.flatten(1), gt, self.rpn_head.stride)

    def _exclude_unannotated(
        self, proposals: Proposals, tokens: Tensor, gt: GroundTruth
    ) -> Proposals:
        mean_tokens = self.roi_head.bbox_roi_extractor.pool_mean_tokens(tokens, proposals.boxes)
        is_similar = self.roi_head.bbox_head.match_prototypes(mean_tokens)
        is_unannotated = find_unannotated_boxes(proposals.boxes, is_similar, gt)
        return Proposals(proposals.boxes, proposals.valid & ~is_unannotated)

    def _update_whitening(self, token_maps: Sequence[Tensor]) -> None:
        """Update the whitening early in the first stage. Later stages' base classes rely on it."""
        iteration = MessageHub.get_current_instance().get_info("iter", 0)
        if self.roi_head.replay is None and iteration < WHITENING_ITERATION_COUNT:
            samples = [
                self._get_last_layer_tokens(tokens).flatten(0, 1)[::WHITENING_TOKEN_STRIDE]
                for tokens in token_maps
            ]
            self.roi_head.bbox_head.prototypes.update_whitening(torch.cat(samples))

    def _update_prototypes(self, tokens: Tensor, gt: GroundTruth) -> None:
        """Add the ground-truth boxes to the prototypes, except for replayed base classes."""
        valid = gt.valid
        if self.roi_head.replay is not None:
            base_labels = tuple(self.roi_head.replay.base_labels)
            is_base = gt.labels[..., None] == get_constant(base_labels, valid.device, torch.long)
            valid = valid & ~is_base.any(dim=2)
        features = self.roi_head.bbox_roi_extractor.pool_mean_tokens(tokens, gt.boxes)
        labels = gt.labels.where(valid, -1)
        self.roi_head.bbox_head.prototypes.update_classes(features.flatten(0, 1), labels.flatten())

    def _compute_rpn_replay_loss(self) -> Tensor:
        replay = self.roi_head.replay
        slot_count = replay.slot_count // 3
        pooled, _, valid = self.roi_head.memory.sample_rois(replay.base_labels, slot_count)
        grids = self.roi_head.bbox_head.extract_grids(pooled.float())
        return replay.proposals.compute_loss(self.rpn_head, grids) * valid.any()

    def _sample_jittered_boxes(self, gt: GroundTruth) -> Proposals:
        boxes, valid = self.jitter(gt)
        priorities = torch.rand_like(valid, dtype=torch.float).where(valid, -1)
        indices = priorities.topk(min(self.jittered_box_count, valid.shape[1])).indices
        return Proposals(gather_rows(boxes, indices), valid.gather(1, indices))

    def _get_last_layer_tokens(self, tokens: Tensor) -> Tensor:
        return tokens[..., -self.roi_head.bbox_head.fc_probe.in_features :]
