"""GPU settings that apply to every run."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from torch import Tensor

from mmsmile.utils.devices import allow_tf32


class GpuSetupHook(Hook):
    """Enables TF32 during a run, and releases the CUDA graphs at its end."""

    def before_run(self, runner: Any) -> None:
        """Enable TF32."""
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(allow_tf32())

    def after_run(self, runner: Any) -> None:
        """Restore PyTorch's TF32 setting, and free the graphs' memory for a later stage."""
        self._exit_stack.close()
        for graphs in getattr(runner.detector, "graphs", {}).values():
            graphs.release()

    def before_train(self, runner: Any) -> None:
        """Give gradients the strides of their parameters, as DDP expects.

        The strides of a 1×1 convolution's gradient differ along its dimensions of size 1, which
        does not affect the memory layout.
        """
        if not runner.distributed:
            return
        for parameter in runner.model.parameters():
            if parameter.requires_grad and parameter.ndim > 2:
                parameter.register_hook(partial(_match_strides, parameter.stride()))


def _match_strides(strides: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.stride() == strides:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
