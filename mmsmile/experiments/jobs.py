"""Sweep jobs: the training and test of one stage, and the state of its run directory."""

import fcntl
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from mmsmile.utils.filenames import (
    FINAL_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    RESULTS_FILE,
    list_checkpoints,
)
from mmsmile.utils.files import read_json, write_json

# Paths relative to a job's run directory.
JOB_SPEC_FILE = "job.json"
JOB_DONE_FILE = "done"
JOB_LOG_FILE = "job.log"
JOB_RESULTS_FILE = f"test/{RESULTS_FILE}"


@dataclass(frozen=True)
class Job:
    """One stage to train and test. The fields are stored in `job.json`.

    Attributes:
        folder: The run directory. Its name ends in `key`, so runs with different settings, data
            or code never share files.
        key: The run hash.
        config: Path of the config file.
        options: Config overrides.
        parents: Names of the sibling run directories whose checkpoints initialize this job.
        is_earlier: Whether the job was planned as an earlier stage of another job.
        processes: Number of training processes.
    """

    folder: str
    key: str
    config: str
    options: dict[str, Any]
    parents: tuple[str, ...]
    is_earlier: bool
    processes: int

    @property
    def directory(self) -> Path:
        """The run directory."""
        return Path(self.folder)

    def is_done(self) -> bool:
        """Return whether the run is done and, for an earlier stage, still has its checkpoint."""
        if not is_done(self.directory):
            return False
        return not self.is_earlier or (self.directory / FINAL_CHECKPOINT_FILE).is_file()


def is_done(directory: Path) -> bool:
    """Check whether a run directory contains valid results.

    Args:
        directory: A job's run directory.

    Returns:
        Whether the job succeeded, and started from the current checkpoints of its parents.
    """
    names = (JOB_DONE_FILE, JOB_RESULTS_FILE, JOB_SPEC_FILE)
    return all((directory / name).is_file() for name in names) and _is_up_to_date(directory)


def execute_job(job: Job, environment: Mapping[str, str] | None = None) -> bool:
    """Start or resume a job in a subprocess, and wait for it to exit.

    Args:
        job: The job. Nothing is started if it is already done.
        environment: The subprocess's environment. Defaults to that of this process.

    Returns:
        Whether the job is done.
    """
    directory = job.directory
    directory.mkdir(parents=True, exist_ok=True)
    with directory.with_name(f".{directory.name}.lock").open("w") as lock:
        # The child inherits the lock, so this also waits for a worker that outlived its sweep.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if job.is_done():
            return True
        _prepare_run_directory(job)
        with (directory / JOB_LOG_FILE).open("w") as log:
            exit_status = subprocess.call(
                _build_worker_command(job),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[lock.fileno()],
            )
            if exit_status < 0:
                signal_name = signal.Signals(-exit_status).name
                print(f"error: The worker was killed by {signal_name}.", file=log)
        if exit_status:
            return False
        (directory / JOB_DONE_FILE).touch()
        for path in (directory / LAST_CHECKPOINT_FILE, *list_checkpoints(directory)):
            if not path.name.startswith("best_"):
                path.unlink(missing_ok=True)
    return True


def _prepare_run_directory(job: Job) -> None:
    """Archive a run that cannot be resumed, and write `job.json`."""
    directory = job.directory
    done_path = directory / JOB_DONE_FILE
    spec_path = directory / JOB_SPEC_FILE
    is_checkpoint_deleted = done_path.exists() and not (directory / FINAL_CHECKPOINT_FILE).exists()
    if spec_path.exists() and (is_checkpoint_deleted or not _is_up_to_date(directory)):
        _archive_run(directory)
    done_path.unlink(missing_ok=True)
    digests = {name: _read_checkpoint_digest(directory.with_name(name)) for name in job.parents}
    write_json(spec_path, {"job": asdict(job), "started_from": digests}, indent=2)


def _build_worker_command(job: Job) -> list[str]:
    command = [sys.executable]
    if job.processes > 1:
        command += ["-m", "mmsmile.engine.launch", "--standalone"]
        command.append(f"--nproc-per-node={job.processes}")
    return [*command, "-m", "mmsmile.experiments.sweep.worker", str(job.directory / JOB_SPEC_FILE)]


def _archive_run(directory: Path) -> None:
    """Rename a run that must be retrained, and leave `directory` empty."""
    candidates = (directory.with_name(f"{directory.name}.superseded{index}") for index in count(1))
    archive = directory.rename(next(path for path in candidates if not path.exists()))
    directory.mkdir()
    print(f"Retraining {directory.name}. Its previous files are in {archive}", flush=True)


def _is_up_to_date(directory: Path) -> bool:
    """Return whether a run's parents still have the checkpoints that it started from."""
    parent_digests = read_json(directory / JOB_SPEC_FILE)["started_from"]
    return all(
        _read_checkpoint_digest(directory.with_name(name)) == digest
        for name, digest in parent_digests.items()
    )


def _read_checkpoint_digest(directory: Path) -> str | None:
    if not is_done(directory):
        return None
    return read_json(directory / JOB_RESULTS_FILE)["checkpoint_sha256"]
