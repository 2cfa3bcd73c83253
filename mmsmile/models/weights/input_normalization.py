"""Conversion of a ResNet's weights from one input normalization to another.

Every config normalizes RGB with ImageNet's mean and standard deviation. For weights that expect
another normalization, the difference is folded into the stem, which is always frozen.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmsmile.utils.errors import UserError


@dataclass(frozen=True)
class InputNormalization:
    """The normalization (pixels − mean) / std of a model's input.

    Attributes:
        mean: The mean of each channel, for pixel values in [0, 255].
        std: The standard deviation of each channel.
        rgb: Whether pixels, `mean` and `std` are in RGB order. Otherwise all are in BGR order.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    rgb: bool

    def convert_to_rgb_tensors(self) -> tuple[Tensor, Tensor]:
        """Return `mean` and `std` as (3,) float32 tensors in RGB order."""
        statistics = torch.tensor([self.mean, self.std], dtype=torch.float32)
        mean, std = statistics if self.rgb else statistics.flip(1)
        return mean, std


IMAGENET_NORMALIZATION = InputNormalization(
    (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), rgb=True
)
CAFFE_NORMALIZATION = InputNormalization((103.53, 116.28, 123.675), (1.0, 1.0, 1.0), rgb=False)
# The normalization that a ResNet of each style is conventionally trained with.
NORMALIZATION_BY_STYLE = {"caffe": CAFFE_NORMALIZATION, "pytorch": IMAGENET_NORMALIZATION}


def convert_stem_normalization(
    weights: dict[str, Tensor], old: InputNormalization, new: InputNormalization, prefix: str = ""
) -> dict[str, Tensor]:
    """Adapt a ResNet's stem to another input normalization.

    The stem's output is unchanged, except where it reads padding and the two means differ.

    Args:
        weights: A state dict.
        old: The normalization that `weights` expect.
        new: The normalization that the result expects.
        prefix: The prefix of the ResNet's keys in `weights`.

    Returns:
        `weights`, with the first convolution and the first BatchNorm's running mean replaced.

    Raises:
        UserError: The normalizations differ, and `weights` has no stem.
    """
    conv_key = f"{prefix}conv1.weight"
    mean_key = f"{prefix}bn1.running_mean"
    if old == new:
        return weights
    if conv_key not in weights or mean_key not in weights:
        raise UserError(
            f"The weights expect {old}, not {new}, and cannot be converted without the keys "
            f"{conv_key} and {mean_key}. Set model.data_preprocessor to match the weights."
        )
    old_mean, old_std = old.convert_to_rgb_tensors()
    new_mean, new_std = new.convert_to_rgb_tensors()
    kernel = weights[conv_key].float()
    pixel_kernel = (kernel if old.rgb else kernel.flip(1)) / old_std[:, None, None]
    shift = (pixel_kernel * (new_mean - old_mean)[:, None, None]).sum(dim=(1, 2, 3))
    kernel = pixel_kernel * new_std[:, None, None]
    return weights | {
        conv_key: kernel if new.rgb else kernel.flip(1),
        mean_key: weights[mean_key] - shift,
    }
