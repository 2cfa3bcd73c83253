"""Conversion of a torch module to an ONNX model."""

import logging
import warnings
from typing import Any

import onnx
import torch
from onnxscript import opset20
from torch import Tensor, nn

# The first opset with Gelu. torch's default changes between its releases.
OPSET_VERSION = 20


def trace_module(
    module: nn.Module, inputs: tuple[Tensor, ...], dynamic_shapes: list[Any]
) -> onnx.ModelProto:
    """Trace a module.

    Args:
        module: The module, which is set to evaluation mode.
        inputs: Example arguments of its `forward`.
        dynamic_shapes: For each input, the names of its dynamic axes by index.

    Returns:
        A model whose inputs are named after the parameters of `forward`.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            inputs,
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET_VERSION,
            custom_translation_table={torch.ops.aten.diagonal_scatter.default: _scatter_diagonal},
            verbose=False,
        )
    assert program is not None
    # The exporter records local source paths in each node's metadata.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    return program.model_proto


def _scatter_diagonal(
    matrices: Any, values: Any, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    """Translate the `diagonal_scatter` of `fuse_proposals`, on which torch's exporter fails."""
    if (len(matrices.shape), offset, dim1, dim2) != (3, 0, 1, 2):
        raise NotImplementedError("Expected the main diagonals of (B, N, N) matrices.")
    # The annotations omit that onnxscript converts Python values to constants.
    operators: Any = opset20
    indices = operators.Range(0, matrices.shape[1], 1)
    is_diagonal = operators.Equal(operators.Unsqueeze(indices, [1]), indices)
    return operators.Where(is_diagonal, operators.Unsqueeze(values, [2]), matrices)
