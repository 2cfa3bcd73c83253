"""RoI feature extractors based on RoIAlign.

Shapes: R RoIs are an (R, 5) tensor of image index, x1, y1, x2 and y2 in pixels. Each is pooled to
s×s bins.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.ops.constants import get_constant
from mmsmile.ops.roi_align import roi_align
from mmsmile.utils.errors import UserError

PYRAMID_STRIDES = [4, 8, 16, 32]
ENCODER_STRIDE = 16


@MODELS.register_module()
class Float32RoIExtractor(SingleRoIExtractor):
    """A `SingleRoIExtractor` that uses `roi_align` and keeps box coordinates in float32.

    The base class casts boxes to the features' dtype, and bfloat16 rounds 1203 to 1200.

    Args:
        *args: Positional arguments of `SingleRoIExtractor`.
        **kwargs: Keyword arguments of `SingleRoIExtractor`.

    Raises:
        UserError: If `roi_layer` is not an aligned, averaging RoIAlign with a square output.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.roi_layers[0]
        is_supported = type(layer) is RoIAlign and layer.aligned and layer.pool_mode == "avg"
        if not is_supported or len(set(layer.output_size)) > 1:
            raise UserError(
                "Float32RoIExtractor requires a roi_layer of type RoIAlign with aligned=True, "
                f"pool_mode='avg' and a square output_size, but got {layer}. "
                "Use type=SingleRoIExtractor for other layers."
            )

    def forward(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pool each RoI from the level that matches its size.

        Args:
            feature_maps: The (B, channels, h, w) features of each level.
            rois: (R, 5) RoIs.

        Returns:
            (R, channels, s, s) features in channels-last memory format.
        """
        layer = self.roi_layers[0]
        level_count = len(feature_maps)
        if level_count > 1:
            level_indices = self.map_roi_levels(rois, level_count).clamp(0, level_count - 1)
        else:
            level_indices = rois.new_zeros(len(rois), dtype=torch.long)
        scales = tuple((1, *[roi_layer.spatial_scale] * 4) for roi_layer in self.roi_layers)
        rois = rois * get_constant(scales, rois.device)[level_indices]
        pooled = roi_align(
            feature_maps, rois, level_indices, layer.output_size[0], layer.sampling_ratio
        )
        return pooled.permute(0, 3, 1, 2)


@MODELS.register_module()
class EncoderRoIExtractor(nn.Module):
    """An extractor that pools from the encoder's feature map, the last output of `LevelNeck`.

    Args:
        channels: The encoder's token dimension.
        size: The output height and width s.
        modulator_channels: The pyramid's channel count, to add imTED's multi-scale feature
            modulator. None gives the single-scale model.
    """

    num_inputs = 6

    def __init__(self, channels: int, size: int = 7, modulator_channels: int | None = None) -> None:
        super().__init__()
        self.pool = _build_roi_extractor(channels, size, [ENCODER_STRIDE])
        self.modulator = (
            FeatureModulator(modulator_channels, channels, size) if modulator_channels else None
        )

    def forward(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pool RoIs, and add the modulator's features if there is one.

        Args:
            feature_maps: The six outputs of `LevelNeck`.
            rois: (R, 5) RoIs.

        Returns:
            (R, channels, s, s) features.
        """
        features = self.pool(feature_maps[-1:], rois)
        if self.modulator is None:
            return features
        return features + self.modulator(feature_maps, rois)


class FeatureModulator(nn.Module):
    """imTED's multi-scale feature modulator, α ⊙ RoIAlign(G(P)).

    P is the pyramid level that matches the RoI's size, G is a 1×1 convolution, and the per-channel
    factor α is initialized to 0.

    Args:
        in_channels: The pyramid's channel count.
        channels: The number of output channels.
        size: The output height and width s.
    """

    def __init__(self, in_channels: int, channels: int, size: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(in_channels, channels, 1)
        self.factor = nn.Parameter(torch.zeros(channels))
        self.pool = _build_roi_extractor(channels, size, PYRAMID_STRIDES)

    def forward(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Compute the features to add to each RoI.

        Args:
            feature_maps: (B, in_channels, h, w) levels, of which the first four are used.
            rois: (R, 5) RoIs.

        Returns:
            (R, channels, s, s) features.
        """
        # G is linear, so it can run after the pooling, on fewer positions. Its bias is then
        # weighted by a pooled map of ones, which is below 1 where a bin extends beyond the map.
        levels = feature_maps[: len(PYRAMID_STRIDES)]
        coverage = self.pool([torch.ones_like(level[:, :1]) for level in levels], rois)
        projected = F.conv2d(self.pool(levels, rois), self.project.weight)
        bias = self.project.get_parameter("bias")[:, None, None]
        return self.factor[:, None, None] * (projected + coverage * bias)


def _build_roi_extractor(channels: int, size: int, strides: list[int]) -> Float32RoIExtractor:
    return Float32RoIExtractor(dict(type="RoIAlign", output_size=size), channels, strides)
