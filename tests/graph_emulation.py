"""CUDA graph emulation on a CPU: record the operators, and replay them on the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmsmile.models.cuda_graphs.recording import Arena, copy_tensors

# On a GPU, these read a value or an output shape back to the host.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "equal",
    "nms",
}
INDEXING_OPERATORS = {"index", "index_put", "index_put_"}


def is_synchronizing(operator, arguments):
    name = operator.overloadpacket.__name__
    indices = arguments[1] if name in INDEXING_OPERATORS else ()
    has_mask_index = any(index is not None and index.dtype == torch.bool for index in indices)
    return name in SYNCHRONIZING_OPERATORS or has_mask_index


class OperatorLog(TorchDispatchMode):
    """Records each operator call as (operator, args, kwargs, result)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result


class FilledArena(Arena):
    """Initializes the input buffers, because an emulated recording executes its operators."""

    def allocate(self, groups):
        buffers = super().allocate(groups)
        copy_tensors(buffers[0], groups[0])
        return buffers


class EmulatedRecorder:
    """A fake `GraphRecorder`. Unlike a CUDA capture, recording also runs the function."""

    @staticmethod
    def is_supported(device):
        return True

    @staticmethod
    def is_memory_low():
        return False

    def record(self, function):
        random_state = torch.get_rng_state()
        with OperatorLog() as log:
            function()
        torch.set_rng_state(random_state)
        for operator, arguments, _, _ in log.calls:
            if is_synchronizing(operator, arguments) or "lift_fresh" in str(operator):
                raise RuntimeError(f"{operator} synchronizes")

        @torch.no_grad()
        @torch.autocast("cpu", enabled=False)
        def replay():
            for operator, arguments, options, recorded_result in log.calls:
                if operator.is_view or torch.Tag.inplace_view in operator.tags:
                    continue
                results = tree_leaves(operator(*arguments, **options))
                for target, result in zip(tree_leaves(recorded_result), results, strict=True):
                    if target is not result and torch.is_tensor(target):
                        target.copy_(result)

        return replay
