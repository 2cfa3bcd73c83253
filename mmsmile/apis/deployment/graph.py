"""The ONNX graph of a detector, from an image of any size to its M detections."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from mmsmile.apis.deployment.rcnn_graph import build_rcnn_model
from mmsmile.apis.deployment.runtime import OUTPUT_NAMES, THRESHOLD_INITIALIZER
from mmsmile.apis.deployment.tiled_graph import DETECTION_TYPES, build_tiled_model
from mmsmile.apis.deployment.tracing import trace_module
from mmsmile.engine.inference import TrainedModel
from mmsmile.models import FrozenEncoderRCNN
from mmsmile.ops.resize import resize_to_fit


class EndToEndDetector(nn.Module):
    """A detector with the resizing of `Detector.predict`, for tracing.

    Args:
        trained_model: The loaded checkpoint.
    """

    def __init__(self, trained_model: TrainedModel) -> None:
        super().__init__()
        self.model = trained_model.model
        self.image_size = list(trained_model.meta.test_pipeline[1].image_size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Detect objects in one image.

        Args:
            image: (H, W, 3) uint8 in RGB order.

        Returns:
            (M, 4) x1, y1, x2, y2 boxes in input pixels, (M,) scores and (M,) labels.
        """
        resized = resize_to_fit(image.permute(2, 0, 1).flip(0), self.image_size)
        return self.model.detect_objects(resized, image.shape[:2])


def build_onnx_model(trained_model: TrainedModel, threshold: float) -> onnx.ModelProto:
    """Trace a detector with its preprocessing and postprocessing.

    Args:
        trained_model: The loaded checkpoint of a `FrozenEncoderRCNN` or a `FewShotRCNN`.
        threshold: Minimum score of a detection.

    Returns:
        A model from the (H, W, 3) uint8 RGB `image` to `boxes`, `scores` and `labels`.
    """
    if not isinstance(trained_model.model, FrozenEncoderRCNN):
        image_size = trained_model.meta.test_pipeline[1].image_size
        model = build_rcnn_model(trained_model.model, image_size)
    elif trained_model.tiling:
        model = build_tiled_model(trained_model.model, trained_model.tiling)
    else:
        image = torch.zeros(300, 400, 3, dtype=torch.uint8)
        model = trace_module(EndToEndDetector(trained_model), (image,), [{0: "height", 1: "width"}])
    _append_score_filter(model.graph, threshold)
    return model


def _append_score_filter(graph: onnx.GraphProto, threshold: float) -> None:
    """Filter the outputs by an initializer with a fixed name, which `OnnxModel` overrides."""
    value = np.array([threshold], np.float32)
    graph.initializer.append(numpy_helper.from_array(value, THRESHOLD_INITIALIZER))
    sources = dict(zip(OUTPUT_NAMES, (output.name for output in graph.output), strict=True))
    comparison_inputs = [sources["scores"], THRESHOLD_INITIALIZER]
    graph.node.extend(
        [
            helper.make_node("GreaterOrEqual", comparison_inputs, ["filter/mask"]),
            helper.make_node("NonZero", ["filter/mask"], ["filter/coordinates"]),
            helper.make_node("Constant", [], ["filter/axes"], value_ints=[0]),
            helper.make_node("Squeeze", ["filter/coordinates", "filter/axes"], ["filter/indices"]),
        ]
    )
    del graph.output[:]
    for name, (data_type, shape) in DETECTION_TYPES.items():
        graph.node.append(helper.make_node("Gather", [sources[name], "filter/indices"], [name]))
        graph.output.append(helper.make_tensor_value_info(name, data_type, shape))
