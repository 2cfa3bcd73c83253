"""The geometry of tiled inference, in operators that export to ONNX.

An image is covered by N tiles, and has M detections. Lengths are in the image's pixels, except
those called input pixels, which are measured after a tile is resized for the detector.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import nms

from mmsmile.utils.errors import UserError, require_integer

# The ratio of the tile sizes of consecutive levels.
LEVEL_RATIO = 3
MAX_LEVEL_COUNT = 8
MIN_TILE_SIZE = 32
MAX_OVERLAP = 0.5
# A box within this fraction of the tile size from an inner tile border counts as truncated.
BORDER_MARGIN = 1 / 64
# The minimum distance of a box's center from an inner tile border, as a fraction of the overlap.
# At 0.5, localization noise could make both of two adjacent tiles drop an object.
CENTER_MARGIN = 0.4
# A level keeps boxes from this fraction of the largest object size of the previous level.
LEVEL_HANDOVER = 0.7
MERGE_IOU_THRESHOLD = 0.5


class Tiles(NamedTuple):
    """The tiles of an image.

    Attributes:
        windows: (N, 4) integer x1, y1, x2, y2, within the image.
        tile_sizes: (N,) the tile size of each tile's level. A window is smaller if the image is.
        input_shapes: (N, 2) the heights and widths in input pixels.
    """

    windows: Tensor
    tile_sizes: Tensor
    input_shapes: Tensor


@dataclass(frozen=True)
class Tiling:
    """A pyramid of overlapping square tiles, at scales that do not depend on the image size.

    An object that is smaller than the overlap is whole in at least one tile, so truncated boxes
    are dropped. Larger objects are left to the next level.

    Attributes:
        input_size: The side of a tile in input pixels.
        tile_size: The side of a tile of the first level.
        overlap: The minimum overlap of adjacent tiles, as a fraction of their side.
        levels: The number of levels. Each has tiles `LEVEL_RATIO` times as large as the previous.
    """

    input_size: int
    tile_size: int
    overlap: float
    levels: int

    def __post_init__(self) -> None:
        require_integer("tiling.tile_size", self.tile_size, MIN_TILE_SIZE)
        require_integer("tiling.levels", self.levels, 1)
        if self.levels > MAX_LEVEL_COUNT:
            raise UserError(f"tiling.levels must be at most {MAX_LEVEL_COUNT}, not {self.levels}.")
        min_overlap = 4 * BORDER_MARGIN
        if not (isinstance(self.overlap, float) and min_overlap <= self.overlap <= MAX_OVERLAP):
            raise UserError(
                f"tiling.overlap must be between {min_overlap} and {MAX_OVERLAP}, "
                f"not {self.overlap!r}."
            )

    @property
    def tile_sizes(self) -> list[int]:
        """The tile size of each level, in ascending order."""
        return [self.tile_size * LEVEL_RATIO**level for level in range(self.levels)]

    @property
    def max_object_fraction(self) -> float:
        """The longest box side that is whole in some tile, as a fraction of the tile size."""
        return self.overlap - 2 * BORDER_MARGIN

    def compute_tiles(self, height: int, width: int) -> Tiles:
        """Cover an image with evenly spaced tiles at each level.

        Args:
            height: The image height, which may be symbolic.
            width: The image width, which may be symbolic.

        Returns:
            The tiles, by level and then in row-major order.
        """
        level_windows = []
        level_tile_sizes = []
        for tile_size in self.tile_sizes:
            ys = self._compute_offsets(height, tile_size)
            xs = self._compute_offsets(width, tile_size)
            x1, y1 = (grid.flatten() for grid in torch.meshgrid(xs, ys, indexing="xy"))
            x2 = x1 + torch.sym_min(tile_size, width)
            y2 = y1 + torch.sym_min(tile_size, height)
            level_windows.append(torch.stack([x1, y1, x2, y2], dim=1))
            level_tile_sizes.append(torch.full_like(x1, tile_size))
        windows = torch.cat(level_windows)
        tile_sizes = torch.cat(level_tile_sizes)
        shapes = (windows[:, 2:] - windows[:, :2]).flip(1)
        input_shapes = (shapes * self.input_size // tile_sizes[:, None]).clamp(min=1)
        return Tiles(windows, tile_sizes, input_shapes)

    def select_tile_boxes(
        self, boxes: Tensor, window: Tensor, tile_size: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Drop the boxes that another tile or level detects better, and shift the others.

        Args:
            boxes: (M, 4) x1, y1, x2, y2 relative to the tile.
            window: (4,) the tile's window.
            tile_size: The scalar tile size of the tile's level.
            image_size: (2,) the image's width and height.

        Returns:
            The kept boxes relative to the image, and their indices in `boxes`.
        """
        boxes = boxes + window[:2].repeat(2)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        # The columns are the left, top, right and bottom borders.
        is_inner_border = torch.cat([window[:2] > 0, window[2:] < image_size])
        edge_distances = (boxes - window).abs()
        center_distances = (centers.repeat(1, 2) - window).abs()
        is_near_border = (edge_distances < BORDER_MARGIN * tile_size) | (
            center_distances < CENTER_MARGIN * self.overlap * tile_size
        )
        is_truncated = (is_near_border & is_inner_border).sum(dim=1) > 0
        min_side = LEVEL_HANDOVER * self.max_object_fraction / LEVEL_RATIO * tile_size
        long_sides = torch.maximum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
        is_too_small = (long_sides < min_side) & (tile_size > self.tile_size)
        keep_indices = (~(is_truncated | is_too_small)).nonzero()[:, 0]
        return boxes[keep_indices], keep_indices

    def _compute_offsets(self, length: int, tile_size: int) -> Tensor:
        """Return the tiles' start coordinates along an axis of `length` pixels."""
        max_stride = int(tile_size * (1 - self.overlap))
        last_offset = torch.sym_max(length - tile_size, 0)
        stride_count: Any = (last_offset + max_stride - 1) // max_stride
        divisor: Any = torch.sym_max(stride_count, 1)
        return torch.arange(stride_count + 1) * last_offset // divisor


def merge_tile_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, image_size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Remove the duplicates of objects that several tiles have detected.

    Args:
        boxes: (M, 4) the results of `Tiling.select_tile_boxes` for all tiles.
        scores: (M,) their scores.
        labels: (M,) their labels.
        image_size: (2,) the image's width and height.

    Returns:
        The remaining boxes, scores and labels, in order of descending score.
    """
    # With an offset per class, boxes of different classes never suppress each other.
    keep_indices = nms(boxes + labels[:, None] * image_size.sum(), scores, MERGE_IOU_THRESHOLD)
    return boxes[keep_indices], scores[keep_indices], labels[keep_indices]
