"""Optimizer wrappers for mixed precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.optim import OptimWrapper
from torch import nn

from mmsmile.config.standard_settings import get_type_name
from mmsmile.utils.devices import has_bfloat16
from mmsmile.utils.errors import UserError, build_unknown_name_error

AMP_WRAPPER_TYPE = "AmpOptimWrapper"


@OPTIM_WRAPPERS.register_module()
class Bfloat16OptimWrapper(OptimWrapper):
    """Trains in bfloat16 on a CPU or a GPU.

    `AmpOptimWrapper` rejects a CPU, and scales the loss, which bfloat16 does not need.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        """Enable bfloat16 autocast on the model's device."""
        device = next(model.parameters()).device.type
        with super().optim_context(model), torch.autocast(device, dtype=torch.bfloat16):
            yield


def configure_mixed_precision(
    wrapper_cfg: dict[str, Any], amp: bool | str, device: str
) -> dict[str, Any]:
    """Select the optimizer wrapper for a precision setting.

    Mixed precision is bfloat16, except on a GPU without bfloat16 instructions, which uses float16.

    Args:
        wrapper_cfg: The config's `optim_wrapper`.
        amp: True, False, "cuda" for GPUs only, or "native" for GPUs and for CPUs with bfloat16
            instructions.
        device: "cpu" or "cuda".

    Returns:
        A copy of `wrapper_cfg` with another `type`, or `wrapper_cfg` itself for full precision.

    Raises:
        UserError: If `amp` is invalid, or would replace a custom wrapper.
    """
    if amp not in (True, False, "cuda", "native"):
        raise build_unknown_name_error("value of amp", amp, ["True", "False", "cuda", "native"])
    type_name = get_type_name(wrapper_cfg)
    # A loss scale or a dtype in the config also selects MMEngine's wrapper.
    has_amp_keys = bool({"loss_scale", "dtype"} & wrapper_cfg.keys())
    requests_amp_wrapper = has_amp_keys or type_name == AMP_WRAPPER_TYPE
    if amp and device == "cuda" and (requests_amp_wrapper or not has_bfloat16(device)):
        mixed_cfg = {"loss_scale": "dynamic", **wrapper_cfg, "type": AMP_WRAPPER_TYPE}
    elif amp in (True, device) or (amp == "native" and has_bfloat16(device)):
        mixed_cfg = {**wrapper_cfg, "type": Bfloat16OptimWrapper.__name__}
    else:
        return wrapper_cfg
    if type_name not in ("", "OptimWrapper", AMP_WRAPPER_TYPE, Bfloat16OptimWrapper.__name__):
        raise UserError(f"amp={amp} would replace optim_wrapper.type={type_name}. Set amp=False.")
    return mixed_cfg
