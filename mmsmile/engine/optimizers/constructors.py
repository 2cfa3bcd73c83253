"""Optimizer constructors that scale the learning rate by layer or by submodule."""

from math import prod
from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from mmsmile.engine.optimizers.parameter_groups import (
    ParameterDefaults,
    build_parameter_groups,
    check_paramwise_cfg,
)
from mmsmile.utils.errors import build_unknown_name_error

NO_WEIGHT_DECAY_SUFFIXES = ("cls_token", "pos_embed")


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(DefaultOptimWrapperConstructor):
    """Layer-wise learning rate decay, with one group per learning rate and weight decay.

    `paramwise_cfg` is `dict(module="backbone", decay=0.75)`. The last layer in that module's
    `get_layer_parameters()` has `decay` times the learning rate, the one before it `decay`² times,
    and so on. One-dimensional parameters, the class token and position embeddings have no weight
    decay. MMEngine's standard keys also apply.
    """

    def add_params(self, params: list[dict[str, Any]], module: nn.Module, **_: Any) -> None:
        """Append the groups of the trainable parameters of `module` to `params`."""
        check_paramwise_cfg(self.paramwise_cfg, self.optimizer_cfg, module, ("module", "decay"))
        layered_modules = {
            name: submodule
            for name, submodule in module.named_modules()
            if hasattr(submodule, "get_layer_parameters")
        }
        module_name = self.paramwise_cfg["module"]
        if module_name not in layered_modules:
            raise build_unknown_name_error(
                "module for layer-wise decay", module_name, layered_modules
            )
        layers = layered_modules[module_name].get_layer_parameters()
        depths = {
            parameter: depth
            for depth, layer in enumerate(reversed(layers), start=1)
            for parameter in layer
        }
        defaults = []
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                depth = depths.get(parameter, 0)
                is_exempt = parameter.ndim <= 1 or name.endswith(NO_WEIGHT_DECAY_SUFFIXES)
                settings = {"weight_decay": 0.0} if is_exempt else {}
                lr_factor = self.paramwise_cfg["decay"] ** depth
                # Sorted by depth, because the log shows the first group's learning rate.
                sort_key = (depth, is_exempt)
                defaults.append(ParameterDefaults(parameter, sort_key, lr_factor, settings))
        params += build_parameter_groups(self, module, defaults)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class RateFactorsConstructor(DefaultOptimWrapperConstructor):
    """Learning rate factors by submodule, with one group per learning rate instead of per tensor.

    `paramwise_cfg` maps a submodule's attribute name to its factor: `dict(fc_cls=3)`. MMEngine's
    standard keys also apply.
    """

    def add_params(self, params: list[dict[str, Any]], module: nn.Module, **_: Any) -> None:
        """Append the groups of the trainable parameters of `module` to `params`."""
        names = {name for key, _ in module.named_parameters() for name in key.split(".")}
        check_paramwise_cfg(self.paramwise_cfg, self.optimizer_cfg, module, sorted(names))
        defaults = []
        for key, parameter in module.named_parameters():
            if parameter.requires_grad:
                lr_factor = prod(self.paramwise_cfg.get(name, 1) for name in key.split("."))
                defaults.append(ParameterDefaults(parameter, lr_factor, lr_factor, {}))
        params += build_parameter_groups(self, module, defaults)
