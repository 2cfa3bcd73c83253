"""The storage backends of `FeatureCache`. An entry is a list of tensors."""

import logging
import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from mmsmile.utils.errors import UserError
from mmsmile.utils.files import write_atomically
from mmsmile.utils.tensor_hash import get_tensor_bytes

logger = logging.getLogger(__name__)

Entry = list[Tensor]
GIGABYTE = 2**30
# Nothing is written to a disk with less free space than this.
MIN_FREE_DISK_BYTES = 2 * GIGABYTE
# A shared directory is freed in batches of its capacity divided by this.
EVICTION_BATCH_COUNT = 64


class Store(ABC):
    """A bounded key-value store. A run never evicts its entries, because it reads all again.

    Args:
        capacity_bytes: The maximum total size of the entries. The attribute of this name decreases
            as entries are stored.
    """

    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes

    @abstractmethod
    def get(self, key: str) -> Entry | None:
        """Look up an entry.

        Args:
            key: The entry's hash.

        Returns:
            The entry, or None on a miss.
        """

    @abstractmethod
    def _write_entry(self, key: str, entry: Entry) -> None: ...

    def put(self, key: str, entry: Entry) -> bool:
        """Store an entry if it fits. A write error logs a warning and disables further writes.

        Args:
            key: The entry's hash.
            entry: The tensors to store.

        Returns:
            Whether the entry was stored.
        """
        byte_count = _count_entry_bytes(entry)
        if byte_count > self.capacity_bytes:
            return False
        try:
            self._write_entry(key, entry)
        except (OSError, UserError) as error:
            logger.warning(
                "Features cannot be saved to the cache and will be recomputed: %s", error
            )
            self.capacity_bytes = 0
            return False
        self.capacity_bytes -= byte_count
        return True


class MemoryStore(Store):
    """A store in the memory of one device.

    Args:
        capacity_bytes: The maximum total size of the entries.
        device: The device that holds the entries.
    """

    def __init__(self, capacity_bytes: float, device: str | torch.device) -> None:
        super().__init__(capacity_bytes)
        self.device = device
        self._entries: dict[str, Entry] = {}

    def get(self, key: str) -> Entry | None:
        """Return the stored tensors without copying them, or None on a miss."""
        return self._entries.get(key)

    def _write_entry(self, key: str, entry: Entry) -> None:
        self._entries[key] = [tensor.to(self.device) for tensor in entry]


class GpuStore(MemoryStore):
    """A store in GPU memory, which stops growing when training needs the memory.

    Args:
        fraction: The capacity, as a fraction of the currently free GPU memory.
    """

    def __init__(self, fraction: float) -> None:
        free_bytes = torch.cuda.mem_get_info()[0]
        super().__init__(fraction * free_bytes, "cuda")
        self._max_allocated_bytes = 0.8 * (free_bytes + torch.cuda.memory_reserved())

    def put(self, key: str, entry: Entry) -> bool:
        """Store the entry, unless peak allocation exceeds 80% of the available GPU memory."""
        if torch.cuda.max_memory_allocated() > self._max_allocated_bytes:
            self.capacity_bytes = 0
        return super().put(key, entry)


class TemporaryFileStore(Store):
    """A store in one anonymous temporary file, which is removed even if the process is killed.

    Args:
        capacity_bytes: The maximum total size of the entries.
        directory: The directory of the file. None uses the system's default.
    """

    def __init__(self, capacity_bytes: float, directory: str | None) -> None:
        super().__init__(capacity_bytes)
        self.directory = directory or tempfile.gettempdir()
        self._file: IO[bytes] | None = None
        self._tensor_locations: dict[str, list[tuple[int, torch.Size, torch.dtype]]] = {}

    def get(self, key: str) -> Entry | None:
        """Return the entry as copy-on-write memory maps, or None on a miss."""
        if key not in self._tensor_locations or self._file is None:
            return None
        entry = []
        for offset, shape, dtype in self._tensor_locations[key]:
            byte_count = shape.numel() * dtype.itemsize
            # With a memory map, stacking the batch makes the only copy.
            mapped = np.memmap(self._file, np.uint8, "c", offset, (max(byte_count, 1),))
            entry.append(torch.from_numpy(mapped[:byte_count]).view(dtype).view(shape))
        return entry

    def _write_entry(self, key: str, entry: Entry) -> None:
        _require_free_disk_space(Path(self.directory))
        self._file = self._file or tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        locations = []
        for tensor in entry:
            locations.append((self._file.seek(0, os.SEEK_END), tensor.shape, tensor.dtype))
            self._file.write(get_tensor_bytes(tensor))
            # The padding aligns the next tensor, and gives an empty tensor a byte to map.
            self._file.write(bytes(64 - tensor.nbytes % 64))
        self._file.flush()
        self._tensor_locations[key] = locations


class DirectoryStore(Store):
    """A store with one file per entry, shared between runs. A file's mtime is its last use.

    When it is full, the least recently used entries are evicted, except those that any run has used
    since this one started: a run cycles through its entries, so plain LRU would never hit.

    Args:
        capacity_bytes: The maximum total size of all runs' entries.
        directory: The shared directory.
    """

    def __init__(self, capacity_bytes: float, directory: str) -> None:
        super().__init__(capacity_bytes)
        self.directory = Path(directory)
        self._start_time_ns = time.time_ns()
        self._used_paths: set[Path] = set()
        # How many bytes may be written before the directory is measured again.
        self._write_budget_bytes = 0.0

    def get(self, key: str) -> Entry | None:
        """Read the entry and update its mtime. A missing or corrupt file is a miss."""
        path = self.directory / f"{key}.features"
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError):
            return None
        self._mark_used(path)
        return [tensors[name] for name in sorted(tensors)]

    def put(self, key: str, entry: Entry) -> bool:
        """Store the entry, evicting entries of earlier runs if necessary."""
        byte_count = _count_entry_bytes(entry)
        if self._write_budget_bytes < byte_count <= self.capacity_bytes:
            self._write_budget_bytes = self._evict_entries(byte_count)
        if byte_count > self._write_budget_bytes:
            return False
        total_capacity_bytes = self.capacity_bytes
        is_stored = super().put(key, entry)
        if is_stored:
            # Other runs also add and evict entries, so keep the whole directory's capacity.
            self.capacity_bytes = total_capacity_bytes
        return is_stored

    def _write_entry(self, key: str, entry: Entry) -> None:
        _require_free_disk_space(self.directory)
        path = self.directory / f"{key}.features"
        content = save({f"{index:03}": tensor.contiguous() for index, tensor in enumerate(entry)})
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        self._write_budget_bytes -= len(content)
        self._mark_used(path)

    def _mark_used(self, path: Path) -> None:
        self._used_paths.add(path)
        # The directory may be read-only. The file system's clock is coarser than `time_ns`.
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)

    def _evict_entries(self, byte_count: int) -> float:
        """Free `byte_count` bytes, and return how many may be written before the next call."""
        stats = {}
        for path in self.directory.glob("*.features"):
            with suppress(OSError):
                stats[path] = path.stat()
        free_bytes = self.capacity_bytes - sum(stat.st_size for stat in stats.values())
        if stats:
            free_bytes = min(
                free_bytes, shutil.disk_usage(self.directory).free - MIN_FREE_DISK_BYTES
            )
        # Measuring the directory for each entry would take quadratic time.
        batch_bytes = max(byte_count, self.capacity_bytes / EVICTION_BATCH_COUNT)
        for path, stat in sorted(stats.items(), key=lambda item: item[1].st_mtime_ns):
            if free_bytes >= batch_bytes or stat.st_mtime_ns >= self._start_time_ns:
                break
            if path not in self._used_paths:
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                    free_bytes += stat.st_size
        if free_bytes < byte_count:
            # No further entry can become evictable during this run.
            self.capacity_bytes = 0
        return min(free_bytes, batch_bytes)


def _count_entry_bytes(entry: Entry) -> int:
    return sum(tensor.nbytes for tensor in entry)


def _require_free_disk_space(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(directory).free < MIN_FREE_DISK_BYTES:
        raise OSError(
            f"the disk of {directory} has less than {MIN_FREE_DISK_BYTES // GIGABYTE} GiB free"
        )
