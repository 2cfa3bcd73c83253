"""One interface to a checkpoint and to an ONNX file. Only a checkpoint imports torch."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from mmsmile.apis.deployment.runtime import DetectionArrays, OnnxModel, is_onnx_path
from mmsmile.datasets.formats.prediction_file import ModelSummary
from mmsmile.utils.errors import UserError
from mmsmile.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from mmsmile.engine.inference import TrainedModel


class Backend(NamedTuple):
    """A loaded detector.

    Attributes:
        detect_objects: Maps (H, W, 3) uint8 BGR pixels to the unthresholded detections.
        summary: The model properties that evaluation needs.
        meta: The checkpoint's `meta`, or the ONNX file's metadata.
    """

    detect_objects: Callable[[np.ndarray], DetectionArrays]
    summary: ModelSummary
    meta: Mapping[str, Any]


def load_backend(path: Path, device: str | None, preset: str | None) -> Backend:
    """Load a detector.

    Args:
        path: A checkpoint or an ONNX file.
        device: "cpu" or "cuda". For a checkpoint, defaults to a GPU if one is available.
        preset: An inference preset, or None.

    Returns:
        The detector.

    Raises:
        UserError: If the file is invalid, or does not support `device` or `preset`.
    """
    if is_onnx_path(path):
        return _load_onnx_backend(path, device, preset)
    with disable_gc():
        from mmsmile.engine.inference import TrainedModel
        from mmsmile.engine.presets import apply_preset
        from mmsmile.utils.devices import choose_device

    trained_model = TrainedModel(path, choose_device(device))
    apply_preset(trained_model.model, preset)
    return build_checkpoint_backend(trained_model, path)


def build_checkpoint_backend(trained_model: "TrainedModel", path: Path) -> Backend:
    """Wrap a loaded checkpoint.

    Args:
        trained_model: The detector.
        path: Its checkpoint.

    Returns:
        A backend that runs `trained_model`.
    """
    meta = trained_model.meta
    added_classes = meta["task"]["novel_classes"] if meta["task"]["base_classes"] else ()
    summary = ModelSummary(
        path,
        trained_model.classes,
        tuple(name for name in added_classes if name in trained_model.classes),
        frozenset(meta.get("training_images", ())),
    )
    return Backend(partial(_detect_with_torch, trained_model), summary, meta)


def _detect_with_torch(trained_model: "TrainedModel", image: np.ndarray) -> DetectionArrays:
    instances = trained_model(image)
    return instances.bboxes.numpy(), instances.scores.numpy(), instances.labels.numpy()


def _load_onnx_backend(path: Path, device: str | None, preset: str | None) -> Backend:
    if device not in (None, "cpu"):
        raise UserError(
            f"device={device!r} needs a checkpoint: the ONNX file {path} runs on the device cpu."
        )
    if preset is not None:
        raise UserError(
            f"preset={preset!r} needs a checkpoint: the settings of the ONNX file {path} are fixed."
        )
    model = OnnxModel(path)
    metadata = model.metadata
    summary = ModelSummary(path, metadata.classes, metadata.novel_classes, frozenset())
    return Backend(model.detect_objects, summary, msgspec.structs.asdict(metadata))
