"""The checkpoint format: tensors and plain data, so that loading a checkpoint runs no code."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import nn

from mmsmile import __version__
from mmsmile.config.backbone_name import correct_backbone_name
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.tasks.parsing import AnyTask, get_task_kind
from mmsmile.models.layers.frozen_copy import FrozenCopy
from mmsmile.models.weights.head_expansion import expand_box_head
from mmsmile.models.weights.loading import load_weights_strictly, read_torch_file
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import write_atomically

FORMAT_VERSION = 1
# Submodules of the RoI head that each stage initializes again, and that inference does not use.
TRAINING_SUBMODULES = ("comb_head", "teacher", "replay")
TRAINING_KEY_PREFIXES = tuple(f"roi_head.{name}." for name in TRAINING_SUBMODULES)

Checkpoint = dict[str, Any]


def build_config_meta(cfg: Config, task: AnyTask) -> dict[str, Any]:
    """Collect the entries of a checkpoint's `meta` that come from the config.

    Args:
        cfg: The resolved config.
        task: The parsed `cfg.task`.

    Returns:
        The class names and the settings that rebuild the model and its test pipeline.
    """
    return {
        "classes": task.classes,
        "task": cfg.task,
        "model": cfg.model,
        "augment": cfg.get("augment"),
        "intensity_scale": cfg.get("intensity_scale"),
        "test_pipeline": cfg.test_dataloader.dataset.get("pipeline"),
    }


def build_checkpoint(
    model: nn.Module, meta: Mapping[str, Any], optimizer: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Collect a checkpoint's content.

    Args:
        model: The model, without a distributed wrapper.
        meta: JSON-serializable metadata.
        optimizer: The optimizer's state dict, or None to omit it.

    Returns:
        The checkpoint. It shares its tensors with `model` and `optimizer`.
    """
    checkpoint = {
        "format_version": FORMAT_VERSION,
        # The round trip converts config objects to plain data, and fails on any other type.
        "meta": json.loads(json.dumps({"mmsmile_version": __version__, **meta})),
        "state_dict": dict(model.state_dict()),
    }
    if optimizer is not None:
        checkpoint["optimizer"] = optimizer
    return checkpoint


def write_checkpoint(
    path: Path, model: nn.Module, meta: Mapping[str, Any], optimizer: Mapping[str, Any] | None
) -> None:
    """Build a checkpoint and save it, without calling any hook.

    Args:
        path: The output file.
        model: The model, without a distributed wrapper.
        meta: JSON-serializable metadata.
        optimizer: The optimizer's state dict, or None to omit it.
    """
    save_checkpoint(path, build_checkpoint(model, meta, optimizer))


def _convert_to_plain_data(value: Any, key_path: str) -> Any:
    """Copy `value` with its tensors on the CPU. Raise if a weights-only load would reject it."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, Mapping):
        return {
            key: _convert_to_plain_data(item, f"{key_path}.{key}") for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_convert_to_plain_data(item, key_path) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
        return value
    raise UserError(
        f"Cannot save {key_path}, of type {type(value).__name__}. A checkpoint contains only "
        "tensors and plain data, so that loading it runs no code."
    )


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The output file.
        checkpoint: The content, as `build_checkpoint` returns it.

    Raises:
        UserError: If a value is neither a tensor nor plain data, or the write fails.
    """
    content = _convert_to_plain_data(checkpoint, "checkpoint")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # PyTorch reports a full disk as a RuntimeError whose context is the OSError.
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: Path, kind: str = Task.kind) -> Checkpoint:
    """Read and validate a checkpoint.

    Args:
        path: The checkpoint file.
        kind: The expected task kind: "detection" or "classification".

    Returns:
        The content, with the keys `format_version`, `meta`, `state_dict` and, if it was saved,
        `optimizer`.

    Raises:
        UserError: If the file is damaged, or has another format version or task kind.
    """
    checkpoint = read_torch_file(path)
    version = checkpoint.get("format_version")
    if version is None:
        raise UserError(
            f"{path} is not an mmsmile checkpoint. If detectron2 or MMDetection wrote it, import "
            "it with `mmsmile convert`."
        )
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version!r}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade mmsmile."
        )
    if not all(isinstance(checkpoint.get(key), dict) for key in ("meta", "state_dict")):
        raise UserError(f"{path} is damaged: its `meta` or its `state_dict` is missing.")
    meta = checkpoint["meta"]
    actual_kind = get_task_kind(meta.get("task", {}))
    if actual_kind != kind:
        raise UserError(f"{path} is a model for {actual_kind}, but one for {kind} is expected.")
    # Releases up to 0.2.0 stored the inherited name of a backbone that the config had replaced.
    correct_backbone_name(meta.get("task", {}), meta.get("model") or {})
    return checkpoint


def read_trained_task(checkpoint: Checkpoint) -> Task:
    """Parse the detection task that a checkpoint was trained on.

    Args:
        checkpoint: A detector's checkpoint.

    Returns:
        The task in the checkpoint's `meta`.
    """
    return Task.from_dict(checkpoint["meta"]["task"])


def require_compatible_task(
    task: Task, trained_task: Task, checkpoint_path: Path, is_base_model: bool
) -> None:
    """Reject initial weights that have the right shapes but would give an invalid result.

    Args:
        task: The task of the stage to train.
        trained_task: The task that the initial weights were trained on.
        checkpoint_path: The file of the initial weights, for error messages.
        is_base_model: Whether the weights must cover all base classes of `task`.

    Raises:
        UserError: If the backbones differ, a base class is missing, or a benchmark's novel classes
            were trained on other shots.
    """
    if trained_task.backbone != task.backbone:
        raise UserError(
            f"{checkpoint_path} has the backbone {trained_task.backbone}, but task.backbone is "
            f"{task.backbone}."
        )
    if task.stage == "base":
        return
    missing_classes = [name for name in task.base_classes if name not in trained_task.classes]
    if missing_classes and is_base_model:
        raise UserError(
            f"{checkpoint_path} was trained on {trained_task.split_name}, without the base classes "
            f"{format_items(missing_classes)}. It is not a base model for {task.split_name}."
        )
    leaked_classes = [name for name in task.novel_classes if name in trained_task.classes]
    has_same_shots = all(
        getattr(trained_task, key) == getattr(task, key) for key in ("shots", "seed", "shot_data")
    )
    if task.benchmark and leaked_classes and not has_same_shots:
        raise UserError(
            f"{checkpoint_path} was trained on {format_items(leaked_classes, 5)} from other boxes "
            f"than this run's shots, so the result would not be a {task.shots}-shot result."
        )


def load_weights_by_class_name(
    model: nn.Module,
    classes: Sequence[str],
    checkpoint: Checkpoint,
    checkpoint_path: Path,
    discard: Collection[str] = (),
    new: Collection[str] = (),
    **expansion_options: bool,
) -> None:
    """Load a checkpoint into a detector, matching the rows of the box head by class name.

    The keyword parameters are the keys of the config's `head_growth`.

    Args:
        model: The detector, modified in place.
        classes: The class names of `model`, in label order.
        checkpoint: The checkpoint, whose classes may differ from `classes`.
        checkpoint_path: The checkpoint's file, for error messages.
        discard: Prefixes of keys that the checkpoint may contain and the model does not.
        new: Prefixes of keys that may be missing from the checkpoint.
        **expansion_options: Passed to `expand_box_head`.

    Raises:
        UserError: If any other key or shape does not match.
    """
    model_state_dict = model.state_dict()
    weights = {
        key: value
        for key, value in checkpoint["state_dict"].items()
        if not key.startswith(TRAINING_KEY_PREFIXES)
        and (key in model_state_dict or not key.startswith(tuple(discard)))
    }
    weights = expand_box_head(
        weights, checkpoint["meta"]["classes"], model_state_dict, classes, **expansion_options
    )
    optional_prefixes = (*TRAINING_KEY_PREFIXES, *new)
    optional_keys = [key for key in model_state_dict if key.startswith(optional_prefixes)]
    load_weights_strictly(model, weights, checkpoint_path, optional_keys)
    for module in model.modules():
        if isinstance(module, FrozenCopy):
            module.copy_weights_from(model.get_submodule(module.source_module_path))
