"""The earlier stages that provide a stage's initial weights."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsmile.config.loading import load_config
from mmsmile.config.options import EARLIER_OPTIONS
from mmsmile.config.resolve import get_final_checkpoint_path, list_earlier_stages, resolve_config
from mmsmile.config.stage_inputs import WEIGHT_KEYS, StageInputs
from mmsmile.datasets.tasks.detection import SHARED_STAGE_KEYS
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.stages.directories import StageDirectories
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE


def load_earlier_stages(
    source_cfg: Config, weight_paths: Mapping[str, str]
) -> Iterator[tuple[str, Config]]:
    """Load the config of each stage that provides initial weights, in training order.

    Args:
        source_cfg: The unresolved config of the dependent stage.
        weight_paths: The checkpoints of the stages yielded so far, by config key. The caller adds
            each stage's entry before it requests the next stage.

    Yields:
        The config key that takes the stage's checkpoint (`load_from` or `novel_from`), and the
        stage's unresolved config.
    """
    for key, config, options in list_earlier_stages(source_cfg):
        yield key, load_config(config, {**options, **weight_paths})


def require_initial_weights(source_cfg: Config) -> None:
    """Check that the named checkpoints exist, and that a fine-tuning stage has a base model.

    Args:
        source_cfg: The stage's unresolved config.

    Raises:
        UserError: If either check fails.
    """
    task = parse_task(source_cfg.task)
    for key in WEIGHT_KEYS:
        if source_cfg.get(key) and not Path(source_cfg[key]).is_file():
            raise UserError(f"{key}: there is no file {source_cfg[key]}.")
    needs_base_model = task.stage in ("finetune", "novel") or source_cfg.get("novel_from")
    if needs_base_model and not (task.base_config or source_cfg.get("load_from")):
        raise UserError("Fine-tuning needs a base model: set task.base_config or load_from.")


def find_earlier_weights(source_cfg: Config, inputs: StageInputs) -> dict[str, str]:
    """Find the final checkpoints of the earlier stages.

    Args:
        source_cfg: The unresolved config of the dependent stage.
        inputs: The cache of the stages' input files.

    Returns:
        The values of `load_from` and `novel_from`, for those that an earlier stage provides.

    Raises:
        UserError: If a checkpoint is missing. The message gives the command that trains it.
    """
    require_initial_weights(source_cfg)
    weight_paths: dict[str, str] = {}
    for key, earlier_cfg in load_earlier_stages(source_cfg, weight_paths):
        is_fixed = bool(earlier_cfg.get("work_dir"))
        directories = StageDirectories(resolve_config(earlier_cfg), is_fixed, inputs)
        checkpoint_path = _select_directory(directories) / FINAL_CHECKPOINT_FILE
        if not checkpoint_path.is_file():
            default_path = get_final_checkpoint_path(earlier_cfg)
            reason = "is missing"
            if default_path.is_file():
                reason = "was trained on other data than this task's"
            command = _build_train_command(earlier_cfg, source_cfg.get(EARLIER_OPTIONS, {}))
            raise UserError(
                f"The earlier stage's checkpoint {default_path} {reason}. Train it with\n\n"
                f"    {command}\n\n"
                "or add --all-stages, or name a base model with --cfg-options load_from=FILE."
            )
        weight_paths[key] = str(checkpoint_path)
    return weight_paths


def _select_directory(directories: StageDirectories) -> Path:
    """Select a stage's run. One trained by a separate command may differ in settings, not data."""
    default_directory = directories.default
    is_only_run = list(directories.runs) == [default_directory]
    if is_only_run and directories.has_same_data_paths(directories.runs[default_directory]):
        # Fine-tuning on shot files does not need the base stage's data to be present.
        return default_directory
    matching_runs = directories.find_runs() or directories.find_runs(["data"])
    return matching_runs[0] if matching_runs else directories.choose_new_directory()


def _build_train_command(stage_cfg: Config, overrides: Mapping[str, Any]) -> str:
    """Build the shell command that trains a stage from its config file."""
    requested_task = parse_task(stage_cfg.task).to_dict()
    default_task = parse_task(load_config(stage_cfg.filename).task).to_dict()
    options = []
    for key in SHARED_STAGE_KEYS:
        value = requested_task[key]
        is_derived = requested_task["benchmark"] and key.endswith("classes")
        if value != default_task[key] and not is_derived:
            text = f"[{','.join(value)}]" if isinstance(value, list) else value
            options.append(f"task.{key}={text}")
    options += [f"{key}={value}" for key, value in overrides.items()]
    if stage_cfg.get("load_from"):
        options.append(f"load_from={stage_cfg.load_from}")
    command = ["mmsmile", "train", os.path.relpath(stage_cfg.filename)]
    if get_final_checkpoint_path(stage_cfg).exists():
        # This flag selects another directory than the occupied one.
        command.append("--all-stages")
    if options:
        command += ["--cfg-options", *options]
    return shlex.join(command)
