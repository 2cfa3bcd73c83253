"""The ONNX graph of a detector that predicts on tiles.

PyTorch exports no loop whose length depends on the input. So three graphs are exported, which list
the tiles, process one tile and merge the results, and an ONNX `Loop` connects them.

An image is covered by N tiles, and has M detections.
"""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import Tensor, nn

from mmsmile.apis.deployment.tracing import trace_module
from mmsmile.ops.resize import resize_image
from mmsmile.ops.tiling import Tiling, merge_tile_detections

# name -> (type, shape)
DETECTION_TYPES: dict[str, tuple[int, list[Any]]] = {
    "boxes": (TensorProto.FLOAT, [None, 4]),
    "scores": (TensorProto.FLOAT, [None]),
    "labels": (TensorProto.INT64, [None]),
}


class _TileLister(nn.Module):
    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self.tiling = tiling

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.tiling.compute_tiles(*image.shape[:2]))


class _TileDetector(nn.Module):
    def __init__(self, model: Any, tiling: Tiling) -> None:
        super().__init__()
        self.model = model
        self.tiling = tiling

    def forward(
        self, tile: Tensor, template: Tensor, window: Tensor, tile_size: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`template` has the tile's input shape: a shape is traceable, but a tensor's value not."""
        resized = resize_image(tile.permute(2, 0, 1).flip(0), template.shape)
        boxes, scores, labels = self.model.detect_objects(resized, tile.shape[:2])
        boxes, indices = self.tiling.select_tile_boxes(boxes, window, tile_size, image_size)
        return boxes, scores[indices], labels[indices]


class _TileMerger(nn.Module):
    def forward(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, image_size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return merge_tile_detections(boxes, scores, labels, image_size)


def build_tiled_model(model: Any, tiling: Tiling) -> onnx.ModelProto:
    """Build the ONNX model, which processes one tile at a time.

    Args:
        model: The `FrozenEncoderRCNN`.
        tiling: Its tiling.

    Returns:
        A model from the (H, W, 3) RGB `image` to the boxes, the scores and the labels.
    """
    image = torch.zeros(3 * tiling.tile_size, 4 * tiling.tile_size, 3, dtype=torch.uint8)
    image_size = torch.tensor([400, 300])
    lister = trace_module(_TileLister(tiling), (image,), [{0: "height", 1: "width"}])
    tile = torch.zeros(300, 400, 3, dtype=torch.uint8)
    detector = trace_module(
        _TileDetector(model, tiling),
        (
            tile,
            torch.zeros(150, 200),
            torch.tensor([0, 0, 400, 300]),
            torch.tensor(400),
            image_size,
        ),
        [{0: "tile_height", 1: "tile_width"}, {0: "input_height", 1: "input_width"}, {}, {}, {}],
    )
    detections = torch.zeros(5, 4), torch.zeros(5), torch.zeros(5, dtype=torch.int64)
    merger = trace_module(_TileMerger(), (*detections, image_size), [*[{0: "count"}] * 3, {}])

    initializers = [
        _make_constant("xy_axes", [1, 0]),
        _make_constant("start_indices", [0, 1]),
        _make_constant("end_indices", [2, 3]),
        *(
            helper.make_tensor(f"empty_{name}", data_type, [0, *shape[1:]], [])
            for name, (data_type, shape) in DETECTION_TYPES.items()
        ),
    ]
    all_names = _prefix_detection_names("all_")
    merged_names = _prefix_detection_names("merged_")
    nodes = [
        helper.make_node("Shape", ["image"], ["image_shape"]),
        helper.make_node("Gather", ["image_shape", "xy_axes"], ["image_size"]),
        *_inline_model(
            lister, "list/", ["image"], ["windows", "tile_sizes", "input_shapes"], initializers
        ),
        helper.make_node("Size", ["tile_sizes"], ["tile_count"]),
        helper.make_node(
            "Loop",
            ["tile_count", "", *_prefix_detection_names("empty_")],
            all_names,
            body=_build_loop_body(detector),
        ),
        *_inline_model(merger, "merge/", [*all_names, "image_size"], merged_names, initializers),
    ]
    image_info = helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3])
    outputs = _describe_detections("merged_")
    graph = helper.make_graph(nodes, "tiled", [image_info], outputs, initializers)
    return helper.make_model(
        graph, opset_imports=detector.opset_import, ir_version=detector.ir_version
    )


def _build_loop_body(detector: onnx.ModelProto) -> onnx.GraphProto:
    """Build the graph that appends one tile's detections to those of the earlier tiles."""
    initializers: list[TensorProto] = []
    detector_inputs = ["tile", "template", "window", "tile_size", "image_size"]
    nodes = [
        helper.make_node("Identity", ["condition"], ["next_condition"]),
        helper.make_node("Gather", ["windows", "tile_index"], ["window"]),
        helper.make_node("Gather", ["tile_sizes", "tile_index"], ["tile_size"]),
        helper.make_node("Gather", ["input_shapes", "tile_index"], ["input_shape"]),
        helper.make_node("Gather", ["window", "start_indices"], ["start"]),
        helper.make_node("Gather", ["window", "end_indices"], ["end"]),
        helper.make_node("Slice", ["image", "start", "end", "xy_axes"], ["tile"]),
        helper.make_node("ConstantOfShape", ["input_shape"], ["template"]),
        *_inline_model(
            detector, "detect/", detector_inputs, _prefix_detection_names("tile_"), initializers
        ),
        *(
            helper.make_node(
                "Concat", [f"earlier_{name}", f"tile_{name}"], [f"next_{name}"], axis=0
            )
            for name in DETECTION_TYPES
        ),
    ]
    inputs = [
        helper.make_tensor_value_info("tile_index", TensorProto.INT64, []),
        helper.make_tensor_value_info("condition", TensorProto.BOOL, []),
        *_describe_detections("earlier_"),
    ]
    next_condition = helper.make_tensor_value_info("next_condition", TensorProto.BOOL, [])
    outputs = [next_condition, *_describe_detections("next_")]
    return helper.make_graph(nodes, "tile", inputs, outputs, initializers)


def _inline_model(
    model: onnx.ModelProto,
    prefix: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    initializers: list[TensorProto],
) -> list[onnx.NodeProto]:
    """Return the nodes of `model` between the given names, and extend `initializers`."""
    graph = compose.add_prefix_graph(model.graph, prefix, inplace=True)
    initializers.extend(graph.initializer)
    inputs = zip(input_names, graph.input, strict=True)
    outputs = zip(graph.output, output_names, strict=True)
    return [
        *(helper.make_node("Identity", [name], [value.name]) for name, value in inputs),
        *graph.node,
        *(helper.make_node("Identity", [value.name], [name]) for value, name in outputs),
    ]


def _prefix_detection_names(prefix: str) -> list[str]:
    return [prefix + name for name in DETECTION_TYPES]


def _describe_detections(prefix: str) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(prefix + name, data_type, shape)
        for name, (data_type, shape) in DETECTION_TYPES.items()
    ]


def _make_constant(name: str, values: list[int]) -> TensorProto:
    return helper.make_tensor(name, TensorProto.INT64, [len(values)], values)
