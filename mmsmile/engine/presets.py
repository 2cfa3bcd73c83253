"""Inference presets that trade accuracy for speed."""

from typing import Any

import torch

from mmsmile.utils.devices import has_bfloat16
from mmsmile.utils.errors import build_unknown_name_error

PRESETS = ("fast",)
FAST_MAX_PROPOSAL_COUNT = 300


def apply_preset(detector: Any, preset: str | None) -> Any:
    """Apply an inference preset in place.

    "fast" limits the number of proposals, and uses half precision if the device supports it.

    Args:
        detector: A detector that is already on its device.
        preset: One of `PRESETS`, or None for no change.

    Returns:
        `detector`.
    """
    if preset is None:
        return detector
    if preset not in PRESETS:
        raise build_unknown_name_error("preset", preset, PRESETS)
    rpn_cfg = detector.rpn_head.test_cfg
    rpn_cfg["max_per_img"] = min(rpn_cfg["max_per_img"], FAST_MAX_PROPOSAL_COUNT)
    device = next(detector.parameters()).device.type
    if device == "cuda" or has_bfloat16(device):
        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float16
        detector.predict = torch.autocast(device, dtype)(detector.predict)
    return detector
