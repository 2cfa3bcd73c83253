"""Lookup of the files that belong to a model, and that become stale when it is replaced."""

import mmap
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from mmsmile.engine.presets import PRESETS
from mmsmile.engine.work_dirs.result_directory import SUFFIX_LENGTH
from mmsmile.structures.results import read_results
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import (
    LAST_CHECKPOINT_FILE,
    RESULTS_FILE,
    TEST_COMMAND,
    TEST_FILES,
    VALIDATION_RESULTS_DIRECTORY,
    list_checkpoints,
)
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.outputs.transaction import list_generated_files


def find_model_files(final_checkpoint_path: Path) -> list[Path]:
    """Find a run's checkpoints, with their exported models and test results.

    Args:
        final_checkpoint_path: The run's final checkpoint, which need not exist.

    Returns:
        The files to delete when the model is replaced.
    """
    candidates = [final_checkpoint_path, *_find_resume_files(final_checkpoint_path.parent)]
    paths = [path for path in candidates if path.is_file()]
    return paths + find_derived_files([path for path in paths if path.suffix == ".pth"])


def find_derived_files(checkpoint_paths: list[Path]) -> list[Path]:
    """Find the exported models and the test results that are at their default paths.

    Results in a subdirectory of any other name belong to the user, and may be a backup.

    Args:
        checkpoint_paths: Existing checkpoints.

    Returns:
        The files that were derived from these checkpoints.
    """
    onnx_paths = [path.with_suffix(".onnx") for path in checkpoint_paths]
    paths = [path for path in onnx_paths if path.is_file() and is_exported_model(path)]
    get_digest = cache(digest_file)
    for work_dir in {path.parent for path in checkpoint_paths}:
        for directory in (work_dir, *filter(_has_default_result_name, work_dir.glob("*/"))):
            with suppress(UserError):
                tested_digest = read_results(directory / RESULTS_FILE).checkpoint_sha256
                if any(get_digest(path) == tested_digest for path in checkpoint_paths):
                    default_files = [directory / name for name in TEST_FILES]
                    paths += list_generated_files(directory, TEST_COMMAND) or default_files
    return paths


def is_exported_model(path: Path) -> bool:
    """Recognize the output of `mmsmile export`, without importing an ONNX package.

    Args:
        path: An existing ONNX file.

    Returns:
        Whether the file has mmsmile's metadata.
    """
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # A key of the metadata, which is stored after the weights.
        return content.rfind(b"mmsmile_version") >= 0


def _has_default_result_name(directory: Path) -> bool:
    """Match the name that `fit` uses, or `test_<checkpoint>[_<preset or split>][_<hash>]`."""
    stems = "|".join(re.escape(path.stem) for path in directory.parent.glob("*.pth"))
    suffixes = "|".join((*PRESETS, "train", "val"))
    test_pattern = f"test_({stems})(_({suffixes}))?(_[0-9a-f]{{{SUFFIX_LENGTH}}})?"
    pattern = f"{VALIDATION_RESULTS_DIRECTORY}|{test_pattern}"
    return re.fullmatch(pattern, directory.name) is not None


def _find_resume_files(directory: Path) -> list[Path]:
    if not (directory / LAST_CHECKPOINT_FILE).is_file():
        return []
    return [directory / LAST_CHECKPOINT_FILE, *list_checkpoints(directory)]
