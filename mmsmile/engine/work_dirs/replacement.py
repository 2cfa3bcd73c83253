"""`train --overwrite`: the new run trains in a hidden subdirectory, then replaces the old run."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from mmsmile.datasets.tasks.parsing import get_task_kind
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.runner.resume import can_resume
from mmsmile.engine.work_dirs.model_files import find_model_files
from mmsmile.engine.work_dirs.run_files import (
    contains_run,
    require_no_foreign_checkpoints,
    stage_run_files,
)
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, get_last_checkpoint
from mmsmile.utils.outputs.transaction import STAGING_SUFFIX

logger = logging.getLogger(__name__)

PENDING_DIRECTORY = f".mmsmile-overwrite{STAGING_SUFFIX}"


def has_pending_run(work_dir: Path) -> bool:
    """Check for an unfinished `--overwrite`.

    Args:
        work_dir: The work directory.

    Returns:
        Whether the pending run has a checkpoint to resume from.
    """
    return (work_dir / PENDING_DIRECTORY / LAST_CHECKPOINT_FILE).exists()


@contextmanager
def open_run_directory(cfg: Config, identity: Mapping[str, str], overwrite: bool) -> Iterator[Path]:
    """Provide the directory to train in. On success, its files are in `cfg.work_dir`.

    Args:
        cfg: The resolved config.
        identity: The stage identity, from `StageInputs.get_identity`.
        overwrite: Whether to replace the run in `cfg.work_dir`.

    Yields:
        `cfg.work_dir`, or its `PENDING_DIRECTORY` if a run is being replaced.

    Raises:
        UserError: If `cfg.work_dir` contains a run that is neither resumed nor replaced.
    """
    directory = _select_directory(cfg, identity, overwrite)
    # Every rank has selected its directory before any file changes.
    barrier()
    if directory == Path(cfg.work_dir):
        yield directory
        return
    if is_main_process():
        if overwrite:
            _delete_run(directory)
        logger.warning("Training in %s. The previous run is kept until the end.", directory)
    barrier()
    try:
        yield directory
    except BaseException:
        if is_main_process() and not contains_run(directory):
            shutil.rmtree(directory, ignore_errors=True)
        raise
    if is_main_process():
        _publish_run(directory, cfg)


def _select_directory(cfg: Config, identity: Mapping[str, str], overwrite: bool) -> Path:
    work_dir = Path(cfg.work_dir)
    pending_directory = work_dir / PENDING_DIRECTORY
    has_pending = has_pending_run(work_dir)
    if not (has_pending or contains_run(work_dir)):
        require_no_foreign_checkpoints(work_dir)
        return work_dir
    if overwrite:
        return pending_directory
    if has_pending and cfg.resume:
        for directory in (pending_directory, work_dir):
            if _has_identity(directory, cfg, identity):
                return directory
        raise UserError(
            f"{work_dir} contains a run and an unfinished --overwrite, and neither has this "
            f"config's settings and data. Resume with the settings in {pending_directory}/"
            "config.py, or delete that directory to continue the earlier run."
        )
    if not can_resume(cfg):
        raise UserError(
            f"{work_dir} already contains a run. Continue it with --resume, replace it with "
            "--overwrite, or choose another directory with --work-dir."
        )
    return work_dir


def _has_identity(directory: Path, cfg: Config, identity: Mapping[str, str]) -> bool:
    """Compare the settings and the data. A resumed run keeps its initial weights."""
    if not (directory / LAST_CHECKPOINT_FILE).exists():
        return False
    meta = read_checkpoint(get_last_checkpoint(directory), get_task_kind(cfg.task))["meta"]
    stored_identity = meta.get("stage_identity") or {}
    return all(stored_identity.get(key) == identity[key] for key in ("settings", "data"))


def _publish_run(pending_directory: Path, cfg: Config) -> None:
    """Replace the previous model's files in one transaction. A failure keeps the pending run."""
    work_dir = pending_directory.parent.absolute()
    relative_paths = [
        path.relative_to(pending_directory)
        for path in pending_directory.rglob("[!.]*")
        if path.is_file()
    ]
    initial_weights_path = Path(cfg.get("load_from") or "").resolve()
    replaced_paths = [
        path
        for path in find_model_files(work_dir / FINAL_CHECKPOINT_FILE)
        if path.resolve() != initial_weights_path or Path(path.name) in relative_paths
    ]
    with stage_run_files(work_dir, cfg, replaced_paths) as stage:
        for relative_path in relative_paths:
            source_path = pending_directory / relative_path
            staged_path = stage.path / relative_path
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source_path, staged_path)
            except OSError:
                # Some file systems have no hard links.
                shutil.copyfile(source_path, staged_path)
    _delete_run(pending_directory)


def _delete_run(directory: Path) -> None:
    # Deleted first, so that a partially deleted run is never resumed.
    (directory / LAST_CHECKPOINT_FILE).unlink(missing_ok=True)
    if directory.exists():
        shutil.rmtree(directory)
