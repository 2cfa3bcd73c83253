"""Training of one stage, or of all the stages of a method."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import Hook

from mmsmile.config.hashing import digest_settings
from mmsmile.config.loading import apply_options
from mmsmile.config.options import prefix_earlier_options
from mmsmile.config.resolve import get_method_name, resolve_config
from mmsmile.config.stage_inputs import StageInputs
from mmsmile.config.standard_settings import require_supported_settings
from mmsmile.config.validation_loop import require_valid_selection
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.hooks.image_check_hook import ImageCheckHook
from mmsmile.engine.hooks.validation_hooks import ResumeValidationHook, ValidationCurveHook
from mmsmile.engine.hooks.work_dir_hook import WorkDirHook
from mmsmile.engine.intensity_scale import choose_intensity_scale
from mmsmile.engine.optimizers.amp_wrapper import configure_mixed_precision
from mmsmile.engine.runner.distributed import join_process_group
from mmsmile.engine.runner.resume import can_resume
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.engine.stages.dependencies import (
    find_earlier_weights,
    load_earlier_stages,
    require_initial_weights,
)
from mmsmile.engine.stages.directories import StageDirectories
from mmsmile.engine.stages.validation import StageValidator
from mmsmile.engine.work_dirs.replacement import has_pending_run, open_run_directory
from mmsmile.engine.work_dirs.run_files import contains_run, lock_work_dir
from mmsmile.utils.devices import choose_device
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE

logger = logging.getLogger(__name__)


def train(
    source_cfg: Config, resume: bool = False, overwrite: bool = False, hooks: Sequence[Hook] = ()
) -> Path:
    """Train one stage. Its earlier stages must have finished.

    Args:
        source_cfg: The unresolved config, as `load_config` returns it.
        resume: Whether to continue the run in the work directory, if there is one.
        overwrite: Whether to replace that run, once the new one has finished.
        hooks: Additional hooks, which are not written to the saved config.

    Returns:
        The path of the final checkpoint.
    """
    cfg = resolve_config(source_cfg)
    cfg.resume = (resume or cfg.get("resume", False)) and not overwrite
    inputs = StageInputs()
    if not can_resume(cfg):
        cfg.update(find_earlier_weights(source_cfg, inputs))
    return _train_stage(source_cfg, cfg, inputs, overwrite, hooks)


def _train_stage(
    source_cfg: Config,
    cfg: Config,
    inputs: StageInputs,
    overwrite: bool,
    hooks: Sequence[Hook] = (),
) -> Path:
    """Train `cfg`, which is `source_cfg` resolved, with the paths of its initial weights set."""
    require_supported_settings(cfg)
    require_valid_selection(cfg)
    work_dir = Path(cfg.work_dir)
    checkpoint_path = work_dir / FINAL_CHECKPOINT_FILE
    extra_meta = {"method": _get_method_label(cfg), "settings": digest_settings(cfg)}
    with join_process_group(cfg), lock_work_dir(work_dir):
        identity = inputs.get_identity(cfg)
        with open_run_directory(cfg, identity, overwrite) as run_directory:
            run_cfg = copy.deepcopy(cfg)
            run_cfg.work_dir = str(run_directory)
            run_cfg.intensity_scale = choose_intensity_scale(run_cfg, inputs)
            runner = build_training_runner(run_cfg)
            runner.stage_identity = identity
            data_source = runner.train_dataloader.dataset.source
            extra_meta["training_pool"] = inputs.digest_pool(runner.task, data_source)
            runner.extra_meta = extra_meta
            inputs.release_annotations()
            # A classifier's dataset has read all its images already. `fit` passes its own check.
            has_image_check = any(isinstance(hook, ImageCheckHook) for hook in hooks)
            if isinstance(runner.task, Task) and not has_image_check:
                runner.register_hook(ImageCheckHook())
            work_dir_hook = WorkDirHook(source_cfg)
            for hook in (work_dir_hook, ValidationCurveHook(), ResumeValidationHook(), *hooks):
                runner.register_hook(hook)
            runner.train()
            work_dir_hook.save_final_checkpoint(runner)
        runner.logger.info(f"The final weights are in {checkpoint_path}")
        barrier()
    return checkpoint_path


def _get_method_label(cfg: Config) -> str:
    """Return the method's name without its shot count, such as `pdc_smile/vit_b_voc`."""
    task = parse_task(cfg.task)
    name = get_method_name(task, cfg.filename) if cfg.filename else task.name
    return re.sub(r"_\d+shot$", "", name or "")


def build_training_runner(cfg: Config) -> FewShotRunner:
    """Build a runner with the requested precision and, by default, persistent loader workers.

    Args:
        cfg: The resolved config. Its optimizer wrapper and data loaders are modified in place.

    Returns:
        The runner, without the hooks that `train` adds.
    """
    device = choose_device(cfg.get("device"))
    cfg.optim_wrapper = configure_mixed_precision(cfg.optim_wrapper, cfg.get("amp", False), device)
    for loader_cfg in (cfg.train_dataloader, cfg.get("val_dataloader")):
        if loader_cfg:
            loader_cfg.setdefault("persistent_workers", loader_cfg.get("num_workers", 0) > 0)
    return FewShotRunner.from_cfg(cfg)


def train_all_stages(
    source_cfg: Config,
    earlier_options: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Path:
    """Train a stage after the stages that it depends on. All are validated before any is trained.

    A run with a stage's settings, training data and initial weights is reused if it has finished,
    and resumed otherwise. Any other run is left unchanged.

    Args:
        source_cfg: The last stage's unresolved config.
        earlier_options: Overrides for the earlier stages only.
        resume: Whether to continue the last stage even if it has finished, for a longer schedule.
        overwrite: Whether to train the last stage again.

    Returns:
        The path of the last stage's final checkpoint.
    """
    source_cfg = copy.deepcopy(source_cfg)
    apply_options(source_cfg, prefix_earlier_options(earlier_options or {}))
    require_initial_weights(source_cfg)
    inputs = StageInputs()
    with join_process_group(source_cfg):
        validator = StageValidator(inputs)
        _visit_stages(source_cfg, inputs, validator, resume, overwrite)
        validator.validate_models()
        # No rank trains until every rank has validated the files that it sees.
        barrier()
        return _visit_stages(source_cfg, inputs, None, resume, overwrite)


def _visit_stages(
    source_cfg: Config,
    inputs: StageInputs,
    validator: StageValidator | None,
    resume: bool = False,
    overwrite: bool = False,
) -> Path:
    """Add each unfinished stage to `validator`, or train it if that is None.

    Returns:
        The path of the last stage's final checkpoint.
    """
    weight_paths: dict[str, str] = {}
    for key, earlier_cfg in load_earlier_stages(source_cfg, weight_paths):
        weight_paths[key] = str(_visit_stages(earlier_cfg, inputs, validator))
    cfg = resolve_config(source_cfg)
    cfg.update(weight_paths)
    directories = StageDirectories(cfg, bool(source_cfg.get("work_dir")), inputs)
    matching_runs = directories.find_runs()
    if resume and has_pending_run(directories.default):
        matching_runs = [directories.default]
    if resume and not matching_runs:
        matching_runs = directories.find_runs(["data", "weights"])
    if matching_runs:
        work_dir = matching_runs[0]
    elif overwrite:
        work_dir = directories.default
    else:
        work_dir = directories.choose_new_directory()
    checkpoint_path = work_dir / FINAL_CHECKPOINT_FILE
    if matching_runs and checkpoint_path.is_file() and not (resume or overwrite):
        if validator is None and is_main_process():
            logger.warning("Skipping a finished stage: %s", checkpoint_path)
        return checkpoint_path
    if not (matching_runs or overwrite) and contains_run(work_dir):
        raise UserError(
            f"{work_dir} already contains a run with other settings, training data or initial "
            "weights. Replace it with --overwrite, or choose another directory with --work-dir."
        )
    cfg.update(work_dir=str(work_dir), resume=bool(matching_runs) and not overwrite)
    if validator:
        validator.add_stage(cfg, checkpoint_path)
        return checkpoint_path
    if work_dir != directories.default:
        if is_main_process():
            logger.warning(
                "%s contains another experiment. Using %s", directories.default, work_dir
            )
        source_cfg = copy.deepcopy(source_cfg)
        source_cfg.work_dir = str(work_dir)
    return _train_stage(source_cfg, cfg, inputs, overwrite)
