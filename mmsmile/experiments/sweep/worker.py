"""The worker process that trains and tests one job of a sweep."""

import sys
from pathlib import Path

from mmsmile.utils.garbage_collection import accelerate_imports

with accelerate_imports():
    from mmsmile.config.loading import load_config
    from mmsmile.engine.runner.distributed import join_process_group
    from mmsmile.engine.testing import evaluate_checkpoint
    from mmsmile.engine.training import train
    from mmsmile.experiments.jobs import JOB_RESULTS_FILE, Job
    from mmsmile.experiments.sweep.run_hash import RunHasher
    from mmsmile.utils.error_handling import run_with_error_handling
    from mmsmile.utils.errors import UserError
    from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE
    from mmsmile.utils.files import read_json


def run_job(job: Job) -> None:
    """Train a job's stage, resuming if possible, and test its final checkpoint.

    Args:
        job: The job.

    Raises:
        UserError: If the job's inputs no longer match its run hash.
    """
    cfg = load_config(job.config, job.options)
    run_hash = RunHasher().compute_hash(cfg, job.parents, job.is_earlier, job.processes)
    if run_hash != job.key:
        raise UserError(
            "The config, the data or the code has changed since the sweep started: the run hash "
            f"is {run_hash}, expected {job.key}. Restart the sweep."
        )
    checkpoint = job.directory / FINAL_CHECKPOINT_FILE
    test_directory = (job.directory / JOB_RESULTS_FILE).parent
    with join_process_group(cfg):
        if not checkpoint.is_file():
            train(cfg, resume=True)
        evaluate_checkpoint(job.config, checkpoint, job.options, test_directory)


def _run_job_from_spec() -> None:
    spec = read_json(Path(sys.argv[1]))
    run_job(Job(**spec["job"]))


if __name__ == "__main__":
    sys.exit(run_with_error_handling(_run_job_from_spec))
