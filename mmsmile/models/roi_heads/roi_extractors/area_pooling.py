"""RoI pooling as matrix products, because RoIAlign's backward pass is slow on a CPU.

Shapes: B images with R RoIs each. Feature maps are (B, h, w, channels).
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class AreaRoIExtractor(nn.Module):
    """An extractor that concatenates a grid of the neck's features and the mean encoder token.

    Args:
        stride: The stride of both feature maps in pixels.
        size: The height and width of the grid.
        context: The factor by which the box is scaled for the grid.
        core: The factor by which the box is scaled for the mean token. A value below 1 excludes
            most of the background.
    """

    num_inputs = 2

    def __init__(self, stride: int, size: int, context: float = 1.3, core: float = 0.8) -> None:
        super().__init__()
        self.stride = stride
        self.grid_size = size
        self.context_scale = context
        self.core_scale = core

    def forward(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pool RoIs that are in MMDetection's format.

        Args:
            feature_maps: The neck's feature map and the encoder's tokens.
            rois: (B·R, 5) image index and corners in pixels, sorted by image.

        Returns:
            The result of `pool_boxes`.
        """
        feature_map, tokens = feature_maps
        boxes = rois[:, 1:].unflatten(0, (len(feature_map), -1))
        return self.pool_boxes(feature_map, tokens, boxes)

    def pool_boxes(self, feature_map: Tensor, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Pool one feature vector for each box.

        Args:
            feature_map: (B, h, w, neck channels) output of the neck.
            tokens: (B, h, w, token channels) output of the encoder's last layer.
            boxes: (B, R, 4) corners in pixels.

        Returns:
            (B·R, size² · neck channels + token channels) features.
        """
        grids = pool_areas(feature_map, boxes / self.stride, self.grid_size, self.context_scale)
        return torch.cat([grids, self.pool_mean_tokens(tokens, boxes)], dim=2).flatten(0, 1)

    def pool_mean_tokens(self, tokens: Tensor, boxes: Tensor) -> Tensor:
        """Average the tokens in the core of each box.

        Args:
            tokens: (B, h, w, token channels) output of the encoder's last layer.
            boxes: (B, R, 4) corners in pixels.

        Returns:
            (B, R, token channels) features.
        """
        return pool_areas(tokens, boxes / self.stride, 1, self.core_scale)


def pool_areas(feature_map: Tensor, boxes: Tensor, grid_size: int, scale: float) -> Tensor:
    """Compute the exact mean of the bilinearly interpolated features over each bin of each box.

    Args:
        feature_map: (B, h, w, channels) features, padded implicitly with zeros.
        boxes: (B, R, 4) corners in feature map coordinates.
        grid_size: The number of bins along each side.
        scale: The factor by which each box is scaled about its center.

    Returns:
        (B, R, grid_size² · channels) features, ordered by x, then y, then channel.
    """
    _, height, width, channels = feature_map.shape
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    sizes = (boxes[..., 2:] - boxes[..., :2]) * scale
    x_weights = _compute_bin_weights(centers[..., 0], sizes[..., 0], width, grid_size)
    y_weights = _compute_bin_weights(centers[..., 1], sizes[..., 1], height, grid_size)
    if grid_size == 1:
        return (y_weights.mT * x_weights).flatten(2) @ feature_map.flatten(1, 2)
    columns = x_weights.flatten(1, 2) @ feature_map.transpose(1, 2).flatten(2)
    columns = columns.view(feature_map.shape[0], -1, grid_size, height, channels)
    return (y_weights[:, :, None] @ columns).flatten(2)


def _compute_bin_weights(centers: Tensor, sizes: Tensor, length: int, bin_count: int) -> Tensor:
    """Average each position's triangular interpolation kernel over each bin, along one axis.

    Args:
        centers: (B, R) centers of the intervals.
        sizes: (B, R) lengths of the intervals.
        length: The number of positions along the axis.
        bin_count: The number of bins in each interval.

    Returns:
        (B, R, bin_count, length) weights.
    """
    sizes = sizes.clamp(min=0.1)[..., None, None]
    relative_edges = torch.arange(bin_count + 1, device=sizes.device)[:, None] / bin_count - 0.5
    positions = torch.arange(length, device=sizes.device) + 0.5
    offsets = (centers[..., None, None] + sizes * relative_edges - positions).clamp(-1, 1)
    integrals = offsets - offsets * offsets.abs() / 2
    return (integrals[..., 1:, :] - integrals[..., :-1, :]) * (bin_count / sizes)
