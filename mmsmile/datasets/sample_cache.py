"""A cache for few-shot samples whose only augmentation is a horizontal flip."""

# First, because it installs the adapter that `mmdet.datasets` needs.
import mmsmile.datasets.transforms  # noqa: F401

# isort: split
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, RandomFlip
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import Compose

from mmsmile.utils.tensor_hash import digest_tensors

Sample = dict[str, Any]
MAX_CACHE_BYTES = 2**30


class SampleCache:
    """Produces the unflipped and the flipped variant of each sample, and reuses them.

    Each variant carries the digests under which a detector can cache its features.

    Args:
        transforms: A pipeline that satisfies `is_flip_only_pipeline`.
        get_data_info: Returns the pipeline's input for a sample index.
        sample_count: The length of the dataset.

    Attributes:
        in_memory: Whether the variants are stored. They are if all fit in `MAX_CACHE_BYTES`.
    """

    def __init__(
        self, transforms: Sequence[Any], get_data_info: Callable[[int], Sample], sample_count: int
    ) -> None:
        self._get_data_info = get_data_info
        self._pipelines = [_build_pipeline(transforms, flip_prob) for flip_prob in (0.0, 1.0)]
        sample_bytes = self._load_variant(0, 0)["inputs"].nbytes
        self.in_memory = 2 * sample_count * sample_bytes <= MAX_CACHE_BYTES
        self._variants: dict[tuple[int, int], Sample] = {}

    def sample_variant(self, index: int) -> Sample:
        """Choose a variant of a sample with NumPy's global random state.

        Args:
            index: The sample's index in the dataset.

        Returns:
            The packed sample, flipped with probability 0.5.
        """
        key = index, np.random.randint(2)
        sample = self._variants.get(key) or self._load_variant(*key)
        if self.in_memory:
            self._variants[key] = sample
        return sample

    def _load_variant(self, index: int, pipeline_index: int) -> Sample:
        return add_digests(self._pipelines[pipeline_index](self._get_data_info(index)))


def add_digests(sample: Sample) -> Sample:
    """Add `pixels_digest` and `boxes_digest` to the metainfo of a sample, in place.

    Args:
        sample: The output of `PackDetInputs`.

    Returns:
        `sample`.
    """
    boxes = get_box_tensor(sample["data_samples"].gt_instances.bboxes)
    sample["data_samples"].set_metainfo(
        {
            "pixels_digest": digest_tensors("", sample["inputs"]),
            "boxes_digest": digest_tensors("", boxes),
        }
    )
    return sample


def is_flip_only_pipeline(transforms: Sequence[Any]) -> bool:
    """Check whether a pipeline can use a `SampleCache`.

    Args:
        transforms: The built transforms. One with a true `is_fixed` attribute is deterministic.

    Returns:
        Whether the only random transform is a horizontal flip with probability 0.5.
    """
    random_transforms = [transform for transform in transforms if not _is_deterministic(transform)]
    if len(random_transforms) != 1 or type(random_transforms[0]) is not RandomFlip:
        return False
    flip = random_transforms[0]
    return flip.prob == 0.5 and flip.direction == "horizontal"


def _is_deterministic(transform: Any) -> bool:
    if type(transform) in (LoadAnnotations, PackDetInputs):
        return True
    return getattr(transform, "is_fixed", False)


def _build_pipeline(transforms: Sequence[Any], flip_prob: float) -> Compose:
    """Compose `transforms`, with the probability of their `RandomFlip` replaced."""
    return Compose(
        [
            RandomFlip(prob=flip_prob) if type(transform) is RandomFlip else transform
            for transform in transforms
        ]
    )
