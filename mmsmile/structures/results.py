"""Schemas and readers for the stored results of a test."""

from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import msgspec
import numpy as np

from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import EMBEDDINGS_FILE
from mmsmile.utils.files import read_typed_json

Content = TypeVar("Content")
RESULTS_VERSION = 1
EMBEDDINGS_VERSION = 1
Box = tuple[float, float, float, float]


class Boxes(msgspec.Struct):
    """The boxes on one image, as x1, y1, x2, y2 in pixels. Ground truth has no `scores`."""

    names: list[str]
    boxes: list[Box]
    scores: list[float] | None = None


class Example(msgspec.Struct):
    """A test image with its ground truth and its detections. `size` is (width, height)."""

    path: str
    size: tuple[int, int]
    ground_truth: Boxes = msgspec.field(name="truth")
    detections: Boxes = msgspec.field(name="found")


class Confusion(msgspec.Struct):
    """A confusion matrix: (C, C + 1) `counts` for C `classes`. The last column counts misses."""

    classes: list[str]
    counts: list[list[int]]


class Provenance(msgspec.Struct, kw_only=True):
    """The keys of every `results.json` that identify the checkpoint, its training and the test."""

    seed: int
    training_seed: int | None
    iter: int | None
    base_model: dict[str, str] | None
    checkpoint: str
    checkpoint_sha256: str
    config: str | None
    test_labels: str | None = None
    preset: str | None = None
    method: str | None = None
    settings: str | None = None
    test_settings: str | None = None
    training_data: str | None = None
    training_pool: str | None = None
    test_image_files: str | None = None
    curve: list[dict[str, float]] | None = None
    curve_split: str | None = None


class Results(Provenance, kw_only=True):
    """The `results.json` of a detector. AP values are in percent."""

    AP: float | None
    AP50: float | None
    bAP: float | None = None
    bAP50: float | None = None
    nAP: float | None = None
    nAP50: float | None = None
    nAP75: float | None = None
    metric: str
    novel_classes: list[str]
    per_class: dict[str, dict[str, float | None]]
    benchmark: str | None
    split: int | None
    stage: str
    shots: int | None
    official_shots: bool | None = None
    shot_counts: dict[str, int] | None = None
    pretrained: dict[str, str | None] | None = None
    test_data: str
    test_images: int
    confusion: Confusion | None = None
    examples: list[Example] = []
    max_detections: int | None = 100
    on_training_set: bool = False
    intensity_scale: int | None = None

    @property
    def title(self) -> str:
        """A description of the task, such as "VOC split 1, 10 shots"."""
        dataset = self.benchmark.upper() if self.benchmark else f"{len(self.per_class)} classes"
        components = [f"{dataset} split {self.split}" if self.split else dataset]
        if self.shots:
            components.append(_format_shot_count(self.shots))
        if not self.shots or self.stage != "finetune":
            components.append(f"{self.stage} stage")
        return ", ".join(components)

    @property
    def test_set_key(self) -> tuple[Any, ...]:
        """A key for the test set and the metric that does not depend on the dataset's path."""
        # Results up to 0.2.0 lack `max_detections`. It was 100, in the COCO metric only.
        limit = self.max_detections if self.metric == "coco" else None
        return self.test_labels or Path(self.test_data).name, self.test_images, self.metric, limit

    @property
    def comparison_key(self) -> tuple[Any, ...]:
        """A key that comparable runs have in common, besides their `title`."""
        return self.test_set_key, tuple(self.per_class), tuple(self.novel_classes)


class EpisodeResults(Provenance, kw_only=True):
    """The `results.json` of a classifier. `episodes` holds each episode's accuracy in percent."""

    dataset: str
    part: str
    ways: int
    shots: int
    episodes: list[float]

    @property
    def title(self) -> str:
        """A description of the dataset, the class split, the ways and the shots."""
        shots = _format_shot_count(self.shots)
        return f"{self.dataset}, {self.part} classes, {self.ways} ways, {shots}"

    @property
    def comparison_key(self) -> tuple[Any, ...]:
        """A key that comparable runs have in common, besides their `title`."""
        return self.test_labels, len(self.episodes)


class _Versioned(msgspec.Struct):
    format_version: int
    kind: str = "detection"


def read_results(path: Path) -> Results | EpisodeResults:
    """Read a `results.json`.

    Args:
        path: The file.

    Returns:
        The results of a detector or of a classifier, according to the file's `kind`.

    Raises:
        UserError: If the file is invalid, or has another format version.
    """
    description = "a test results file"
    if read_typed_json(path, _Versioned, description).kind == "classification":
        return read_versioned_json(path, EpisodeResults, RESULTS_VERSION, description)
    return read_versioned_json(path, Results, RESULTS_VERSION, description)


def read_versioned_json(
    path: Path, schema: type[Content], expected_version: int, description: str
) -> Content:
    """Read a JSON file, checking its `format_version` before its schema.

    Args:
        path: The file.
        schema: See `read_typed_json`.
        expected_version: The format version that this release reads.
        description: See `read_typed_json`.

    Returns:
        An instance of `schema`.

    Raises:
        UserError: If the file is invalid, or has another format version.
    """
    actual_version = read_typed_json(path, _Versioned, description).format_version
    require_format_version(path, actual_version, expected_version)
    return read_typed_json(path, schema, description)


def read_embeddings(directory: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Read the box embeddings that a test saved.

    Args:
        directory: The test's output directory.

    Returns:
        (N,) class names and (N, D) unit vectors, or None if the file is missing or empty.

    Raises:
        UserError: If the file is damaged, or has another format version.
    """
    path = directory / EMBEDDINGS_FILE
    if not path.exists():
        return None
    try:
        with np.load(path) as content:
            require_format_version(path, int(content["format_version"]), EMBEDDINGS_VERSION)
            names = content["names"]
            features = content["features"].astype(np.float64)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise UserError(f"{path} is damaged: {error}. Run the test again.") from error
    return (names, features) if len(names) else None


def require_format_version(path: Path, actual_version: int, expected_version: int) -> None:
    """Check the format version of a stored file.

    Args:
        path: The file, for the error message.
        actual_version: The version in the file.
        expected_version: The version that this release reads.

    Raises:
        UserError: If the versions differ.
    """
    if actual_version != expected_version:
        raise UserError(
            f"{path} has format {actual_version}, and this release reads format "
            f"{expected_version}. Upgrade mmsmile."
        )


def _format_shot_count(count: int) -> str:
    return f"{count} shots" if count > 1 else f"{count} shot"
