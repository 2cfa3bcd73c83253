"""Scheduling of a sweep's pending jobs in dependency order."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import count
from os.path import relpath
from pathlib import Path
from typing import Any

from mmsmile.experiments.jobs import JOB_LOG_FILE, JOB_RESULTS_FILE, Job, is_done
from mmsmile.experiments.runs import MANIFEST_FILE, MANIFEST_VERSION, read_manifest
from mmsmile.experiments.sweep.launchers import Launcher
from mmsmile.experiments.sweep.planning import JobPlan
from mmsmile.experiments.sweep.sweep_file import read_sweep
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_json, write_json

# Number of final log lines that are searched for a failed job's error message.
LOG_TAIL_LINES = 200


class Sweep:
    """The jobs of one sweep file.

    Args:
        file: The sweep file.
        root: The output directory, which several sweeps may share.
        options: Config overrides for every run. They take precedence over the file's.
        earlier_options: The same, for the earlier stages.
        processes: Training processes per job.

    Attributes:
        directory: The directory of the sweep's manifest.
        jobs: The jobs by run directory name, each after its parents.
        entries: The manifest entries, with absolute paths.

    Raises:
        UserError: If the file is invalid, or two different runs have the same row and run name.
    """

    def __init__(
        self,
        file: Path,
        root: Path,
        options: dict[str, Any],
        earlier_options: dict[str, Any],
        processes: int = 1,
    ) -> None:
        self.directory = root / file.stem
        self.entries: list[dict[str, Any]] = []
        self._plan = JobPlan(root, processes)
        self._titles: dict[Path, str] = {}
        jobs_by_name: dict[tuple[str, str], Job] = {}
        for run in read_sweep(file):
            job = self._plan.add_job(
                run.config, run.options | options, run.earlier_options | earlier_options
            )
            run_name = job.directory.name.removesuffix(f"_{job.key}")
            if jobs_by_name.setdefault((run.row, run_name), job) is not job:
                raise UserError(
                    f"{file} has two runs of {run.row!r} for {run_name}, with different settings. "
                    "Give their rows distinct names."
                )
            self._titles.setdefault(job.directory, f"{run.row}: {run_name}")
            self.entries.append({"row": run.row, "baseline": run.baseline, "folder": job.folder})
        self.jobs = self._plan.jobs
        self.entries += [{"folder": job.folder} for job in self.jobs.values() if job.is_earlier]

    def get_title(self, job: Job) -> str:
        """Get a job's name for progress messages.

        Args:
            job: A job of this sweep.

        Returns:
            Its row and run name or, for an earlier stage, its directory name.
        """
        return self._titles.get(job.directory) or f"earlier stage: {job.directory.name}"

    def find_pending_jobs(self) -> dict[str, Job]:
        """Find the jobs that must be executed.

        Returns:
            By name, in training order: the unfinished jobs, their parents that lack a checkpoint,
            and all descendants of these.
        """
        names = {name for name, job in self.jobs.items() if not is_done(job.directory)}
        while True:
            parents = {parent for name in names for parent in self.jobs[name].parents}
            unfinished_parents = {name for name in parents if not self.jobs[name].is_done()}
            children = {name for name, job in self.jobs.items() if names.intersection(job.parents)}
            new_names = (unfinished_parents | children) - names
            if not new_names:
                return {name: job for name, job in self.jobs.items() if name in names}
            names |= new_names

    def run_jobs(self, launcher: Launcher) -> None:
        """Validate the pending jobs, write the manifest, and execute them.

        A failed job blocks only its descendants.

        Args:
            launcher: Executes the jobs.

        Raises:
            UserError: If a job is invalid, before any starts. If a job fails, after all
                independent jobs have finished.
        """
        pending = self.find_pending_jobs()
        self._plan.validate_jobs(pending.values())
        directory = self.directory.resolve()
        runs = [entry | {"folder": relpath(entry["folder"], directory)} for entry in self.entries]
        _write_manifest(directory / MANIFEST_FILE, runs)
        done = self.jobs.keys() - pending.keys()
        failed_jobs = []
        job_count = len(self.jobs)
        print(f"{len(done)} of {job_count} runs are done. Up to {launcher.max_jobs} at a time.")
        running: dict[Future[bool], str] = {}
        with ThreadPoolExecutor(launcher.max_jobs) as pool, closing(launcher):
            while True:
                ready = [name for name, job in pending.items() if done.issuperset(job.parents)]
                for name in ready[: launcher.max_jobs - len(running)]:
                    running[pool.submit(launcher, pending.pop(name))] = name
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future)
                    job = self.jobs[name]
                    if future.result():
                        done.add(name)
                        outcome = _format_metrics(job)
                    else:
                        failed_jobs.append(job)
                        outcome = f"FAILED. {_read_error_message(job)}"
                    print(f"[{len(done)}/{job_count}] {self.get_title(job)}: {outcome}", flush=True)
        if failed_jobs:
            raise UserError(
                f"{len(failed_jobs)} runs failed, and {len(pending)} that depend on them did not "
                "run. Repeat the command to retry them. Log of the first failure: "
                f"{failed_jobs[0].directory / JOB_LOG_FILE}"
            )


def _write_manifest(path: Path, runs: list[dict[str, Any]]) -> None:
    """Write the manifest. Archive the previous one if it lists finished runs that `runs` lacks."""
    if path.exists():
        previous_directories = {entry.directory for entry in read_manifest(path).runs}
        dropped_directories = previous_directories - {run["folder"] for run in runs}
        if any(is_done(path.parent / name) for name in dropped_directories):
            _archive_manifest(path)
    write_json(path, {"format_version": MANIFEST_VERSION, "runs": runs}, indent=2)


def _archive_manifest(path: Path) -> None:
    """Copy a manifest to a sibling directory, where its relative paths stay valid."""
    content = read_json(path)
    for index in count(1):
        archive = Path(f"{path.parent}.superseded{index}", MANIFEST_FILE)
        if not archive.exists() or read_json(archive) == content:
            break
    write_json(archive, content, indent=2)
    print(f"The previous manifest is in {archive.parent}", flush=True)


def _format_metrics(job: Job) -> str:
    results = read_json(job.directory / JOB_RESULTS_FILE)
    keys = ("bAP50", "nAP50") if results.get("novel_classes") else ("AP50", "accuracy")
    return ", ".join(f"{key} {results[key]:.1f}" for key in keys if results.get(key) is not None)


def _read_error_message(job: Job) -> str:
    """Return the last "error: " line of a job's log, or else its last line."""
    log = (job.directory / JOB_LOG_FILE).read_text(errors="replace")
    lines = log.splitlines()[-LOG_TAIL_LINES:]
    candidates = [line for line in lines if line.startswith("error: ")] or lines
    return candidates[-1] if candidates else ""
