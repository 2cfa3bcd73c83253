"""Decides from the annotated boxes which flips and rotations are valid augmentations.

N boxes are sampled from the training set.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import permutations

import numpy as np
from scipy.spatial.distance import cdist

from mmsmile.apis.fit_settings.box_descriptors import compute_descriptors, sample_box_crops
from mmsmile.datasets.transforms.orientations import (
    HORIZONTAL_FLIP,
    IDENTITY,
    QUARTER_TURN,
    VERTICAL_FLIP,
    Orientation,
)
from mmsmile.structures.annotations import Record

# Added to each distance, so that ratios of distances between identical drawings are not noise.
DISTANCE_OFFSET = 0.02
# The evidence that two classes merge is the mean log ratio by which a transform shortens their
# distance, times the root of the smaller box count. More classes give more chance matches, so the
# minimum grows with the logarithm of their number.
MIN_MERGE_EVIDENCE = 0.2
MERGE_EVIDENCE_PER_LOG_CLASS = 0.09
# Their distance must also fall to this multiple of that within the classes, or to `MATCH_DISTANCE`.
MAX_MERGED_DISTANCE_RATIO = 1.5
MATCH_DISTANCE = 0.3
# Limits on the mean log ratio by which a transform lengthens distances within a class. That of
# the horizontal flip is the baseline, since similar scenes alone make it positive.
MAX_BASELINE_LOG_RATIO = 0.1
MAX_EXCESS_LOG_RATIO = 0.035
MIN_ISOTROPY_BOX_COUNT = 30
# Words in class names that a horizontal flip exchanges, and words that other transforms change.
FLIP_WORD_PAIRS = (
    ("left", "right"),
    ("l", "r"),
    ("east", "west"),
    ("cw", "ccw"),
    ("clockwise", "counterclockwise"),
    ("clockwise", "anticlockwise"),
)
DIRECTION_WORDS = frozenset(
    ("up", "down", "top", "bottom", "upper", "lower", "north", "south", "horizontal", "vertical")
).union(*FLIP_WORD_PAIRS)


class SymmetryAnalysis:
    """Compares a dataset's boxes with their flipped and rotated copies.

    Args:
        records: The training images. At least one must have a box.
        classes: All the model's classes, including those of a base model.
    """

    def __init__(self, records: Sequence[Record], classes: Sequence[str]) -> None:
        self._classes = classes
        self._crops = sample_box_crops(records)
        self._descriptors = compute_descriptors(self._crops, IDENTITY)
        self._distances = self._compute_distances(IDENTITY)
        np.fill_diagonal(self._distances, np.inf)

    def find_merged_classes(self, orientations: Iterable[Orientation]) -> tuple[str, str] | None:
        """Find two classes of which one, transformed, has the name or the appearance of the other.

        Args:
            orientations: The transforms to check.

        Returns:
            The names of the first such pair, or None.
        """
        for orientation in orientations:
            if orientation == IDENTITY:
                continue
            pair = self._match_names(orientation) or self._match_appearances(orientation)
            if pair:
                return pair
        return None

    def is_isotropic(self) -> bool:
        """Test whether the objects have no upright direction.

        Returns:
            True if, with 95% confidence, a vertically flipped or rotated box resembles its class
            in other images as much as a horizontally flipped one. False if there are too few boxes.
        """
        names = self._crops.names
        image_indices = self._crops.image_indices
        is_peer = (names[:, None] == names) & (image_indices[:, None] != image_indices)
        has_peer = is_peer.any(axis=1)
        if has_peer.sum() < max(MIN_ISOTROPY_BOX_COUNT, len(names) / 2):
            return False
        # The mean over the nearer half of a box's peers is less noisy than the nearest one.
        is_peer = is_peer[has_peer]
        is_near = np.arange(len(names)) < is_peer.sum(axis=1, keepdims=True) / 2
        mean_log_distances = []
        for orientation in (IDENTITY, HORIZONTAL_FLIP, VERTICAL_FLIP, QUARTER_TURN):
            distances = np.where(is_peer, self._compute_distances(orientation)[has_peer], np.inf)
            mean_log_distances.append(np.log(np.sort(distances)).mean(axis=1, where=is_near))
        original, baseline, *others = mean_log_distances
        excess = np.array(others) - baseline
        upper_bounds = excess.mean(axis=1) + 1.645 * excess.std(axis=1) / len(baseline) ** 0.5
        has_low_baseline = (baseline - original).mean() < MAX_BASELINE_LOG_RATIO
        return bool(has_low_baseline and upper_bounds.max() < MAX_EXCESS_LOG_RATIO)

    def _compute_distances(self, orientation: Orientation) -> np.ndarray:
        """Return (N, N) distances from the transformed boxes to the original ones."""
        transformed = compute_descriptors(self._crops, orientation)
        return cdist(transformed, self._descriptors) + DISTANCE_OFFSET

    def _match_names(self, orientation: Orientation) -> tuple[str, str] | None:
        """Find two names that differ only in direction words which `orientation` changes."""
        words_by_name = {name: _split_words(name) for name in self._classes}
        for (name, words), (other_name, other_words) in permutations(words_by_name.items(), 2):
            if len(words) != len(other_words):
                continue
            changes = [pair for pair in zip(words, other_words, strict=True) if pair[0] != pair[1]]
            if orientation == HORIZONTAL_FLIP:
                # Alone, "l" and "r" are letters.
                is_match = words != ["l"] and set(changes).issubset(FLIP_WORD_PAIRS)
            else:
                is_match = all(map(DIRECTION_WORDS.issuperset, changes))
            if changes and is_match:
                return name, other_name
        return None

    def _match_appearances(self, orientation: Orientation) -> tuple[str, str] | None:
        """Find two classes that the transform makes about as similar as each is to itself."""
        names, labels, box_counts = np.unique(
            self._crops.names, return_inverse=True, return_counts=True
        )
        class_masks = labels == np.arange(len(names))[:, None]

        def find_nearest(distances: np.ndarray) -> np.ndarray:
            """Return the (N, classes) distances from each row to each class's nearest column."""
            return np.column_stack([distances[:, mask].min(axis=1) for mask in class_masks])

        transformed_distances = self._compute_distances(orientation)
        original = find_nearest(self._distances)
        forward = find_nearest(transformed_distances)
        backward = find_nearest(transformed_distances.T)
        # A class with one box has an infinite distance to itself.
        forward_sums, backward_sums = (
            class_masks @ np.nan_to_num(np.log(original / distances), posinf=0)
            for distances in (forward, backward)
        )
        mean_log_ratios = (forward_sums + backward_sums.T) / np.add.outer(box_counts, box_counts)
        evidence = mean_log_ratios * np.minimum.outer(box_counts, box_counts) ** 0.5
        np.fill_diagonal(evidence, 0)
        min_evidence = MIN_MERGE_EVIDENCE + MERGE_EVIDENCE_PER_LOG_CLASS * np.log(len(names))
        for source, target in np.argwhere(evidence >= min_evidence):
            is_source = class_masks[source]
            is_target = class_masks[target]
            after = np.concatenate([forward[is_source, target], backward[is_target, source]])
            within = np.concatenate([original[is_source, source], original[is_target, target]])
            within = within[np.isfinite(within)]
            max_distance = MAX_MERGED_DISTANCE_RATIO * np.median(within) if len(within) else 0
            if np.median(after) <= max(max_distance, MATCH_DISTANCE):
                return str(names[source]), str(names[target])
        return None


def _split_words(name: str) -> list[str]:
    """Split a name such as "turnLeft_2" into lowercase words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
