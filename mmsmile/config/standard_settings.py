"""Accessors for standard mmengine settings, and rejection of those that would have no effect."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from mmsmile.utils.errors import UserError

# Top-level keys that mmengine does not read, most from MMDetection 2, and their replacements.
IGNORED_KEY_REPLACEMENTS = {
    "checkpoint_config": "default_hooks.checkpoint",
    "data_preprocessor": "model.data_preprocessor",
    "evaluation": "train_cfg.val_interval",
    "fp16": "amp",
    "log_config": "default_hooks.logger",
    "lr_config": "param_scheduler",
    "optimizer": "optim_wrapper.optimizer",
    "optimizer_config": "optim_wrapper",
    "resume_from": "--resume",
    "runner": "train_cfg",
    "runner_type": "custom_hooks",
    "test_pipeline": "test_dataloader.dataset.pipeline",
    "total_epochs": "train_cfg.max_epochs",
    "train_pipeline": "train_dataloader.dataset.pipeline",
}
STREAM_SAMPLERS = ("StreamBatchSampler", "EpisodeSampler")
EPOCH_SAMPLER = "EpochBatchSampler"


def is_epoch_based(cfg: Config) -> bool:
    """Check the time unit of the training loop.

    Args:
        cfg: A config with `train_cfg`.

    Returns:
        True if the loop counts epochs, False if it counts steps.
    """
    return "max_iters" not in cfg.train_cfg or "max_epochs" in cfg.train_cfg


def list_hook_configs(cfg: Config) -> list[Mapping[str, Any]]:
    """List the hook configs.

    Args:
        cfg: A config.

    Returns:
        The enabled `default_hooks`, then the `custom_hooks`.
    """
    hooks = (*(cfg.get("default_hooks") or {}).values(), *(cfg.get("custom_hooks") or ()))
    return [hook for hook in hooks if isinstance(hook, Mapping)]


def list_scheduler_configs(cfg: Config) -> list[Mapping[str, Any]]:
    """List the parameter scheduler configs.

    Args:
        cfg: A config, whose `param_scheduler` may be missing, one config or a list.

    Returns:
        The scheduler configs, in order.
    """
    schedulers = cfg.get("param_scheduler") or []
    return [schedulers] if isinstance(schedulers, Mapping) else list(schedulers)


def get_type_name(component: Mapping[str, Any] | None) -> str:
    """Get the type name of a component config.

    Args:
        component: A config whose `type` is a name or a class, or None.

    Returns:
        The name without its registry scope, or "" if there is no `type`.
    """
    name = (component or {}).get("type", "")
    return getattr(name, "__name__", str(name)).rpartition(".")[2]


def require_supported_settings(cfg: Config) -> None:
    """Reject settings that the runner would ignore.

    Args:
        cfg: A resolved config.

    Raises:
        UserError: Naming the first unsupported setting and the reason.
    """
    for name in ("val_dataloader", "test_dataloader"):
        if cfg.get(name):
            _validate_evaluation_loader(name, cfg[name])
    if cfg.get("train_cfg"):
        _validate_top_level_keys(cfg)
        _validate_training_loader(cfg)
        _validate_time_units(cfg)


def _build_unsupported_error(setting: str, reason: str) -> UserError:
    return UserError(f"{setting} is not supported: {reason}.")


def _validate_top_level_keys(cfg: Config) -> None:
    for key, replacement in IGNORED_KEY_REPLACEMENTS.items():
        value: Any = cfg
        for name in replacement.split("."):
            value = (value or {}).get(name)
        # A config may define a top-level variable, and use it under the replacement key.
        if cfg.get(key) and not _is_merged_into(cfg[key], value):
            raise _build_unsupported_error(
                f"The top-level key {key}", f"it has no effect. Use {replacement}"
            )
    if not isinstance(cfg.get("resume") or False, bool):
        raise _build_unsupported_error(
            f"resume={cfg.resume!r}", "True continues the run in work_dir"
        )
    for key in ("val_begin", "dynamic_intervals"):
        if cfg.train_cfg.get(key) and not cfg.get("val_cfg"):
            raise _build_unsupported_error(f"train_cfg.{key}", "it needs train_cfg.val_interval")


def _is_merged_into(variable: Any, value: Any) -> bool:
    """Return whether `value` derives from `variable`. An inherited dict may have added keys."""
    if isinstance(variable, Mapping) and isinstance(value, Mapping):
        return variable.keys() <= value.keys() and variable.get("type") in (None, value.get("type"))
    return bool(variable == value)


def _validate_evaluation_loader(name: str, loader: Mapping[str, Any]) -> None:
    for key in ("drop_last", "num_batch_per_epoch"):
        if loader.get(key):
            raise _build_unsupported_error(
                f"{name}.{key}", "every image is evaluated. Select the images in `task`"
            )
    is_shuffled = (loader.get("sampler") or {}).get("shuffle", True)
    if is_shuffled and get_type_name(loader.get("dataset")) == "EpisodeDataset":
        raise _build_unsupported_error(
            f"{name}.sampler.shuffle=True", "reports pair episodes by their order"
        )


def _validate_training_loader(cfg: Config) -> None:
    loader = cfg.train_dataloader
    batch_sampler = get_type_name(loader.get("batch_sampler"))
    is_stream = batch_sampler in STREAM_SAMPLERS
    loop = get_type_name(cfg.train_cfg)
    lacks_stream_sampler = loop == "StreamTrainLoop" and batch_sampler in ("", EPOCH_SAMPLER)
    if (is_stream and is_epoch_based(cfg)) or lacks_stream_sampler:
        raise _build_unsupported_error(
            f"train_cfg.type={loop} with train_dataloader.batch_sampler={batch_sampler or None}",
            f"use EpochBasedTrainLoop with {EPOCH_SAMPLER}, or StreamTrainLoop with "
            "StreamBatchSampler",
        )
    if not (is_stream or batch_sampler == EPOCH_SAMPLER):
        return
    sampler = loader.get("sampler") or {}
    sampler_types = ("DefaultSampler", "InfiniteSampler") if is_stream else ("DefaultSampler",)
    if get_type_name(sampler) not in sampler_types:
        raise _build_unsupported_error(
            f"train_dataloader.sampler.type={get_type_name(sampler)}",
            f"{batch_sampler} orders the samples. Replace train_dataloader.batch_sampler too",
        )
    if not sampler.get("round_up", True) and not is_stream:
        raise _build_unsupported_error(
            "train_dataloader.sampler.round_up=False", "every batch is full. Set it to True"
        )
    if not sampler.get("shuffle", True) and batch_sampler == "EpisodeSampler":
        raise _build_unsupported_error(
            "train_dataloader.sampler.shuffle=False", "episodes are random"
        )
    if is_stream and loader.get("num_batch_per_epoch") is not None:
        raise _build_unsupported_error(
            "train_dataloader.num_batch_per_epoch", "this run has no epochs. Set schedule.steps"
        )
    if not is_stream and loader.get("total_batch_size") and "batch_size" in loader:
        raise _build_unsupported_error(
            "train_dataloader.total_batch_size", "this config sets batch_size, for each process"
        )


def _validate_time_units(cfg: Config) -> None:
    """Reject a scheduler or hook in the wrong time unit: mmengine would not run or resume it."""
    by_epoch = is_epoch_based(cfg)
    unit = "epochs" if by_epoch else "steps"
    for scheduler in list_scheduler_configs(cfg):
        name = get_type_name(scheduler)
        is_per_step = scheduler.get("convert_to_iter_based") or not scheduler.get("by_epoch", True)
        if not by_epoch and not is_per_step and "Plateau" not in name:
            raise _build_unsupported_error(
                f"param_scheduler's {name} with by_epoch=True", f"this run counts {unit}"
            )
    for hook in list_hook_configs(cfg):
        is_periodic = get_type_name(hook) == "CheckpointHook" and hook.get("interval", -1) > 0
        if is_periodic and hook.get("by_epoch", True) != by_epoch:
            raise _build_unsupported_error(
                f"CheckpointHook with by_epoch={not by_epoch}", f"this run counts {unit}"
            )
