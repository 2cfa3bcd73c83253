"""Writers of `results.json` and `detections.json`."""

import copy
from collections.abc import Mapping, Sequence
from os.path import abspath
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmsmile import __version__
from mmsmile.config.hashing import digest_settings
from mmsmile.datasets.formats.detection_results import write_detections
from mmsmile.datasets.subsets import uses_official_shots
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.validation import compute_image_digest
from mmsmile.evaluation.functional.confusion import compute_confusion_matrix
from mmsmile.evaluation.functional.details import add_details, get_score_threshold
from mmsmile.evaluation.functional.scores import Scores
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.checkpoint_meta import get_pretrained, is_converted
from mmsmile.structures.detections import DEFAULT_SCORE_THRESHOLD, Detections
from mmsmile.structures.results import RESULTS_VERSION
from mmsmile.utils.filenames import DETECTIONS_FILE, RESULTS_FILE
from mmsmile.utils.files import write_json
from mmsmile.utils.hashing import digest_file, digest_values

TASK_KEYS = ("benchmark", "split", "stage", "shots", "backbone")
META_KEYS = (
    "training_seed",
    "training_data",
    "training_pool",
    "epoch",
    "iter",
    "base_model",
    "method",
    "settings",
    "curve",
    "curve_split",
    "intensity_scale",
)
EXAMPLE_COUNT = 4


def write_results(
    output_directory: Path,
    scores: Scores,
    annotations: Annotations,
    detections: Detections,
    checkpoint: Path,
    meta: Mapping[str, Any],
    test_info: Mapping[str, Any] | None = None,
) -> None:
    """Write the `results.json` and the `detections.json` of a detection test.

    Args:
        output_directory: The destination.
        scores: The metrics. Missing details are computed, at the model's score threshold.
        annotations: The scored images and their ground truth.
        detections: The detections on those images.
        checkpoint: The tested checkpoint file.
        meta: The checkpoint's `meta`.
        test_info: See `build_provenance`.
    """
    if scores.threshold is None:
        scores = add_details(scores, annotations, detections, get_score_threshold(meta))
    results = {
        **build_provenance(checkpoint, meta, test_info or {}),
        **scores.to_dict(),
        **{key: meta["task"][key] for key in TASK_KEYS},
        "official_shots": _get_official_shots(meta),
        "shot_counts": meta.get("shot_counts"),
        "pretrained": get_pretrained(meta),
        "test_data": annotations.source,
        **identify_test_data(annotations),
        "test_images": len(annotations.records),
        "confusion": {
            "classes": annotations.classes,
            "counts": compute_confusion_matrix(annotations, detections).tolist(),
        },
        "examples": _build_examples(
            annotations, detections, scores.novel_classes or annotations.classes
        ),
    }
    write_detections(output_directory / DETECTIONS_FILE, detections, annotations)
    write_json(output_directory / RESULTS_FILE, results, indent=2)


def identify_test_data(annotations: Annotations) -> dict[str, str]:
    """Hash a test set.

    Args:
        annotations: The scored images. Their files are read.

    Returns:
        The digest of the annotations as `test_labels`, and that of the image files as
        `test_image_files`.
    """
    image_digests = [compute_image_digest(record.path) for record in annotations.records]
    return {
        "test_labels": annotations.compute_digest(),
        "test_image_files": digest_values(image_digests),
    }


def _get_official_shots(meta: Mapping[str, Any]) -> bool | None:
    """Return the `official_shots` flag. A converted checkpoint does not record its shots."""
    if is_converted(meta):
        return None
    return uses_official_shots(Task.from_dict(meta["task"]), meta["training_data"])


def build_provenance(
    checkpoint: Path, meta: Mapping[str, Any], test_info: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the keys that detection and classification results have in common.

    Args:
        checkpoint: The tested checkpoint file, which is hashed.
        meta: The checkpoint's `meta`.
        test_info: Keys that describe the test, such as those of `describe_test_config`. They
            override the others.

    Returns:
        The entries of `results.json` that identify the checkpoint, its training and the test.
    """
    return {
        "format_version": RESULTS_VERSION,
        "mmsmile_version": __version__,
        "seed": meta["task"]["seed"],
        **{key: meta.get(key) for key in META_KEYS},
        "checkpoint": str(checkpoint.resolve()),
        "checkpoint_sha256": digest_file(checkpoint),
        "config": None,
        "options": {},
        "preset": None,
        "test_settings": None,
        **test_info,
    }


def describe_test_config(
    config: str | Path, options: Mapping[str, Any], cfg: Config
) -> dict[str, Any]:
    """Describe the configuration of a test.

    Args:
        config: The path of the config file.
        options: The overrides that were applied to it.
        cfg: The resulting config.

    Returns:
        The `config`, `options`, `test_settings` and `intensity_scale` entries of `results.json`.
    """
    settings = copy.deepcopy(cfg)
    if "intensity_scale" not in options:
        # It was derived from the training images, and may differ between seeds.
        settings.pop("intensity_scale", None)
    digest = digest_settings(settings)
    return {
        "config": str(config),
        "options": dict(options),
        "test_settings": digest,
        "intensity_scale": cfg.get("intensity_scale"),
    }


def _build_examples(
    annotations: Annotations, detections: Detections, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Describe evenly spaced images of `classes`, chosen independently of the detections."""
    candidate_indices = [
        image_index
        for image_index, record in enumerate(annotations.records)
        if set(record.names) & set(classes)
    ]
    stride = max(1, len(candidate_indices) // EXAMPLE_COUNT)
    is_confident = detections.scores >= DEFAULT_SCORE_THRESHOLD
    examples = []
    for image_index in candidate_indices[::stride][:EXAMPLE_COUNT]:
        record = annotations.records[image_index]
        indices = np.flatnonzero((detections.image_indices == image_index) & is_confident)
        examples.append(
            {
                "path": abspath(record.path),
                "size": [record.width, record.height],
                "truth": {"names": record.names, "boxes": record.boxes.tolist()},
                "found": {
                    "names": [annotations.classes[label] for label in detections.labels[indices]],
                    "boxes": detections.boxes[indices].round(1).tolist(),
                    "scores": detections.scores[indices].round(3).tolist(),
                },
            }
        )
    return examples
