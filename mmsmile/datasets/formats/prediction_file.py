"""`predictions.json`: a COCO dataset of the detections that reach a threshold, with all others.

As `DATA` it yields only `annotations`. AP counts detections of every score, so those below the
threshold are kept in `info.mmsmile`, with what else `evaluate` needs to know about the model.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from filecmp import cmp
from itertools import takewhile
from os.path import abspath, isfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mmsmile.datasets.formats.coco.entries import (
    look_up_id,
    normalize_id,
    parse_bbox,
    parse_entries,
)
from mmsmile.datasets.formats.coco.parser import SHOT_FILE_VERSION
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.detections import Detection
from mmsmile.structures.results import require_format_version
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items

PREDICTIONS_FILENAME = "predictions.json"


@dataclass(frozen=True)
class ModelSummary:
    """The metadata of a model that evaluation needs, beside its detections.

    Attributes:
        path: The checkpoint, or the file of its predictions.
        classes: The class names, in label order.
        novel_classes: The classes that were added to a base model.
        training_images: The `compute_image_digest` of each training image.
    """

    path: Path
    classes: tuple[str, ...]
    novel_classes: tuple[str, ...] = ()
    training_images: Collection[str] = ()


class _Provenance(msgspec.Struct):
    format_version: int
    threshold: float | None = None
    novel_classes: tuple[str, ...] = ()
    training_images: tuple[str, ...] = ()
    low_score_detections: list[dict[str, Any]] | None = None


class _Info(msgspec.Struct):
    mmsmile: _Provenance | None = None


class _Image(msgspec.Struct):
    id: int | float | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: int | float | str
    name: str | int


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[dict[str, Any]]
    info: _Info | None = None


def write_predictions(
    path: Path,
    records: Sequence[Record],
    scores: Sequence[np.ndarray],
    model: ModelSummary,
    threshold: float,
) -> None:
    """Write a prediction file.

    Args:
        path: The JSON file.
        records: Each image with its N detected boxes, of every score.
        scores: The (N,) scores of each record's boxes.
        model: The model that made the detections.
        threshold: The minimum score of an entry of `annotations`. The other detections are stored
            under `info.mmsmile`.
    """
    annotations = Annotations(records, model.classes, "model-labelled", "coco")
    category_ids = annotations.get_category_ids()
    low_score_detections = [
        {
            "image_id": record.image_id,
            "category_id": category_ids[name],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": float(score),
        }
        for record, image_scores in zip(records, scores, strict=True)
        for (x1, y1, x2, y2), score, name in zip(
            record.boxes.tolist(), image_scores, record.names, strict=True
        )
        if score < threshold
    ]
    provenance = {
        "source": annotations.source,
        "model": str(model.path),
        "threshold": threshold,
        "novel_classes": model.novel_classes,
        "training_images": sorted(model.training_images),
        "low_score_detections": low_score_detections,
    }
    kept_records = [
        record.select_boxes(np.flatnonzero(image_scores >= threshold).tolist())
        for record, image_scores in zip(records, scores, strict=True)
    ]
    kept_scores = [image_scores[image_scores >= threshold] for image_scores in scores]
    write_coco(path, replace(annotations, records=kept_records), provenance, kept_scores)


class PredictionFile:
    """The detections in a COCO dataset whose annotations have scores.

    Args:
        path: The file, for messages and for relative image paths.
        content: Its parsed JSON.

    Attributes:
        model: The metadata of the model that made the detections.

    Raises:
        UserError: If the file is invalid, or lacks the detections below its threshold.
    """

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        try:
            file = msgspec.convert(content, _File, strict=False)
        except msgspec.ValidationError as error:
            raise UserError(f"{path} is not a file of predictions: {error}.") from error
        provenance = (file.info and file.info.mmsmile) or _Provenance(SHOT_FILE_VERSION)
        require_format_version(path, provenance.format_version, SHOT_FILE_VERSION)
        if provenance.threshold and provenance.low_score_detections is None:
            raise UserError(
                f"{path} lacks the detections below threshold={provenance.threshold}, which AP "
                "counts. Run `predict` again with this release, or evaluate the model."
            )
        names = {
            normalize_id(category.id): normalize_class_name(category.name)
            for category in file.categories
        }
        classes = tuple(dict.fromkeys(names.values()))
        self.model = ModelSummary(
            path, classes, provenance.novel_classes, provenance.training_images
        )
        self._images = file.images
        self._image_paths = [
            abspath(path.parent / image.file_name.replace("\\", "/")) for image in file.images
        ]
        image_indices = {normalize_id(image.id): index for index, image in enumerate(file.images)}
        self._detections: list[list[Detection]] = [[] for _ in file.images]

        def add_detection(entry: dict[str, Any]) -> None:
            x, y, width, height = parse_bbox(entry["bbox"])
            score = float(entry["score"])
            if not np.isfinite([x, y, width, height, score]).all():
                raise ValueError(f"its score {score} and bbox {entry['bbox']} must be finite")
            name = look_up_id(names, entry["category_id"], "category_id", "the categories")
            index = look_up_id(image_indices, entry["image_id"], "image_id", "the images")
            self._detections[index].append(([x, y, x + width, y + height], score, name))

        parse_entries(path, "annotations", file.annotations, add_detection)
        parse_entries(
            path, "low_score_detections", provenance.low_score_detections or (), add_detection
        )

    def get_detections(self, annotations: Annotations) -> list[list[Detection]]:
        """Get the detections on a dataset's images. The file's other images are ignored.

        Args:
            annotations: The dataset. Its images are matched by path.

        Returns:
            The detections of every score, for each record.

        Raises:
            UserError: If an image has no unique match in the file, or has another size there.
        """
        path = self.model.path
        records = annotations.records
        record_paths = [abspath(record.path) for record in records]
        indices = _match_images(record_paths, self._image_paths, path)
        missing = [record.path for index, record in enumerate(records) if index not in indices]
        if missing:
            raise UserError(
                f"{path} has no predictions for {len(missing)} of the {len(records)} images of "
                f"{annotations.source}: {format_items(missing, 3)}. Run `predict` on all of them."
            )
        for record_index, image_index in indices.items():
            record = records[record_index]
            image = self._images[image_index]
            if image.width and (image.width, image.height) != (record.width, record.height):
                raise UserError(
                    f"{record.path} is {record.width}×{record.height} in {annotations.source}, but "
                    f"{image.width:g}×{image.height or 0:g} in {path}."
                )
        return [self._detections[indices[index]] for index in range(len(records))]


def _match_images(
    paths: Sequence[str], predicted_paths: Sequence[str], source: Path
) -> dict[int, int]:
    """Map indices into `paths` to indices into `predicted_paths`, where an image has a match.

    Either set may have been moved, so paths match by their longest common suffix. Two existing
    files with different content never match.
    """
    indices_by_name: dict[str, dict[str, int]] = defaultdict(dict)
    for index, path in enumerate(predicted_paths):
        indices_by_name[Path(path).name][path] = index
    matches = {}
    # For each predicted image: the indices that match it best, by the length of the suffix.
    tentative_matches: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, path in enumerate(paths):
        candidates = indices_by_name[Path(path).name]
        if path in candidates:
            matches[index] = candidates[path]
            continue
        lengths = {other: _count_common_suffix(path, other) for other in candidates}
        max_length = max(lengths.values(), default=0)
        best = [other for other, length in lengths.items() if length == max_length]
        best = [other for other in best if not _has_different_content(path, other)]
        identical = [other for other in best if isfile(path) and isfile(other)]
        if identical:
            matches[index] = candidates[identical[0]]
        elif len(best) > 1:
            raise UserError(
                f"{source} has several images that may be {path}: {format_items(best, 3)}."
            )
        elif best:
            tentative_matches[best[0]][max_length].append(index)
    matched_indices = set(matches.values())
    for other, indices_by_length in tentative_matches.items():
        indices = indices_by_length[max(indices_by_length)]
        predicted_index = indices_by_name[Path(other).name][other]
        if len(indices) == 1 and predicted_index not in matched_indices:
            matches[indices[0]] = predicted_index
    return matches


def _count_common_suffix(first: str, second: str) -> int:
    """Count the trailing components that two paths have in common."""
    pairs = zip(Path(first).parts[::-1], Path(second).parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _has_different_content(first: str, second: str) -> bool:
    return isfile(first) and isfile(second) and not cmp(first, second, shallow=False)
