"""Few-shot image classification with a trained relation network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsmile.apis.detector import get_checkpoint_path
from mmsmile.apis.sources import Sources, iterate_sources, load_source
from mmsmile.config.build import build_detector
from mmsmile.config.type_allowlist import require_registered_types
from mmsmile.datasets.tasks.class_directories import find_class_images
from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.utils.devices import choose_device
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import resize_to_square

# Approximate number of (class, query image) pairs scored in one forward pass.
PAIRS_PER_BATCH = 128


@dataclass(frozen=True)
class Label:
    """The classification result for one image.

    Attributes:
        name: The class with the highest score.
        scores: Score in [0, 1] by class name. The scores need not sum to 1.
        path: The image file, or None for an in-memory image.
    """

    name: str
    scores: dict[str, float]
    path: Path | None


class FewShotClassifier:
    """A trained Relation Net or SoSN, built from its checkpoint alone.

    Args:
        model: A checkpoint, or a directory that contains `final.pth`.
        device: "cpu" or "cuda". Defaults to a GPU if one is available.
    """

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        path = get_checkpoint_path(model)
        checkpoint = read_checkpoint(path, EpisodeTask.kind)
        config = checkpoint["meta"]["model"] | {"batch_statistics": False}
        require_registered_types(config, path)
        self._intensity_scale = checkpoint["meta"].get("intensity_scale")
        self._device = choose_device(device)
        self._image_size = config["image_size"]
        self._channel_count = config["channels"]
        self._model: Any = build_detector(config).eval()
        load_weights_strictly(self._model, checkpoint["state_dict"], path)
        self._model.to(self._device)

    @torch.no_grad()
    def predict(self, examples: Mapping[str, Sources] | str | Path, images: Sources) -> list[Label]:
        """Classify each query image, independently of the other query images.

        Args:
            examples: The support set: images by class name, or a directory with one
                subdirectory per class.
            images: A file, a directory, an RGB array, a Pillow image, or an iterable of these.

        Returns:
            One result per image, in input order.

        Raises:
            UserError: If there are fewer than two classes, a class has no support image, or an
                image is unreadable.
        """
        support = examples if isinstance(examples, Mapping) else find_class_images(Path(examples))
        class_names = list(support)
        if len(class_names) < 2:
            raise UserError(f"examples must contain at least 2 classes, got {len(class_names)}.")
        encoded_classes = [self._encode_class(name, support[name]) for name in class_names]
        class_inputs = tuple(
            torch.stack(tensors)[None] for tensors in zip(*encoded_classes, strict=True)
        )
        batch_size = max(1, PAIRS_PER_BATCH // len(class_names))
        labels = []
        for sources, feature_maps, absolute_predictions in self._encode_batches(images, batch_size):
            descriptors = self._model.compute_descriptors(feature_maps)
            query_inputs = descriptors[None], absolute_predictions[None]
            batch_logits = self._model.compute_relation_logits(class_inputs, query_inputs)[0][0].T
            for source, logits in zip(sources, batch_logits, strict=True):
                scores = dict(zip(class_names, logits.sigmoid().tolist(), strict=True))
                path = source if isinstance(source, Path) else None
                labels.append(Label(class_names[logits.argmax()], scores, path))
        return labels

    __call__ = predict

    def _encode_class(self, name: str, images: Sources) -> tuple[Tensor, Tensor]:
        """Return a class's descriptor and the mean absolute prediction of its support images."""
        batches = list(self._encode_batches(images, PAIRS_PER_BATCH))
        if not batches:
            raise UserError(f"The class {name!r} has no example. Provide at least one image.")
        _, feature_maps, absolute_predictions = zip(*batches, strict=True)
        descriptor = self._model.compute_class_descriptors(torch.cat(feature_maps)[None])[0]
        return descriptor, torch.cat(absolute_predictions).mean(dim=0)

    def _encode_batches(
        self, images: Sources, batch_size: int
    ) -> Iterator[tuple[list[Any], Tensor, Tensor]]:
        """Yield each batch's sources, feature maps and absolute predictions."""
        sources = iterate_sources(images)
        while True:
            batch = list(islice(sources, batch_size))
            if not batch:
                return
            pixels = np.stack([self._load_square_image(source) for source in batch])
            inputs = torch.from_numpy(pixels).to(self._device) / 255
            feature_maps = self._model.encode_images(inputs)
            yield batch, feature_maps, self._model.absolute(feature_maps)[0]

    def _load_square_image(self, source: object) -> np.ndarray:
        image = load_source(source, self._intensity_scale)
        return resize_to_square(image, self._image_size, self._channel_count)
