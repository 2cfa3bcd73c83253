"""Hashes of a stage's inputs, by which `--all-stages` and `sweep` identify stages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from os.path import getsize, isfile
from pathlib import Path

from mmengine.config import Config

from mmsmile.config.hashing import digest_training_settings
from mmsmile.datasets.subsets import (
    load_test_set,
    load_training_set,
    read_task_annotations,
    require_image_files,
    uses_official_shots,
)
from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.tasks.parsing import AnyTask, parse_task
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.garbage_collection import disable_gc
from mmsmile.utils.hashing import digest_file, digest_values

WEIGHT_KEYS = ("load_from", "novel_from")
MAX_HASHED_IMAGES = 256


def list_weight_files(cfg: Config) -> list[Path]:
    """List the local weight files that a config names.

    Args:
        cfg: A stage's config.

    Returns:
        `load_from` and `novel_from` if set, and `model.pretrained` if it is an existing file.
    """
    paths = [Path(cfg[key]) for key in WEIGHT_KEYS if cfg.get(key)]
    pretrained = Path(str(cfg.model.get("pretrained") or "")).expanduser()
    return [*paths, pretrained] if isfile(pretrained) else paths


class StageInputs:
    """Memoized hashes of stage inputs. Each file is read once, however many stages use it.

    Attributes:
        digest_file: Memoized `mmsmile.utils.hashing.digest_file`.
    """

    def __init__(self) -> None:
        self.digest_file = cache(digest_file)
        self._read_annotations = cache(read_task_annotations)
        self._get_size = cache(lambda path: getsize(path) if isfile(path) else None)
        self._data_digests: dict[tuple[str, Purpose], str] = {}

    def get_identity(self, cfg: Config) -> dict[str, str]:
        """Hash everything that determines a stage's weights.

        Args:
            cfg: A resolved config.

        Returns:
            The digests of the "settings", the training "data" and the initial "weights".
        """
        paths = filter(Path.is_file, list_weight_files(cfg))
        task = parse_task(cfg.task)
        return {
            "settings": digest_training_settings(cfg),
            "data": self.digest_training_data(task),
            "weights": digest_values(*map(self.digest_file, paths)),
        }

    def digest_training_data(self, task: AnyTask) -> str:
        """Hash the training set and any validation set, on which a run may select its weights.

        Args:
            task: The stage's task.

        Returns:
            A hex digest.
        """
        digest = self.digest_data(task, "train")
        if isinstance(task, Task) and task.val_data:
            return digest_values(digest, self.digest_data(task, "val"))
        return digest

    def digest_data(self, task: AnyTask, purpose: Purpose) -> str:
        """Hash one split of a task's data.

        Images contribute their names and file sizes, and up to `MAX_HASHED_IMAGES` also their
        content. Modification times are excluded, because copying a file changes them.

        Args:
            task: The stage's task.
            purpose: The split to hash.

        Returns:
            A hex digest.

        Raises:
            UserError: If an annotation or image file is missing.
        """
        key = repr(task), purpose
        if key not in self._data_digests:
            if isinstance(task, Task):
                self._data_digests[key] = self._digest_annotations(task, purpose)
            else:
                self._data_digests[key] = self._digest_class_directories(task, purpose)
        return self._data_digests[key]

    def digest_pool(self, task: AnyTask, source: str) -> str:
        """Hash the data that a stage trains on or samples its shots from.

        Args:
            task: The stage's task.
            source: The `source` of the stage's training set.

        Returns:
            A hex digest that does not depend on the seed.
        """
        if not isinstance(task, Task):
            # Class vectors belong to a method, and its baseline has none.
            return self.digest_data(replace(task, vectors=None), "train")
        if uses_official_shots(task, source):
            return digest_values(task.benchmark)
        annotations = load_training_set(replace(task, shots=None), self._read_pool)[0]
        return self._digest_dataset(annotations)

    def list_training_images(self, task: AnyTask) -> list[str]:
        """List the images that a stage trains on.

        Args:
            task: The stage's task.

        Returns:
            The image paths.
        """
        if isinstance(task, Task):
            annotations = load_training_set(task, self._read_pool)[0]
            return [record.path for record in annotations.records]
        return [str(path) for paths in task.find_class_images("train").values() for path in paths]

    def release_annotations(self) -> None:
        """Free the cached annotations, which take gigabytes for COCO. The digests are kept."""
        self._read_annotations.cache_clear()
        self._get_size.cache_clear()

    @disable_gc()
    def _digest_annotations(self, task: Task, purpose: Purpose) -> str:
        if purpose == "train":
            annotations = load_training_set(task, self._read_pool)[0]
        else:
            annotations = load_test_set(task, self._read_pool, purpose)
        require_image_files(annotations, lambda path: self._get_size(path) is not None)
        return self._digest_dataset(annotations)

    def _digest_dataset(self, annotations: Annotations) -> str:
        paths = [record.path for record in annotations.records]
        sizes = list(map(self._get_size, paths))
        return digest_values(annotations.compute_digest(), sizes, self._digest_image_sample(paths))

    def _digest_image_sample(self, paths: Sequence[str | Path]) -> list[str]:
        """Hash evenly spaced files: a filtered copy of an uncompressed image has the same size."""
        sample = paths[:: max(1, math.ceil(len(paths) / MAX_HASHED_IMAGES))]
        return [self.digest_file(Path(path)) for path in sample if self._get_size(path)]

    def _digest_class_directories(self, task: EpisodeTask, purpose: Purpose) -> str:
        images_by_class = task.find_class_images("train" if purpose == "train" else task.part)
        paths = []
        file_entries = []
        for class_name, class_paths in images_by_class.items():
            paths += class_paths
            file_entries += [(class_name, path.name, self._get_size(path)) for path in class_paths]
        vectors = b"" if task.class_vectors is None else task.class_vectors.tobytes()
        return digest_values(file_entries, vectors, self._digest_image_sample(paths))

    def _read_pool(self, task: Task, purpose: Purpose) -> Annotations:
        """Read annotations with a cache key of only the task settings that locate them."""
        paths = {key: getattr(task, key) for key in ("data_root", "train_data", f"{purpose}_data")}
        return self._read_annotations(Task(benchmark=task.benchmark, **paths), purpose)
