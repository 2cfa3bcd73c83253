"""Relation Net and SoSN, optionally with ArL's heads.

An episode has L classes, each with Z support images and Q queries. Images are (C, S, S) uint8.
The absolute heads predict a vector of length V for each image.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmsmile.models.classification.encoder import ENCODER_CHANNELS, build_encoder, pool_second_order
from mmsmile.models.classification.heads import (
    AbsoluteHeads,
    ArLConfig,
    RelativeHeads,
    compute_soft_relation,
)
from mmsmile.models.classification.pairs import PairTrunk
from mmsmile.models.classification.views import (
    DEFAULT_JITTER,
    KEY_TAU,
    sample_views,
    shuffle_backgrounds,
    validate_jitter,
)
from mmsmile.models.cuda_graphs.cache import GraphCache
from mmsmile.models.data_preprocessors.lazy_preprocessor import HostPreprocessor
from mmsmile.models.task_modules.padding import copy_to_device
from mmsmile.ops.constants import get_constant
from mmsmile.utils.errors import UserError, build_unknown_name_error, require_integer

LEARNERS = ("relation", "sosn")
Losses = dict[str, Tensor]


@MODELS.register_module()
class RelationClassifier(BaseModel):
    """A few-shot classifier that scores each class-query pair and predicts the best class.

    Args:
        learner: "relation" for Relation Net, or "sosn" for SoSN.
        image_size: S, in pixels.
        channels: C.
        shots: Z during training. Testing may use another value.
        num_classes: The number of training classes, or 0 for unsupervised training.
        vector_size: The length of a class's semantic vector, or of a view's key.
        word_vectors: Whether the semantic vectors are word embeddings, not attributes in [0, 1].
        arl: The fields of `ArLConfig`. None builds the base learner.
        views: M, the number of views of each image in unsupervised training.
        jitter: The color jitter limits of those views, as in `build_views`.
        centred: Whether the objects are centered, in which case the views shuffle backgrounds.
        batch_statistics: Whether to test with BatchNorm statistics of the episode, as the base
            learners' authors do. A query's score then depends on the other queries.
    """

    def __init__(
        self,
        learner: str,
        image_size: int,
        channels: int = 3,
        shots: int = 1,
        num_classes: int = 0,
        vector_size: int = 0,
        word_vectors: bool = False,
        arl: dict[str, Any] | None = None,
        views: int = 4,
        jitter: Sequence[float] = DEFAULT_JITTER,
        centred: bool = False,
        batch_statistics: bool = False,
    ) -> None:
        super().__init__(HostPreprocessor())
        self.graphs = {"loss": GraphCache()}
        if learner not in LEARNERS:
            raise build_unknown_name_error("learner", learner, LEARNERS)
        self.arl = ArLConfig(**(arl or {}))
        has_semantic_head = self.arl.alpha is not None
        has_class_head = self.arl.beta is not None
        has_vector_head = self.arl.gamma is not None
        if not vector_size and (has_semantic_head or has_vector_head):
            raise UserError(
                "model.arl.alpha and model.arl.gamma need task.vectors. Set task.vectors, or set "
                "both to None."
            )
        require_integer("model.views", views, 2)
        for key, value in (("centred", centred), ("batch_statistics", batch_statistics)):
            if type(value) is not bool:
                raise UserError(f"model.{key} must be True or False, not {value!r}.")
        self.is_second_order = learner == "sosn"
        self.is_supervised = num_classes > 0
        self.shots = shots if self.is_supervised else 1
        self.view_count = views
        self.batch_statistics = batch_statistics
        self.jitter = validate_jitter(jitter)
        self.is_centered = centred
        self.encoder = build_encoder(channels)
        self.absolute = AbsoluteHeads(
            class_count=num_classes if has_class_head else 0,
            vector_size=vector_size if has_vector_head else 0,
            word_vectors=word_vectors and self.is_supervised,
        )
        self.trunk = self._build_trunk(image_size)
        self.relative = RelativeHeads(
            self.trunk.out_features, has_semantic_head, self.arl.relative_feedback
        )

    def _build_trunk(self, image_size: int) -> PairTrunk:
        feedback_size = self.absolute.out_features if self.arl.absolute_feedback else 0
        map_size = (image_size - 6) // 4
        if map_size < 4:
            raise UserError(f"image_size must be at least 22, not {image_size}.")
        if self.is_second_order:
            return PairTrunk(1, ENCODER_CHANNELS, depth=4, padding=0, feedback_size=feedback_size)
        # Two unpadded blocks would reduce a map under 10×10 to size 0.
        padding = int(map_size < 10)
        return PairTrunk(
            ENCODER_CHANNELS, map_size, depth=2, padding=padding, feedback_size=feedback_size
        )

    def train(self, mode: bool = True) -> "RelationClassifier":
        """Set the mode. With `batch_statistics`, BatchNorm always uses the batch's statistics."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and self.batch_statistics:
                module.training = True
                module.track_running_stats = mode
        return self

    def forward(self, images: Tensor, mode: str = "predict", **episode: Any) -> Any:
        """Compute the losses or the accuracy of one episode.

        Args:
            images: (L, Z + Q, C, S, S) images, or (P, 2, C, S, S) pairs in unsupervised training.
            mode: "loss" or "predict".
            **episode: `shots` (Z), and for supervised training the (L,) `labels`, optionally with
                each class's semantic vector in `vectors` and the soft relation's temperature `tau`.

        Returns:
            A dict of weighted losses, or a list of one dict with the "accuracy" in [0, 1].
        """
        device = next(self.parameters()).device
        images = copy_to_device(images, device)
        if mode == "loss" and not self.is_supervised:
            return self.graphs["loss"](self._compute_view_losses, [self], images)
        shots = episode["shots"]
        if mode == "loss":
            labels = copy_to_device(episode["labels"], device) if "labels" in episode else None
            vectors = copy_to_device(episode["vectors"], device) if "vectors" in episode else None
            tau = episode.get("tau", 1.0)
            return self.graphs["loss"](
                self._compute_episode_losses, [self], images, shots, labels, vectors, tau
            )
        ways, images_per_class = images.shape[:2]
        maps = self.encode_images(images.flatten(0, 1) / 255)
        predictions, _ = self.absolute(maps)
        logits, _ = self._compute_episode_logits(maps, predictions, ways, shots)
        gt_labels = torch.arange(ways, device=device).repeat_interleave(images_per_class - shots)
        return [{"accuracy": (logits.argmax(dim=0) == gt_labels).double().mean().item()}]

    def encode_images(self, images: Tensor) -> Tensor:
        """Normalize images and run the encoder.

        Args:
            images: (N, C, S, S) images with values in [0, 1].

        Returns:
            (N, 64, h, w) feature maps.
        """
        return self.encoder((4 * images - 2).contiguous(memory_format=torch.channels_last))

    def compute_descriptors(self, maps: Tensor) -> Tensor:
        """Convert feature maps to the descriptors that the trunk reads.

        Args:
            maps: (N, 64, h, w) feature maps.

        Returns:
            (N, 1, 64, 64) second-order descriptors for SoSN, or `maps` for Relation Net.
        """
        return pool_second_order(maps) if self.is_second_order else maps

    def compute_class_descriptors(self, maps: Tensor) -> Tensor:
        """Aggregate each class's support images into one descriptor.

        A model trained with several shots uses the descriptor of the summed maps, rescaled to the
        Z of training. A 1-shot model uses the mean of the descriptors: a mean of maps is smoother
        than any image's, so its second-order descriptor would be out of distribution.

        Args:
            maps: The (L, Z, 64, h, w) feature maps of the support images.

        Returns:
            L descriptors, shaped like those of `compute_descriptors`.
        """
        if self.shots > 1:
            return self.compute_descriptors(self.shots * maps.mean(dim=1))
        descriptors = self.compute_descriptors(maps.flatten(0, 1))
        return descriptors.unflatten(0, maps.shape[:2]).mean(dim=1)

    def compute_relation_logits(
        self, left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Score all pairs in G grids of A left and B right images.

        Args:
            left: (G, A, ...) descriptors and their (G, A, V) absolute predictions.
            right: (G, B, ...) descriptors and their (G, B, V) absolute predictions.

        Returns:
            The (G, A, B) logits of the class relation, and those of the semantic relation, or None
            without that head.
        """
        descriptors, predictions = zip(left, right, strict=True)
        return self.relative(self.trunk(*descriptors, *predictions))

    def _compute_episode_logits(
        self, maps: Tensor, predictions: Tensor, ways: int, shots: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the (L, L·Q) class and semantic relation logits of an episode's images."""
        maps = maps.unflatten(0, (ways, -1))
        predictions = predictions.unflatten(0, (ways, -1))
        class_descriptors = self.compute_class_descriptors(maps[:, :shots])
        class_predictions = predictions[:, :shots].mean(dim=1)
        query_descriptors = self.compute_descriptors(maps[:, shots:].flatten(0, 1))
        query_predictions = predictions[:, shots:].flatten(0, 1)
        class_logits, semantic_logits = self.compute_relation_logits(
            (class_descriptors[None], class_predictions[None]),
            (query_descriptors[None], query_predictions[None]),
        )
        return class_logits[0], None if semantic_logits is None else semantic_logits[0]

    def _compute_episode_losses(
        self, images: Tensor, shots: int, labels: Tensor, vectors: Tensor | None, tau: float
    ) -> Losses:
        """Compute the supervised losses, with one entry of `labels` and `vectors` per class."""
        ways, images_per_class = images.shape[:2]
        maps = self.encode_images(images.flatten(0, 1) / 255)
        image_labels = labels.repeat_interleave(images_per_class)
        image_vectors = None
        if vectors is not None:
            image_vectors = vectors.repeat_interleave(images_per_class, dim=0)
        predictions, losses = self.absolute(maps, image_labels, image_vectors)
        class_logits, semantic_logits = self._compute_episode_logits(maps, predictions, ways, shots)
        query_count = images_per_class - shots
        query_labels = torch.arange(ways, device=images.device).repeat_interleave(query_count)
        class_targets = torch.eye(ways, device=images.device)[:, query_labels]
        losses["relation"] = F.mse_loss(class_logits.sigmoid(), class_targets)
        if semantic_logits is not None and vectors is not None:
            semantic_targets = compute_soft_relation(vectors, vectors[query_labels], tau)
            losses["semantic"] = F.mse_loss(semantic_logits.sigmoid(), semantic_targets)
        return self._apply_loss_weights(losses)

    def _compute_view_losses(self, images: Tensor) -> Losses:
        """Compute the unsupervised losses of (P, 2, C, S, S) pairs of images X and Y.

        Each pair gives three M×M grids of views: XX and YY are positive, and XY is negative.
        """
        copies = images.flatten(0, 1).repeat_interleave(self.view_count, 0) / 255
        with torch.autocast(images.device.type, enabled=False):
            if self.is_centered:
                copies = shuffle_backgrounds(copies)
            views, keys = sample_views(copies, self.jitter)
        maps = self.encode_images(views)
        predictions, losses = self.absolute(maps, vectors=keys)
        descriptors = self.compute_descriptors(maps)

        def gather_grids(image_indices: Tensor) -> list[Tensor]:
            return [
                tensor.unflatten(0, (-1, 2, self.view_count))[:, image_indices].flatten(0, 1)
                for tensor in (descriptors, predictions, keys)
            ]

        grid_indices = get_constant(((0, 1, 0), (0, 1, 1)), images.device, torch.long)
        left_descriptors, left_predictions, left_keys = gather_grids(grid_indices[0])
        right_descriptors, right_predictions, right_keys = gather_grids(grid_indices[1])
        class_logits, semantic_logits = self.compute_relation_logits(
            (left_descriptors, left_predictions), (right_descriptors, right_predictions)
        )
        grid_targets = get_constant((1, 1, 0), images.device).repeat(len(images))
        class_targets = grid_targets[:, None, None].expand_as(class_logits)
        losses["relation"] = F.mse_loss(class_logits.sigmoid(), class_targets)
        if semantic_logits is not None:
            semantic_targets = compute_soft_relation(left_keys, right_keys, KEY_TAU)
            losses["semantic"] = F.mse_loss(semantic_logits.sigmoid(), semantic_targets)
        return self._apply_loss_weights(losses)

    def _apply_loss_weights(self, losses: Losses) -> Losses:
        arl = self.arl
        weights = {"relation": 1.0, "semantic": arl.alpha, "class": arl.beta, "vector": arl.gamma}
        return {f"loss_{name}": (weights[name] or 0) * value for name, value in losses.items()}
