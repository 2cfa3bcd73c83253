"""A box head that localizes without classes, and classifies from the encoder's tokens alone.

Shapes: B images, each with R pooled RoIs of dimension D and G ground-truth boxes. There are C
foreground classes.
"""

from collections.abc import Callable
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.layers.prototypes import WhitenedPrototypes
from mmsmile.models.roi_heads.bbox_heads.probed_head import ProbedBBoxHead
from mmsmile.models.roi_heads.box_losses import compute_masked_mean
from mmsmile.models.task_modules.assignment import compute_ious
from mmsmile.models.task_modules.batch_random_sampler import gather_rows
from mmsmile.models.task_modules.padding import GroundTruth, Proposals
from mmsmile.models.task_modules.unannotated import find_unannotated_boxes
from mmsmile.ops.boxes import compute_giou_loss, decode_boxes

# The classifiers read unit vectors. Scaling them has the effect of a higher learning rate.
CLASSIFIER_INPUT_SCALE = 30.0
# The inverse temperature of the softmax over the prototypes' similarities.
PROTOTYPE_SCALE = 10.0
MIN_SIMILARITY = 0.01
# The weight of `fc_cls` beside the probe. It separates similar classes, but overfits few boxes.
HIDDEN_LAYER_WEIGHT = 0.25
# The regressor trains on RoIs that overlap a ground-truth box by more than this IoU.
MIN_REGRESSION_IOU = 0.4
BBOX_LOSS_WEIGHT = 2.0
# The IoUs that the quality target maps to 0 and to 1.
QUALITY_IOU_RANGE = (0.3, 0.95)
# A second regression improves large boxes and degrades small ones. Its weight rises from 0 to 1
# between these box sizes, in pixels.
SECOND_REGRESSION_SIZE_RANGE = (56, 112)


@MODELS.register_module()
class PrototypeBBoxHead(ProbedBBoxHead):
    """A `ProbedBBoxHead` whose localization layers receive no classification gradient.

    The grid feeds a class-agnostic regressor, which also predicts the quality of its box, and can
    be pretrained. The whitened mean token feeds the class prototypes, the probe, and a hidden
    layer in front of `fc_cls`.

    Args:
        shrinkage: The argument of `WhitenedPrototypes`.
        ignore_similarity: A negative whose similarity to a prototype exceeds this may be an
            unannotated object, and the class-agnostic losses ignore it. 1 ignores none.
        **kwargs: Arguments of `ProbedBBoxHead`.
    """

    def __init__(
        self, shrinkage: float = 1.5, ignore_similarity: float = 0.25, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.ignore_similarity = ignore_similarity
        token_dim = self.fc_probe.in_features
        self.fc_reg = nn.Linear(self.in_channels, 5)
        self.fc_embed = nn.Linear(token_dim, self.in_channels)
        self.prototypes = WhitenedPrototypes(self.num_classes, token_dim, shrinkage)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Classify and regress RoIs.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, C + 1) logits, and the (R, 5) result of `regress_boxes`.
        """
        return self._compute_hidden_layer_logits(pooled), self.regress_boxes(pooled)

    def regress_boxes(self, pooled: Tensor) -> Tensor:
        """Run the class-agnostic layers.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, 5) float32 outputs: four deltas, and the quality logit of the regressed box.
        """
        return self.fc_reg(self.shared_fcs(pooled[:, : self.grid_dim])).float()

    def compute_probe_logits(self, pooled: Tensor) -> Tensor:
        """Classify RoIs linearly from their whitened mean token.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, C + 1) float32 logits.
        """
        with torch.autocast(pooled.device.type, enabled=False):
            return self.fc_probe(self._whiten_mean_tokens(pooled))

    def match_prototypes(self, tokens: Tensor) -> Tensor:
        """Check which tokens resemble the prototype of any class.

        Args:
            tokens: (..., probe_channels) tokens or means of tokens.

        Returns:
            A (...) mask.
        """
        return self.prototypes(tokens.detach()).amax(dim=-1) > self.ignore_similarity

    def compute_localization_losses(
        self, rois: Proposals, pooled: Tensor, regression: Tensor, gt: GroundTruth
    ) -> dict[str, Tensor]:
        """Compute the losses of the class-agnostic layers.

        Args:
            rois: The (B, R) sampled RoIs.
            pooled: Their (B, R, D) features.
            regression: (B, R, 5) results of `regress_boxes`.
            gt: The ground truth.

        Returns:
            The scalars `loss_bbox` and `loss_quality`.
        """
        boxes = decode_boxes(self.bbox_coder, rois.boxes, regression[..., :4])
        ious, gt_indices = (compute_ious(gt.boxes, rois.boxes) * gt.valid[..., None]).max(dim=1)
        bbox_losses = compute_giou_loss(boxes, gather_rows(gt.boxes, gt_indices))
        is_regressed = rois.valid & (ious > MIN_REGRESSION_IOU)
        regressed_ious = (compute_ious(gt.boxes, boxes.detach()) * gt.valid[..., None]).amax(dim=1)
        targets = _map_to_unit_interval(regressed_ious, *QUALITY_IOU_RANGE)
        quality_losses = F.binary_cross_entropy_with_logits(
            regression[..., 4], targets, reduction="none"
        )
        is_similar = self.match_prototypes(pooled[..., self.grid_dim :])
        is_reliable = rois.valid & ~find_unannotated_boxes(rois.boxes, is_similar, gt)
        return {
            "loss_bbox": BBOX_LOSS_WEIGHT * compute_masked_mean(bbox_losses, is_regressed),
            "loss_quality": compute_masked_mean(quality_losses, is_reliable),
        }

    def score_proposals(
        self,
        proposals: Tensor,
        objectness: Tensor,
        pool_boxes: Callable[[Tensor], Tensor],
        clip_to_image: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Regress the proposals of one image, then score and regress the resulting boxes.

        Args:
            proposals: (R, 4) corners in pixels.
            objectness: Their (R,) objectness scores.
            pool_boxes: Maps (R, 4) boxes to their (R, D) features.
            clip_to_image: Clips (R, 4) boxes to the image.

        Returns:
            (R, 4) boxes and their (R, C) scores, from 0 to 1.
        """
        deltas = self.regress_boxes(pool_boxes(proposals))[:, :4]
        first_boxes = clip_to_image(decode_boxes(self.bbox_coder, proposals, deltas))
        pooled = pool_boxes(first_boxes)
        regression = self.regress_boxes(pooled)
        second_boxes = clip_to_image(decode_boxes(self.bbox_coder, first_boxes, regression[:, :4]))
        extents = first_boxes[:, 2:] - first_boxes[:, :2]
        sizes = (extents[:, :1] * extents[:, 1:]).sqrt()
        weights = _map_to_unit_interval(sizes, *SECOND_REGRESSION_SIZE_RANGE)
        boxes = first_boxes + weights * (second_boxes - first_boxes)
        localization_scores = objectness[:, None].sqrt() * regression[:, 4:].sigmoid()
        # The cube root keeps the order, and puts the best F1 score near the default threshold.
        return boxes, (self._compute_class_scores(pooled) * localization_scores) ** (1 / 3)

    def _compute_class_scores(self, pooled: Tensor) -> Tensor:
        """Return the (R, C) geometric mean of the prototypes' and the classifiers' scores."""
        similarities = self.prototypes(pooled[:, self.grid_dim :])
        prototype_scores = (PROTOTYPE_SCALE * similarities).softmax(dim=1)
        prototype_scores = prototype_scores * similarities.clamp(min=MIN_SIMILARITY)
        logits = HIDDEN_LAYER_WEIGHT * self._compute_hidden_layer_logits(pooled)
        logits = logits + (1 - HIDDEN_LAYER_WEIGHT) * self.compute_probe_logits(pooled)
        return (prototype_scores * logits.softmax(dim=1)[:, :-1]).sqrt()

    def _compute_hidden_layer_logits(self, pooled: Tensor) -> Tensor:
        return self.fc_cls(self.fc_embed(self._whiten_mean_tokens(pooled)).relu())

    def _whiten_mean_tokens(self, pooled: Tensor) -> Tensor:
        # Detached, because a slice of `pooled` would carry a gradient that is always zero.
        mean_tokens = pooled[:, self.grid_dim :].detach()
        return CLASSIFIER_INPUT_SCALE * self.prototypes.whiten_features(mean_tokens)


def _map_to_unit_interval(values: Tensor, low: float, high: float) -> Tensor:
    """Map `low` to 0 and `high` to 1 linearly, and clamp the result."""
    return ((values - low) / (high - low)).clamp(0, 1)
