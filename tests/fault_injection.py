"""Makes a command fail at each of its file system operations in turn.

    assert_atomic(run_command, directory)

Python's audit hooks intercept the operations of every library: opening a file for writing,
renaming, linking, removing, and creating a directory.
"""

import errno
import os
import random
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from mmsmile.utils.errors import UserError

WRITE_EVENTS = {"open", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}
_active_faults = []


@dataclass
class Fault:
    """Raises `error` at operation number `index` under `directory`, counting from 0.

    With `persistent`, every later operation fails too. That leaves the state of a killed process.
    """

    directory: Path
    index: float = float("inf")
    error: BaseException | None = None
    persistent: bool = False
    operation_count: int = 0


def _intercept_operation(event, arguments):
    if not _active_faults or event not in WRITE_EVENTS:
        return
    fault = _active_faults[-1]
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    # `shutil.rmtree` gives names relative to a directory's descriptor.
    is_relative = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
    if not is_relative and (
        isinstance(arguments[0], int)
        or not Path(os.path.abspath(os.fsdecode(arguments[0]))).is_relative_to(fault.directory)
    ):
        return
    index = fault.operation_count
    fault.operation_count += 1
    if index == fault.index or (fault.persistent and index > fault.index):
        raise fault.error


sys.addaudithook(_intercept_operation)


@contextmanager
def inject_fault(fault):
    _active_faults.append(fault)
    try:
        yield fault
    finally:
        _active_faults.pop()


def snapshot_directory(directory):
    """Map each file's relative path to its bytes, including hidden files."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def snapshot_published_files(directory):
    """Return `snapshot_directory` without staging directories and partially written files."""
    return {
        name: content
        for name, content in snapshot_directory(directory).items()
        if ".staging/" not in name and not name.endswith(".part")
    }


def restore_directory(directory, backup_directory):
    shutil.rmtree(directory)
    shutil.copytree(backup_directory, directory, symlinks=True)


def assert_atomic(run, directory, sample_count=None, is_complete=None, seed=0):
    """Assert that a fault at any point of `run()` leaves all the old files or all the new ones.

    Faults alternate between a full disk and Ctrl-C.

    Args:
        run: Writes under `directory`, which contains an earlier run's different outputs.
        directory: The directory in which faults are injected.
        sample_count: For a slow command, the number of points to sample. By default, all are tried.
        is_complete: For a command whose bytes vary between runs, whether a snapshot is its
            complete output. By default, the snapshot must equal that of a run without a fault.
        seed: The seed for sampling the points.
    """
    errors = cycle([OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
    with tempfile.TemporaryDirectory() as temporary_directory:
        backup_directory = Path(temporary_directory, "backup")
        shutil.copytree(directory, backup_directory, symlinks=True)
        old_files = snapshot_published_files(directory)
        with inject_fault(Fault(directory)) as counter:
            run()
        new_files = snapshot_published_files(directory)
        assert new_files != old_files
        indices = range(counter.operation_count)
        if sample_count:
            indices = random.Random(seed).sample(indices, sample_count)
        rollback_count = 0
        for index in indices:
            restore_directory(directory, backup_directory)
            fault = Fault(directory, index, next(errors))
            with suppress(UserError, OSError, KeyboardInterrupt), inject_fault(fault):
                run()
            files = snapshot_published_files(directory)
            if files == old_files:
                rollback_count += 1
            elif is_complete:
                assert is_complete(files), fault
            else:
                assert files == new_files, fault
        assert rollback_count
