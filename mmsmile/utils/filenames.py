"""Names of the output files of training and testing, and lookups of these files."""

import re
from pathlib import Path
from typing import Any

import msgspec

from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_text, read_typed_json

CONFIG_FILE = "config.py"
FINAL_CHECKPOINT_FILE = "final.pth"
LAST_CHECKPOINT_FILE = "last_checkpoint"
CHECKPOINT_NAME = re.compile(r"(best_.+_)?(epoch|iter)_\d+\.pth")
RESULTS_FILE = "results.json"
DETECTIONS_FILE = "detections.json"
EMBEDDINGS_FILE = "embeddings.npz"
SHOTS_FILE = "shots.json"
# Not `val`, which may be the name of a dataset's own directory.
VALIDATION_RESULTS_DIRECTORY = "val_results"
TEST_FILES = (RESULTS_FILE, DETECTIONS_FILE, EMBEDDINGS_FILE)
# Values for the `command` parameter of `stage_outputs`.
TRAIN_COMMAND = "train"
TEST_COMMAND = "test"


class _Info(msgspec.Struct):
    mmsmile: dict[str, Any]


class _CocoFile(msgspec.Struct):
    info: _Info


def get_last_checkpoint(work_dir: Path) -> Path:
    """Resolve the `LAST_CHECKPOINT_FILE` pointer of a run.

    Args:
        work_dir: The run's directory. It may have been moved since the pointer was written.

    Returns:
        The path of the latest checkpoint in `work_dir`.
    """
    return work_dir / Path(read_text(work_dir / LAST_CHECKPOINT_FILE).strip()).name


def list_checkpoints(work_dir: Path) -> list[Path]:
    """List the periodic and the best checkpoints of a run.

    Args:
        work_dir: The run's directory.

    Returns:
        The sorted paths whose name matches `CHECKPOINT_NAME`.
    """
    return sorted(path for path in work_dir.glob("*.pth") if CHECKPOINT_NAME.fullmatch(path.name))


def read_coco_provenance(path: Path) -> dict[str, Any]:
    """Read how mmsmile generated a COCO file.

    Args:
        path: Any file.

    Returns:
        Its `info.mmsmile` object, or {} if it is not a generated COCO file.
    """
    try:
        return read_typed_json(path, _CocoFile, "a generated COCO file").info.mmsmile
    except UserError:
        return {}
