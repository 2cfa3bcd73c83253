"""Broadcasts rank 0's buffers before validation."""

from mmdet.registry import HOOKS
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner


@HOOKS.register_module()
class SharedBuffersHook(Hook):
    """Validates with rank 0's BatchNorm statistics, which are the ones in the checkpoint.

    CPU processes have separate statistics, because synchronized BatchNorm requires GPUs.
    """

    def before_val(self, runner: Runner) -> None:
        """Broadcast every buffer from rank 0."""
        for buffer in runner.model.buffers():
            broadcast(buffer)
