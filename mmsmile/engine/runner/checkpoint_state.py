"""Collects a runner's training state as a checkpoint. The `resume` module restores it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmsmile.config.validation_loop import get_curve_split
from mmsmile.engine.checkpoint import Checkpoint, build_checkpoint, build_config_meta
from mmsmile.engine.hooks.checkpoint_hook import get_best_state

if TYPE_CHECKING:
    from mmsmile.engine.runner.runner import FewShotRunner

# `EMAHook` stores the unaveraged weights under this key, and their average under `state_dict`.
EMA_STATE_KEY = "ema_state_dict"
MEMORY_KEY_PREFIX = "roi_head.memory."


def collect_training_state(
    runner: "FewShotRunner", save_optimizer: bool, meta_overrides: Mapping[str, Any]
) -> Checkpoint:
    """Build a checkpoint, and pass it through the `before_save_checkpoint` hooks.

    Args:
        runner: The training runner.
        save_optimizer: Whether to include the state that only resuming needs.
        meta_overrides: Entries of `meta` that replace the runner's, such as the step count.

    Returns:
        The checkpoint's content.
    """
    dataset = runner.train_dataloader.dataset
    meta = {
        **build_config_meta(runner.cfg, runner.task),
        "training_data": dataset.source,
        "training_images": sorted(runner.training_images),
        "training_seed": runner.seed,
        "base_model": runner.base_model,
        "pretrained": runner.pretrained,
        "shot_counts": getattr(dataset, "shot_counts", None),
        "stage_identity": runner.stage_identity,
        **runner.extra_meta,
        "curve": runner.curve,
        "curve_split": get_curve_split(runner.cfg),
        "best_checkpoints": get_best_state(runner),
        "epoch": runner.epoch,
        "iter": runner.iter,
        "kept_checkpoints": runner.message_hub.get_info("keep_ckpt_ids", []),
        **meta_overrides,
    }
    optimizer_state = runner.optim_wrapper.state_dict() if save_optimizer else None
    checkpoint = build_checkpoint(runner.detector, meta, optimizer_state)
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    if EMA_STATE_KEY in checkpoint:
        # With `update_buffers`, the hook would average unrelated entries of the replay memory.
        for key, value in runner.detector.state_dict().items():
            if MEMORY_KEY_PREFIX in key:
                checkpoint["state_dict"][key] = value
    if not save_optimizer:
        checkpoint.pop(EMA_STATE_KEY, None)
    return checkpoint
