"""Random cropping and copy-paste on an encoder's tokens, without running the encoder again.

The augmentation is computed on the host, on maps of token indices, and applied on the device with
one gather.

Shapes: B images give (h, w, D) token maps with G objects each. Windows are padded to H×W tokens.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from mmsmile.models.task_modules.padding import (
    GroundTruth,
    copy_to_device,
    pad_ground_truth,
    round_to_bucket,
)

# An object is dropped unless more than this fraction of its area is in the window.
MIN_VISIBLE_FRACTION = 0.25
# A pasted object may occlude at most this fraction of another object's area.
MAX_OCCLUDED_FRACTION = 0.35
# The probability that objects are pasted into a window.
PASTE_PROBABILITY = 0.5
# On a GPU, H and W are rounded up to a multiple of this many tokens.
BUCKET_SIZE = 8


class AnnotatedIndexMap(NamedTuple):
    """An image or a window, represented by the indices of its tokens.

    Attributes:
        indices: (h, w) indices into the batch's concatenated tokens. Index 0 is the padding token.
        boxes: (G, 4) corners in pixels.
        labels: (G,) labels.
    """

    indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class Windows(NamedTuple):
    """A padded batch of augmented token maps.

    Attributes:
        tokens: (B, H, W, D) tokens, which are 0 on padding.
        sizes: (B, 2) widths and heights in pixels, without padding.
        gt: The ground truth in window coordinates.
    """

    tokens: Tensor
    sizes: Tensor
    gt: GroundTruth


@TASK_UTILS.register_module()
class FeatureWindows:
    """An augmentation that crops a window around a random object, balanced over an image's classes.

    Args:
        stride: The side of a token in pixels.
        side: The side of a window in tokens. It is enlarged for an object that would not fit.
        pastes: The number of attempts to paste an object of the batch, in half of the windows.
    """

    def __init__(self, stride: int, side: int, pastes: int = 0) -> None:
        self.stride = stride
        self.window_size = side
        self.paste_count = pastes

    def __call__(self, token_maps: Sequence[Tensor], gt: GroundTruth) -> Windows:
        """Sample one window of each image.

        Args:
            token_maps: B (h, w, D) token maps, on any device.
            gt: Their ground truth, on the host.

        Returns:
            The windows, on the device of `token_maps`.
        """
        # Seeded from torch's generator, which the runner seeds for each iteration.
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        images = []
        start = 1
        gt_arrays = [tensor.numpy() for tensor in gt]
        for tokens, boxes, labels, valid in zip(token_maps, *gt_arrays, strict=True):
            height, width = tokens.shape[:2]
            indices = start + np.arange(height * width).reshape(height, width)
            images.append(AnnotatedIndexMap(indices, boxes[valid], labels[valid]))
            start += indices.size
        paste_sources = [image for image in images if len(image.boxes)]
        windows = [self._crop_window(image, generator) for image in images]
        if self.paste_count and paste_sources:
            for index, window in enumerate(windows):
                if generator.random() < PASTE_PROBABILITY:
                    windows[index] = self._paste_objects(window, paste_sources, generator)
        return self._gather_tokens(token_maps, windows)

    def _gather_tokens(
        self, token_maps: Sequence[Tensor], windows: Sequence[AnnotatedIndexMap]
    ) -> Windows:
        device = token_maps[0].device
        token_dim = token_maps[0].shape[2]
        shapes = np.array([window.indices.shape for window in windows])
        padded_shape = [
            round_to_bucket(int(length), BUCKET_SIZE, device) for length in shapes.max(axis=0)
        ]
        indices = np.zeros((len(windows), *padded_shape), dtype=np.int64)
        for padded_indices, window, (height, width) in zip(indices, windows, shapes, strict=True):
            padded_indices[:height, :width] = window.indices
        padding_token = token_maps[0].new_zeros(1, token_dim)
        all_tokens = torch.cat([padding_token, *(tokens.flatten(0, 1) for tokens in token_maps)])
        flat_indices = copy_to_device(torch.from_numpy(indices.ravel()), device)
        tokens = all_tokens.index_select(0, flat_indices).view(*indices.shape, token_dim)
        sizes = torch.from_numpy((self.stride * shapes[:, ::-1]).astype(np.float32))
        boxes = [torch.from_numpy(window.boxes.astype(np.float32)) for window in windows]
        labels = [torch.from_numpy(window.labels) for window in windows]
        gt = pad_ground_truth(boxes, labels, device)
        return Windows(tokens, copy_to_device(sizes, device), gt)

    def _crop_window(
        self, image: AnnotatedIndexMap, generator: np.random.Generator
    ) -> AnnotatedIndexMap:
        height, width = image.indices.shape
        if len(image.boxes):
            object_index = _sample_object(image.labels, generator)
            x1, y1, x2, y2 = image.boxes[object_index] / self.stride
        else:
            x1, y1 = generator.random(2) * (width, height)
            x2, y2 = x1, y1
        x_slice = self._sample_slice(x1, x2, width, generator)
        y_slice = self._sample_slice(y1, y2, height, generator)
        indices = image.indices[y_slice, x_slice]
        shifted_boxes = image.boxes - self.stride * np.array([x_slice.start, y_slice.start] * 2)
        boxes = shifted_boxes.clip(0, self.stride * np.array(indices.shape[::-1] * 2))
        is_visible = _compute_areas(boxes) > MIN_VISIBLE_FRACTION * _compute_areas(shifted_boxes)
        return AnnotatedIndexMap(indices, boxes[is_visible], image.labels[is_visible])

    def _sample_slice(
        self, object_start: float, object_end: float, length: int, generator: np.random.Generator
    ) -> slice:
        """Sample the window's extent along an axis of `length` tokens, around the object."""
        # A multiple of 4 limits the number of shapes, each of which needs a new convolution plan.
        size = max(self.window_size, 4 * ceil(1.3 * (object_end - object_start) / 4))
        start = (object_start + object_end) / 2 - size * generator.uniform(0.15, 0.85)
        start_index = int(max(min(start, length - size), 0))
        return slice(start_index, start_index + size)

    def _paste_objects(
        self,
        window: AnnotatedIndexMap,
        sources: Sequence[AnnotatedIndexMap],
        generator: np.random.Generator,
    ) -> AnnotatedIndexMap:
        indices = window.indices.copy()
        boxes = window.boxes
        labels = window.labels
        height, width = indices.shape
        for _ in range(self.paste_count):
            source = sources[int(generator.integers(len(sources)))]
            object_index = _sample_object(source.labels, generator)
            x1, y1, x2, y2 = (source.boxes[object_index] / self.stride).round().astype(int)
            patch = source.indices[y1:y2, x1:x2]
            patch_height, patch_width = patch.shape
            if not (0 < patch_height < height / 2 and 0 < patch_width < width / 2):
                continue
            x, y = generator.integers([width - patch_width, height - patch_height])
            box = source.boxes[object_index] + self.stride * np.array([x - x1, y - y1] * 2)
            intersections = boxes.clip(np.tile(box[:2], 2), np.tile(box[2:], 2))
            occluded_areas = _compute_areas(intersections)
            if (occluded_areas > MAX_OCCLUDED_FRACTION * _compute_areas(boxes)).any():
                continue
            indices[y : y + patch_height, x : x + patch_width] = patch
            boxes = np.vstack([boxes, box])
            labels = np.append(labels, source.labels[object_index])
        return AnnotatedIndexMap(indices, boxes, labels)


def _sample_object(labels: np.ndarray, generator: np.random.Generator) -> int:
    """Sample an object's index, uniformly over the classes present and then over their objects."""
    weights = 1 / np.bincount(labels)[labels]
    return int(generator.choice(len(labels), p=weights / weights.sum()))


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
