"""Batch samplers that group images by orientation, and give each sample an augmentation seed.

DataLoader workers that seed themselves repeat the same random numbers in every epoch. With a
seed for each sample, a run is also identical for any number of workers and across a resume.
"""

from collections.abc import Iterator
from itertools import islice
from math import ceil

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler

from mmsmile.utils.errors import require_integer


@DATA_SAMPLERS.register_module()
class EpochBatchSampler:
    """Yields batches of (index, seed) pairs for an epoch-based schedule.

    Args:
        sampler: Supplies the dataset, the seed, the epoch, the rank and whether to shuffle.
        batch_size: The number of samples per rank and step.
        step_count: The loader's `num_batch_per_epoch`. By default, an epoch is one pass.
    """

    def __init__(
        self, sampler: DefaultSampler, batch_size: int, step_count: int | None = None
    ) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.global_batch_size = batch_size * sampler.world_size
        is_wide = sampler.dataset.is_wide
        self.groups = [np.flatnonzero(mask) for mask in (is_wide, ~is_wide) if mask.any()]
        self.group_step_counts = [
            ceil(len(group) / self.global_batch_size) for group in self.groups
        ]
        self.step_count = sum(self.group_step_counts) if step_count is None else step_count
        require_integer("train_dataloader.num_batch_per_epoch", self.step_count, 1)

    def __len__(self) -> int:
        return self.step_count

    def _sample_pass(self, generator: np.random.Generator) -> np.ndarray:
        """Return the (steps, global_batch_size) indices of one pass over the dataset."""
        shuffle = getattr(self.sampler, "shuffle", True)
        group_batches = []
        for group, step_count in zip(self.groups, self.group_step_counts, strict=True):
            ordered_group = generator.permutation(group) if shuffle else group
            # Repeated samples pad the last batch, so that all ranks take the same number of steps.
            group_batches.append(np.resize(ordered_group, (step_count, self.global_batch_size)))
        indices = np.vstack(group_batches)
        return generator.permutation(indices) if shuffle else indices[indices[:, 0].argsort()]

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        generator = np.random.default_rng([self.sampler.seed, self.sampler.epoch])
        pass_count = ceil(self.step_count / sum(self.group_step_counts))
        passes = [self._sample_pass(generator) for _ in range(pass_count)]
        indices = np.vstack(passes)[: self.step_count]
        seeds = generator.integers(2**32, size=indices.shape)
        shard = slice(self.sampler.rank, None, self.sampler.world_size)
        rank_indices = indices[:, shard].tolist()
        rank_seeds = seeds[:, shard].tolist()
        for batch_indices, batch_seeds in zip(rank_indices, rank_seeds, strict=True):
            yield list(zip(batch_indices, batch_seeds, strict=True))


@DATA_SAMPLERS.register_module()
class StreamBatchSampler:
    """Yields an infinite stream of batches of (index, seed) pairs for a step-based schedule.

    No sample is repeated to pad a batch.

    Args:
        sampler: Supplies the dataset, the seed, the rank and whether to shuffle.
        batch_size: The number of samples per rank and step.
        repeat_threshold: The threshold t of repeat-factor sampling, or 0 to disable it.
        by_orientation: Batch wide and tall images separately, for a model that pads its batches.

    Attributes:
        first_step: The step at which iteration starts. A resumed run sets it.
    """

    def __init__(
        self,
        sampler: DefaultSampler,
        batch_size: int,
        repeat_threshold: float = 0.0,
        by_orientation: bool = True,
    ) -> None:
        self.sampler = sampler
        self.global_batch_size = batch_size * sampler.world_size
        has_class = sampler.dataset.box_counts > 0
        self.repeat_factors = compute_repeat_factors(has_class, repeat_threshold)
        self.by_orientation = by_orientation
        self.first_step = 0

    def __len__(self) -> int:
        """Return the expected number of steps in one pass, which is used only for logging."""
        return int(np.ceil(self.repeat_factors.sum() / self.global_batch_size))

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        for global_batch in islice(self._generate_global_batches(), self.first_step, None):
            yield global_batch[self.sampler.rank :: self.sampler.world_size]

    def _generate_global_batches(self) -> Iterator[list[tuple[int, int]]]:
        generator = np.random.default_rng(self.sampler.seed)
        group_keys = (self.sampler.dataset.is_wide & self.by_orientation).tolist()
        sample_count = len(group_keys)
        partial_batches: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        shuffle = getattr(self.sampler, "shuffle", True)
        while True:
            # The repeat factors are rounded stochastically in each pass.
            repeat_counts = (self.repeat_factors + generator.random(sample_count)).astype(int)
            ordered = np.repeat(np.arange(sample_count), repeat_counts)
            indices = (generator.permutation(ordered) if shuffle else ordered).tolist()
            seeds = generator.integers(2**32, size=len(indices)).tolist()
            for index, seed in zip(indices, seeds, strict=True):
                group_key = group_keys[index]
                partial_batches[group_key].append((index, seed))
                if len(partial_batches[group_key]) == self.global_batch_size:
                    yield partial_batches[group_key]
                    partial_batches[group_key] = []


def compute_repeat_factors(has_class: np.ndarray, threshold: float) -> np.ndarray:
    """Compute how often repeat-factor sampling visits each sample in one pass.

    Args:
        has_class: (samples, classes) whether each sample has a box of each class.
        threshold: The class frequency t below which samples are repeated.

    Returns:
        (samples,) max(1, √(t / f)), where f is the fraction of all samples that contain the
        sample's rarest class.
    """
    class_frequencies = has_class.mean(axis=0, dtype=np.float32)
    min_frequencies = np.where(has_class, class_frequencies, np.inf).min(axis=1)
    return np.maximum(1, np.sqrt(threshold / min_frequencies))
