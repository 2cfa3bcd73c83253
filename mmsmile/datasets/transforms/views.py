"""Transforms that produce a few fixed views of each image, whose features can be cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from torch import Tensor

from mmsmile.datasets.transforms.geometric import sort_image_sides
from mmsmile.datasets.transforms.orientations import Orientation, list_orientations
from mmsmile.ops.resize import resize_to_fit
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import read_image

# Fractions of `image_size`, ordered so that every prefix covers the range evenly. The first is the
# test scale.
# fmt: off
VIEW_SCALES = (
    1.0, 0.8, 0.62, 0.97, 0.9, 0.7, 1.12, 0.55, 0.75, 1.07, 0.85, 0.66, 1.03, 0.93, 0.58, 1.15,
)
# fmt: on
MAX_CACHED_VIEWS = 200


@TRANSFORMS.register_module()
class PlainView(BaseTransform):
    """Resize like `ResizeToFit`, to exactly the pixels of `RandomView`'s first view.

    Args:
        image_size: The maximum long and short side in pixels, in either order.
    """

    def __init__(self, image_size: Sequence[int]) -> None:
        self.image_size = sort_image_sides(image_size)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Resize `img`, and set `img_shape`, `ori_shape` and `scale_factor`."""
        return results | _resize_image(results["img"], self.image_size)


@TRANSFORMS.register_module()
class RandomView(BaseTransform):
    """Load an image and its boxes at a random one of the first `views` of `VIEW_SCALES`.

    Args:
        image_size: The maximum long and short side at scale 1, in pixels, in either order.
        views: The number of distinct views of each image.
        flip: Whether some views are horizontally flipped. By default, those with an odd index are.
        vertical_flip: Whether some views are vertically flipped.
        rotate: Whether some views are rotated by multiples of 90 degrees.
    """

    def __init__(
        self,
        image_size: Sequence[int],
        views: int,
        flip: bool = True,
        vertical_flip: bool = False,
        rotate: bool = False,
    ) -> None:
        if not 1 <= views <= len(VIEW_SCALES):
            raise UserError(f"augment.views must be between 1 and {len(VIEW_SCALES)}, not {views}.")
        self.image_size = sort_image_sides(image_size)
        self.views = views
        self.orientations = list_orientations(flip, vertical_flip, rotate)
        self._cached_views: dict[tuple[str, int, int, int], dict[str, Any]] = {}

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Add a random view of `img_path`, with `gt_bboxes` and `gt_bboxes_labels` to match."""
        view_index = np.random.randint(self.views)
        key = results["img_path"], results["width"], results["height"], view_index
        view = self._cached_views.get(key) or self._load_view(*key, results.get("intensity_scale"))
        if len(self._cached_views) < MAX_CACHED_VIEWS:
            self._cached_views[key] = view
        orientation = self._get_orientation(view_index)
        # `view` is already reoriented, and the boxes are not yet.
        axis_order = -1 if orientation.transpose else 1
        height, width = view["img_shape"][::axis_order]
        scale_factor = view["scale_factor"][::axis_order]
        boxes, labels = collect_instances(results)
        boxes = (boxes * np.float32(scale_factor * 2)).clip(0, [width, height] * 2)
        boxes = orientation.transform_boxes(boxes, height, width)
        return results | view | {"gt_bboxes": np.float32(boxes), "gt_bboxes_labels": labels}

    def _get_orientation(self, view_index: int) -> Orientation:
        return self.orientations[view_index % len(self.orientations)]

    def _load_view(
        self, path: str, width: int, height: int, view_index: int, intensity_scale: int | None
    ) -> dict[str, Any]:
        image = read_image(path, (width, height), intensity_scale)
        image = self._get_orientation(view_index).transform_image(image).copy()
        view_size = [round(VIEW_SCALES[view_index] * side) for side in self.image_size]
        return _resize_image(image, view_size)


def collect_instances(results: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Convert a sample's `instances` to arrays.

    Args:
        results: The pipeline's input, with G instances.

    Returns:
        (G, 4) float32 boxes and (G,) int64 labels.
    """
    instances = results["instances"]
    boxes = np.array([instance["bbox"] for instance in instances], np.float32).reshape(-1, 4)
    return boxes, np.array([instance["bbox_label"] for instance in instances], np.int64)


def build_image_keys(resized: Tensor, original_shape: Sequence[int]) -> dict[str, Any]:
    """Describe a resized image to the rest of the pipeline.

    Args:
        resized: (3, h, w) uint8 pixels.
        original_shape: The height and width before resizing.

    Returns:
        `img`, `img_shape`, `ori_shape` and `scale_factor`.
    """
    _, height, width = resized.shape
    return {
        # The memory layout stays channels-first, so that `PackDetInputs` copies nothing.
        "img": resized.contiguous().permute(1, 2, 0).numpy(),
        "img_shape": (height, width),
        "ori_shape": original_shape,
        "scale_factor": (width / original_shape[1], height / original_shape[0]),
    }


def _resize_image(image: np.ndarray, image_size: Sequence[int]) -> dict[str, Any]:
    """Resize an (H, W, 3) image to fit `image_size`, and return the pipeline's image keys."""
    resized = resize_to_fit(torch.from_numpy(image).permute(2, 0, 1), image_size)
    return build_image_keys(resized, image.shape[:2])
