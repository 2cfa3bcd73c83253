"""The lock, the saved config and the shot file in a training run's work directory."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import is_main_process

from mmsmile.config.text_parsing import parse_config_text
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.filenames import (
    CONFIG_FILE,
    FINAL_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    SHOTS_FILE,
    TRAIN_COMMAND,
    list_checkpoints,
    read_coco_provenance,
)
from mmsmile.utils.files import read_text
from mmsmile.utils.outputs.transaction import (
    OutputStage,
    get_manifest_name,
    list_generated_files,
    stage_outputs,
)

# A number is appended to a name that a user's file already has.
RUN_FILE_PATTERN = re.compile(r"config(_\d+)?\.py|shots(_\d+)?\.json")
SHOT_PROVENANCE_KEYS = {"format_version", "source", "shots", "seed"}
TASK_DATA_KEYS = ("train_data", "shot_data", "val_data", "test_data")
# The loader workers of a killed run hold its lock for another five seconds.
LOCK_TIMEOUT_SECONDS = 10


def contains_run(directory: Path) -> bool:
    """Check for a finished or resumable training run.

    Args:
        directory: A work directory, which need not exist.

    Returns:
        Whether it has a final checkpoint or a `last_checkpoint` file.
    """
    names = (FINAL_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE)
    return any((directory / name).exists() for name in names)


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Hold an exclusive lock on a work directory, on rank 0.

    Args:
        work_dir: The directory to lock.

    Raises:
        UserError: If another process holds the lock for `LOCK_TIMEOUT_SECONDS`.
    """
    lock_path = work_dir / ".lock"
    lock = FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS)
    try:
        if is_main_process():
            lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Timed out after {LOCK_TIMEOUT_SECONDS} s acquiring {lock_path}: another process is "
            f"training in work_dir={work_dir}. Wait for it to exit, or pass a different --work-dir."
        ) from error
    try:
        yield
    finally:
        lock.release()


def require_no_foreign_checkpoints(directory: Path) -> None:
    """Reject a directory in which training could replace or delete another program's weights.

    Args:
        directory: A work directory that contains no run.

    Raises:
        UserError: If a file has the name of a periodic or best checkpoint.
    """
    names = [path.name for path in list_checkpoints(directory)]
    # A run that was killed during its first save has left its manifest.
    if names and not (directory / get_manifest_name(TRAIN_COMMAND)).exists():
        raise UserError(
            f"{directory} contains {format_items(names, 3)}, and training writes files with such "
            "names. Move them, or choose another directory with --work-dir."
        )


@contextmanager
def stage_run_files(
    directory: Path, cfg: Config, replaced_paths: Collection[Path] = ()
) -> Iterator[OutputStage]:
    """Stage files that replace a run's generated config and shot file.

    Args:
        directory: The work directory.
        cfg: The resolved config. The data files of its task are never deleted.
        replaced_paths: Additional files to replace or delete.

    Yields:
        The stage, whose files are published on success.
    """
    with stage_outputs(directory, TRAIN_COMMAND) as stage:
        directory = stage.output_directory
        if not stage.has_manifest and contains_run(directory):
            stage.adopt_files(_find_legacy_run_files(directory))
        stage.adopt_files(replaced_paths)
        for path in list_generated_files(directory, TRAIN_COMMAND):
            if not (RUN_FILE_PATTERN.fullmatch(path.name) or path in replaced_paths):
                stage.retain_file(path)
        for key in TASK_DATA_KEYS:
            if cfg.task.get(key):
                stage.retain_file(Path(cfg.task.data_root, cfg.task[key]))
        yield stage


def _find_legacy_run_files(directory: Path) -> list[Path]:
    """Find the unedited files of releases up to 0.2.0, which wrote no manifest."""
    paths = []
    if read_coco_provenance(directory / SHOTS_FILE).keys() == SHOT_PROVENANCE_KEYS:
        paths.append(directory / SHOTS_FILE)
    with suppress(UserError, KeyError):
        text = read_text(directory / CONFIG_FILE)
        if Config(parse_config_text(text)).pretty_text == text:
            paths.append(directory / CONFIG_FILE)
    return paths
