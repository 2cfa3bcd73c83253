"""Deterministic sampling of few-shot training data.

Each candidate's sort key is a hash of the seed and of the candidate itself, and the lowest keys
are selected. No random state is involved, so the sample is the same on every rank, machine and
library version, whatever the training seed or the order of the file. The sample for a larger
number of shots contains that for a smaller one.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import sha256
from os.path import basename

from mmsmile.structures.annotations import Record


def sample_box_shots(
    records: Sequence[Record], classes: Sequence[str], shots: int, seed: int
) -> list[Record]:
    """Sample distinct trainable boxes of each class.

    Args:
        records: The candidate images.
        classes: The classes to sample.
        shots: The number of boxes per class. A class with fewer contributes all of them.
        seed: Selects the sample.

    Returns:
        One record per image that has a sampled box, with only the sampled boxes.
    """
    candidates: dict[str, list[tuple[bytes, int, int]]] = {name: [] for name in classes}
    for image_index, record in enumerate(records):
        file_name = basename(record.path)
        boxes = record.boxes.tolist()
        for box_index in record.get_trainable_indices(candidates):
            name = record.names[box_index]
            corners = "{:.2f} {:.2f} {:.2f} {:.2f}".format(*boxes[box_index])
            sort_key = _compute_sort_key(seed, f"{file_name}\n{name}\n{corners}")
            candidates[name].append((sort_key, image_index, box_index))
    box_indices_by_image = defaultdict(list)
    for class_candidates in candidates.values():
        for _, image_index, box_index in heapq.nsmallest(shots, class_candidates):
            box_indices_by_image[image_index].append(box_index)
    return [
        records[image_index].select_boxes(sorted(box_indices))
        for image_index, box_indices in sorted(box_indices_by_image.items())
    ]


def sample_image_shots(
    records: Sequence[Record], classes: Sequence[str], shots: int, seed: int
) -> list[Record]:
    """Sample fully annotated images until each class occurs in enough of them.

    Args:
        records: The candidate images.
        classes: The classes to cover.
        shots: The minimum number of images per class. A class with fewer contributes all of them.
        seed: Selects the sample.

    Returns:
        The sampled records with all their boxes, in their original order.
    """
    image_indices_by_class: dict[str, list[int]] = {name: [] for name in classes}
    classes_per_image = [
        {record.names[index] for index in record.get_trainable_indices(image_indices_by_class)}
        for record in records
    ]
    sort_keys = [_compute_sort_key(seed, basename(record.path)) for record in records]
    for image_index in sorted(range(len(records)), key=sort_keys.__getitem__):
        for name in classes_per_image[image_index]:
            image_indices_by_class[name].append(image_index)
    sampled_indices: set[int] = set()
    image_counts: Counter[str] = Counter()
    # Rare classes first: their images also contain common classes, so fewer images are needed.
    for name in sorted(classes, key=lambda name: (len(image_indices_by_class[name]), name)):
        for image_index in image_indices_by_class[name]:
            if image_counts[name] >= shots:
                break
            if image_index not in sampled_indices:
                sampled_indices.add(image_index)
                image_counts.update(classes_per_image[image_index])
    return [records[image_index] for image_index in sorted(sampled_indices)]


def list_insufficient_classes(
    records: Sequence[Record], classes: Sequence[str], shots: int, whole_images: bool = False
) -> list[str]:
    """List the classes that have too few shots.

    Args:
        records: The sampled images.
        classes: The classes to check.
        shots: The expected count per class.
        whole_images: Count the images that contain a class, instead of its trainable boxes.

    Returns:
        "name (count)" for each class with a count below `shots`.
    """
    counts: Counter[str] = Counter()
    for record in records:
        names = [record.names[index] for index in record.get_trainable_indices(classes)]
        counts.update(set(names) if whole_images else names)
    return [f"{name} ({counts[name]})" for name in classes if counts[name] < shots]


def _compute_sort_key(seed: int, candidate: str) -> bytes:
    return sha256(f"{seed}\n{candidate}".encode()).digest()
