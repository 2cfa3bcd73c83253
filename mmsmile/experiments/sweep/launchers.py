"""Launchers that execute a sweep's jobs on the local GPUs or CPU cores, or on Slurm."""

import os
from collections.abc import Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

import torch

from mmsmile.experiments.jobs import JOB_LOG_FILE, Job, execute_job
from mmsmile.utils.errors import UserError

# Assumed memory use of one job on the CPU.
JOB_MEMORY_BYTES = 6 * 2**30
DEFAULT_MAX_SLURM_JOBS = 16


class Launcher(Protocol):
    """A job executor, called concurrently from up to `max_jobs` threads.

    Attributes:
        max_jobs: Maximum number of concurrent jobs.
    """

    max_jobs: int

    def __call__(self, job: Job) -> bool:
        """Execute `job`, block until it exits, and return whether it is done."""

    def close(self) -> None:
        """Stop the jobs that are still running."""


class LocalLauncher:
    """Launcher that divides the local GPUs and CPU cores evenly among concurrent jobs.

    Args:
        max_jobs: Maximum number of concurrent jobs. If None, it is derived from the GPU count or,
            without GPUs, from the core count and the memory.
        processes: Training processes per job. Each gets one GPU, if there are any.

    Raises:
        UserError: If there are GPUs, but fewer than `processes`.
    """

    def __init__(self, max_jobs: int | None, processes: int) -> None:
        gpu_groups = _group_gpus(processes)
        core_count = len(os.sched_getaffinity(0))
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        max_cpu_jobs = max(1, min(core_count, memory_bytes // JOB_MEMORY_BYTES) // processes)
        self.max_jobs = max_jobs or len(gpu_groups) or max_cpu_jobs
        thread_count = max(1, core_count // (self.max_jobs * processes))
        self._idle_environments: SimpleQueue[dict[str, str]] = SimpleQueue()
        for slot in range(self.max_jobs):
            environment = {"OMP_NUM_THREADS": str(thread_count), **os.environ}
            if gpu_groups:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_groups[slot % len(gpu_groups)])
            self._idle_environments.put(environment)

    def __call__(self, job: Job) -> bool:
        """Execute `job` on an idle slot, and return whether it is done."""
        environment = self._idle_environments.get()
        try:
            return execute_job(job, environment)
        finally:
            self._idle_environments.put(environment)

    def close(self) -> None:
        """Do nothing: the workers share this process group, so they receive Ctrl-C directly."""


class SlurmLauncher:
    """Launcher that submits each job to Slurm through submitit.

    Args:
        max_jobs: Maximum number of concurrent jobs. If None, `DEFAULT_MAX_SLURM_JOBS`.
        processes: Training processes, and GPUs, per job.
        parameters: Keyword arguments of submitit's `AutoExecutor.update_parameters`.
        log_directory: Directory for submitit's files.

    Raises:
        UserError: If submitit or Slurm is unavailable, or a parameter is invalid.
    """

    def __init__(
        self,
        max_jobs: int | None,
        processes: int,
        parameters: Mapping[str, Any],
        log_directory: Path,
    ) -> None:
        try:
            import submitit
        except ImportError as error:
            raise UserError("--slurm requires submitit: pip install submitit") from error
        self.max_jobs = max_jobs or DEFAULT_MAX_SLURM_JOBS
        self._submissions: list[Any] = []
        defaults = {"gpus_per_node": processes, "cpus_per_task": 4 * processes, "timeout_min": 1440}
        try:
            self._executor = submitit.AutoExecutor(log_directory, cluster="slurm")
            self._executor.update_parameters(name="mmsmile", **(defaults | dict(parameters)))
        except (RuntimeError, NameError, AssertionError) as error:
            raise UserError(f"Cannot use Slurm: {error}") from error

    def __call__(self, job: Job) -> bool:
        """Submit `job`, wait for its result, and return whether it is done."""
        try:
            submission = self._executor.submit(execute_job, job)
            self._submissions.append(submission)
            return submission.result()
        except RuntimeError as error:  # The base class of all submitit errors.
            job.directory.mkdir(parents=True, exist_ok=True)
            with (job.directory / JOB_LOG_FILE).open("a") as log:
                print(f"error: Slurm: {error}", file=log)
            return False

    def close(self) -> None:
        """Cancel the unfinished Slurm jobs."""
        for submission in self._submissions:
            if not submission.done():
                submission.cancel(check=False)


def _group_gpus(processes: int) -> list[list[str]]:
    """Split the visible GPU IDs into complete groups of `processes`."""
    gpu_count = torch.cuda.device_count()
    if 0 < gpu_count < processes:
        raise UserError(
            f"--processes={processes} requires as many GPUs, but there are {gpu_count}."
        )
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        gpu_ids = visible_devices.split(",")[:gpu_count]
    else:
        gpu_ids = [str(index) for index in range(gpu_count)]
    starts = range(0, gpu_count - processes + 1, processes)
    return [gpu_ids[start : start + processes] for start in starts]
