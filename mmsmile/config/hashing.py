"""Config hashes that decide whether two runs are the same experiment."""

import json
from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any

from mmengine.config import Config

from mmsmile.config.validation_loop import find_monitored_metrics

# Keys that affect a run's paths or speed, but not its result.
# fmt: off
RUNTIME_KEYS = (
    "checkpoint", "data_root", "device", "env_cfg", "experiment_name", "feature_cache", "load_from",
    "log_level", "log_processor", "logger", "name", "novel_from", "num_workers",
    "persistent_workers", "resume", "work_dir", "work_root", "earlier_options",
)
# fmt: on
# Keys that differ between the runs that a report averages.
SEED_KEYS = ("randomness", "seed")
VALIDATION_KEYS = ("val_cfg", "val_data", "val_dataloader", "val_evaluator", "val_interval")
# Ignored keys are removed only at the top level and in blocks with these suffixes. Elsewhere, as
# in `model`, a key of the same name could be a constructor parameter that affects the result.
FILTERED_BLOCK_SUFFIXES = (
    "task",
    "dataset",
    "default_hooks",
    "_dataloader",
    "_evaluator",
    "train_cfg",
)
# Model settings that affect no training step, and so may change on resume. `test_cfg.rpn` is not
# exempt: some models train on its proposals.
RESUME_EXEMPT_SUFFIXES = (".checkpointing", ".test_cfg.rcnn", ".data_preprocessor.type")
# Test settings, and the paths of inputs that a stage's identity hashes by content.
NON_TRAINING_KEYS = (
    *("test_cfg", "test_data", "test_dataloader", "test_evaluator", "metric"),
    *("train_data", "shot_data", "val_data", "base_config", "novel_config"),
)


def digest_settings(resolved: Config, per_run: bool = False) -> str:
    """Hash the settings that determine a run's results.

    Args:
        resolved: A resolved config.
        per_run: Whether to include the seeds and all validation settings. If False, the runs of
            one experiment have the same hash.

    Returns:
        A SHA-256 hex digest.
    """
    ignored_keys: tuple[str, ...] = RUNTIME_KEYS
    if not per_run:
        ignored_keys += SEED_KEYS
        # Validation affects the result if it selects a checkpoint, a learning rate or when to stop.
        if not find_monitored_metrics(resolved):
            ignored_keys += VALIDATION_KEYS
    return _digest_without_keys(resolved.to_dict(), ignored_keys)


def digest_training_settings(resolved: Config) -> str:
    """Hash the settings that determine a stage's weights, including the seeds.

    Args:
        resolved: A resolved config.

    Returns:
        A SHA-256 hex digest.
    """
    settings = resolved.to_dict()
    settings["model"] = dict(_flatten_settings(settings["model"], "model"))
    ignored_keys = [*RUNTIME_KEYS, *NON_TRAINING_KEYS]
    if resolved.task.get("stage") == "base":
        # One base model serves any set of novel classes.
        ignored_keys.append("novel_classes")
    if not resolved.get("amp"):
        # A missing `amp` is equivalent to `amp=False`.
        ignored_keys.append("amp")
    return _digest_without_keys(settings, ignored_keys)


def describe_model_changes(saved: Mapping[str, Any], model: Mapping[str, Any]) -> list[str]:
    """Describe the differences between two model configs that affect training.

    Args:
        saved: The model config stored in a checkpoint.
        model: The current model config.

    Returns:
        One "KEY was OLD and is NEW" description per changed setting.
    """
    # The JSON round trip makes a tuple compare equal to a list.
    old_settings = dict(_flatten_settings(json.loads(json.dumps(saved)), "model"))
    new_settings = dict(_flatten_settings(json.loads(json.dumps(model)), "model"))
    changes = []
    for key in old_settings | new_settings:
        old_value = old_settings.get(key, "unset")
        new_value = new_settings.get(key, "unset")
        if old_value != new_value:
            changes.append(f"{key} was {old_value} and is {new_value}")
    return changes


def _digest_without_keys(settings: Mapping[str, Any], ignored_keys: Collection[str]) -> str:
    normalized = _normalize_settings(settings, ignored_keys)
    return sha256(json.dumps(normalized, sort_keys=True, default=str).encode()).hexdigest()


def _flatten_settings(node: Any, key_path: str) -> Iterator[tuple[str, Any]]:
    """Yield the (dotted key, value) leaves of `node`, except the resume-exempt ones."""
    if key_path.endswith(RESUME_EXEMPT_SUFFIXES):
        return
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _flatten_settings(value, f"{key_path}.{key}")
    else:
        yield key_path, node


def _normalize_settings(node: Any, ignored_keys: Collection[str]) -> Any:
    """Return a copy of `node` without `ignored_keys`, with lists for tuples and floats for ints."""
    if isinstance(node, list | tuple):
        return [_normalize_settings(item, ignored_keys) for item in node]
    if isinstance(node, Mapping):
        normalized = {}
        for key, value in node.items():
            if key not in ignored_keys:
                nested_keys = ignored_keys if str(key).endswith(FILTERED_BLOCK_SUFFIXES) else ()
                normalized[str(key)] = _normalize_settings(value, nested_keys)
        return normalized
    # η = 1 and η = 1.0 are the same setting.
    return float(node) if type(node) is int else node
