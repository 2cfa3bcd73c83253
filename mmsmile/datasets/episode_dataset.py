"""The episodes of a few-shot classification task, sampled from images held in memory.

The dataset has N images with C channels and side length S. An episode has L classes, each with
Z support images and Q query images.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine.logging import print_log

from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.utils.errors import UserError, format_items, require_integer
from mmsmile.utils.hashing import digest_values
from mmsmile.utils.image_io import read_image, resize_to_square


@DATASETS.register_module()
class EpisodeDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A dataset whose items are episodes.

    The index is the episode's random seed, so all models are tested on the same episodes.

    Args:
        task: The config's `task` block.
        part: The class split: "train", "val" or "test".
        image_size: S, in pixels.
        channels: C: 3 for RGB, or 1 for grayscale.
        ways: L, if not `task.ways`. In unsupervised training, the number of image pairs.
        queries: Q, if not `task.queries`.
        training: Add the labels and the class vectors to each episode or, if the task is
            unsupervised, return image pairs.
        intensity_scale: The 16-bit value that becomes 255.

    Attributes:
        images: (N, C, S, S) uint8 values, grouped by class.
        paths: The N image files, in the same order.
        source: A description of the class split, for messages and checkpoints.
    """

    def __init__(
        self,
        task: dict[str, Any],
        part: str,
        image_size: int,
        channels: int,
        ways: int | None = None,
        queries: int | None = None,
        training: bool = False,
        intensity_scale: int | None = None,
    ) -> None:
        self.task = EpisodeTask.from_dict(task)
        self.ways = self.task.ways if ways is None else ways
        queries = self.task.queries if queries is None else queries
        require_integer("episode.ways", self.ways, 2 if self.task.supervised else 1)
        require_integer("episode.queries", queries, 1)
        self.images_per_class = self.task.shots + queries
        self.training = training
        self.rotation_count = 4 if self.task.rotations else 1

        class_images = self.task.find_class_images(part)
        self.classes = list(class_images)
        self.source = f"the {part} classes in {self.task.data_root}"
        self.metainfo = {"classes": self.classes}
        self.paths = [str(path) for paths in class_images.values() for path in paths]
        self.class_sizes = np.array([len(paths) for paths in class_images.values()])
        self.class_offsets = self.class_sizes.cumsum() - self.class_sizes
        self._require_sufficient_images()

        self.images = self._load_images(image_size, channels, intensity_scale)
        message = f"{len(self.paths)} images of {len(self.classes)} classes: {self.source}"
        print_log(message, "current")

        self.vectors = None
        if training and self.task.class_vectors is not None:
            self.vectors = torch.from_numpy(self.task.class_vectors)
            squared_distances = torch.pdist(self.vectors).square()
            self.tau = squared_distances[squared_distances > 0].median().item()

    def _require_sufficient_images(self) -> None:
        if self.training and not self.task.supervised:
            if len(self.paths) < 2 * self.ways:
                raise UserError(
                    f"episode.ways={self.ways} pairs need {2 * self.ways} images, but "
                    f"{self.source} have {len(self.paths)}."
                )
            return
        if len(self.classes) * self.rotation_count < self.ways:
            raise UserError(
                f"There are {len(self.classes)} of {self.source}, too few for {self.ways} ways."
            )
        small_classes = [
            name
            for name, size in zip(self.classes, self.class_sizes, strict=True)
            if size < self.images_per_class
        ]
        if small_classes:
            raise UserError(
                f"An episode takes {self.images_per_class} images of a class (shots + queries). "
                f"Of {self.source}, these have fewer: {format_items(small_classes)}."
            )

    def _load_images(
        self, image_size: int, channels: int, intensity_scale: int | None
    ) -> torch.Tensor:
        def load_image(path: str) -> np.ndarray:
            return resize_to_square(read_image(path, None, intensity_scale), image_size, channels)

        with ThreadPoolExecutor() as executor:
            images = executor.map(load_image, self.paths)
            image_dtype = np.dtype((np.uint8, (channels, image_size, image_size)))
            return torch.from_numpy(np.fromiter(images, image_dtype, len(self.paths)))

    def compute_digest(self) -> str:
        """Hash everything that determines the test episodes, except the image size.

        Returns:
            The hexadecimal SHA-256.
        """
        file_names = [path.rpartition("/")[2] for path in self.paths]
        return digest_values(
            self.classes,
            file_names,
            self.rotation_count,
            self.ways,
            self.task.shots,
            self.images_per_class,
            len(self),
        )

    def __len__(self) -> int:
        return self.task.episodes

    def __getitem__(self, seed: Any) -> dict[str, Any]:
        """Sample an episode.

        Args:
            seed: Any seed that `np.random.default_rng` accepts.

        Returns:
            The episode. Its `images` are (L, Z + Q, C, S, S), or (L, 2, C, S, S) in unsupervised
            training.
        """
        generator = np.random.default_rng(seed)
        if self.training and not self.task.supervised:
            image_indices = generator.choice(len(self.paths), (self.ways, 2), replace=False)
            paths = [self.paths[index] for index in image_indices.flat]
            return {"images": self.get_images(image_indices), "paths": paths}

        labels = generator.choice(len(self.classes) * self.rotation_count, self.ways, replace=False)
        class_indices, rotations = np.divmod(labels, self.rotation_count)
        indices_within_class = [
            generator.choice(self.class_sizes[class_index], self.images_per_class, replace=False)
            for class_index in class_indices
        ]
        image_indices = self.class_offsets[class_indices, None] + np.array(indices_within_class)
        rotated_images = [
            images.rot90(rotation, (2, 3))
            for images, rotation in zip(self.get_images(image_indices), rotations, strict=True)
        ]
        episode = {"images": torch.stack(rotated_images), "shots": self.task.shots}
        if self.training:
            episode["labels"] = torch.tensor(labels)
            episode["paths"] = [self.paths[index] for index in image_indices.flat]
        if self.vectors is not None:
            episode["vectors"] = self.vectors[class_indices]
            episode["tau"] = self.tau
        return episode

    def get_images(self, image_indices: np.ndarray) -> torch.Tensor:
        """Gather images.

        Args:
            image_indices: Indices into `paths`, of any shape.

        Returns:
            uint8 values of shape (*image_indices.shape, C, S, S).
        """
        return self.images[image_indices]
