"""The types that a config stored in a checkpoint may name, to prevent arbitrary code execution."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS, WEIGHT_INITIALIZERS

from mmsmile.utils.errors import UserError
from mmsmile.utils.setup_env import register_all_modules

REGISTRIES = (MODELS, TASK_UTILS, TRANSFORMS, WEIGHT_INITIALIZERS)
# mmcv resolves these names without a registry.
MMCV_OPS = ("nms", "soft_nms", "RoIAlign")
# Classes in these modules `eval` an argument, or load a config, pickle or model that it names.
UNSAFE_MODULES = (
    "mmdet.datasets.transforms.text_transformers",
    "mmdet.models.dense_heads.atss_vlfusion_head",
    "mmdet.models.detectors.kd_one_stage",
    "mmdet.models.detectors.lad",
    "mmdet.models.language_models",
    "mmdet.models.task_modules.tracking",
)


def require_registered_types(node: Any, path: Path) -> None:
    """Reject a stored config that names a type outside the allowlist.

    mmengine imports any unregistered type name, and mmcv passes the NMS type to `eval`.

    Args:
        node: The config, or any value nested in it.
        path: The checkpoint that contains the config, for the error message.

    Raises:
        UserError: If a type is unregistered or unsafe.
    """
    if isinstance(node, Mapping):
        for key, value in node.items():
            if key in ("type", "resize_type", "_scope_") and not is_allowed_type(value):
                raise UserError(
                    f"{path} names the type {value!r}, which is not registered or could run code. "
                    "For a custom type, import its module first, or run `mmsmile test` with its "
                    "config."
                )
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            require_registered_types(item, path)


def is_allowed_type(name: object) -> bool:
    """Check a type name against the allowlist.

    Args:
        name: The value of a `type`, `resize_type` or `_scope_` key.

    Returns:
        Whether it is the "mmdet" scope, one of `MMCV_OPS`, or a registered type with no base
        class from `UNSAFE_MODULES`.
    """
    if not isinstance(name, str):
        return False
    name = name.removeprefix("mmdet.")
    if not name.isidentifier():
        return False
    register_all_modules()
    if name in ("mmdet", *MMCV_OPS):
        return True
    registries = [*REGISTRIES, *(registry.root for registry in REGISTRIES)]
    entries = [
        registry.module_dict[name] for registry in registries if name in registry.module_dict
    ]
    base_classes = [base for entry in entries for base in getattr(entry, "__mro__", [entry])]
    is_unsafe = any(base.__module__.startswith(UNSAFE_MODULES) for base in base_classes)
    return bool(entries) and not is_unsafe
