"""Transforms for a detector that trains on crops and predicts on tiles.

An image has G boxes.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmsmile.datasets.transforms.geometric import sort_image_sides
from mmsmile.datasets.transforms.orientations import list_orientations
from mmsmile.datasets.transforms.views import VIEW_SCALES, build_image_keys, collect_instances
from mmsmile.ops.resize import resize_in_strips
from mmsmile.ops.tiling import Tiling
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import read_image

MAX_TILE_VIEWS = 64
MAX_CACHED_BYTES = 2**29
# The probability that a crop is placed at random, which mostly samples the background.
RANDOM_CROP_PROBABILITY = 0.2
# An object is background unless more than this fraction of its area is in the crop.
MIN_VISIBLE_FRACTION = 0.25
# Above the first level, an object is background if its long side has fewer input pixels.
MIN_VISIBLE_SIDE = 7


@TRANSFORMS.register_module()
class TileView(BaseTransform):
    """Crop and resize one tile. `TrainedModel` calls it for each tile of an image.

    Args:
        image_size: Its long side is the side of a tile in input pixels.
        tiling: The `tile_size`, `overlap` and `levels` of a `Tiling`.
    """

    def __init__(self, image_size: Sequence[int], tiling: Mapping[str, Any]) -> None:
        self.tiling = Tiling(sort_image_sides(image_size)[1], **tiling)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Replace `img` by its `tile_window`, resized to `tile_input_shape`."""
        if "tile_window" not in results:
            raise UserError(
                "This model predicts on tiles, which a config's test loop does not merge. Use "
                "`mmsmile evaluate DATA MODEL` or `mmsmile predict`."
            )
        x1, y1, x2, y2 = results["tile_window"]
        return results | _resize_crop(results["img"][y1:y2, x1:x2], results["tile_input_shape"])


@TRANSFORMS.register_module()
class RandomTileView(BaseTransform):
    """Load a random one of a few fixed crops of an image, at about the scales of its tiles.

    Most crops contain a chosen object, at the level that will detect it. Objects are chosen evenly
    over the image's classes, preferring those that the earlier crops miss.

    Args:
        image_size: Its long side is the side of a crop in input pixels.
        tiling: The `tile_size`, `overlap` and `levels` of a `Tiling`.
        views: The number of distinct crops of each image.
        flip: Whether some crops are horizontally flipped.
        vertical_flip: Whether some crops are vertically flipped.
        rotate: Whether some crops are rotated by multiples of 90 degrees.
    """

    def __init__(
        self,
        image_size: Sequence[int],
        tiling: Mapping[str, Any],
        views: int,
        flip: bool = True,
        vertical_flip: bool = False,
        rotate: bool = False,
    ) -> None:
        if not 1 <= views <= MAX_TILE_VIEWS:
            raise UserError(f"augment.views must be between 1 and {MAX_TILE_VIEWS}, not {views}.")
        self.tiling = Tiling(sort_image_sides(image_size)[1], **tiling)
        self.views = views
        self.orientations = list_orientations(flip, vertical_flip, rotate)
        self._cached_views: dict[tuple[str, bytes, bytes], list[dict[str, Any]]] = {}
        self._cached_bytes = 0

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Add a random crop of `img_path`, with `gt_bboxes` and `gt_bboxes_labels` to match."""
        boxes, labels = collect_instances(results)
        key = results["img_path"], boxes.tobytes(), labels.tobytes()
        views = self._cached_views.get(key)
        if views is None:
            # All crops are made at once, since decoding a large image takes longer than a step.
            size = results["width"], results["height"]
            image = read_image(results["img_path"], size, results.get("intensity_scale"))
            views = self._build_views(image, boxes.clip(0, np.array(size * 2, np.float32)), labels)
            if self._cached_bytes < MAX_CACHED_BYTES:
                self._cached_views[key] = views
                self._cached_bytes += sum(view["img"].nbytes for view in views)
        return results | views[np.random.randint(self.views)]

    def _build_views(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray
    ) -> list[dict[str, Any]]:
        # Seeded by the pixels, so that the crops do not depend on the file's name or directory.
        generator = np.random.default_rng(zlib.crc32(image[::16, ::16].tobytes()))
        image_size = np.array(image.shape[1::-1])
        tile_sizes = np.array(self.tiling.tile_sizes)
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        max_sides = self.tiling.max_object_fraction * tile_sizes[:-1]
        box_levels = np.searchsorted(max_sides, box_sizes.max(axis=1))
        weights = 1 / np.bincount(labels)[labels]
        crop_counts = np.zeros(len(boxes))
        views = []
        for view_index in range(self.views):
            is_random = view_index > 0 and generator.random() < RANDOM_CROP_PROBABILITY
            if is_random or len(boxes) == 0:
                # Each level has fewer tiles than the previous, and so fewer false positives.
                level = min(generator.geometric(2 / 3), len(tile_sizes)) - 1
                anchor = np.tile(generator.random(2) * image_size, 2)
            else:
                priorities = weights / (1 + crop_counts) ** 3
                box_index = generator.choice(len(boxes), p=priorities / priorities.sum())
                level = box_levels[box_index]
                anchor = boxes[box_index]
            # The root narrows the range of scales, because these objects are already small.
            side = round(tile_sizes[level] / VIEW_SCALES[view_index % len(VIEW_SCALES)] ** 0.5)
            crop_size = np.minimum(side, image_size)
            start = anchor[:2] - generator.random(2) * (crop_size - (anchor[2:] - anchor[:2]))
            start = start.round().clip(0, image_size - crop_size).astype(int)
            window = np.concatenate([start, start + crop_size])
            is_inside = ((boxes[:, :2] >= window[:2]) & (boxes[:, 2:] <= window[2:])).all(axis=1)
            crop_counts += is_inside & (box_levels == level)
            view = self._crop_view(image, boxes, labels, window, side, level)
            # The offset pairs each scale with several orientations.
            orientation_index = view_index + view_index // len(VIEW_SCALES)
            views.append(self._orient_view(view, orientation_index))
        return views

    def _crop_view(
        self,
        image: np.ndarray,
        boxes: np.ndarray,
        labels: np.ndarray,
        window: np.ndarray,
        side: int,
        level: int,
    ) -> dict[str, Any]:
        """Crop `window`, at the scale at which `side` pixels become the input size."""
        x1, y1, x2, y2 = window.tolist()
        shape = [max(1, length * self.tiling.input_size // side) for length in (y2 - y1, x2 - x1)]
        view = _resize_crop(image[y1:y2, x1:x2], shape)
        shifted = (boxes - [x1, y1, x1, y1]) * (view["scale_factor"] * 2)
        clipped = shifted.clip(0, shape[::-1] * 2)
        sizes = shifted[:, 2:] - shifted[:, :2]
        visible_areas = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1)
        is_kept = visible_areas > MIN_VISIBLE_FRACTION * sizes.prod(axis=1)
        if level > 0:
            is_kept &= sizes.max(axis=1) >= MIN_VISIBLE_SIDE
        return view | {
            "gt_bboxes": np.float32(clipped[is_kept]),
            "gt_bboxes_labels": labels[is_kept],
        }

    def _orient_view(self, view: dict[str, Any], orientation_index: int) -> dict[str, Any]:
        orientation = self.orientations[orientation_index % len(self.orientations)]
        pixels = torch.from_numpy(orientation.transform_image(view["img"]).copy()).permute(2, 0, 1)
        original_shape = view["ori_shape"][:: -1 if orientation.transpose else 1]
        boxes = orientation.transform_boxes(view["gt_bboxes"], *view["img_shape"])
        return view | build_image_keys(pixels, original_shape) | {"gt_bboxes": boxes}


def _resize_crop(crop: np.ndarray, shape: Sequence[int]) -> dict[str, Any]:
    """Resize an (H, W, 3) crop to a height and width, and return the pipeline's image keys."""
    return build_image_keys(resize_in_strips(crop, shape), crop.shape[:2])
