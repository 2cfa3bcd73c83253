"""Config resolution: derives the dependent settings from the `task` block.

mmengine does not propagate a changed top-level value into the dicts that were built from it.
Configs therefore contain references, which are substituted here after all overrides:

- "$task" is the block itself, "$task.num_classes" an attribute of the `Task`, and "$image_size"
  or "$schedule.steps" any other value by its path from the top level.
- `dict(per_split=dict(voc_split1=..., coco=..., default=...))` selects a value by the task's
  split, `dict(per_shots=dict(k1=..., k10=..., default=...))` by its shot count, and
  `per_backbone` by its backbone.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsmile.config.backbone_name import correct_backbone_name
from mmsmile.config.loading import load_config, resolve_alias
from mmsmile.config.options import EARLIER_OPTIONS, prefix_earlier_options
from mmsmile.config.standard_settings import list_scheduler_configs
from mmsmile.config.validation_loop import add_validation
from mmsmile.datasets.tasks.detection import SHARED_STAGE_KEYS
from mmsmile.datasets.tasks.parsing import AnyTask, parse_task
from mmsmile.utils.errors import UserError, build_unknown_name_error
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE

# An explicit value for one of these keys must equal the value derived from the task.
TASK_DERIVED_KEYS = {
    "task": "$task",
    "num_classes": "$task.num_classes",
    "novel_labels": "$task.novel_labels",
    "architecture": "$task.backbone",
}


def resolve_config(source: Config) -> Config:
    """Substitute references, and derive `work_dir`, the initial weights and the validation loop.

    Resolution is idempotent.

    Args:
        source: A config with all overrides applied. It is not modified.

    Returns:
        A copy that is ready for the runner.

    Raises:
        UserError: If a reference is unknown, or an explicit value contradicts the task.
    """
    cfg = copy.deepcopy(source)
    correct_backbone_name(cfg.task, cfg.get("model") or {})
    task = parse_task(cfg.task)
    cfg.task = task.to_dict()
    for key in list(cfg):
        if key not in ("task", EARLIER_OPTIONS):
            cfg[key] = _substitute_references(cfg[key], key, cfg, task)
    _normalize_schedulers(cfg)

    if not cfg.get("work_dir"):
        cfg.work_dir = str(_get_default_work_dir(task, cfg.filename))
    for key, config, options in list_earlier_stages(cfg):
        cfg[key] = str(get_final_checkpoint_path(load_config(config, options)))
    add_validation(cfg)
    return cfg


def list_earlier_stages(cfg: Config) -> list[tuple[str, str, dict[str, Any]]]:
    """List the stages that initialize this one, except those whose weights `cfg` already names.

    Args:
        cfg: The config of the current stage.

    Returns:
        A (key, config, options) tuple per stage, in training order: the key of `cfg` that
        receives the stage's checkpoint, the stage's config file, and its overrides, which are
        the shared task settings and `cfg.earlier_options`.
    """
    task = parse_task(cfg.task)
    options = {
        f"task.{key}": value for key, value in task.to_dict().items() if key in SHARED_STAGE_KEYS
    }
    overrides = dict(cfg.get(EARLIER_OPTIONS, {}))
    options |= overrides | prefix_earlier_options(overrides)
    # Novel-class classifier weights are valid only for the base model they were trained on.
    if cfg.get("load_from"):
        options["load_from"] = cfg.load_from
    stages = {"load_from": task.base_config, "novel_from": task.novel_config}
    return [(key, config, options) for key, config in stages.items() if config and not cfg.get(key)]


def get_final_checkpoint_path(cfg: Config) -> Path:
    """Get the path of a stage's final checkpoint.

    Args:
        cfg: The stage's config, resolved or not.

    Returns:
        `final.pth` in the stage's work directory. It need not exist.
    """
    work_dir = cfg.get("work_dir") or _get_default_work_dir(parse_task(cfg.task), cfg.filename)
    return Path(work_dir, FINAL_CHECKPOINT_FILE)


def get_method_name(task: AnyTask, config_file: str | Path | None) -> str:
    """Get the component of the default work directory that identifies the config.

    Args:
        task: The config's task.
        config_file: The config's path, or None if it was not read from a file.

    Returns:
        `task.name` if set, or else a name such as "tfa/r101_voc_base".

    Raises:
        UserError: If there is neither `task.name` nor `config_file`.
    """
    if task.name:
        return task.name
    if config_file is None:
        raise UserError("A config that is not read from a file must set task.name or work_dir.")
    file = resolve_alias(Path(config_file)).resolve()
    return f"{file.parent.name}/{file.stem}"


def _get_default_work_dir(task: AnyTask, config_file: str | Path | None) -> Path:
    return Path(task.work_root, get_method_name(task, config_file), task.run_name)


def _normalize_schedulers(cfg: Config) -> None:
    """Remove empty warmups, which mmengine rejects, and wrap a single milestone in a list."""
    if not cfg.get("param_scheduler"):
        return
    cfg.param_scheduler = [
        scheduler for scheduler in list_scheduler_configs(cfg) if not _is_empty_warmup(scheduler)
    ]
    for scheduler in cfg.param_scheduler:
        if isinstance(scheduler.get("milestones"), int):
            scheduler.milestones = [scheduler.milestones]


def _is_empty_warmup(scheduler: Mapping[str, Any]) -> bool:
    """Treat a one-step warmup as empty, since a warmup's last step has the full learning rate."""
    is_one_step = scheduler.get("end") == 1 and not scheduler.get("by_epoch", True)
    is_empty = scheduler.get("end") == 0 or (is_one_step and scheduler.get("end_factor", 1) == 1)
    return scheduler.get("type") == "LinearLR" and is_empty


def _substitute_references(value: Any, key_path: str, cfg: Config, task: AnyTask) -> Any:
    """Return `value`, located at `key_path`, with its references and lookup tables replaced."""
    if isinstance(value, str) and value.startswith("$"):
        return _resolve_reference(value, key_path, cfg, task)
    if isinstance(value, list | tuple):
        return type(value)(
            _substitute_references(item, f"{key_path}.{index}", cfg, task)
            for index, item in enumerate(value)
        )
    if not isinstance(value, Mapping):
        return value
    entry_names = {
        "per_split": task.split_name,
        "per_shots": f"k{task.shots}",
        "per_backbone": task.backbone,
    }
    for table_key, entry_name in entry_names.items():
        if table_key in value:
            entry = _select_table_entry(value, table_key, entry_name, key_path)
            return _substitute_references(entry, key_path, cfg, task)

    block = {
        key: _substitute_references(item, f"{key_path}.{key}", cfg, task)
        for key, item in value.items()
    }
    # mmengine keeps `_delete_` where there was no inherited value to replace.
    block.pop("_delete_", None)
    # An RPN has one class regardless of the task.
    if not key_path.endswith("rpn_head"):
        _require_task_consistency(block, key_path, cfg, task)
    return block


def _select_table_entry(
    block: Mapping[str, Any], table_key: str, entry_name: str | None, key_path: str
) -> Any:
    table = block[table_key]
    if len(block) > 1:
        raise UserError(
            f"{key_path} is a `{table_key}` table, and cannot be partially overridden. "
            f"Override {key_path} with a complete value."
        )
    if entry_name not in table and "default" not in table:
        raise UserError(
            f"{key_path} has no `{table_key}` entry for {entry_name} and no default. "
            f"Add one, or override {key_path}."
        )
    return table.get(entry_name, table.get("default"))


def _require_task_consistency(
    block: Mapping[str, Any], key_path: str, cfg: Config, task: AnyTask
) -> None:
    for key in TASK_DERIVED_KEYS.keys() & block.keys():
        reference = TASK_DERIVED_KEYS[key]
        actual = list(block[key]) if isinstance(block[key], tuple) else block[key]
        expected = _resolve_reference(reference, key_path, cfg, task)
        if actual != expected:
            raise UserError(
                f"{key_path}.{key} is {actual}, but the task gives {expected}. "
                f"Change the `task` block, and leave this key as {reference!r}."
            )


def _resolve_reference(reference: str, key_path: str, cfg: Config, task: AnyTask) -> Any:
    name, _, attribute = reference[1:].partition(".")
    if name == "task" and not attribute:
        return task.to_dict()
    if name == "task" and hasattr(task, attribute):
        return getattr(task, attribute)
    if name in cfg and name != "task":
        value = _substitute_references(cfg[name], name, cfg, task)
        if not attribute:
            return value
        if isinstance(value, Mapping) and attribute in value:
            return value[attribute]
    valid_references = [f"${key}" for key in cfg]
    valid_references += [f"$task.{key}" for key in dir(task) if not key.startswith("_")]
    raise build_unknown_name_error(f"reference at {key_path}", reference, valid_references)
