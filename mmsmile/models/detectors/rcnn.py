"""Faster R-CNN with an interchangeable backbone and cached frozen features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.logging import print_log
from torch import Tensor

from mmsmile.models.data_preprocessors.lazy_preprocessor import LazyImages
from mmsmile.models.detectors.two_stage import StaticTwoStageDetector
from mmsmile.models.feature_cache.cache import FeatureCache
from mmsmile.models.feature_cache.cached_forward import CachedForward, is_frozen_and_deterministic


@MODELS.register_module()
class FewShotRCNN(StaticTwoStageDetector):
    """A Faster R-CNN that adapts its neck to the backbone, and loads backbone weights strictly.

    Args:
        neck: Config of the neck. `in_channels` defaults to the backbone's `out_channels`.
        pretrained: The argument of the backbone's `load_pretrained`. With None, the backbone is
            initialized randomly.
        **kwargs: The other arguments of `TwoStageDetector`.

    Attributes:
        feature_cache: If set, the frozen forward pass runs once for each cacheable image.
        rpn_settings: The RPN's config as text, for the feature cache's keys.
    """

    def __init__(self, neck: dict[str, Any], pretrained: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if "in_channels" not in neck:
            neck = {"in_channels": self.backbone.out_channels, **neck}
        self.neck = MODELS.build(neck)
        self.pretrained = pretrained
        self.rpn_settings = str(kwargs.get("rpn_head"))
        self.feature_cache: FeatureCache | None = None

    def init_weights(self) -> None:
        """Initialize all weights, then load the backbone's from `pretrained`."""
        super().init_weights()
        if self.pretrained is not None:
            self.backbone.load_pretrained(self.pretrained)
            print_log(f"Loaded pretrained backbone weights from {self.pretrained}", "current")

    def loss(self, images: Any, samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Compute the losses, from cached features where possible.

        Args:
            images: A (B, 3, H, W) batch, or `LazyImages`. Only the latter uses the cache.
            samples: The annotations of each image.

        Returns:
            Scalar losses by name.
        """
        is_cacheable = isinstance(images, LazyImages) and self.feature_cache is not None
        if is_cacheable and self._cached_forward is not None:
            return self._cached_forward.compute_losses(images, samples)
        return super().loss(images, samples)

    @cached_property
    def _cached_forward(self) -> CachedForward | None:
        if is_frozen_and_deterministic(self.backbone) and self.supports_losses():
            return CachedForward(self)
        return None
