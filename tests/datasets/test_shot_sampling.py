import random
from collections import Counter

import numpy as np
from helpers import collect_boxes, make_record
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.datasets.shot_sampling import (
    list_insufficient_classes,
    sample_box_shots,
    sample_image_shots,
)

CLASSES = ("a", "b", "c")
OBJECTS = st.tuples(st.sampled_from(CLASSES), st.integers(0, 5).map(lambda x: (x, 0, x + 9, 9)))
POOLS = st.lists(st.lists(OBJECTS, max_size=5), max_size=12).map(
    lambda images: [make_record(image_id, *objects) for image_id, objects in enumerate(images)]
)


@given(POOLS, st.integers(1, 6), st.integers(0, 99))
def test_samples_k_distinct_boxes_or_all_available(pool, shots, seed):
    sampled = sample_box_shots(pool, CLASSES, shots, seed)
    available_counts = Counter(name for _, name, _ in collect_boxes(pool))
    counts = Counter(name for record in sampled for name in record.names)
    assert counts == {name: min(shots, count) for name, count in available_counts.items()}
    assert len(collect_boxes(sampled)) == counts.total()
    larger_sample = sample_box_shots(pool, CLASSES, shots + 1, seed)
    assert collect_boxes(sampled) <= collect_boxes(larger_sample) <= collect_boxes(pool)
    insufficient_count = sum(available_counts[name] < shots for name in CLASSES)
    assert len(list_insufficient_classes(sampled, CLASSES, shots)) == insufficient_count


@given(POOLS, st.randoms())
def test_sample_is_independent_of_file_order_and_random_state(pool, generator):
    shuffled = generator.sample(pool, len(pool))
    for sample_shots in (sample_box_shots, sample_image_shots):
        expected = collect_boxes(sample_shots(pool, CLASSES, 2, 0))
        random.seed(generator.random())
        np.random.seed(len(pool))
        assert collect_boxes(sample_shots(shuffled, CLASSES[::-1], 2, 0)) == expected


@given(POOLS, st.integers(1, 4))
def test_image_shots_keep_all_annotations_and_cover_each_class(pool, shots):
    sampled = sample_image_shots(pool, CLASSES, shots, 0)
    assert all(record is pool[record.image_id] for record in sampled)
    for name in CLASSES:
        available_count = sum(name in record.names for record in pool)
        assert sum(name in record.names for record in sampled) >= min(shots, available_count)


def test_sampling_is_uniform_over_boxes():
    """Four of the five boxes are in one image, so uniform sampling of images would fail."""
    pool = [
        make_record(0, *(("a", (x, 0, x + 9, 9)) for x in range(4))),
        make_record(1, ("a", (0, 0, 9, 9))),
    ]
    counts = Counter(
        collect_boxes(sample_box_shots(pool, ["a"], 1, seed)).pop() for seed in range(1000)
    )
    assert len(counts) == 5
    assert all(150 < count < 250 for count in counts.values())


def test_sample_of_a_seed_is_stable_across_releases():
    pool = [make_record(image_id, ("a", (0, 0, 9, 9))) for image_id in range(100)]
    assert [record.image_id for record in sample_box_shots(pool, ["a"], 3, 0)] == [55, 57, 98]


def test_degenerate_out_of_bounds_and_crowd_boxes_are_never_sampled():
    invalid_boxes = [(5, 5, 5, 9), (5, 5, 6, 6), (300, 0, 310, 9)]
    record = make_record(0, *(("a", box) for box in invalid_boxes), ("a", (0, 0, 9, 9), "crowd"))
    assert sample_box_shots([record], ["a"], 5, 0) == []
