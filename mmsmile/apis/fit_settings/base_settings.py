"""Settings that `fit --base` inherits from the base model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmsmile.config.text_parsing import parse_config_text
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import CONFIG_FILE
from mmsmile.utils.files import MAX_SMALL_FILE_BYTES, read_text

# Model and data settings. Schedules, seeds, devices and paths are specific to one run.
INHERITED_PREFIXES = ("model.", "stride", "amp", "train_dataloader.dataset.pipeline")
# A saved config belongs to a checkpoint only if these task keys match.
TASK_IDENTITY_KEYS = ("base_classes", "novel_classes", "train_data")


def select_inherited_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Select the config overrides that carry over to models fine-tuned from this one.

    Args:
        options: Config overrides of a `fit` call, by dotted key.

    Returns:
        The overrides that match `INHERITED_PREFIXES`, except `model.pretrained`.
    """
    return {
        key: value
        for key, value in options.items()
        if key.startswith(INHERITED_PREFIXES) and key != "model.pretrained"
    }


def copy_architecture(model: Any, base_model: dict[str, Any]) -> None:
    """Copy the submodule configs that the base model's weights and memory depend on.

    Args:
        model: The new model's config, modified in place.
        base_model: The model config stored in the base checkpoint.
    """
    for key in ("backbone", "neck", "rpn_head", "test_cfg"):
        model[key] = base_model[key]
    for key in ("bbox_roi_extractor", "bbox_head", "classifier", "memory"):
        model.roi_head[key] = base_model["roi_head"].get(key)
    for key in ("bbox_head", "memory"):
        model.roi_head[key].num_classes = "$task.num_classes"


def get_base_flip(checkpoint: Path, meta: Mapping[str, Any]) -> bool | None:
    """Get the `augment.flip` setting that a model was trained with.

    Release 0.2.0 recorded it only in the run's `config.py`. That file is parsed and never
    executed, because it may have come with a downloaded model.

    Args:
        checkpoint: Path of the checkpoint.
        meta: The checkpoint's metadata.

    Returns:
        Whether horizontal flipping was enabled, or None if it is not recorded.
    """
    if meta.get("augment"):
        return meta["augment"].get("flip")
    with suppress(UserError, ValueError, KeyError, TypeError):
        text = read_text(checkpoint.with_name(CONFIG_FILE), MAX_SMALL_FILE_BYTES)
        config = parse_config_text(text)
        task = config["task"]
        is_same_task = all(
            json.dumps(task[key]) == json.dumps(meta["task"][key])
            for key in TASK_IDENTITY_KEYS
            if key in task
        )
        flip = config["augment"]["flip"]
        if is_same_task and flip is not None:
            return bool(flip)
    return None
