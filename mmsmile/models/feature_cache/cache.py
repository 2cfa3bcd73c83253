"""A cache that computes a frozen module's output once for each input."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from mmsmile.models.feature_cache.fingerprints import ModuleFingerprinter
from mmsmile.models.feature_cache.stores import (
    GIGABYTE,
    DirectoryStore,
    Entry,
    GpuStore,
    MemoryStore,
    Store,
    TemporaryFileStore,
)
from mmsmile.utils.precision import get_compute_dtype
from mmsmile.utils.tensor_hash import digest_tensors


class FeatureCache:
    """A cache of module outputs in memory, then on disk. Entries beyond both are recomputed.

    The key is a hash of the input's bytes, the precision, and the module's weights, settings and
    source code. It does not depend on file names, so an entry cannot be stale.

    Args:
        memory_gb: The capacity in host memory, in GiB.
        disk_gb: The capacity on disk, in GiB.
        folder: A directory that stores every entry, for other runs to reuse. By default, entries
            that do not fit in memory go to a temporary file in `spill_directory`.
        gpu_share: With `use_gpu` and no `folder`, store entries only in this fraction of the free
            GPU memory. This suits features that a GPU computes faster than it could load them.
        spill_directory: The directory of the temporary file. None uses the system's default.
        use_gpu: Whether the model runs on a GPU.

    Attributes:
        miss_count: The number of entries that have been computed.
        compute_seconds: The total time spent computing them.
    """

    def __init__(
        self,
        memory_gb: float = 1,
        disk_gb: float = 20,
        folder: str | None = None,
        gpu_share: float = 0,
        spill_directory: str | None = None,
        use_gpu: bool = False,
    ) -> None:
        self.miss_count = 0
        self.compute_seconds = 0.0
        self._fingerprint_module = ModuleFingerprinter()
        self.memory: Store = MemoryStore(memory_gb * GIGABYTE, "cpu")
        self.disk: Store = TemporaryFileStore(disk_gb * GIGABYTE, spill_directory)
        if folder is not None:
            self.disk = DirectoryStore(disk_gb * GIGABYTE, folder)
        elif use_gpu and gpu_share:
            self.memory = GpuStore(gpu_share)
            self.disk.capacity_bytes = 0

    def fetch_entries(
        self,
        module: nn.Module,
        input_keys: Sequence[str],
        compute: Callable[[int], Entry],
        device: torch.device,
    ) -> list[Entry]:
        """Return the cached entry of each input, computing those that are not cached.

        Args:
            module: The frozen module that `compute` runs.
            input_keys: For each input, a string that identifies everything that `compute` reads
                apart from `module`.
            compute: Computes the entry for an index into `input_keys`.
            device: The device on which `module` runs.

        Returns:
            One entry for each of `input_keys`, on `device`.
        """
        module_key = f"{self._fingerprint_module(module)} {device.type} {get_compute_dtype(device)}"
        entries = []
        for index, input_key in enumerate(input_keys):
            key = digest_tensors(f"{module_key} {input_key}")
            entry = self._fetch_entry(key, partial(compute, index))
            entries.append([tensor.to(device) for tensor in entry])
        return entries

    def close(self) -> None:
        """Release the memory and the temporary file."""
        self.memory = self.disk = MemoryStore(0, "cpu")

    def _fetch_entry(self, key: str, compute: Callable[[], Entry]) -> Entry:
        entry = self.memory.get(key) or self.disk.get(key)
        if entry is None:
            start_time = time.monotonic()
            with torch.no_grad():
                entry = compute()
            self.miss_count += 1
            self.compute_seconds += time.monotonic() - start_time
            if isinstance(self.disk, DirectoryStore) or not self.memory.put(key, entry):
                self.disk.put(key, entry)
        return entry
