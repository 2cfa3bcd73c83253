"""Random augmented views of a batch of images, each with a key that encodes its augmentation.

N images of C channels and S×S pixels, with values in [0, 1].
"""

from collections.abc import Sequence
from math import log, tau

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmsmile.ops.constants import get_constant
from mmsmile.utils.errors import UserError

CROP_AREA_RANGE = (0.6, 1.0)
MAX_ASPECT_RATIO = 4 / 3
DEFAULT_JITTER = (0.4, 0.1)
# The median squared distance between two keys.
KEY_TAU = 6.0
# The radius of the center mask and the width of its soft edge, in units of S / 2.
MASK_RADIUS_RANGE = (0.4, 0.9)
MASK_EDGE_WIDTH = 0.1
RGB_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
YIQ_TO_RGB = tuple(map(tuple, np.linalg.inv(RGB_TO_YIQ).tolist()))


def validate_jitter(jitter: object) -> tuple[float, float]:
    """Validate the config value `model.jitter`.

    Args:
        jitter: The value, expected in the form that `build_views` takes.

    Returns:
        The maximum tone change and the maximum hue change.

    Raises:
        UserError: `jitter` is not a number in [0, 1] followed by one in [0, 0.5].
    """
    match jitter:
        case [int() | float() as max_tone_change, int() | float() as max_hue_change]:
            if 0 <= max_tone_change <= 1 and 0 <= max_hue_change <= 0.5:
                return max_tone_change, max_hue_change
    raise UserError(
        f"model.jitter must be two numbers, from 0 to 1 and from 0 to 0.5, not {jitter}."
    )


def build_center_masks(size: int, radii: Tensor) -> Tensor:
    """Build soft circular masks around the image center.

    Args:
        size: S.
        radii: (N,) radii in units of S / 2.

    Returns:
        (N, 1, S, S) weights that fall from 1 inside the radius to 0 outside.
    """
    coordinates = torch.linspace(-1, 1, size, device=radii.device)
    distances = coordinates.hypot(coordinates[:, None])
    return ((radii[:, None, None, None] - distances) / MASK_EDGE_WIDTH).sigmoid()


def shuffle_backgrounds(images: Tensor) -> Tensor:
    """Keep a central disk of each image, and take the rest from a random image of the batch.

    Otherwise a model can match two views by their background, and learns nothing of the object.

    Args:
        images: (N, C, S, S) images.

    Returns:
        (N, C, S, S) blended images.
    """
    radii = images.new_empty(len(images)).uniform_(*MASK_RADIUS_RANGE)
    masks = build_center_masks(images.shape[2], radii)
    backgrounds = images[torch.randperm(len(images), device=images.device)]
    return backgrounds.lerp(images, masks)


def sample_views(images: Tensor, jitter: Sequence[float] = DEFAULT_JITTER) -> tuple[Tensor, Tensor]:
    """Sample one random view of each image.

    Args:
        images: (N, C, S, S) images.
        jitter: The color jitter limits, as in `build_views`.

    Returns:
        The (N, C, S, S) views and their (N, 14) keys.
    """
    return build_views(images, torch.rand(len(images), 11, device=images.device), jitter)


def build_views(
    images: Tensor, parameters: Tensor, jitter: Sequence[float] = DEFAULT_JITTER
) -> tuple[Tensor, Tensor]:
    """Apply a rotation, flips, a crop and color jitter to each image.

    Args:
        images: (N, C, S, S) images.
        parameters: (N, 11) values in [0, 1): rotation, 2 flips, crop area, aspect ratio, 2 shifts,
            brightness, contrast, saturation and hue.
        jitter: The maximum relative change of brightness, contrast and saturation, and the maximum
            change of hue as a fraction of the hue circle.

    Returns:
        The (N, C, S, S) views, and their (N, 14) binary keys: the rotation's quadrant (4), the
        flips (2), the area's quartile (4), and whether each color parameter increased (4).
    """
    rotation, flips, area, aspect, shifts, color = parameters.split([1, 2, 1, 1, 2, 4], dim=1)
    quadrant = F.one_hot((4 * rotation[:, 0]).long(), 4)
    quartile = F.one_hot((4 * area[:, 0]).long(), 4)
    keys = torch.cat([quadrant, flips > 0.5, quartile, color > 0.5], dim=1).to(images.dtype)

    aspect_ratio = ((2 * aspect - 1) * log(MAX_ASPECT_RATIO)).exp()
    min_area, max_area = CROP_AREA_RANGE
    area_fraction = min_area + (max_area - min_area) * area
    squared_size = torch.cat([area_fraction * aspect_ratio, area_fraction / aspect_ratio], dim=1)
    crop_size = squared_size.sqrt().clamp(max=1)
    flip_signs = torch.where(flips > 0.5, -1, 1)
    linear = crop_size[:, :, None] * _build_rotation_matrices(tau * rotation) * flip_signs[:, None]
    translation = (2 * shifts - 1) * (1 - crop_size)
    affine = torch.cat([linear, translation[:, :, None]], dim=2)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    # Zero padding would reveal the rotation through the black corners.
    views = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return _jitter_colors(views, 2 * color - 1, *jitter), keys


def _build_rotation_matrices(angles: Tensor) -> Tensor:
    """Convert (N, 1) `angles` in radians to (N, 2, 2) matrices."""
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def _jitter_colors(
    views: Tensor, changes: Tensor, max_tone_change: float, max_hue_change: float
) -> Tensor:
    """Apply (N, 4) `changes` in [−1, 1]. Hue rotates YIQ's chroma plane, saturation scales it."""
    factors = 1 + max_tone_change * changes[:, :3, None, None, None]
    brightness, contrast, saturation = factors.unbind(1)
    mean = views.mean(dim=(1, 2, 3), keepdim=True)
    views = brightness * (mean + contrast * (views - mean))
    if views.shape[1] == 3:
        to_yiq, to_rgb = get_constant((RGB_TO_YIQ, YIQ_TO_RGB), views.device, views.dtype)
        transform = torch.eye(3, dtype=views.dtype, device=views.device).repeat(len(views), 1, 1)
        hue_rotation = _build_rotation_matrices(tau * max_hue_change * changes[:, 3:])
        transform[:, 1:, 1:] = saturation[:, 0] * hue_rotation
        views = torch.einsum("nij,njhw->nihw", to_rgb @ transform @ to_yiq, views)
    return views.clamp(0, 1)
