"""The `task` block of a classification config."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from hashlib import sha256
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from mmsmile.datasets.tasks.class_directories import (
    ClassImages,
    resolve_class_directory,
    select_classes,
)
from mmsmile.datasets.tasks.class_vectors import read_class_vectors
from mmsmile.utils.class_names import casefold_name
from mmsmile.utils.errors import (
    UserError,
    format_items,
    require_integer,
    require_known_names,
)

CLASS_SPLITS = ("train", "val", "test")
AUGMENTATION_KEY_SIZE = 14
INTEGER_MINIMUMS = {"ways": 2, "shots": 1, "queries": 1, "episodes": 2, "seed": 0}
# fmt: off
TRAINING_DATA_KEYS = (
    "images", "train_classes", "vectors", "vector_names", "word_vectors", "rotations", "supervised",
)
# fmt: on


@dataclass(frozen=True)
class EpisodeTask:
    """A validated few-shot classification task. Create one with `from_dict`.

    Attributes:
        kind: "classification".
        dataset: The name of the dataset in run names and reports.
        data_root: The directory to which the other paths are relative.
        images: The directory of class directories that a slice or a list of names selects from.
        train_classes: Selects the training classes. See `select_classes`.
        val_classes: Selects the validation classes, if there are any.
        test_classes: Selects the test classes, if there are any.
        vectors: A table with one vector per training class. See `read_class_vectors`.
        vector_names: A file that names the rows of `vectors`, if they have only numbers.
        word_vectors: Use `vectors` as they are, instead of scaling them to [0, 1] as attributes.
        rotations: Treat each rotation of a class by a multiple of 90° as a separate class.
        supervised: Whether training uses the class labels.
        ways: The number of classes in a test episode.
        shots: The number of support images per class.
        queries: The number of query images per class in a test episode.
        episodes: The number of test episodes.
        part: The class split that a test evaluates.
        seed: The training seed.
        name: The run's path under `work_root`, instead of the config's name.
        work_root: The parent of the default work directory.
    """

    kind: str = "classification"
    dataset: str = "own"
    data_root: str = "data"
    images: str = "."
    train_classes: str | list[str] = "train"
    val_classes: str | list[str] | None = None
    test_classes: str | list[str] | None = "test"
    vectors: str | None = None
    vector_names: str | None = None
    word_vectors: bool = False
    rotations: bool = False
    supervised: bool = True
    ways: int = 5
    shots: int = 1
    queries: int = 15
    episodes: int = 600
    part: str = "test"
    seed: int = 0
    name: str | None = None
    work_root: str = "work_dirs"

    # There is one stage, one split and one encoder.
    stage: ClassVar = "base"
    base_config: ClassVar = None
    novel_config: ClassVar = None
    split_name: ClassVar = None
    backbone: ClassVar = None
    identity_keys: ClassVar = ("dataset", "shots", *TRAINING_DATA_KEYS)

    @classmethod
    def from_dict(cls, block: Mapping[str, Any]) -> "EpisodeTask":
        """Validate a config's block.

        Args:
            block: The `task` block. Missing keys take their defaults.

        Returns:
            The task.

        Raises:
            UserError: If a key is unknown or a value is invalid.
        """
        require_known_names("key in `task`", block, [field.name for field in fields(cls)])
        # The command line parses a directory name such as 7 as a number.
        name_lists = {
            key: list(map(str, value))
            for key, value in block.items()
            if isinstance(value, list | tuple)
        }
        try:
            task = msgspec.convert({**block, **name_lists}, cls)
        except msgspec.ValidationError as error:
            raise UserError(f"`task` has a value of the wrong type: {error}.") from error
        for key, minimum in INTEGER_MINIMUMS.items():
            require_integer(f"task.{key}", getattr(task, key), minimum)
        require_known_names("task.part", [task.part], CLASS_SPLITS)
        return task

    def to_dict(self) -> dict[str, Any]:
        """Convert to a `task` block.

        Returns:
            Every key, in the form that `from_dict` accepts.
        """
        return asdict(self)

    @property
    def run_name(self) -> str:
        """The last component of the default work directory."""
        data_settings = repr([getattr(self, key) for key in TRAINING_DATA_KEYS])
        data_digest = sha256(data_settings.encode()).hexdigest()[:8]
        return f"{self.dataset}_{data_digest}_{self.shots}shot_seed{self.seed}"

    def find_class_images(self, split: str) -> ClassImages:
        """Find the classes of a split on disk.

        Args:
            split: "train", "val" or "test".

        Returns:
            The images of each class, sorted by class name.

        Raises:
            UserError: If the task does not define the split, or its classes are missing.
        """
        selector = getattr(self, f"{split}_classes")
        if selector is None:
            raise UserError(f"The task has no {split} classes. Set task.{split}_classes.")
        return select_classes(Path(self.data_root), self.images, selector)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The training classes. The first access checks that the splits are disjoint."""
        splits = {
            split: self.find_class_images(split)
            for split in CLASS_SPLITS
            if getattr(self, f"{split}_classes") is not None
        }
        for first, second in combinations(splits, 2):
            common_classes = _find_common_classes(splits[first], splits[second])
            if common_classes:
                raise UserError(
                    f"task.{first}_classes and task.{second}_classes share "
                    f"{format_items(common_classes)}, in {self.data_root}. "
                    "A class may be in only one split."
                )
        return tuple(splits["train"])

    @property
    def num_classes(self) -> int:
        """The number of training labels, counting each rotation. It is 0 if unsupervised."""
        return len(self.classes) * (4 if self.rotations else 1) * self.supervised

    @cached_property
    def class_vectors(self) -> np.ndarray | None:
        """The (training classes, V) vectors, or None. Attributes are scaled to [0, 1]."""
        if self.vectors is None or not self.supervised:
            return None
        root = Path(self.data_root)
        names_file = root / self.vector_names if self.vector_names else None
        vectors = read_class_vectors(root / self.vectors, self.classes, names_file)
        if (vectors == vectors[0]).all():
            raise UserError(f"{root / self.vectors} gives all training classes the same vector.")
        if self.word_vectors:
            return vectors
        return (vectors - vectors.min()) / np.ptp(vectors)

    @property
    def vector_size(self) -> int:
        """The length of a class vector or, if unsupervised, of an augmentation key."""
        if not self.supervised:
            return AUGMENTATION_KEY_SIZE
        return 0 if self.class_vectors is None else self.class_vectors.shape[1]


def _find_common_classes(first: ClassImages, second: ClassImages) -> list[str]:
    """List the classes of `first` that have the name or the directory of a class of `second`."""
    names = set(map(casefold_name, second))
    directories = set(map(resolve_class_directory, second.values()))
    return [
        name
        for name, image_paths in first.items()
        if casefold_name(name) in names or resolve_class_directory(image_paths) in directories
    ]
