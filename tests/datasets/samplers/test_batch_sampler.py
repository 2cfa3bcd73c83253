from collections import UserList
from itertools import chain, islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.datasets.samplers.batch_sampler import (
    EpochBatchSampler,
    StreamBatchSampler,
    compute_repeat_factors,
)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 3))
def test_ranks_cover_the_dataset_in_full_batches_of_one_orientation(
    is_wide, batch_size, world_size
):
    dataset = UserList(is_wide)
    dataset.is_wide = np.array(is_wide)
    sampled_indices = []
    for rank in range(world_size):
        sampler = SimpleNamespace(
            dataset=dataset, seed=0, epoch=0, rank=rank, world_size=world_size
        )
        batch_sampler = EpochBatchSampler(sampler, batch_size)
        batches = [[index for index, _ in batch] for batch in batch_sampler]
        assert len(batches) == len(batch_sampler)
        for batch in batches:
            assert len(batch) == batch_size
            assert len({is_wide[index] for index in batch}) == 1
            sampled_indices += batch
    assert set(sampled_indices) == set(range(len(is_wide)))
    assert len(sampled_indices) < len(is_wide) + 2 * batch_size * world_size


def test_repeat_factors_match_reference_values():
    """Class 0 is in 15 of 16 samples, class 1 in 4 and class 2 in 1. The threshold is 1/2."""
    has_class = np.array([[1, 0, 0]] * 12 + [[1, 1, 0]] * 3 + [[0, 1, 1]], dtype=bool)
    expected = [1] * 12 + [2**0.5] * 3 + [8**0.5]
    assert compute_repeat_factors(has_class, 0.5) == pytest.approx(expected)


def test_stream_frequencies_follow_the_repeat_factors_regardless_of_orientation():
    box_counts = np.array([[1, 0]] * 7 + [[0, 3]])
    dataset = SimpleNamespace(is_wide=np.arange(8) > 0, box_counts=box_counts)
    sampled_indices = []
    for rank in range(2):
        sampler = SimpleNamespace(dataset=dataset, seed=0, rank=rank, world_size=2)
        batch_sampler = StreamBatchSampler(sampler, 2, repeat_threshold=1.5**2 / 8)
        batches = list(islice(batch_sampler, 2000))
        assert all((first[0] > 0) == (second[0] > 0) for first, second in batches)
        sampled_indices += [index for index, _ in chain(*batches)]
        batch_sampler.first_step = 1500
        assert next(iter(batch_sampler)) == batches[1500]
    relative_frequencies = np.bincount(sampled_indices) / sampled_indices.count(1)
    assert relative_frequencies == pytest.approx([1] * 7 + [1.5], rel=0.05)
