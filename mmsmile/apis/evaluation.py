"""One evaluation procedure for a model and for its saved predictions. Does not import torch."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmsmile.datasets.formats.detection_results import read_saved_detections
from mmsmile.datasets.formats.prediction_file import ModelSummary, PredictionFile
from mmsmile.datasets.validation import select_scored_images
from mmsmile.evaluation.functional.details import add_details, get_score_threshold
from mmsmile.evaluation.functional.scores import Scores, evaluate_detections, require_ground_truth
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detection, Detections
from mmsmile.utils.class_names import map_case_variants
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import write_atomically

logger = logging.getLogger(__name__)

ERROR_REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating a model.

    Attributes:
        data: Ground truth of the evaluated images.
        detections: The model's detections. Image indices refer to `data`.
        scores: The metrics.
    """

    data: Annotations
    detections: Detections
    scores: Scores


def evaluate_model(
    model: ModelSummary,
    detect_objects: Callable[[Annotations], Iterable[Iterable[Detection]]],
    annotations: Annotations,
    metric: str | None = None,
    novel_classes: Sequence[str] = (),
) -> Evaluation:
    """Evaluate a model on the annotated images that it was not trained on.

    Args:
        model: The model's classes and training images.
        detect_objects: Returns the unthresholded detections of each image. It is called only
            after the other arguments have been validated.
        annotations: The ground truth.
        metric: "coco", "voc07" or "voc12". Defaults to the annotation format's usual metric.
        novel_classes: Classes reported as novel. Defaults to those added to a base model.

    Returns:
        The evaluated images, their detections and the metrics.

    Raises:
        UserError: If `annotations` has no box, lacks a novel class, or shares no class with
            the model.
    """
    annotations = annotations.match_class_name_case(model.classes)
    case_variants = map_case_variants(novel_classes, annotations.classes)
    novel_classes = [case_variants.get(name, name) for name in novel_classes]
    annotations.require_classes(novel_classes)
    require_ground_truth(annotations)
    if set(model.classes).isdisjoint(annotations.classes):
        raise UserError(
            f"{annotations.source} has none of the classes of {model.path}: "
            f"{format_items(model.classes)}."
        )
    image_indices, on_training_set = select_scored_images(annotations, model.training_images)
    annotations = annotations.select_images(image_indices)
    annotated_names = {name for record in annotations.records for name in record.names}
    unknown_names = sorted(annotated_names.difference(model.classes))
    if unknown_names:
        logger.warning(
            "The model was not trained on the classes %s: their AP is 0.",
            format_items(unknown_names),
        )
    detections = Detections.from_images(detect_objects(annotations), annotations.classes)
    if not novel_classes:
        novel_classes = [name for name in model.novel_classes if name in annotations.classes]
    scores = evaluate_detections(annotations, detections, metric, novel_classes)
    return Evaluation(annotations, detections, replace(scores, on_training_set=on_training_set))


def evaluate_saved_detections(
    path: Path,
    annotations: Annotations,
    metric: str | None = None,
    novel_classes: Sequence[str] = (),
) -> Evaluation:
    """Evaluate detections that are stored on disk.

    Args:
        path: The output of `predict`, a COCO result file, or a directory of VOC devkit files.
        annotations: The ground truth.
        metric: "coco", "voc07" or "voc12". Defaults to the annotation format's usual metric.
        novel_classes: Classes reported as novel. For the output of `predict`, defaults to the
            model's novel classes.

    Returns:
        The evaluated images, their detections and the metrics. For the output of `predict`, they
        equal those of the model itself.
    """
    saved = read_saved_detections(path, annotations)
    if not isinstance(saved, PredictionFile):
        scores = evaluate_detections(annotations, saved, metric, novel_classes)
        return Evaluation(annotations, saved, scores)
    return evaluate_model(saved.model, saved.get_detections, annotations, metric, novel_classes)


def analyze_evaluation(
    evaluation: Evaluation,
    meta: Mapping[str, Any],
    report_directory: Path | None = None,
    threshold: float | None = None,
) -> Scores:
    """Compute the detailed metrics of an evaluation, and write its error report.

    Args:
        evaluation: The evaluated images, their detections and the AP.
        meta: The model's `meta`, or {} for saved detections.
        report_directory: The staging directory that receives `ERROR_REPORT_FILE`, or None to write
            no report.
        threshold: The score threshold of precision, recall and F1. Defaults to the model's.

    Returns:
        `evaluation.scores` with precision, recall, F1, AP by object size and AR.
    """
    if threshold is None:
        threshold = get_score_threshold(meta)
    scores = add_details(evaluation.scores, evaluation.data, evaluation.detections, threshold)
    if report_directory is not None:
        # The template engine is imported only for a report.
        from mmsmile.apis.error_report.builder import render_error_report

        page = render_error_report(
            evaluation.data, evaluation.detections, scores, meta.get("intensity_scale")
        )
        with write_atomically(report_directory / ERROR_REPORT_FILE) as temporary_path:
            temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return scores
