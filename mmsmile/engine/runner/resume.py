"""Restores a runner's training state, so that a resumed run equals an uninterrupted one."""

import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.config import Config
from mmengine.hooks import EMAHook

from mmsmile.config.hashing import describe_model_changes
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.checkpoint import Checkpoint, read_checkpoint
from mmsmile.engine.hooks.checkpoint_hook import restore_best_state
from mmsmile.engine.runner.checkpoint_state import EMA_STATE_KEY
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.structures.checkpoint_meta import get_pretrained
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.filenames import CONFIG_FILE, LAST_CHECKPOINT_FILE, TRAIN_COMMAND
from mmsmile.utils.outputs.transaction import list_generated_files

if TYPE_CHECKING:
    from mmsmile.engine.runner.runner import FewShotRunner


def can_resume(cfg: Config) -> bool:
    """Check whether a run will resume.

    Args:
        cfg: The resolved config.

    Returns:
        Whether `resume` is set and the work directory has a `last_checkpoint` file.
    """
    return bool(cfg.get("resume")) and Path(cfg.work_dir, LAST_CHECKPOINT_FILE).exists()


def restore_training_state(runner: "FewShotRunner", checkpoint_path: Path) -> None:
    """Restore the weights, the optimizer, the schedule and the provenance of a run.

    Args:
        runner: The training runner, with its optimizer and schedulers built.
        checkpoint_path: The checkpoint to resume from.

    Raises:
        UserError: If the task, the model, the seed or the use of EMA differs from the checkpoint's,
            or the checkpoint has no optimizer state.
    """
    checkpoint = read_checkpoint(checkpoint_path, runner.task.kind)
    meta = checkpoint["meta"]
    _require_resumable(runner, checkpoint, checkpoint_path)
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    load_weights_strictly(runner.detector, checkpoint["state_dict"], checkpoint_path)
    restore_best_state(runner, meta.get("best_checkpoints", {}))
    runner.train_loop._epoch = meta["epoch"]
    runner.train_loop._iter = meta["iter"]
    runner.message_hub.update_info("keep_ckpt_ids", meta["kept_checkpoints"])
    runner.base_model = meta["base_model"]
    runner.curve = meta.get("curve", [])
    runner.pretrained = get_pretrained(meta)
    # A resumed run keeps its initial weights, whatever the current value of `load_from`.
    if meta.get("stage_identity"):
        runner.stage_identity["weights"] = meta["stage_identity"]["weights"]
    runner.training_images.update(meta.get("training_images", ()))
    # Restoring the saved schedule instead would ignore edited milestones.
    _replay_schedule(runner, meta["iter"], meta["epoch"])
    _load_optimizer_state(runner.optim_wrapper, checkpoint["optimizer"])
    runner.logger.info(f"Resumed from {checkpoint_path}, after {meta['iter']} steps.")


def _require_resumable(runner: "FewShotRunner", checkpoint: Checkpoint, path: Path) -> None:
    meta = checkpoint["meta"]
    trained_task = parse_task(meta["task"])
    changed_keys = [
        key
        for key in runner.task.identity_keys
        if getattr(trained_task, key) != getattr(runner.task, key)
    ]
    if changed_keys:
        raise UserError(f"Cannot resume {path}: the task differs in {format_items(changed_keys)}.")
    model_changes = describe_model_changes(meta["model"], runner.cfg.model)
    if model_changes:
        raise UserError(
            f"Cannot resume {path}: {format_items(model_changes, 4)}. Delete its directory to "
            "start again, or continue with its saved config:\n"
            f"  {_build_resume_command(path.parent)}"
        )
    seed = meta["training_seed"]
    if seed != runner.seed:
        raise UserError(f"Cannot resume {path} without --cfg-options randomness.seed={seed}.")
    if "optimizer" not in checkpoint:
        raise UserError(f"Cannot resume {path}: it was saved without the optimizer state.")
    if EMA_STATE_KEY in checkpoint and not any(isinstance(hook, EMAHook) for hook in runner.hooks):
        raise UserError(f"Cannot resume {path} without the EMAHook that it was trained with.")


def _build_resume_command(work_dir: Path) -> str:
    """Build the shell command that resumes a run with its saved config."""
    generated_files = list_generated_files(work_dir, TRAIN_COMMAND)
    config_paths = [path for path in generated_files if path.suffix == ".py"]
    config_path = config_paths[0] if config_paths else work_dir / CONFIG_FILE
    return shlex.join(
        ["mmsmile", "train", str(config_path), "--resume", "--work-dir", str(work_dir)]
    )


def _replay_schedule(runner: "FewShotRunner", step_count: int, epoch_count: int) -> None:
    """Advance the config's schedulers by the checkpoint's steps and epochs.

    The epoch boundaries come from these counts, since the batch size may have changed.
    """
    schedulers: Any = runner.param_schedulers or ()
    step_schedulers = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    epoch_schedulers = [scheduler for scheduler in schedulers if scheduler.by_epoch]
    metric_schedulers = [item for item in schedulers if getattr(item, "need_val_args", False)]
    metrics_by_step = {point["iter"]: point for point in runner.curve}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for step in range(1, step_count + 1):
            for scheduler in step_schedulers:
                scheduler.step()
            ends_epoch = step * epoch_count // step_count > (step - 1) * epoch_count // step_count
            if ends_epoch:
                for scheduler in epoch_schedulers:
                    scheduler.step()
            if step in metrics_by_step:
                for scheduler in metric_schedulers:
                    scheduler.step(metrics_by_step[step])


def _load_optimizer_state(optim_wrapper: Any, state_dict: dict[str, Any]) -> None:
    """Load the per-parameter state, but keep each group's current hyperparameters."""
    hyperparameters = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optim_wrapper.param_groups
    ]
    optim_wrapper.load_state_dict(state_dict)
    for group, values in zip(optim_wrapper.param_groups, hyperparameters, strict=True):
        group.update(values)
