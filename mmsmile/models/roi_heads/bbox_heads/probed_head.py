"""A small box head with a linear probe on the encoder's tokens.

Shapes: R pooled RoIs of dimension D, and C foreground classes.
"""

from collections.abc import Callable
from typing import Any

import torch
from mmdet.models import BBoxHead
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.ops.boxes import decode_boxes

# The probe reads unit vectors. Scaling them has the effect of a higher learning rate.
PROBE_INPUT_SCALE = 60.0


@MODELS.register_module()
class ProbedBBoxHead(BBoxHead):
    """A box head with two independently trained classifiers, for `AreaRoIExtractor`'s features.

    Layers trained on base classes discard the encoder's information about other classes. The
    probe, a linear classifier on the encoder's tokens, retains it.

    Args:
        grid_channels: The number of output channels of the neck.
        grid_size: The height and width of the pooled grid.
        probe_channels: The dimension of the encoder's tokens.
        width: The dimension of the two hidden layers.
        **kwargs: Arguments of `BBoxHead`, such as the class count, the box coder and the losses.

    Attributes:
        pooled_dim: D, the dimension of the flattened grid plus `probe_channels`.
    """

    def __init__(
        self, grid_channels: int, grid_size: int, probe_channels: int, width: int, **kwargs: Any
    ) -> None:
        super().__init__(in_channels=width, roi_feat_size=1, reg_class_agnostic=True, **kwargs)
        self.grid_shape = (grid_size, grid_size, grid_channels)
        self.grid_dim = grid_channels * grid_size**2
        self.pooled_dim = self.grid_dim + probe_channels
        self.shared_fcs = nn.Sequential(
            nn.Linear(self.grid_dim, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.fc_probe = nn.Linear(probe_channels, self.num_classes + 1)
        for parameter in self.fc_probe.parameters():
            nn.init.zeros_(parameter)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Classify and regress RoIs from their grids.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, C + 1) logits and (R, 4) class-agnostic deltas.
        """
        return super().forward(self.shared_fcs(pooled[:, : self.grid_dim]))

    def extract_grids(self, pooled: Tensor) -> Tensor:
        """Reshape the grid of each RoI to a feature map.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, grid_channels, grid_size, grid_size) features, with y before x.
        """
        return pooled[:, : self.grid_dim].unflatten(1, self.grid_shape).permute(0, 3, 2, 1)

    def compute_probe_logits(self, pooled: Tensor) -> Tensor:
        """Classify RoIs from their mean encoder token.

        Args:
            pooled: (R, D) features.

        Returns:
            (R, C + 1) float32 logits.
        """
        with torch.autocast(pooled.device.type, enabled=False):
            mean_tokens = pooled[:, self.grid_dim :].float()
            return self.fc_probe(PROBE_INPUT_SCALE * F.normalize(mean_tokens))

    def score_proposals(
        self,
        proposals: Tensor,
        objectness: Tensor,
        pool_boxes: Callable[[Tensor], Tensor],
        clip_to_image: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Regress and score the proposals of one image.

        Args:
            proposals: (R, 4) corners in pixels.
            objectness: Their (R,) objectness scores.
            pool_boxes: Maps (R, 4) boxes to their (R, D) features.
            clip_to_image: Clips (R, 4) boxes to the image.

        Returns:
            (R, 4) boxes, and (R, C) geometric means of the objectness and the class probabilities.
        """
        pooled = pool_boxes(proposals)
        logits, deltas = self(pooled)
        mean_logits = (logits.float() + self.compute_probe_logits(pooled)) / 2
        scores = (mean_logits.softmax(dim=1)[:, :-1] * objectness[:, None]).sqrt()
        return clip_to_image(decode_boxes(self.bbox_coder, proposals, deltas.float())), scores
