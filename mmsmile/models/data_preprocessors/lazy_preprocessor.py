"""Data preprocessors that do not synchronize with the device.

Shapes: B uint8 images are padded to H×W. Their annotations stay on the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmdet.models.utils.misc import samplelist_boxtype2tensor
from mmdet.registry import MODELS
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from mmsmile.models.task_modules.padding import copy_to_device, round_to_bucket, stack_padded


class LazyImages:
    """A batch that is preprocessed on demand, because its features may be cached.

    This is not a list, since a distributed wrapper would move a list's tensors to the device.

    Args:
        preprocessor: The preprocessor that normalizes the images.
        images: B (3, h, w) uint8 images.
        padded_size: The batch's height H and width W in pixels.
    """

    def __init__(
        self,
        preprocessor: "LazyPreprocessor",
        images: Sequence[Tensor],
        padded_size: tuple[int, ...],
    ) -> None:
        self.preprocessor = preprocessor
        self.images = images
        self.padded_size = padded_size

    def prepare_batch(self, index: int | None = None) -> Tensor:
        """Pad and normalize the images on the device.

        Args:
            index: The index of the only image to prepare, or None for all images.

        Returns:
            A (B, 3, H, W) batch, or a (1, 3, H, W) batch if `index` is set.
        """
        images = self.images if index is None else [self.images[index]]
        return self.preprocessor.normalize_images(images, self.padded_size)


@MODELS.register_module()
class LazyPreprocessor(DetDataPreprocessor):
    """A `DetDataPreprocessor` whose operator count does not depend on the batch size.

    Args:
        bucket_size: In training on a GPU, H and W are rounded up to a multiple of this many
            pixels, which limits the number of distinct shapes.
        **kwargs: Arguments of `DetDataPreprocessor`.
    """

    def __init__(self, bucket_size: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bucket_size = bucket_size

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Convert a data loader's batch to a model's arguments.

        Args:
            data: `inputs`, a list of (3, h, w) images, and `data_samples`.
            training: Whether the batch is for training.

        Returns:
            `inputs` and `data_samples`. `inputs` is a (B, 3, H, W) batch, or `LazyImages` in
                training if every sample is cacheable, which means that it has a `pixels_digest`.
        """
        images = data["inputs"]
        samples = data.get("data_samples")
        is_supported = self.batch_augments is None and self._enable_normalize
        if not (is_supported and samples and isinstance(images, list)):
            return super().forward(data, training)
        pad_shapes = self._get_pad_shape(data)
        padded_size = tuple(max(lengths) for lengths in zip(*pad_shapes, strict=True))
        if training:
            padded_size = tuple(
                round_to_bucket(length, self.bucket_size, self.device) for length in padded_size
            )
        for sample, pad_shape in zip(samples, pad_shapes, strict=True):
            sample.set_metainfo({"batch_input_shape": padded_size, "pad_shape": pad_shape})
        samplelist_boxtype2tensor(samples)
        if training and all("pixels_digest" in sample for sample in samples):
            return {"inputs": LazyImages(self, images, padded_size), "data_samples": samples}
        return {"inputs": self.normalize_images(images, padded_size), "data_samples": samples}

    def normalize_images(self, images: Sequence[Tensor], padded_size: tuple[int, ...]) -> Tensor:
        """Stack images into a normalized batch on the device.

        Args:
            images: B (3, h, w) images.
            padded_size: The batch's height H and width W in pixels.

        Returns:
            A (B, 3, H, W) batch, equal to `pad_value` on padding.
        """
        device = self.mean.device
        pin_memory = device.type == "cuda" and images[0].is_cpu
        batch = copy_to_device(stack_padded(images, (3, *padded_size), pin_memory), device)
        shapes = copy_to_device(torch.tensor([image.shape[1:] for image in images]), device)
        height, width = padded_size
        is_padding_row = torch.arange(height, device=device) >= shapes[:, 0, None]
        is_padding_column = torch.arange(width, device=device) >= shapes[:, 1, None]
        if self._channel_conversion:
            batch = batch.flip(1)
        batch = batch - self.mean
        is_padding = is_padding_row[:, None, :, None] | is_padding_column[:, None, None]
        return batch.div_(self.std).masked_fill_(is_padding, self.pad_value)


class HostPreprocessor(BaseDataPreprocessor):
    """A no-op preprocessor, for a model that copies only the data it needs to the device."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Return `data` unchanged, on the host."""
        return data
