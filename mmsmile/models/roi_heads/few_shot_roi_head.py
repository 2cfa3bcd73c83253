"""The RoI head of every few-shot method.

Shapes: B images, each with N proposals, G ground-truth boxes and R sampler slots per set of
sampled RoIs. The classifier reads features of dimension D, and there are C foreground classes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models import Shared2FCBBoxHead, StandardRoIHead
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from mmsmile.models.layers.linear import replace_linear_layers
from mmsmile.models.roi_heads.bbox_heads.prototype_head import PrototypeBBoxHead
from mmsmile.models.roi_heads.box_losses import (
    compute_box_losses,
    compute_classification_losses,
    compute_masked_mean,
)
from mmsmile.models.roi_heads.cls_predictors.cosine_margin import CosineMarginClassifier
from mmsmile.models.roi_heads.cls_predictors.margins import apply_training_margins
from mmsmile.models.roi_heads.comb_head import LabeledRoIs
from mmsmile.models.roi_heads.detections import PaddedDetections, select_detections
from mmsmile.models.task_modules.batch_random_sampler import (
    SampledBoxes,
    sample_boxes,
    supports_batched_sampling,
)
from mmsmile.models.task_modules.box_jitter import BoxJitter
from mmsmile.models.task_modules.padding import (
    GroundTruth,
    Proposals,
    collect_ground_truth,
    pad_proposals,
)
from mmsmile.ops.boxes import convert_to_rois
from mmsmile.utils.errors import UserError


class HeadOutputs(NamedTuple):
    """The tensors of one box head pass. The leading dimensions index the RoIs.

    Attributes:
        pooled: The box head's input.
        features: (..., D) input of the classifier.
        logits: (..., C + 1) float32 logits.
        deltas: (..., 4C) float32 regression outputs, or (..., 4) if they are class-agnostic.
            A `PrototypeBBoxHead` appends a quality logit.
    """

    pooled: Tensor
    features: Tensor
    logits: Tensor
    deltas: Tensor

    def unflatten_rois(self, shape: Sequence[int]) -> "HeadOutputs":
        """Split the first dimension of every tensor.

        Args:
            shape: B and R.

        Returns:
            Views with the leading dimensions (B, R).
        """
        return HeadOutputs(*(field.unflatten(0, shape) for field in self))

    def split_rois(self, lengths: list[int], dim: int) -> list["HeadOutputs"]:
        """Split every tensor into consecutive groups of RoIs.

        Args:
            lengths: The length of each group.
            dim: The dimension to split.

        Returns:
            Views of each group.
        """
        split_fields = [field.split(lengths, dim=dim) for field in self]
        return [HeadOutputs(*fields) for fields in zip(*split_fields, strict=True)]


@MODELS.register_module()
class FewShotRoIHead(StandardRoIHead):
    """A box-only `StandardRoIHead`, with the optional submodules from which methods are composed.

    Args:
        classifier: Config of a layer that replaces the box head's linear classifier. If it has a
            method `apply_margins(logits, labels)`, the losses are computed on that method's result.
        teacher: Config of a `Teacher`.
        comb_head: Config of a `CombHead`. It reads the input of the box head's classifier, so it
            works with any `BBoxHead`, and `in_channels` is inferred.
        extra_proposals: Config of a `BoxJitter`, or of a callable that maps an image's (G, 4)
            ground-truth boxes to (N, 4) proposals. These are sampled separately from the RPN's
            proposals, and their losses are logged as `extra_*`.
        extra_weight: The weight of all losses on the extra proposals.
        memory: Config of a `RoIMemory`, which is filled during training.
        replay: Config of a `Replay` of the memory's base classes. `comb_head` receives the
            replayed RoIs too.
        **kwargs: Arguments of `StandardRoIHead`.

    Raises:
        UserError: If there is a mask head, `memory` without a `ProbedBBoxHead`, or `replay`
            without `memory`.
    """

    def __init__(
        self,
        classifier: dict[str, Any] | None = None,
        teacher: dict[str, Any] | None = None,
        comb_head: dict[str, Any] | None = None,
        extra_proposals: dict[str, Any] | None = None,
        extra_weight: float = 1.0,
        memory: dict[str, Any] | None = None,
        replay: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self.with_mask:
            raise UserError("FewShotRoIHead supports boxes only. Remove roi_head.mask_head.")
        self.with_probe = hasattr(self.bbox_head, "compute_probe_logits")
        if memory and not self.with_probe:
            raise UserError(
                "roi_head.memory requires a bbox_head of type ProbedBBoxHead, but got "
                f"{type(self.bbox_head).__name__}. Change the box head, or remove the memory."
            )
        if replay and not memory:
            raise UserError("roi_head.replay requires roi_head.memory. Set both or neither.")

        replace_linear_layers(self.bbox_head)
        feature_dim = self.bbox_head.fc_cls.in_features
        if classifier:
            logit_count = self.bbox_head.fc_cls.out_features
            default_args = {"in_features": feature_dim, "out_features": logit_count}
            self.bbox_head.fc_cls = MODELS.build(classifier, default_args=default_args)
        self.teacher = _build_optional_module(teacher, student=self.bbox_head)
        self.comb_head = _build_optional_module(comb_head, in_channels=feature_dim)
        self.extra_proposals: Any = TASK_UTILS.build(extra_proposals) if extra_proposals else None
        self.extra_weight = extra_weight
        self.extra_negative_fraction = None
        if type(self.extra_proposals) is BoxJitter and self.supports_losses():
            self.extra_negative_fraction = self.extra_proposals.estimate_negative_fraction(
                self.bbox_assigner.pos_iou_thr
            )
        pooled_dim = self.bbox_head.pooled_dim if memory else None
        self.memory = _build_optional_module(memory, width=pooled_dim)
        self.replay = _build_optional_module(replay, student=self.bbox_head)

    def supports_losses(self) -> bool:
        """Return whether `compute_losses` has static shapes with this assigner and sampler."""
        if not self.train_cfg:
            return False
        return supports_batched_sampling(self.bbox_assigner, self.bbox_sampler)

    def update_schedule(self) -> None:
        """Update the loss weight schedule. Call this before `compute_losses`, outside any graph."""
        if self.comb_head is not None:
            self.comb_head.update_schedule()

    def loss(
        self,
        x: Sequence[Tensor],
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict[str, Tensor]:
        """Pad the arguments that MMDetection's detectors pass, and call `compute_losses`."""
        proposals = pad_proposals([result.bboxes for result in rpn_results_list])
        gt = collect_ground_truth(batch_data_samples, proposals.boxes.device)
        self.update_schedule()
        ignored_instances = [sample.get("ignored_instances") for sample in batch_data_samples]
        return self.compute_losses(x, proposals, gt, ignored_instances)

    def compute_losses(
        self,
        feature_maps: Sequence[Tensor],
        proposals: Proposals,
        gt: GroundTruth,
        ignored_instances: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        """Sample RoIs, run the box head on them and compute the losses.

        Args:
            feature_maps: The input of the RoI extractor.
            proposals: The candidates for sampling.
            gt: The ground truth.
            ignored_instances: Each image's ignored instances, for an assigner that uses them.

        Returns:
            Scalar losses by name, and the accuracy `acc`.
        """
        assigner = self.bbox_assigner
        sampler = self.bbox_sampler
        roi_sets = [sample_boxes(assigner, sampler, proposals, gt, None, ignored_instances)]
        if self.extra_proposals is not None:
            slot_count = self._count_extra_slots(gt.valid.shape[1])
            extra_proposals = self._generate_extra_proposals(gt)
            roi_sets.append(
                sample_boxes(assigner, sampler, extra_proposals, gt, slot_count, ignored_instances)
            )

        # The box head runs once on both sets, but each set's losses are normalized separately.
        boxes = torch.cat([sampled.boxes for sampled in roi_sets], dim=1)
        valid = torch.cat([sampled.valid for sampled in roi_sets], dim=1)
        pooled = self._pool_rois(feature_maps, convert_to_rois(boxes))
        losses: dict[str, Tensor] = {}
        replayed_rois = None
        if self.replay is None:
            outputs = self._run_box_head(pooled, valid.view(1, -1))
        else:
            outputs, replay_loss, replayed_rois = self._run_with_replay(pooled, valid.flatten())
            losses["loss_replay"] = replay_loss
        set_lengths = [sampled.valid.shape[1] for sampled in roi_sets]
        set_outputs = outputs.unflatten_rois(valid.shape).split_rois(set_lengths, dim=1)
        losses |= self._compute_set_losses(roi_sets[0], set_outputs[0], gt, replayed_rois)
        if self.extra_proposals is not None:
            extra_losses = self._compute_set_losses(roi_sets[1], set_outputs[1], gt, replayed_rois)
            for name, value in extra_losses.items():
                losses[f"extra_{name}"] = self.extra_weight * value if "loss" in name else value
        return losses

    def get_trunk(self) -> list[nn.Module] | None:
        """Get the modules that precede the classifier and the regressor.

        Returns:
            The modules that `extract_features` runs, or None if `compute_feature_losses` does not
                support this head.
        """
        is_supported = not (self.teacher or self.extra_proposals or self.with_shared_head)
        if is_supported and type(self.bbox_head) is Shared2FCBBoxHead:
            return [self.bbox_roi_extractor, self.bbox_head.shared_fcs]
        return None

    def extract_features(self, feature_maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """Run the modules of `get_trunk` on the boxes of one image.

        Args:
            feature_maps: The (1, channels, h, w) features of each level.
            boxes: (N, 4) corners in pixels.

        Returns:
            (N, D) features.
        """
        features = self._pool_rois(feature_maps, F.pad(boxes, (1, 0))).flatten(1)
        for layer in self.bbox_head.shared_fcs:
            features = layer(features).relu()
        return features

    def compute_feature_losses(
        self, features: Tensor, proposals: Proposals, gt: GroundTruth
    ) -> dict[str, Tensor]:
        """Sample RoIs and compute the losses from precomputed RoI features.

        Args:
            features: (B, N + G, D) results of `extract_features`, for the proposals and then the
                ground-truth boxes.
            proposals: The candidates for sampling.
            gt: The ground truth.

        Returns:
            The same values as `compute_losses`.
        """
        sampled = sample_boxes(self.bbox_assigner, self.bbox_sampler, proposals, gt)
        image_offsets = features.shape[1] * torch.arange(len(features), device=features.device)
        flat_indices = (sampled.indices + image_offsets[:, None]).flatten()
        roi_features = features.flatten(0, 1).index_select(0, flat_indices)
        with self._register_classifier_hook(sampled.valid.view(1, -1), []):
            logits = self.bbox_head.fc_cls(roi_features).float()
        deltas = self.bbox_head.fc_reg(roi_features).float()
        outputs = HeadOutputs(roi_features, roi_features, logits, deltas)
        return self._compute_set_losses(sampled, outputs.unflatten_rois(sampled.valid.shape), gt)

    def detect_objects(
        self, feature_maps: Sequence[Tensor], proposals: Proposals, image_sizes: Tensor
    ) -> PaddedDetections:
        """Classify and refine proposals, with static shapes.

        Args:
            feature_maps: The input of the RoI extractor.
            proposals: The RoIs.
            image_sizes: (B, 2) widths and heights in pixels, to which boxes are clipped.

        Returns:
            The detections after per-class NMS.
        """
        pooled = self._pool_rois(feature_maps, convert_to_rois(proposals.boxes))
        outputs = self._run_box_head(pooled, proposals.valid)
        logits = outputs.logits.unflatten(0, proposals.valid.shape)
        deltas = outputs.deltas.unflatten(0, proposals.valid.shape)
        coder = self.bbox_head.bbox_coder
        return select_detections(coder, proposals, logits, deltas, image_sizes, self.test_cfg)

    def predict_bbox(
        self,
        x: Sequence[Tensor],
        batch_img_metas: list[dict[str, Any]],
        rpn_results_list: list[InstanceData],
        *args: Any,
        **kwargs: Any,
    ) -> list[InstanceData]:
        """Predict each image separately, because a classifier may fuse all RoIs of one call."""
        detections = []
        images = zip(batch_img_metas, rpn_results_list, strict=True)
        for index, (img_meta, proposals) in enumerate(images):
            image_maps = [level[index : index + 1] for level in x]
            detections += super().predict_bbox(image_maps, [img_meta], [proposals], *args, **kwargs)
        return detections

    def _generate_extra_proposals(self, gt: GroundTruth) -> Proposals:
        if isinstance(self.extra_proposals, BoxJitter):
            return self.extra_proposals(gt)
        images = zip(gt.boxes, gt.valid, strict=True)
        return pad_proposals([self.extra_proposals(boxes[valid]) for boxes, valid in images])

    def _count_extra_slots(self, gt_count: int) -> int | None:
        """Bound the slots that jittered boxes fill: few, since nearly all of them are positive."""
        if self.extra_negative_fraction is None:
            return None
        max_positive_count = int(self.bbox_sampler.num * self.bbox_sampler.pos_fraction)
        return self.extra_proposals.count_slots(
            gt_count, max_positive_count, self.extra_negative_fraction
        )

    def _run_with_replay(
        self, pooled: Tensor, valid: Tensor
    ) -> tuple[HeadOutputs, Tensor, LabeledRoIs]:
        """Run the box head on the batch's RoIs together with RoIs sampled from the memory.

        Returns:
            The outputs for the batch's RoIs, the replay loss, and the replayed RoIs.
        """
        memory_pooled, memory_labels, memory_valid = self.memory.sample_rois(
            self.replay.base_labels, self.replay.slot_count
        )
        valid = torch.cat([valid, memory_valid]).view(1, -1)
        outputs = self._run_box_head(torch.cat([pooled, memory_pooled.to(pooled)]), valid)
        batch_outputs, replayed = outputs.split_rois([len(pooled), len(memory_pooled)], dim=0)
        probe_logits = self.bbox_head.compute_probe_logits(replayed.pooled)
        loss = self.replay.compute_loss(
            replayed.pooled, replayed.logits, probe_logits, replayed.deltas
        )
        ious = (memory_labels != self.bbox_head.num_classes).float()
        replayed_rois = LabeledRoIs(replayed.features, memory_labels, ious, memory_valid)
        return batch_outputs, loss * memory_valid.any(), replayed_rois

    def _compute_set_losses(
        self,
        sampled: SampledBoxes,
        outputs: HeadOutputs,
        gt: GroundTruth,
        replayed_rois: LabeledRoIs | None = None,
    ) -> dict[str, Tensor]:
        """Compute the losses of one set of RoIs, from `outputs` of shape (B, R, ...)."""
        head = self.bbox_head
        valid = sampled.valid.flatten()
        labels = sampled.gt_labels.where(sampled.positive, head.num_classes).flatten()
        logits = apply_training_margins(head.fc_cls, outputs.logits.flatten(0, 1), labels)
        pos_weight = self.train_cfg.pos_weight
        if isinstance(head, PrototypeBBoxHead):
            losses = compute_classification_losses(head, sampled, labels, logits, pos_weight)
            proposals = Proposals(sampled.boxes, sampled.valid)
            losses |= head.compute_localization_losses(
                proposals, outputs.pooled, outputs.deltas, gt
            )
        else:
            losses = compute_box_losses(head, sampled, labels, logits, outputs.deltas, pos_weight)
        if self.teacher is not None:
            pooled = outputs.pooled.flatten(0, 1)
            losses |= self.teacher.compute_losses(pooled, logits, labels, losses["loss_cls"], valid)
        if self.with_probe:
            pooled = outputs.pooled.flatten(0, 1)
            probe_logits = head.compute_probe_logits(pooled)
            probe_losses = F.cross_entropy(probe_logits, labels, reduction="none")
            losses["loss_probe"] = compute_masked_mean(probe_losses, valid)
            if self.memory is not None:
                frozen_labels = self.replay.base_labels if self.replay else ()
                self.memory.store_rois(pooled, labels.where(valid, -1), frozen_labels)
        if self.comb_head is not None:
            rois = LabeledRoIs(
                outputs.features, labels.view_as(sampled.valid), sampled.ious, sampled.valid
            )
            losses |= self.comb_head.compute_losses(
                rois, head.num_classes, sampled.max_positive_count, replayed_rois
            )
        return losses

    def _pool_rois(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        pooled = self.bbox_roi_extractor(feature_maps[: self.bbox_roi_extractor.num_inputs], rois)
        return self.shared_head(pooled) if self.with_shared_head else pooled

    def _run_box_head(self, pooled: Tensor, valid: Tensor) -> HeadOutputs:
        """Run the box head. `valid` is the RoIs' mask, with one row for each fusion group."""
        captured_features: list[Tensor] = []
        with self._register_classifier_hook(valid, captured_features):
            logits, deltas = self.bbox_head(pooled)
        return HeadOutputs(pooled, captured_features[0], logits.float(), deltas.float())

    def _register_classifier_hook(
        self, valid: Tensor, captured_features: list[Tensor]
    ) -> RemovableHandle:
        """Capture the classifier's input, and pass `valid` to a classifier that fuses RoIs."""

        def capture_input(classifier: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor, ...]:
            captured_features.append(inputs[0])
            return (*inputs, valid) if isinstance(classifier, CosineMarginClassifier) else inputs

        return self.bbox_head.fc_cls.register_forward_pre_hook(capture_input)

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        """Cast the outputs to float32, since decoding and NMS run in their dtype."""
        outputs = super()._bbox_forward(x, rois)
        return outputs | {key: outputs[key].float() for key in ("cls_score", "bbox_pred")}


def _build_optional_module(cfg: dict[str, Any] | None, **default_args: Any) -> Any:
    return MODELS.build({**default_args, **cfg}) if cfg else None
