"""Applies the model and the test pipeline that a checkpoint stores to a test's config."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from mmsmile.config.type_allowlist import require_registered_types
from mmsmile.engine.checkpoint import TRAINING_SUBMODULES
from mmsmile.utils.errors import format_items

logger = logging.getLogger(__name__)

# These have no effect on a test.
IGNORED_KEYS = (*TRAINING_SUBMODULES, "pretrained", "train_cfg", "checkpointing", "meta_keys")


def apply_stored_settings(
    cfg: Config,
    requested_cfg: Config,
    meta: Mapping[str, Any],
    checkpoint_path: Path,
    option_keys: Collection[str],
) -> None:
    """Replace the model and the test pipeline of `cfg` with those in `meta`, in place.

    Args:
        cfg: The unresolved config, to which options are applied afterward.
        requested_cfg: The resolved config with the options applied, without the stored settings.
        meta: The checkpoint's metadata.
        checkpoint_path: The checkpoint's file, for error messages.
        option_keys: The options' keys. References to them, such as "$image_size", are kept.

    Raises:
        UserError: If a stored setting differs from the config's and names a type that is not on
            the allowlist.
    """
    reference_names = {key.partition(".")[0] for key in option_keys} - {"task"}
    if meta.get("model"):
        for key, value in meta["model"].items():
            if key == "roi_head":
                value = {k: v for k, v in value.items() if k not in TRAINING_SUBMODULES}
            # A submodule that the user's config also specifies is trusted, whatever its type.
            if value != _convert_to_json(requested_cfg.model.get(key)):
                require_registered_types({key: value}, checkpoint_path)
        model_cfg = _restore_template(meta["model"], cfg.model, reference_names)
        # A test removes these, but a sweep passes it the training options that refer to them.
        for name in cfg.model.roi_head.keys() & set(TRAINING_SUBMODULES):
            model_cfg["roi_head"][name] = cfg.model.roi_head[name]
        cfg.model = model_cfg
    if meta.get("test_pipeline"):
        requested_pipeline = requested_cfg.test_dataloader.dataset.pipeline
        if meta["test_pipeline"] != _convert_to_json(requested_pipeline):
            require_registered_types(meta["test_pipeline"], checkpoint_path)
        dataset_cfg = cfg.test_dataloader.dataset
        templates = {transform["type"]: transform for transform in dataset_cfg.pipeline}
        default_template = {"image_size": "$image_size"}
        dataset_cfg.pipeline = [
            _restore_template(
                transform, templates.get(transform["type"], default_template), reference_names
            )
            for transform in meta["test_pipeline"]
        ]


def log_replaced_settings(requested_cfg: Config, actual_cfg: Config) -> None:
    """Log a warning with the model and pipeline settings that the checkpoint replaced.

    Args:
        requested_cfg: The resolved config without the stored settings.
        actual_cfg: The resolved config that is tested.
    """
    requested = _collect_test_settings(requested_cfg)
    changes = [
        f"{key}={value} (config: {requested.get(key, 'unset')})"
        for key, value in _collect_test_settings(actual_cfg).items()
        if value != requested.get(key)
    ]
    if changes and is_main_process():
        logger.warning(
            "Using the checkpoint's settings, which --cfg-options can override: %s.",
            format_items(changes, 6),
        )


def _collect_test_settings(cfg: Config) -> dict[str, Any]:
    settings = {"model": cfg.model, "pipeline": cfg.test_dataloader.dataset.pipeline}
    return _flatten_settings(_convert_to_json(settings))


def _convert_to_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _flatten_settings(node: Any, key_path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Map each leaf's dotted key path to its value, omitting `IGNORED_KEYS`."""
    if isinstance(node, list) and node and isinstance(node[0], dict):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return {".".join(key_path): node}
    settings: dict[str, Any] = {}
    for key, child in node.items():
        if key not in IGNORED_KEYS:
            settings |= _flatten_settings(child, (*key_path, str(key)))
    return settings


def _restore_template(stored: Any, template: Any, reference_names: Collection[str]) -> Any:
    """Copy `stored`, restoring the tuples and the references to `reference_names` in `template`."""
    is_reference = isinstance(template, str) and template.startswith("$")
    if is_reference and template[1:].partition(".")[0] in reference_names:
        return template
    if isinstance(stored, Mapping) and isinstance(template, Mapping):
        return {
            key: _restore_template(value, template.get(key), reference_names)
            for key, value in stored.items()
        }
    if isinstance(stored, list) and isinstance(template, list | tuple):
        item_templates = template if len(template) == len(stored) else [None] * len(stored)
        return type(template)(
            _restore_template(item, item_template, reference_names)
            for item, item_template in zip(stored, item_templates, strict=True)
        )
    return stored
