"""MMDetection's RPN with static shapes, and with a backward pass for the sampled anchors only.

Shapes: B images. A level has C channels and h×w positions with A anchors each. All levels together
have N anchors, of which the loss samples R per image.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models import CrossEntropyLoss, RPNHead
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.dense_heads.anchors import Anchors, LevelSizes, get_anchors
from mmsmile.models.dense_heads.proposals import is_standard_nms, select_proposals
from mmsmile.models.task_modules.batch_random_sampler import (
    gather_rows,
    sample_boxes,
    supports_batched_sampling,
)
from mmsmile.models.task_modules.padding import GroundTruth, Proposals
from mmsmile.ops.boxes import (
    convert_to_rois,
    encode_boxes,
    is_standard_delta_coder,
    sum_regression_loss,
)
from mmsmile.ops.constants import get_constant
from mmsmile.ops.roi_align import roi_align


class AnchorOutputs(NamedTuple):
    """The outputs of an RPN for all anchors.

    Attributes:
        logits: (B, N) objectness logits.
        deltas: (B, N, 4) regression outputs.
        level_sizes: The height and width of each level.
    """

    logits: Tensor
    deltas: Tensor
    level_sizes: LevelSizes


@MODELS.register_module()
class PyramidRPNHead(RPNHead):
    """An `RPNHead` with additional methods for padded batches, which `StaticTwoStageDetector` uses.

    It reads one feature map per anchor stride, and ignores further maps, which are for the RoI
    head. The arguments and the inherited methods are those of `RPNHead`.
    """

    def supports_proposals(self, cfg: Mapping[str, Any]) -> bool:
        """Check whether `generate_proposals` supports this head.

        Args:
            cfg: MMDetection's proposal config.

        Returns:
            True if it gives the same proposals as `RPNHead` with `cfg`.
        """
        return (
            type(self.prior_generator) is AnchorGenerator
            and is_standard_delta_coder(self.bbox_coder)
            and self.cls_out_channels == 1
            and is_standard_nms(cfg["nms"])
        )

    def supports_losses(self) -> bool:
        """Return whether `compute_losses` supports this head's settings."""
        return (
            supports_batched_sampling(self.assigner, self.sampler)
            and type(self.loss_cls) is CrossEntropyLoss
            and self.num_convs == 1
            and self.train_cfg["allowed_border"] < 0
            and not (self.reg_decoded_bbox or self.sampler.add_gt_as_proposals)
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Run the head on each level.

        The outputs are float32: in half precision many scores tie, and coordinates are rounded.

        Args:
            feature_maps: (B, C, h, w) features of each level.

        Returns:
            (B, A, h, w) logits of each level, and (B, 4A, h, w) deltas of each level.
        """
        logits, deltas = super().forward(feature_maps[: self.prior_generator.num_levels])
        return [level.float() for level in logits], [level.float() for level in deltas]

    def forward_single(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits and deltas of one (B, C, h, w) level, with an in-place ReLU."""
        hidden = self.rpn_conv(feature_map).relu_()
        return self.rpn_cls(hidden), self.rpn_reg(hidden)

    @torch.no_grad()
    def score_anchors(self, feature_maps: Sequence[Tensor]) -> AnchorOutputs:
        """Run the head without gradient.

        Args:
            feature_maps: (B, C, h, w) features of each level.

        Returns:
            The outputs of all levels, in the order of the anchors.
        """
        logits, deltas = self(feature_maps)
        # Some torch versions would reuse the weights cast in this pass, which have no gradient.
        torch.clear_autocast_cache()
        return AnchorOutputs(
            logits=_flatten_levels(logits),
            deltas=_flatten_levels(deltas).unflatten(1, (-1, 4)),
            level_sizes=tuple((level.shape[2], level.shape[3]) for level in logits),
        )

    def generate_proposals(
        self, outputs: AnchorOutputs, image_sizes: Tensor, cfg: Mapping[str, Any]
    ) -> Proposals:
        """Decode the highest-scoring anchors and apply NMS.

        Args:
            outputs: The result of `score_anchors`.
            image_sizes: (B, 2) widths and heights in pixels, to which boxes are clipped.
            cfg: MMDetection's `nms_pre`, `min_bbox_size`, `nms` and `max_per_img`.

        Returns:
            The padded proposals of each image.
        """
        anchors = get_anchors(self.prior_generator, outputs.level_sizes, outputs.logits)
        level_lengths = [
            height * width * self.num_base_priors for height, width in outputs.level_sizes
        ]
        return select_proposals(
            anchors.boxes,
            outputs.logits,
            outputs.deltas,
            level_lengths,
            image_sizes,
            self.bbox_coder,
            cfg,
        )

    def compute_losses(
        self,
        outputs: AnchorOutputs,
        gt: GroundTruth,
        pad_sizes: Tensor,
        feature_maps: Sequence[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Sample anchors and compute their losses.

        Args:
            outputs: The result of `score_anchors`.
            gt: The ground truth.
            pad_sizes: (B, 2) width and height of each image's `pad_shape` in pixels. Anchors on
                the additional padding of the batch are excluded.
            feature_maps: The head's input, from which the sampled anchors' outputs are recomputed
                with gradient. None if both the head and its input are frozen.

        Returns:
            The scalars `loss_rpn_cls` and `loss_rpn_bbox`.
        """
        anchors = get_anchors(self.prior_generator, outputs.level_sizes, outputs.logits)
        xs, ys = anchors.origins.T
        is_inside = (xs < pad_sizes[:, :1]) & (ys < pad_sizes[:, 1:])
        candidates = Proposals(anchors.boxes.expand(len(is_inside), -1, -1), is_inside)
        sampled = sample_boxes(self.assigner, self.sampler, candidates, gt)
        if feature_maps is None:
            logits = outputs.logits.gather(1, sampled.indices)
            deltas = gather_rows(outputs.deltas, sampled.indices)
        else:
            logits, deltas = self._recompute_outputs(
                feature_maps, outputs.level_sizes, anchors, sampled.indices
            )
        # MMDetection counts at least one positive and one negative in each image.
        masks = torch.stack([sampled.positive, sampled.valid ^ sampled.positive])
        avg_factor = masks.sum(dim=2).clamp(min=1).sum()
        weights = sampled.compute_label_weights(self.train_cfg["pos_weight"])
        targets = encode_boxes(self.bbox_coder, sampled.boxes, sampled.gt_boxes)
        loss_bbox = sum_regression_loss(self.loss_bbox, deltas, targets, sampled.positive)
        return {
            "loss_rpn_cls": self.loss_cls(logits, sampled.positive.float(), weights, avg_factor),
            "loss_rpn_bbox": loss_bbox / avg_factor,
        }

    def _recompute_outputs(
        self,
        feature_maps: Sequence[Tensor],
        level_sizes: LevelSizes,
        anchors: Anchors,
        indices: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, R) logits and (B, R, 4) deltas of the anchors at (B, R) `indices`."""
        device = indices.device
        level_indices = anchors.level_indices[indices]
        strides = get_constant(tuple(self.prior_generator.strides), device)[level_indices]
        positions = anchors.origins[indices] / strides
        # With one sampling point per bin, RoIAlign reads the 3×3 neighborhood of a position.
        rois = convert_to_rois(torch.cat([positions - 1, positions + 2], dim=2))
        patches = roi_align(
            feature_maps[: len(level_sizes)], rois, level_indices.flatten(), 3, sample_count=1
        )
        # RoIAlign replicates the border, whereas the convolution pads with zeros.
        neighbors = positions[..., None] + get_constant((-1, 0, 1), device)
        limits = get_constant(tuple(size[::-1] for size in level_sizes), device)[level_indices]
        is_inside = ((neighbors >= 0) & (neighbors < limits[..., None])).flatten(0, 1)
        patches = patches * (is_inside[:, 1, :, None] & is_inside[:, 0, None, :])[..., None]

        kernel = self.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches.flatten(1), kernel, self.rpn_conv.bias).relu()
        base_anchor_indices = (indices % self.num_base_priors).view(-1, 1)

        def apply_output_layer(layer: nn.Conv2d) -> Tensor:
            outputs = F.linear(hidden, layer.weight.flatten(1), layer.bias).float()
            outputs = outputs.unflatten(1, (self.num_base_priors, -1))
            return gather_rows(outputs, base_anchor_indices).view(*indices.shape, -1)

        logits = apply_output_layer(self.rpn_cls)
        deltas = apply_output_layer(self.rpn_reg)
        return logits.squeeze(2), deltas


def _flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, channels, h, w) levels to (B, total), with the channel varying fastest."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in levels], dim=1)
