"""Selection and writing of a test's output directory, without replacing other results."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmsmile.structures.results import read_results
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import RESULTS_FILE, TEST_COMMAND, TEST_FILES
from mmsmile.utils.hashing import digest_values
from mmsmile.utils.outputs.transaction import list_generated_files, stage_outputs

logger = logging.getLogger(__name__)

DATA_KEYS = ("test_labels", "test_image_files")
SETTING_KEYS = ("test_settings", "preset")
SUFFIX_LENGTH = 8


def choose_result_directory(
    default_directory: Path, requested_directory: Path | None, provenance: Mapping[str, Any]
) -> Path:
    """Choose a directory that contains no results, or only results that this test supersedes.

    Args:
        default_directory: Used unless it contains other results, in which case a hash of the test
            is appended to its name.
        requested_directory: The user's `--work-dir`, which has no fallback.
        provenance: The entries of `results.json` that identify the checkpoint, the test data and
            the test settings.

    Returns:
        The output directory.

    Raises:
        UserError: If every candidate contains other results.
    """
    digest = digest_values([provenance.get(key) for key in DATA_KEYS + SETTING_KEYS])
    if requested_directory:
        candidates = [requested_directory]
    else:
        candidates = [default_directory, Path(f"{default_directory}_{digest[:SUFFIX_LENGTH]}")]
    for directory in candidates:
        if not (directory / RESULTS_FILE).exists() or _is_superseded(directory, provenance):
            if directory != candidates[0]:
                logger.warning(
                    "%s contains another test's results. Using %s", default_directory, directory
                )
            return directory
    raise UserError(
        f"{candidates[-1] / RESULTS_FILE} is not from a test of this checkpoint on the same data "
        "with the same settings. Choose another directory with --work-dir, or move that file."
    )


def _is_superseded(directory: Path, provenance: Mapping[str, Any]) -> bool:
    """Return whether the results are this test's, or a replaced model's on the same data."""
    generated_files = list_generated_files(directory, TEST_COMMAND)
    if generated_files and directory / RESULTS_FILE not in generated_files:
        return False
    try:
        stored = read_results(directory / RESULTS_FILE)
    except UserError:
        return False
    # Results up to 0.2.0 have no digest of the image files. Those of `fit` have no config.
    has_same_images = stored.test_image_files in (None, provenance.get("test_image_files"))
    if not (stored.config and has_same_images and stored.test_labels == provenance["test_labels"]):
        return False
    if stored.checkpoint_sha256 != provenance["checkpoint_sha256"]:
        return bool(stored.checkpoint == provenance["checkpoint"])
    return all(getattr(stored, key) == provenance[key] for key in SETTING_KEYS)


@contextmanager
def stage_results(
    output_directory: Path, log_directory: Path, provenance: Mapping[str, Any]
) -> Iterator[Path]:
    """Stage a test's files. On success, they and the log replace those in `output_directory`.

    Args:
        output_directory: The directory that `choose_result_directory` returned.
        log_directory: The runner's temporary work directory, whose content is copied.
        provenance: As for `choose_result_directory`.

    Yields:
        The staging directory to write in.
    """
    with stage_outputs(output_directory, TEST_COMMAND) as stage:
        # Another test may have written its results there while this one ran.
        choose_result_directory(output_directory, output_directory, provenance)
        if not stage.has_manifest and (output_directory / RESULTS_FILE).exists():
            stage.adopt_files(stage.output_directory / name for name in TEST_FILES)
        yield stage.path
        shutil.copytree(log_directory, stage.path, dirs_exist_ok=True)
