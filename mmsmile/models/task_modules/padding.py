"""Padded batches with masks, whose shapes do not depend on tensor values.

Shapes: B images, each with up to G ground-truth boxes and N proposals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor


class GroundTruth(NamedTuple):
    """The padded ground truth of a batch.

    Attributes:
        boxes: (B, G, 4) corners in pixels.
        labels: (B, G) labels.
        valid: (B, G) mask that is False on padding.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor


class Proposals(NamedTuple):
    """The padded proposals or anchors of a batch.

    Attributes:
        boxes: (B, N, 4) corners in pixels.
        valid: (B, N) mask that is False on padding.
    """

    boxes: Tensor
    valid: Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device, without waiting for a GPU's queued work.

    Args:
        tensor: A tensor on any device.
        device: The target device.

    Returns:
        The copy, or `tensor` itself if it is already on `device`.
    """
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def round_to_bucket(length: int, bucket_size: int, device: torch.device) -> int:
    """Round a length up on a GPU, where each distinct shape requires a CUDA graph.

    Args:
        length: The unpadded length.
        bucket_size: The granularity of the result.
        device: The device of the computation.

    Returns:
        The smallest multiple of `bucket_size` that is at least `length` on a GPU, else `length`.
    """
    if device.type != "cuda":
        return length
    return length + (-length % bucket_size)


def pad_sequences(
    tensors: Sequence[Tensor], length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Zero-pad and stack tensors, with an operator count that does not depend on B.

    Args:
        tensors: B tensors of shape (n, ...), with n at most `length`.
        length: The padded size of the first dimension.
        device: The device of the results.

    Returns:
        The (B, length, ...) values, and a (B, length) mask that is False on padding.
    """
    lengths = np.array([len(tensor) for tensor in tensors])[:, None]
    valid = np.arange(length) < lengths
    # Index 0 selects the zeros that precede the concatenated tensors.
    indices = np.where(valid, valid.cumsum().reshape(valid.shape), 0)
    concatenated = torch.cat([tensors[0].new_zeros(1, *tensors[0].shape[1:]), *tensors])
    padded = concatenated[copy_to_device(torch.from_numpy(indices), concatenated.device)]
    return copy_to_device(padded, device), copy_to_device(torch.from_numpy(valid), device)


def pad_proposals(boxes: Sequence[Tensor]) -> Proposals:
    """Pad the proposals of each image.

    Args:
        boxes: B tensors of (n, 4) corners.

    Returns:
        The proposals, with N equal to the largest n, and at least 1.
    """
    length = max(1, *map(len, boxes))
    return Proposals(*pad_sequences(boxes, length, boxes[0].device))


def pad_ground_truth(
    boxes: Sequence[Tensor], labels: Sequence[Tensor], device: torch.device
) -> GroundTruth:
    """Pad the ground truth of each image.

    Args:
        boxes: B tensors of (n, 4) corners.
        labels: B tensors of (n,) labels.
        device: The device of the result.

    Returns:
        The ground truth, with G equal to the largest n, and at least 1. On a GPU, G is rounded up
            to 2, 8, 32, ..., which limits the number of distinct shapes.
    """
    length = max(1, *map(len, boxes))
    if device.type == "cuda":
        length = 2 * 4 ** ((length - 1).bit_length() // 2)
    padded_boxes, valid = pad_sequences(boxes, length, device)
    padded_labels, _ = pad_sequences(labels, length, device)
    return GroundTruth(padded_boxes, padded_labels, valid)


def collect_ground_truth(samples: Sequence[DetDataSample], device: torch.device) -> GroundTruth:
    """Pad the `gt_instances` of data samples.

    Args:
        samples: B data samples, which may be on the host.
        device: The device of the result.

    Returns:
        The result of `pad_ground_truth`.
    """
    boxes = [get_box_tensor(sample.gt_instances.bboxes) for sample in samples]
    labels = [sample.gt_instances.labels for sample in samples]
    return pad_ground_truth(boxes, labels, device)


def collect_sizes(samples: Sequence[DetDataSample], key: str, device: torch.device) -> Tensor:
    """Collect the image sizes of data samples.

    Args:
        samples: B data samples.
        key: "img_shape" or "pad_shape".
        device: The device of the result.

    Returns:
        (B, 2) float32 widths and heights in pixels.
    """
    sizes = np.array([sample.get(key)[1::-1] for sample in samples], dtype=np.float32)
    return copy_to_device(torch.from_numpy(sizes), device)


def stack_padded(
    tensors: Sequence[Tensor], shape: Sequence[int], pin_memory: bool = False
) -> Tensor:
    """Stack large tensors with one copy each, zero-padded at the end of each dimension.

    Args:
        tensors: B tensors that fit in `shape`.
        shape: The padded shape of one tensor.
        pin_memory: Allocate the result in pinned host memory.

    Returns:
        A tensor of shape (B, *shape).
    """
    batch = tensors[0].new_empty((len(tensors), *shape), pin_memory=pin_memory)
    if any(tensor.shape != batch.shape[1:] for tensor in tensors):
        batch.zero_()
    regions = [
        padded[tuple(slice(length) for length in tensor.shape)]
        for padded, tensor in zip(batch, tensors, strict=True)
    ]
    torch._foreach_copy_(regions, list(tensors))
    return batch
