"""A cache of CUDA graphs for a static-shape function, keyed by the input shapes."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mmsmile.models.cuda_graphs.module_state import alias_parameters, describe_modules
from mmsmile.models.cuda_graphs.recorder import GraphRecorder
from mmsmile.models.cuda_graphs.recording import (
    Arena,
    Recording,
    Replay,
    count_bytes,
    describe_tensors,
    list_buffers,
)
from mmsmile.utils.precision import get_compute_dtype

Result = TypeVar("Result")


class GraphCache:
    """The CUDA graphs of one function, which share one memory pool.

    The first call at a set of shapes runs eagerly, which compiles kernels and fills caches. The
    second records, and it and all later calls replay. A function that synchronizes with the host
    always runs eagerly, as does any function on a CPU.

    Attributes:
        recordings: The graphs, by the signature of their inputs.
    """

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._outputs: dict[Hashable, tuple[list[Tensor], TreeSpec]] = {}
        self._memory: tuple[Arena, GraphRecorder] | None = None
        self._module_state: list[Any] = []
        self._is_enabled = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy as an empty cache, because a copied model's weights have other addresses."""
        return type(self), ()

    def __call__(
        self, function: Callable[..., Result], modules: Sequence[nn.Module], *arguments: Any
    ) -> Result:
        """Call a function, through a CUDA graph where possible.

        Args:
            function: The same function on every call. It returns a pytree of tensors.
            modules: The modules with every parameter, buffer and setting that `function` reads.
            *arguments: Pytrees of hashable constants and of tensors on one device.

        Returns:
            `function(*arguments)`.
        """
        leaves, input_spec = tree_flatten(arguments)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        device = inputs[0].device
        is_supported = self._is_enabled and GraphRecorder.is_supported(device)
        description = describe_modules(modules) if is_supported else None
        if description is None:
            return function(*arguments)
        module_state, parameters = description
        if module_state != self._module_state:
            self._module_state = module_state
            self._outputs.clear()
            self.release()
        parameters = parameters if torch.is_grad_enabled() else []
        signature = _build_signature(leaves, device)

        if signature not in self._outputs:
            if self.recordings and GraphRecorder.is_memory_low():
                self.release()
            result = function(*arguments)
            outputs, output_spec = tree_flatten(result)
            self._outputs[signature] = describe_tensors(outputs), output_spec
            return result

        def run_flattened(tensors: list[Tensor]) -> list[Tensor]:
            tensor_iterator = iter(tensors)
            replaced = [
                next(tensor_iterator) if isinstance(leaf, Tensor) else leaf for leaf in leaves
            ]
            return tree_flatten(function(*tree_unflatten(replaced, input_spec)))[0]

        outputs, output_spec = self._outputs[signature]
        if signature not in self.recordings:
            buffers = list_buffers(inputs, outputs, parameters)
            try:
                with (
                    alias_parameters(modules, parameters) as aliases,
                    torch.compiler.set_stance("eager_on_recompile"),
                ):
                    self.recordings[signature] = Recording(
                        run_flattened,
                        inputs,
                        outputs,
                        aliases,
                        *self._reserve_memory(buffers, device),
                    )
            except RuntimeError as error:
                # Without the other shapes' graphs, there may be enough memory the next time.
                self._is_enabled = bool(self.recordings) and type(error) is torch.OutOfMemoryError
                self.release()
                if not self._is_enabled:
                    print_log(f"CUDA graph capture failed, running eagerly: {error}", "current")
        if signature not in self.recordings:
            return function(*arguments)
        replayed = Replay.apply(self.recordings[signature], *inputs, *parameters)
        return tree_unflatten(replayed, output_spec)

    def release(self) -> None:
        """Free the graphs and their memory. They are recorded again when next needed."""
        self.recordings.clear()
        self._memory = None

    def _reserve_memory(
        self, buffers: Sequence[Sequence[Tensor]], device: torch.device
    ) -> tuple[Arena, GraphRecorder]:
        """Return the arena and the recorder, replacing both if `buffers` do not fit the arena.

        The pool is thus created for the largest shapes so far, and smaller ones reuse its blocks.
        """
        byte_count = sum(map(count_bytes, chain(*buffers)))
        if self._memory is None or self._memory[0].storage.nbytes() < byte_count:
            self.release()
            self._memory = Arena(byte_count, device), GraphRecorder()
        return self._memory


def _build_signature(leaves: Sequence[Any], device: torch.device) -> Hashable:
    leaf_signatures = [
        (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
        for leaf in leaves
    ]
    return (
        *leaf_signatures,
        torch.is_grad_enabled(),
        get_compute_dtype(device),
        torch.backends.cuda.matmul.allow_tf32,
    )
