"""Consistency of `task.backbone`, which names a run and its results, with the model."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from mmsmile.config.standard_settings import get_type_name
from mmsmile.models.backbones.resnet import RESNET_ARCHITECTURES


def correct_backbone_name(task: MutableMapping[str, Any], model: Mapping[str, Any]) -> None:
    """Replace an inherited ResNet name in `task.backbone` if the model has another backbone.

    A backbone config without an `architecture` key ignores `task.backbone`, so the name becomes
    the backbone's type and depth.

    Args:
        task: The config's `task` block, modified in place.
        model: The model config.
    """
    backbone = model.get("backbone") or {}
    name = task.get("backbone")
    is_resnet_name = isinstance(name, str) and name in RESNET_ARCHITECTURES
    if is_resnet_name and backbone.get("type") and "architecture" not in backbone:
        task["backbone"] = f"{get_type_name(backbone)}{backbone.get('depth', '')}"
