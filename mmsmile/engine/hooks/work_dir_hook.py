"""Saves a run's config, shots and final checkpoint in its work directory."""

import copy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmsmile.config.resolve import get_method_name
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.work_dirs.model_files import find_derived_files
from mmsmile.engine.work_dirs.run_files import stage_run_files
from mmsmile.utils.filenames import CONFIG_FILE, FINAL_CHECKPOINT_FILE, SHOTS_FILE


class WorkDirHook(Hook):
    """Writes to the work directory only after the data, the model and its weights have loaded.

    Args:
        source_cfg: The unresolved config, which can be run again with other task options.
    """

    def __init__(self, source_cfg: Config) -> None:
        self._source_cfg = copy.deepcopy(source_cfg)
        self._resumed_step = 0

    @master_only
    def before_train(self, runner: Any) -> None:
        """Save the config and the shots."""
        work_dir = Path(runner.work_dir)
        task = runner.task
        shots = getattr(runner.train_dataloader.dataset, "shots", None)
        self._resumed_step = runner.iter
        # Temporary files of a process that was killed during a write.
        for path in work_dir.glob(".*.[0-9]*.part"):
            path.unlink()
        if not self._source_cfg.get("work_dir"):
            # The saved config then resolves to this work directory.
            self._source_cfg.task.name = get_method_name(task, self._source_cfg.filename)
        with stage_run_files(work_dir, runner.cfg) as stage:
            (stage.path / CONFIG_FILE).write_text(self._source_cfg.pretty_text, encoding="utf-8")
            if shots is not None:
                provenance = {"source": shots.source, "shots": task.shots, "seed": task.seed}
                write_coco(stage.path / SHOTS_FILE, shots, provenance)

    @master_only
    def save_final_checkpoint(self, runner: Any) -> None:
        """Save the final checkpoint, and delete the results and exports of one that it replaces.

        A finished run that was resumed without taking a step is left unchanged.

        Args:
            runner: The runner, after training.
        """
        checkpoint_path = Path(runner.work_dir, FINAL_CHECKPOINT_FILE)
        stale_paths = []
        if checkpoint_path.exists():
            final_step = read_checkpoint(checkpoint_path, runner.task.kind)["meta"]["iter"]
            if final_step == self._resumed_step == runner.iter:
                return
            stale_paths = find_derived_files([checkpoint_path])
        runner.save_checkpoint(runner.work_dir, FINAL_CHECKPOINT_FILE, save_optimizer=False)
        for stale_path in stale_paths:
            stale_path.unlink(missing_ok=True)
