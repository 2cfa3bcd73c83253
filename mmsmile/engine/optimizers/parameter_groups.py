"""Validation and application of MMEngine's standard `paramwise_cfg` keys."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from mmsmile.utils.errors import UserError, require_known_names

# fmt: off
STANDARD_KEYS = (
    "custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult",
    "flat_decay_mult", "dcn_offset_lr_mult", "bypass_duplicate",
)
MULTIPLIERS = ("lr_mult", "decay_mult")
OPTIMIZER_KEYS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps")
# fmt: on


class ParameterDefaults(NamedTuple):
    """A trainable parameter's optimizer settings, before the standard keys are applied.

    Attributes:
        parameter: The parameter.
        sort_key: Determines the order of the groups. Different keys give different groups.
        lr_factor: The factor on the learning rate.
        settings: Optimizer settings that a standard key can override.
    """

    parameter: nn.Parameter
    sort_key: Any
    lr_factor: float
    settings: dict[str, float]


def check_paramwise_cfg(
    paramwise_cfg: Mapping[str, Any],
    optimizer_cfg: Mapping[str, Any],
    model: nn.Module,
    extra_keys: Iterable[str] = (),
) -> None:
    """Reject keys that would have no effect.

    Args:
        paramwise_cfg: The config's `optim_wrapper.paramwise_cfg`.
        optimizer_cfg: The config's `optim_wrapper.optimizer`.
        model: The model to optimize.
        extra_keys: The keys that the constructor accepts in addition to `STANDARD_KEYS`.

    Raises:
        UserError: If a key is unknown, or matches no parameter of `model`.
    """
    require_known_names("key in paramwise_cfg", paramwise_cfg, [*STANDARD_KEYS, *extra_keys])
    if "flat_decay_mult" in paramwise_cfg and optimizer_cfg.get("weight_decay") is None:
        raise UserError("paramwise_cfg.flat_decay_mult needs optimizer.weight_decay.")
    names = [name for name, _ in model.named_parameters()]
    valid_keys = dict.fromkeys((*MULTIPLIERS, *OPTIMIZER_KEYS, *optimizer_cfg))
    for pattern, settings in paramwise_cfg.get("custom_keys", {}).items():
        if not any(pattern in name for name in names):
            raise UserError(f"paramwise_cfg.custom_keys: no parameter's name contains {pattern!r}.")
        require_known_names(f"key in paramwise_cfg.custom_keys.{pattern}", settings, valid_keys)


def build_parameter_groups(
    constructor: DefaultOptimWrapperConstructor,
    model: nn.Module,
    defaults: Iterable[ParameterDefaults],
) -> list[dict[str, Any]]:
    """Apply the standard keys, and group the parameters that have equal settings.

    Args:
        constructor: Provides the base learning rate, the base weight decay and `paramwise_cfg`.
        model: The model to optimize.
        defaults: One entry for each trainable parameter.

    Returns:
        The optimizer's parameter groups, ordered by sort key.
    """
    overrides = _get_standard_settings(constructor, model)
    parameters_by_key = defaultdict(list)
    settings_by_key = {}
    for parameter, sort_key, lr_factor, default_settings in defaults:
        settings = {"lr": constructor.base_lr, **default_settings, **overrides.get(parameter, {})}
        settings["lr"] *= lr_factor
        key = (sort_key, repr(settings))
        parameters_by_key[key].append(parameter)
        settings_by_key[key] = settings
    return [
        {"params": parameters_by_key[key], **settings_by_key[key]}
        for key in sorted(parameters_by_key)
    ]


def _get_standard_settings(
    constructor: DefaultOptimWrapperConstructor, model: nn.Module
) -> dict[nn.Parameter, dict[str, Any]]:
    """Return the settings that MMEngine's default constructor gives each parameter."""
    standard_cfg = {k: v for k, v in constructor.paramwise_cfg.items() if k in STANDARD_KEYS}
    groups: list[dict[str, Any]] = []
    if standard_cfg:
        wrapper_cfg = {"optimizer": constructor.optimizer_cfg}
        DefaultOptimWrapperConstructor(wrapper_cfg, standard_cfg).add_params(groups, model)
    ignored_keys = ("params", *MULTIPLIERS)
    settings = {}
    for group in groups:
        # With only `lr_mult`, MMEngine repeats the base weight decay, which is not an override.
        has_only_lr_mult = "lr_mult" in group and "decay_mult" not in group
        if has_only_lr_mult and group.get("weight_decay") == constructor.base_wd:
            group.pop("weight_decay", None)
        settings[group["params"][0]] = {k: v for k, v in group.items() if k not in ignored_keys}
    return settings
