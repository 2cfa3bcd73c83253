"""Recording of CUDA graphs into one shared memory pool."""

import os
import warnings
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch

from mmsmile.utils.garbage_collection import disable_gc

DISABLE_GRAPHS_VARIABLE = "MMSMILE_DISABLE_CUDA_GRAPHS"
STREAM_POOL_SIZE = 32
_RECORDERS_BY_STREAM: WeakValueDictionary[int, "GraphRecorder"] = WeakValueDictionary()


class GraphRecorder:
    """The CUDA-specific operations of `GraphCache`. The pool lives as long as any of its graphs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace for each stream, here in this pool, and frees it with a graph.
        # So no two recorders may share one of the streams through which torch cycles.
        for _ in range(STREAM_POOL_SIZE):
            self._stream = torch.cuda.Stream()
            if self._stream.cuda_stream not in _RECORDERS_BY_STREAM:
                _RECORDERS_BY_STREAM[self._stream.cuda_stream] = self
                return
        raise RuntimeError(f"all {STREAM_POOL_SIZE} CUDA streams are in use by other recorders")

    @staticmethod
    def is_supported(device: torch.device) -> bool:
        """Check whether computations on a device should be recorded.

        Args:
            device: The device of the inputs.

        Returns:
            True for the current CUDA device, unless `MMSMILE_DISABLE_CUDA_GRAPHS` disables graphs.
        """
        is_current = device.type == "cuda" and device.index == torch.cuda.current_device()
        return is_current and os.environ.get(DISABLE_GRAPHS_VARIABLE, "0") == "0"

    @staticmethod
    def is_memory_low() -> bool:
        """Return whether an eager step, which needs about as much as the pools, may not fit."""
        torch.cuda.empty_cache()
        pooled_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] < 1.5 * pooled_bytes

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels that `function` launches, without running them.

        Args:
            function: The computation to record.

        Returns:
            A function that replays the kernels.

        Raises:
            RuntimeError: `function` synchronizes with the host.
        """
        graph = torch.cuda.CUDAGraph()
        previous_mode = torch.cuda.get_sync_debug_mode()
        with (
            # Garbage-collecting another graph during a capture would invalidate the capture.
            disable_gc(),
            warnings.catch_warnings(action="ignore"),
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            # torch then raises before CUDA sees a synchronization, so the capture ends cleanly.
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        return graph.replay
