"""The framework-independent contents of a checkpoint that is being converted."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mmsmile.models.weights.input_normalization import InputNormalization

PROJECTION_HEAD_DROP_REASON = "the projection head, used in training only"


@dataclass
class SourceCheckpoint:
    """A third-party checkpoint. An optional field is None if the file does not specify it.

    Attributes:
        framework: "detectron2", "MMDetection" or "imTED".
        weights: The state dict, with mmsmile's key names.
        drop_reasons: For each of the file's other keys, why it is not imported.
        classes: The class names, in label order.
        normalization: The input normalization that the weights expect.
        style: The ResNet's style: "caffe" or "pytorch".
        anchor_offset: The `center_offset` of the anchors, in strides.
        geometry: Anchor and box coder settings, which no weight's shape reveals, by their dotted
            path in the model config.
    """

    framework: str
    weights: dict[str, Tensor]
    drop_reasons: dict[str, str]
    classes: tuple[str, ...] | None = None
    normalization: InputNormalization | None = None
    style: str | None = None
    anchor_offset: float = 0.0
    geometry: dict[str, Any] = field(default_factory=dict)
