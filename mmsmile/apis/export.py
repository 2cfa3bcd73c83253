"""ONNX export."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from mmsmile.apis.deployment.backends import build_checkpoint_backend
from mmsmile.apis.deployment.metadata import OnnxMetadata, encode_metadata
from mmsmile.apis.deployment.runtime import (
    DetectionArrays,
    OnnxModel,
    is_onnx_path,
    require_packages,
)
from mmsmile.apis.deployment.verification import (
    FLOAT32_TOLERANCE,
    INT8_TOLERANCE,
    Tolerance,
    compute_matched_fraction,
    generate_verification_image,
)
from mmsmile.apis.detector import get_checkpoint_path
from mmsmile.engine.inference import TrainedModel
from mmsmile.engine.work_dirs.model_files import is_exported_model
from mmsmile.evaluation.functional.details import get_score_threshold
from mmsmile.models import FrozenEncoderRCNN
from mmsmile.structures.detections import require_score_threshold
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import write_atomically
from mmsmile.utils.outputs.transaction import require_replaceable_file

if TYPE_CHECKING:
    import onnx


def export_onnx(
    model: str | Path, output_path: str | Path, threshold: float | None = None, int8: bool = False
) -> None:
    """Export a detector as one ONNX file that accepts any image size.

    The file is written only if it reproduces the checkpoint's detections on a generated image.

    Args:
        model: A checkpoint, or the output directory of `fit` or `train`.
        output_path: The `.onnx` file to write. Only an earlier export is overwritten.
        threshold: Minimum score of a detection, in [0, 1]. Defaults to the model's.
        int8: Store the DINOv2 encoder's weights as 8-bit integers, which makes the file smaller.

    Raises:
        UserError: If a package is missing, an argument is invalid, the model's type is not
            supported, or the verification fails.
    """
    require_packages("ONNX export", "onnxscript", "onnxruntime")
    # Imported here, because onnx is an optional dependency.
    from onnx.helper import set_model_props

    from mmsmile.apis.deployment.graph import build_onnx_model
    from mmsmile.apis.deployment.quantization import quantize_weights

    output_path = Path(output_path)
    if output_path.suffix.lower() != ".onnx":
        raise UserError(f"--out must end in .onnx, got {output_path}.")
    require_replaceable_file(output_path, is_exported_model)
    if threshold is not None:
        require_score_threshold(threshold)
    checkpoint_path = get_checkpoint_path(model)
    trained_model = _load_exportable_model(checkpoint_path)
    has_encoder = isinstance(trained_model.model, FrozenEncoderRCNN)
    if int8 and not has_encoder:
        raise UserError(
            f"--int8 quantizes a DINOv2 encoder, but {checkpoint_path} is a Faster R-CNN. "
            "Export it without --int8."
        )
    backend = build_checkpoint_backend(trained_model, checkpoint_path)

    image = generate_verification_image(trained_model.tiling)
    expected = backend.detect_objects(image)
    min_score = 0.0
    if not len(expected[0]):
        # Two empty results would verify nothing, so the model's own cutoff moves out of the graph.
        detector = trained_model.model
        cfg = detector.test_cfg.rcnn if has_encoder else detector.roi_head.test_cfg
        min_score = cfg.score_thr
        cfg.score_thr = -1.0
        expected = backend.detect_objects(image)
    metadata = OnnxMetadata(
        classes=backend.summary.classes,
        novel_classes=backend.summary.novel_classes,
        intensity_scale=backend.meta.get("intensity_scale"),
        score_threshold=get_score_threshold(backend.meta) if threshold is None else threshold,
        min_score=min_score,
    )
    onnx_model = build_onnx_model(trained_model, max(metadata.score_threshold, min_score))
    set_model_props(onnx_model, encode_metadata(metadata))
    _verify_model(onnx_model, output_path, image, expected, FLOAT32_TOLERANCE)
    if int8:
        modules = trained_model.model.backbone.modules()
        weights = (module.weight.numpy() for module in modules if isinstance(module, nn.Linear))
        quantize_weights(onnx_model, weights)
        _verify_model(onnx_model, output_path, image, expected, INT8_TOLERANCE)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())


def _load_exportable_model(path: Path) -> TrainedModel:
    from mmsmile.apis.deployment.rcnn_graph import is_standard_rcnn

    if is_onnx_path(path):
        raise UserError(f"Cannot export {path}: it is an ONNX file. Expected a checkpoint.")
    trained_model = TrainedModel(path, "cpu")
    model = trained_model.model
    test_pipeline = trained_model.meta.test_pipeline
    if not (isinstance(model, FrozenEncoderRCNN) or is_standard_rcnn(model, test_pipeline)):
        raise UserError(
            f"Cannot export {path}: its {type(model).__name__} has unsupported layers or "
            "transforms. Expected a model of `fit`, of a dinov2_s config or of an r101 config."
        )
    return trained_model


def _verify_model(
    onnx_model: "onnx.ModelProto",
    output_path: Path,
    image: np.ndarray,
    expected: DetectionArrays,
    tolerance: Tolerance,
) -> None:
    """Raise a `UserError` unless `onnx_model` gives the `expected` detections on `image`."""
    actual = OnnxModel(output_path, onnx_model.SerializeToString()).run_graph(image)
    matched_fraction = compute_matched_fraction(actual, expected, tolerance)
    if matched_fraction < tolerance.min_matched_fraction:
        raise UserError(
            f"{output_path} was not written, because it failed verification: "
            f"{matched_fraction:.0%} of the best detections match the checkpoint's, with an IoU of "
            f"at least {tolerance.min_iou} and a score within {tolerance.max_score_difference}. "
            f"Expected at least {tolerance.min_matched_fraction:.0%}."
        )
