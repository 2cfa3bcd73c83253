"""Loads the weights of earlier stages into a runner's model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsmile.datasets.tasks.detection import Task
from mmsmile.engine.checkpoint import (
    load_weights_by_class_name,
    read_checkpoint,
    read_trained_task,
    require_compatible_task,
)
from mmsmile.structures.checkpoint_meta import get_pretrained
from mmsmile.utils.errors import UserError
from mmsmile.utils.hashing import digest_file

if TYPE_CHECKING:
    from mmsmile.engine.runner.runner import FewShotRunner

# The keys of the base model's `meta` that a fine-tuned checkpoint copies.
BASE_MODEL_META_KEYS = ("training_data", "training_pool", "settings")


def load_initial_weights(runner: "FewShotRunner", base_path: Path, novel_path: Path | None) -> None:
    """Load the earlier stages' checkpoints, and record their provenance in the runner.

    Args:
        runner: The training runner, before its first step.
        base_path: The config's `load_from`.
        novel_path: The config's `novel_from`, which provides the novel classes' rows of the box
            head.

    Raises:
        UserError: If a checkpoint does not match the task, the model or the other checkpoint.
    """
    base_digest = digest_file(base_path)
    if novel_path:
        novel_meta = _load_stage_weights(runner, novel_path, is_base_model=False)
        if (novel_meta["base_model"] or {}).get("sha256") != base_digest:
            raise UserError(
                f"{novel_path} was trained on another base model than {base_path}, so its box head "
                "rows do not match. Delete its directory, and train that stage again."
            )
    # The base model is loaded last, and overwrites everything except the novel classes' rows.
    meta = _load_stage_weights(runner, base_path, is_base_model=True)
    provenance: dict[str, str] = {key: meta[key] for key in BASE_MODEL_META_KEYS if key in meta}
    runner.base_model = {"path": str(base_path), "sha256": base_digest, **provenance}
    runner.pretrained = get_pretrained(meta)
    # Hooks receive the weights after their expansion to this stage's classes.
    checkpoint = {"meta": meta, "state_dict": runner.detector.state_dict()}
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)


def _load_stage_weights(runner: "FewShotRunner", path: Path, is_base_model: bool) -> dict[str, Any]:
    """Load one earlier stage's checkpoint, and return its `meta`."""
    task = runner.task
    if not isinstance(task, Task):
        raise UserError("load_from is for detectors. A classifier trains in one stage.")
    checkpoint = read_checkpoint(path)
    meta = checkpoint["meta"]
    require_compatible_task(task, read_trained_task(checkpoint), path, is_base_model)
    expansion_options = runner.cfg.get("head_growth", {})
    load_weights_by_class_name(runner.detector, task.classes, checkpoint, path, **expansion_options)
    runner.training_images.update(meta.get("training_images", ()))
    runner.logger.info(f"Loaded {path}. Its training data: {meta['training_data']}")
    return meta
