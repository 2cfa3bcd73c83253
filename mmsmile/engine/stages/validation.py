"""Validation of each stage's data, model and initial weights, before any stage is trained."""

from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger

from mmsmile.config.build import build_detector
from mmsmile.config.stage_inputs import WEIGHT_KEYS, StageInputs
from mmsmile.config.standard_settings import require_supported_settings
from mmsmile.config.validation_loop import get_curve_split, require_valid_selection
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.checkpoint import (
    Checkpoint,
    build_config_meta,
    load_weights_by_class_name,
    read_checkpoint,
    read_trained_task,
    require_compatible_task,
)
from mmsmile.engine.runner.resume import can_resume
from mmsmile.models.weights.loading import force_weights_only_load

_LOGGER_NUMBERS = count()


class StageValidator:
    """Validates stages in training order. `--all-stages` and `sweep` both use it.

    Parameters are left uninitialized, except to load pretrained weights. Images are not decoded:
    each stage does that before its first step.

    Args:
        inputs: The cache of the stages' input files.
    """

    def __init__(self, inputs: StageInputs) -> None:
        self._inputs = inputs
        self._stages: list[tuple[Config, Task, Path]] = []
        # Checkpoints without values, by path, including those that are still to be trained.
        self._checkpoints: dict[Path, Checkpoint] = {}
        self._state_dicts: dict[str, dict[str, torch.Tensor]] = {}

    def add_stage(self, cfg: Config, output_path: Path) -> None:
        """Validate a stage's settings and data, and queue the stage for `validate_models`.

        Args:
            cfg: The stage's resolved config. Its `load_from` and `novel_from` are existing files,
                or the `output_path` of stages that were added before.
            output_path: The path of the stage's final checkpoint.

        Raises:
            UserError: If the settings or the data are invalid.
        """
        require_supported_settings(cfg)
        task = parse_task(cfg.task)
        self._inputs.digest_data(task, "train")
        if isinstance(task, Task) and (task.val_data or get_curve_split(cfg) == "test"):
            self._inputs.digest_data(task, "val" if task.val_data else "test")
        require_valid_selection(cfg)
        if isinstance(task, Task):
            self._stages.append((cfg, task, output_path))

    def validate_models(self) -> None:
        """Build the model of each queued stage, and load its initial weights.

        This can download weights, so it comes after the data checks of all stages.

        Raises:
            UserError: If a model cannot be built or its weights do not match.
        """
        for stage in self._stages:
            self._validate_stage(*stage)

    def _validate_stage(self, cfg: Config, task: Task, output_path: Path) -> None:
        paths = {key: Path(cfg[key]) for key in WEIGHT_KEYS if cfg.get(key)}
        for key, path in paths.items():
            trained_task = read_trained_task(self._get_checkpoint(path))
            require_compatible_task(task, trained_task, path, is_base_model=key == "load_from")
        cache_key = repr((cfg.model, cfg.get("head_growth"), task.classes, paths))
        if cache_key not in self._state_dicts:
            self._state_dicts[cache_key] = self._validate_model(cfg, task, list(paths.values()))
        state_dict = self._state_dicts[cache_key]
        self._checkpoints[output_path] = {
            "meta": build_config_meta(cfg, task),
            "state_dict": state_dict,
        }

    def _validate_model(
        self, cfg: Config, task: Task, paths: list[Path]
    ) -> dict[str, torch.Tensor]:
        """Build the model, load its initial weights, and return its state dict without values."""
        if cfg.model.get("pretrained") and not can_resume(cfg):
            # mmengine would log the initialization of every parameter to the current logger.
            MMLogger.get_instance(f"validation{next(_LOGGER_NUMBERS)}", log_level="ERROR")
            with force_weights_only_load():
                pretrained_model: Any = build_detector(cfg.model)
                pretrained_model.init_weights()
        with torch.device("meta"):
            model = build_detector(cfg.model)
        model.to_empty(device="cpu")
        expansion_options = cfg.get("head_growth", {})
        for path in paths:
            checkpoint = self._get_checkpoint(path)
            load_weights_by_class_name(model, task.classes, checkpoint, path, **expansion_options)
        return _strip_values(model.state_dict())

    def _get_checkpoint(self, path: Path) -> Checkpoint:
        if path not in self._checkpoints:
            checkpoint = read_checkpoint(path)
            state_dict = _strip_values(checkpoint["state_dict"])
            self._checkpoints[path] = {"meta": checkpoint["meta"], "state_dict": state_dict}
        return self._checkpoints[path]


def _strip_values(state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return zero tensors of the same shapes, each with one element of storage."""
    return {key: value.new_zeros(()).expand(value.shape) for key, value in state_dict.items()}
