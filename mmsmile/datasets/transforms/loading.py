"""Transforms that load images."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmsmile.utils.image_io import read_image


@TRANSFORMS.register_module()
class LoadLabelledImage(BaseTransform):
    """Load an image in the orientation of its annotations.

    It replaces `LoadImageFromFile`, which would apply the EXIF orientation to the pixels but not
    to the boxes.
    """

    is_fixed = True

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Decode `img_path`, and add `img`, `img_shape` and `ori_shape`."""
        size = results["width"], results["height"]
        image = read_image(results["img_path"], size, results.get("intensity_scale"))
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}
