"""Config file lookup and loading, and the application of overrides."""

import ast
import os
import sys
from collections.abc import Mapping
from logging import LogRecord
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.utils import import_modules_from_strings

from mmsmile.config.backbone_name import correct_backbone_name
from mmsmile.config.options import (
    EARLIER_OPTIONS,
    EARLIER_PREFIX,
    PRETRAINING_KEYS,
    select_earlier_options,
    validate_option,
)
from mmsmile.config.standard_settings import get_type_name
from mmsmile.utils.errors import UserError, build_unknown_name_error
from mmsmile.utils.files import read_text
from mmsmile.utils.setup_env import register_all_modules

_PACKAGE_ROOT = Path(__file__).resolve().parents[1]
# The built-in configs are inside the package in a wheel, and next to it in a checkout.
CONFIG_ROOT = (
    _PACKAGE_ROOT / "configs"
    if (_PACKAGE_ROOT / "configs").is_dir()
    else _PACKAGE_ROOT.parent / "configs"
)

TRAINING_KEYS = (
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "schedule", "frozen"),
    *("val_dataloader", "val_cfg", "val_evaluator", "load_from", "novel_from", "resume"),
    EARLIER_OPTIONS,
)

# Testing needs no `EMAHook`: a checkpoint's `state_dict` already contains the averaged weights.
TRAINING_HOOKS = ("EMAHook", "EarlyStoppingHook")

# Lets a config in any directory use `_base_ = "{{$MMSMILE_CONFIGS:configs}}/tfa/r101_voc_base.py"`.
os.environ.setdefault("MMSMILE_CONFIGS", str(CONFIG_ROOT))


def find_config(path: str | Path) -> Path:
    """Locate a config file.

    Args:
        path: A file path, or the name of a built-in config such as "tfa/r101_voc_base.py".

    Returns:
        The file. A file at `path` takes precedence over a built-in config.

    Raises:
        UserError: If there is no such config.
    """
    for candidate in (Path(path), CONFIG_ROOT / path, CONFIG_ROOT.parent / path):
        if candidate.is_file():
            return candidate
    builtin_configs = [
        str(file.relative_to(CONFIG_ROOT.parent)) for file in CONFIG_ROOT.glob("[!_]*/*.py")
    ]
    raise build_unknown_name_error("config file", str(path), sorted(builtin_configs))


def resolve_alias(file: Path) -> Path:
    """Follow alias configs, which contain only `_base_ = "other.py"` and define the same run.

    Args:
        file: A config file.

    Returns:
        The first config in the chain that is not an alias.
    """
    match ast.parse(read_text(file)).body:
        case [ast.Assign(targets=[ast.Name(id="_base_")], value=ast.Constant(value=str(base)))]:
            if (file.parent / base).is_file():
                return resolve_alias(file.parent / base)
    return file


def load_config(path: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Read a config file and apply overrides.

    Args:
        path: A file path, or the name of a built-in config.
        options: Overrides by dotted key, such as {"task.split": 2}.

    Returns:
        The unresolved config. See `resolve_config`.

    Raises:
        UserError: If the file is missing or invalid, or an override is invalid.
    """
    register_all_modules()
    file = find_config(path)
    MMLogger.get_current_instance().addFilter(_filter_environment_notice)
    try:
        cfg = Config.fromfile(str(file), import_custom_modules=False, lazy_import=False)
    except Exception as error:  # A config is Python code, and can raise any exception.
        raise UserError(f"Cannot read the config {file}: {error}") from error
    if not isinstance(cfg.get("task"), dict):
        raise UserError(f"{file} has no `task` block. Add one, or inherit a built-in config.")
    apply_options(cfg, options or {})
    return cfg


def remove_training_settings(cfg: Config) -> Config:
    """Remove the training and validation settings, which testing does not need.

    Args:
        cfg: The config, modified in place.

    Returns:
        `cfg` itself.
    """
    for key in TRAINING_KEYS:
        cfg.pop(key, None)
    cfg.task.pop("val_data", None)
    if cfg.get("custom_hooks"):
        cfg.custom_hooks = [
            hook for hook in cfg.custom_hooks if get_type_name(hook) not in TRAINING_HOOKS
        ]
    return cfg


def _filter_environment_notice(record: LogRecord) -> bool:
    """Drop the message about `MMSMILE_CONFIGS` that mmengine logs for every config it reads."""
    return "`MMSMILE_CONFIGS`" not in record.getMessage()


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Apply overrides, and store those for the earlier stages in `cfg.earlier_options`.

    Args:
        cfg: The config, modified in place.
        options: Overrides by dotted key.

    Raises:
        UserError: If an override has an unknown key or an invalid value.
    """
    has_earlier_stage = options.get("task.base_config", cfg.task.get("base_config"))
    earlier_options = select_earlier_options(options) if has_earlier_stage else {}
    if earlier_options:
        cfg[EARLIER_OPTIONS] = {**cfg.get(EARLIER_OPTIONS, {}), **earlier_options}
    for key, value in options.items():
        if key.startswith(EARLIER_PREFIX) or (has_earlier_stage and key in PRETRAINING_KEYS):
            continue
        validate_option(cfg, key, value)
        try:
            cfg.merge_from_dict({key: value})
        except (TypeError, LookupError, AttributeError) as error:
            raise UserError(f"Cannot set {key} with --cfg-options: {error}") from error
    correct_backbone_name(cfg.task, cfg.get("model") or {})
    if "custom_imports" in cfg:
        _import_custom_modules(cfg)


def _import_custom_modules(cfg: Config) -> None:
    """Import `cfg.custom_imports`, with the config's directory on `sys.path`.

    A config is executed anyway, so importing its sibling modules requires no further trust.
    """
    config_directory = str(Path(cfg.filename).resolve().parent)
    if config_directory not in sys.path:
        sys.path.append(config_directory)
    try:
        import_modules_from_strings(**cfg.custom_imports)
    except ImportError as error:
        raise UserError(f"{cfg.filename}, custom_imports: {error.__context__ or error}") from error
