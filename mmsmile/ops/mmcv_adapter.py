"""torchvision implementations of mmcv's NMS and RoIAlign, which need no compilation.

mmcv imports its compiled functions from the module `mmcv._ext`, which mmcv-lite does not provide.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

from mmsmile.utils.precision import upcast_tensor

EXTENSION_MODULE_NAME = "mmcv._ext"
AVERAGE_POOLING = 1


def install_mmcv_adapter() -> None:
    """Register `TorchvisionOps` as `mmcv._ext`, unless mmcv's compiled extension is installed."""
    if find_spec(EXTENSION_MODULE_NAME) is None:
        sys.modules[EXTENSION_MODULE_NAME] = TorchvisionOps(EXTENSION_MODULE_NAME)


class TorchvisionOps(ModuleType):
    """A fallback for `mmcv._ext`, with the same function names and output arguments.

    Every function computes in at least float32: half precision cannot represent pixel coordinates.

    Args:
        name: The module's qualified name.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, loader=None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return a function that raises when called: mmcv checks on import that every op exists."""
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_unsupported(*args: Any, **kwargs: Any) -> Any:
            raise _build_unsupported_error(f"mmcv's {name}")

        return raise_unsupported

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        """Implement `mmcv._ext.nms` for `offset=0`, and return the indices of the kept boxes."""
        if offset:
            raise _build_unsupported_error("NMS with offset=1")
        boxes = upcast_tensor(boxes)
        return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor,
        rois: Tensor,
        output: Tensor,
        *argmax: Tensor,
        aligned_height: int,
        aligned_width: int,
        spatial_scale: float,
        sampling_ratio: int,
        pool_mode: int,
        aligned: bool,
    ) -> None:
        """Implement `mmcv._ext.roi_align_forward` for average pooling, writing to `output`."""
        if pool_mode != AVERAGE_POOLING:
            raise _build_unsupported_error("RoIAlign with pool_mode='max'")
        features = upcast_tensor(features)
        size = aligned_height, aligned_width
        pooled = torch.ops.torchvision.roi_align(
            features, rois.to(features.dtype), spatial_scale, *size, sampling_ratio, aligned
        )
        output.copy_(pooled)

    @staticmethod
    def roi_align_backward(
        grad_output: Tensor,
        rois: Tensor,
        argmax_y: Tensor,
        argmax_x: Tensor,
        grad_input: Tensor,
        *,
        aligned_height: int,
        aligned_width: int,
        spatial_scale: float,
        sampling_ratio: int,
        pool_mode: int,
        aligned: bool,
    ) -> None:
        """Implement `mmcv._ext.roi_align_backward`, writing to `grad_input`."""
        grad = upcast_tensor(grad_output)
        sizes = aligned_height, aligned_width, *grad_input.shape
        grad_input.copy_(
            torch.ops.torchvision._roi_align_backward(
                grad, rois.to(grad.dtype), spatial_scale, *sizes, sampling_ratio, aligned
            )
        )


def _build_unsupported_error(operator_name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{operator_name} has no torchvision equivalent. Install mmcv 2.1.0 instead of mmcv-lite."
    )
