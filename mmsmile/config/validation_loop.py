"""Validation during training: its configuration, and guards against selection on test data."""

import copy
from collections.abc import Iterable
from os.path import isfile

from mmengine.config import Config

from mmsmile.config.standard_settings import (
    is_epoch_based,
    list_hook_configs,
    list_scheduler_configs,
)
from mmsmile.datasets.subsets import load_test_set, require_image_files
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.validation import compute_image_digest
from mmsmile.utils.errors import UserError, format_items

VALIDATION_KEYS = ("val_cfg", "val_dataloader", "val_evaluator")
# mmengine's default for a schedule in steps.
DEFAULT_STEP_INTERVAL = 1000


def add_validation(cfg: Config) -> None:
    """Complete the validation loop of a config that enables validation.

    The loop evaluates `task.val_data`, a classifier's validation classes, or else the test set.

    Args:
        cfg: The config, modified in place.
    """
    loop = cfg.get("train_cfg")
    has_val_data = bool(cfg.task.get("val_data"))
    if not loop or not (loop.get("val_interval") or has_val_data or _has_validation(cfg)):
        return
    if not loop.get("val_interval"):
        loop.val_interval = 1 if is_epoch_based(cfg) else DEFAULT_STEP_INTERVAL
    cfg.val_cfg = cfg.get("val_cfg") or dict(type="ValLoop")
    cfg.val_evaluator = cfg.get("val_evaluator") or copy.deepcopy(cfg.test_evaluator)
    if not cfg.get("val_dataloader"):
        cfg.val_dataloader = copy.deepcopy(cfg.test_dataloader)
        if "part" in cfg.val_dataloader.dataset:
            cfg.val_dataloader.dataset.part = "val"
    metrics = cfg.val_evaluator if isinstance(cfg.val_evaluator, list) else [cfg.val_evaluator]
    for component in (cfg.val_dataloader.dataset, *metrics):
        if has_val_data and "task" in component:
            component.split = "val"


def _has_validation(cfg: Config) -> bool:
    return any(cfg.get(key) for key in VALIDATION_KEYS)


def get_curve_split(cfg: Config) -> str | None:
    """Get the split that is evaluated during training.

    Args:
        cfg: A resolved config.

    Returns:
        "val" or "test", or None if there is no validation loop.
    """
    if not cfg.get("val_dataloader"):
        return None
    dataset = cfg.val_dataloader.dataset
    return dataset.get("part") or dataset.get("split", "test" if "task" in dataset else "val")


def find_monitored_metrics(cfg: Config) -> dict[str, list[str]]:
    """Find the hooks and schedulers that depend on validation metrics.

    Args:
        cfg: A config.

    Returns:
        The monitored metric names, by component type or "save_best".
    """
    monitored = {}
    for component in (*list_hook_configs(cfg), *list_scheduler_configs(cfg)):
        name = str(component.get("type"))
        default = "loss" if "Plateau" in name else None
        metrics = component.get("save_best") or component.get("monitor", default)
        if metrics:
            key = "save_best" if component.get("save_best") else name
            monitored[key] = [metrics] if isinstance(metrics, str) else list(metrics)
    return monitored


def require_valid_selection(cfg: Config) -> None:
    """Reject checkpoint selection, scheduling or early stopping that would use test data.

    Args:
        cfg: A resolved config.

    Raises:
        UserError: If a metric is monitored without a validation set disjoint from the test set.
    """
    selectors = format_items(find_monitored_metrics(cfg))
    if not selectors:
        return
    split = get_curve_split(cfg)
    if split != "val":
        evaluated_data = "the test set" if split else "no data"
        raise UserError(
            f"{selectors} monitors metrics during training, but this run scores {evaluated_data}. "
            "Selection needs validation data: set task.val_data or, for a classifier, "
            "task.val_classes and train_cfg.val_interval."
        )
    if cfg.task.get("val_data"):
        task = Task.from_dict(cfg.task)
        validation_set = load_test_set(task, purpose="val")
        require_image_files(validation_set)
        paths = [record.path for record in validation_set.records]
        require_disjoint_from_test_set(task, paths, selectors)


def require_disjoint_from_test_set(task: Task, paths: Iterable[str], selectors: str) -> None:
    """Reject validation images whose content also occurs in the test set.

    Args:
        task: The task that defines the test set.
        paths: The validation images.
        selectors: Names of the components that monitor a metric, for the error message.

    Raises:
        UserError: If the two sets overlap.
    """
    try:
        test_set = load_test_set(task)
    except UserError:
        # Training does not require the test set to be present.
        return
    digests = {
        compute_image_digest(record.path) for record in test_set.records if isfile(record.path)
    }
    overlapping_paths = [path for path in paths if compute_image_digest(path) in digests]
    if overlapping_paths:
        raise UserError(
            f"{selectors} would select on test data: {len(overlapping_paths)} validation images "
            f"are also in the test set, {test_set.source}: {format_items(overlapping_paths, 3)}. "
            "Set task.val_data or task.test_data to other images."
        )
