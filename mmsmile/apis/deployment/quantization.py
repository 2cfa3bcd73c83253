"""Weight-only int8 quantization of an exported encoder.

The arithmetic stays in float32. DINOv2's activations have outliers that 8 bits represent poorly,
and on a CPU without VNNI, integer products need 7-bit weights to avoid saturation.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INT8_MAX = 127


def quantize_weights(model: onnx.ModelProto, weights: Iterable[np.ndarray]) -> None:
    """Store weight matrices as int8, in place, with one scale per output channel.

    Args:
        model: The traced model.
        weights: The (out_features, in_features) float32 weights of the layers to quantize.
    """
    # The exporter renames the weights that it transposes, so they are found by value.
    input_axes = {}
    for weight in weights:
        input_axes[_digest_array(weight)] = 1
        input_axes[_digest_array(weight.T)] = 0
    _quantize_graph(model.graph, input_axes)


def _quantize_graph(graph: onnx.GraphProto, input_axes: Mapping[bytes, int]) -> None:
    """Replace the initializers whose digest is in `input_axes`, in subgraphs too."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _quantize_graph(attribute.g, input_axes)
    for initializer in list(graph.initializer):
        weight = numpy_helper.to_array(initializer)
        axis = input_axes.get(_digest_array(weight))
        if axis is None:
            continue
        name = initializer.name
        max_values = abs(weight).max(axis, keepdims=True)
        scales = np.where(max_values > 0, max_values / INT8_MAX, np.float32(1))
        values = (weight / scales).round().astype(np.int8)
        initializer.CopyFrom(numpy_helper.from_array(values, f"{name}/int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
        # ONNX Runtime folds these nodes when it loads the file, which it avoids for
        # DequantizeLinear.
        cast = helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=TensorProto.FLOAT)
        graph.node.insert(0, cast)
        graph.node.insert(1, helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name]))


def _digest_array(array: np.ndarray) -> bytes:
    return sha256(repr(array.shape).encode() + array.tobytes()).digest()
