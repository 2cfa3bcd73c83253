"""Resizing and cropping transforms.

A transform with a true `is_fixed` attribute is deterministic, so its output may be cached.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import RandomChoice, RandomChoiceResize
from mmdet.datasets.transforms import RandomCrop, Resize
from mmdet.registry import TRANSFORMS

from mmsmile.utils.errors import UserError


@TRANSFORMS.register_module()
class ResizeToFit(Resize):
    """Resize to the largest size within `image_size` that keeps the aspect ratio.

    Args:
        image_size: The maximum long and short side in pixels, in either order.
        **resize_kwargs: Passed to `mmdet.Resize`.
    """

    is_fixed = True

    def __init__(self, image_size: Sequence[int], **resize_kwargs: Any) -> None:
        # `Resize` rejects a list, which is what `--cfg-options` and checkpoints provide.
        super().__init__(tuple(sort_image_sides(image_size)), keep_ratio=True, **resize_kwargs)


@TRANSFORMS.register_module()
class RandomScaleAndCrop(RandomChoice):
    """imTED's augmentation: a random resize, preceded by a random crop with probability 0.5.

    The short side ranges from 480 to that of `image_size`, in steps of 32. If that of
    `image_size` is below 600, the range starts at 0.8 times it. A crop may contain no box.

    Args:
        image_size: The maximum long and short side in pixels, in either order.
    """

    def __init__(self, image_size: Sequence[int]) -> None:
        short_side, long_side = sort_image_sides(image_size)
        min_short_side = min(480, short_side * 4 // 5)
        resize = _build_resize_cfg([*range(min_short_side, short_side, 32), short_side], long_side)
        resize_before_crop = _build_resize_cfg([400, 500, 600], 1333)
        crop = dict(
            type="mmdet.RandomCrop",
            crop_type="absolute_range",
            crop_size=(384, 600),
            allow_negative_crop=True,
        )
        super().__init__([[resize], [resize_before_crop, crop, resize]])


@TRANSFORMS.register_module()
class RandomScale(RandomChoiceResize):
    """Resize to a random short side, in steps of 32 pixels, keeping the aspect ratio.

    Args:
        image_size: The maximum long and short side in pixels, in either order.
        smallest: The minimum short side, as a fraction of the maximum.
        **resize_kwargs: Passed to `mmdet.Resize`.
    """

    def __init__(self, image_size: Sequence[int], smallest: float, **resize_kwargs: Any) -> None:
        short_side, long_side = sort_image_sides(image_size)
        short_sides = [*range(round(smallest * short_side), short_side, 32), short_side]
        scales = [(long_side, side) for side in short_sides]
        super().__init__(scales, "mmdet.Resize", keep_ratio=True, **resize_kwargs)
        self.is_fixed = len(scales) == 1


@TRANSFORMS.register_module()
class CropAroundBox(RandomCrop):
    """FSCE's random crop, which contains the center of a randomly chosen box.

    Args:
        smallest: The minimum length of each side of the crop, as a fraction of the image's.
    """

    def __init__(self, smallest: float) -> None:
        super().__init__((smallest, smallest), "relative_range", allow_negative_crop=True)
        self.is_fixed = smallest == 1

    def _crop_data(self, results: dict[str, Any], crop_size: Any, allow_negative_crop: bool) -> Any:
        centers = results["gt_bboxes"].centers.numpy()
        if len(centers) == 0:
            centers = np.random.rand(1, 2) * results["img_shape"][::-1]
        # (y, x), the order of `crop_size`.
        self._center = centers[np.random.randint(len(centers)), ::-1]
        self._sampled_size = crop_size
        return super()._crop_data(results, crop_size, allow_negative_crop)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, ...]:
        """Sample the crop's top and left offsets, whose upper bounds are `margin`."""
        low = np.ceil(self._center - self._sampled_size).clip(0, margin)
        high = np.floor(self._center).clip(0, margin)
        return tuple(np.random.randint(low, high + 1).tolist())


def sort_image_sides(image_size: Sequence[int]) -> list[int]:
    """Validate and sort an `image_size` setting.

    Args:
        image_size: Two side lengths in pixels, in either order.

    Returns:
        The short side, then the long side.

    Raises:
        UserError: If `image_size` is not a list or a tuple of two values.
    """
    if not isinstance(image_size, list | tuple) or len(image_size) != 2:
        raise UserError(
            f"image_size must be a long and a short side, such as [1333, 800], not {image_size!r}."
        )
    return sorted(image_size)


def _build_resize_cfg(short_sides: Sequence[int], long_side: int) -> dict[str, Any]:
    scales = [(long_side, short_side) for short_side in short_sides]
    return dict(
        type="RandomChoiceResize", scales=scales, resize_type="mmdet.Resize", keep_ratio=True
    )
