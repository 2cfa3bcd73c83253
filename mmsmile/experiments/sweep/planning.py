"""Expansion of a sweep's runs into a deduplicated graph of jobs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsmile.config.loading import find_config, load_config
from mmsmile.config.resolve import list_earlier_stages, resolve_config
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.stages.dependencies import require_initial_weights
from mmsmile.engine.stages.validation import StageValidator
from mmsmile.experiments.jobs import Job
from mmsmile.experiments.sweep.run_hash import RunHasher
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE


class JobPlan:
    """The jobs of a sweep, with one job per distinct stage.

    Args:
        root: The directory of `runs` and `features`, which all sweeps under it share.
        processes: Training processes per job.

    Attributes:
        jobs: The jobs by run directory name, each after its parents.
    """

    def __init__(self, root: Path, processes: int) -> None:
        self.root = root.resolve()
        self.processes = processes
        self.jobs: dict[str, Job] = {}
        self._hasher = RunHasher()
        self._jobs_by_request: dict[str, Job] = {}
        self._configs_by_directory: dict[Path, Config] = {}

    def add_job(
        self,
        config: str,
        options: Mapping[str, Any],
        earlier_options: Mapping[str, Any],
        is_earlier: bool = False,
    ) -> Job:
        """Add a job and its earlier stages, unless they are already planned.

        Args:
            config: A config file, or the name of a built-in config.
            options: Config overrides for this stage.
            earlier_options: Config overrides for its earlier stages.
            is_earlier: Whether this job is itself an earlier stage.

        Returns:
            The new job, or the existing one with the same run hash.
        """
        request = repr((config, options, earlier_options, is_earlier))
        if request not in self._jobs_by_request:
            config_path = str(find_config(config).resolve())
            job = self._build_job(config_path, options, earlier_options, is_earlier)
            self._jobs_by_request[request] = self.jobs.setdefault(job.directory.name, job)
        return self._jobs_by_request[request]

    def validate_jobs(self, jobs: Iterable[Job]) -> None:
        """Check that jobs can start, before any of them does.

        Args:
            jobs: Jobs of this plan, in training order.

        Raises:
            UserError: If a job has invalid settings, data or initial weights.
        """
        validator = StageValidator(self._hasher.inputs)
        for job in jobs:
            cfg = resolve_config(self._configs_by_directory[job.directory])
            validator.add_stage(cfg, job.directory / FINAL_CHECKPOINT_FILE)
        self._hasher.inputs.release_annotations()
        validator.validate_models()

    def _build_job(
        self,
        config: str,
        options: Mapping[str, Any],
        earlier_options: Mapping[str, Any],
        is_earlier: bool,
    ) -> Job:
        cfg = load_config(config, options)
        require_initial_weights(cfg)
        options = dict(options)
        parents = []
        for key, stage_config, shared_options in list_earlier_stages(cfg):
            stage_options = {**shared_options, **earlier_options}
            parent = self.add_job(stage_config, stage_options, earlier_options, is_earlier=True)
            parents.append(parent.directory.name)
            cfg[key] = options[key] = str(parent.directory / FINAL_CHECKPOINT_FILE)
        # ResNet features take tens of gigabytes per seed, so those caches are not shared.
        if cfg.model.type == "FrozenEncoderRCNN" and cfg.get("feature_cache"):
            cache_directory = cfg.feature_cache.get("folder") or self.root / "features"
            options["feature_cache.folder"] = str(cache_directory)
        run_hash = self._hasher.compute_hash(cfg, parents, is_earlier, self.processes)
        directory = self.root / "runs" / f"{parse_task(cfg.task).run_name}_{run_hash}"
        cfg.work_dir = options["work_dir"] = str(directory)
        self._configs_by_directory[directory] = cfg
        return Job(
            str(directory), run_hash, config, options, tuple(parents), is_earlier, self.processes
        )
