"""Saves checkpoints so that a process killed at any moment leaves one to resume from."""

from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from mmsmile.utils.errors import require_known_names
from mmsmile.utils.filenames import LAST_CHECKPOINT_FILE
from mmsmile.utils.files import write_atomically

# Resuming and overwriting find checkpoints by their standard names, in the work directory.
# fmt: off
SUPPORTED_KEYS = (
    "interval", "by_epoch", "save_begin", "save_last", "max_keep_ckpts", "save_optimizer",
    "save_param_scheduler", "save_best", "rule", "greater_keys", "less_keys",
)
# fmt: on
BEST_PATH_PREFIX = "best_ckpt"


def get_best_state(runner: Any) -> dict[str, Any]:
    """Read the state of `save_best` from the message hub.

    Args:
        runner: The training runner.

    Returns:
        The best scores and the file names of their checkpoints, by message hub key.
    """
    return {
        key: Path(value).name if key.startswith(BEST_PATH_PREFIX) else float(value)
        for key, value in runner.message_hub.runtime_info.items()
        if key.startswith((BEST_PATH_PREFIX, "best_score"))
    }


def restore_best_state(runner: Any, state: dict[str, Any]) -> None:
    """Write the state of `save_best` to the message hub.

    Args:
        runner: The training runner.
        state: The result of `get_best_state`. File names are resolved in `runner.work_dir`.
    """
    for key, value in state.items():
        if key.startswith(BEST_PATH_PREFIX):
            value = str(Path(runner.work_dir, Path(value).name))
        runner.message_hub.update_info(key, value)


def _get_best_paths(runner: Any) -> set[str]:
    items = runner.message_hub.runtime_info.items()
    return {path for key, path in items if key.startswith(BEST_PATH_PREFIX)}


class AtomicCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that deletes an old checkpoint only after the new one is saved.

    MMEngine's hook deletes first, and truncates `last_checkpoint` to rewrite it. The runner uses
    this class wherever a config names `CheckpointHook`.

    Args:
        **kwargs: The arguments of `CheckpointHook` that are in `SUPPORTED_KEYS`.
    """

    keep_ckpt_ids: Any
    best_ckpt_path: Any
    best_ckpt_path_dict: Any
    _default_greater_keys = [*CheckpointHook._default_greater_keys, "AP"]  # noqa: RUF012

    def __init__(self, **kwargs: Any) -> None:
        require_known_names("or unsupported key of CheckpointHook", kwargs, SUPPORTED_KEYS)
        super().__init__(**kwargs)

    def _save_best_checkpoint(self, runner: Any, metrics: Any) -> None:
        """Delete the previous best checkpoint only after the new one is saved."""
        if not self.save_best:
            return
        previous_paths = _get_best_paths(runner)
        self.best_ckpt_path = None
        self.best_ckpt_path_dict = dict.fromkeys(self.key_indicators)
        super()._save_best_checkpoint(runner, metrics)
        if is_main_process():
            for path in previous_paths - _get_best_paths(runner):
                Path(path).unlink(missing_ok=True)

    def _save_checkpoint_with_step(self, runner: Any, step: int, meta: dict[str, Any]) -> None:
        """Save a checkpoint, point `last_checkpoint` to it, then delete the expired ones."""
        expired_steps: list[int] = []
        if self.max_keep_ckpts > 0:
            steps = [saved_step for saved_step in self.keep_ckpt_ids if saved_step != step]
            steps.append(step)
            expired_steps = steps[: -self.max_keep_ckpts]
            self.keep_ckpt_ids = steps[-self.max_keep_ckpts :]
            runner.message_hub.update_info("keep_ckpt_ids", self.keep_ckpt_ids)
        filename = self.filename_tmpl.format(step)
        self.last_ckpt = str(Path(self.out_dir, filename))
        runner.save_checkpoint(
            self.out_dir, filename, save_optimizer=self.save_optimizer, meta=meta
        )
        if is_main_process():
            with write_atomically(Path(runner.work_dir, LAST_CHECKPOINT_FILE)) as temporary_path:
                temporary_path.write_text(filename, encoding="utf-8")
            for expired_step in expired_steps:
                Path(self.out_dir, self.filename_tmpl.format(expired_step)).unlink(missing_ok=True)
