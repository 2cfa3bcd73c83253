"""Builds the config that `fit` starts from, for a new model or from a base model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsmile.apis.fit_settings import plan
from mmsmile.apis.fit_settings.base_settings import (
    copy_architecture,
    get_base_flip,
)
from mmsmile.config.loading import CONFIG_ROOT, load_config
from mmsmile.config.type_allowlist import require_registered_types
from mmsmile.structures.annotations import Annotations
from mmsmile.utils.errors import (
    UserError,
    format_items,
)


def build_new_model_config(train_set: Annotations) -> Config:
    """Build the config of a new model.

    Args:
        train_set: The valid training annotations.

    Returns:
        The unresolved config, with the classes and the image size set.
    """
    cfg = load_config(CONFIG_ROOT / "fit/new_model.py")
    cfg.task.update(base_classes=[], novel_classes=list(train_set.classes))
    long_side = plan.choose_long_side(train_set.records)
    cfg.image_size = (long_side, long_side)
    return cfg


def build_finetuning_config(
    base_checkpoint: Path, base_meta: dict[str, Any], train_set: Annotations
) -> Config:
    """Build the config that adds classes to a base model.

    Args:
        base_checkpoint: The base model's checkpoint.
        base_meta: Its `meta`.
        train_set: The valid training annotations.

    Returns:
        The unresolved config, with the base model's architecture and image size.

    Raises:
        UserError: If the base model has no RoI memory, or a fixed number of classes.
    """
    roi_head = base_meta["model"]["roi_head"]
    classifier = roi_head.get("classifier") or {}
    if not roi_head.get("memory") or classifier.get("type") == "ETFClassifier":
        raise UserError(
            f"{base_checkpoint} cannot take more classes. --base takes a model of `fit`, or of a "
            "dinov2_s config other than DiGeo's. Fine-tune any other with `mmsmile train`."
        )
    require_registered_types(base_meta["model"], base_checkpoint)
    cfg = load_config(CONFIG_ROOT / "fit/more_classes.py")
    base_classes = base_meta["classes"]
    novel_classes = [name for name in train_set.classes if name not in base_classes]
    print(
        f"Keeping the {len(base_classes)} classes of {base_checkpoint}, and adding "
        f"{format_items(novel_classes, 20) or 'none'}"
    )
    cfg.task.update(
        base_classes=base_classes,
        novel_classes=novel_classes,
        backbone=base_meta["task"]["backbone"],
    )
    cfg.load_from = str(base_checkpoint)
    cfg.image_size = base_meta["test_pipeline"][1]["image_size"]
    copy_architecture(cfg.model, base_meta["model"])
    # The base classes that the training set annotates need no pseudo-labels.
    pseudo_label_hook = cfg.custom_hooks[0]
    pseudo_label_hook.labelled = [
        base_classes.index(name) for name in train_set.classes if name in base_classes
    ]
    return cfg


def get_base_augment(
    base_checkpoint: Path, base_meta: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, bool]:
    """Get the base model's `augment` settings. A flip that is not recorded counts as disabled.

    Args:
        base_checkpoint: The base model's checkpoint.
        base_meta: Its `meta`.
        options: The user's overrides.

    Returns:
        The settings by key.
    """
    flip = get_base_flip(base_checkpoint, base_meta)
    if flip is None and "augment.flip" not in options:
        print(
            f"{base_checkpoint} does not record augment.flip, so it is False unless an option "
            "sets it"
        )
    return {**(base_meta.get("augment") or {}), "flip": bool(flip)}
