"""Rendering of the error report as one self-contained HTML page."""

from collections import Counter
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmsmile import __version__
from mmsmile.apis.error_report.charts import (
    build_confusion_table,
    sample_metrics_by_threshold,
    sample_precision_by_recall,
)
from mmsmile.apis.error_report.examples import ExampleBuilder
from mmsmile.evaluation.functional.annotation_errors import (
    MAX_UNANNOTATED_IOU,
    MIN_CONFIDENT_SCORE,
    MIN_DUPLICATE_IOU,
    find_duplicate_boxes,
    find_missing_annotations,
    find_wrong_classes,
)
from mmsmile.evaluation.functional.matching import match_detections
from mmsmile.evaluation.functional.precision_recall import PrecisionRecallCurve
from mmsmile.evaluation.functional.scores import Scores, format_percentage
from mmsmile.evaluation.functional.tide import compute_error_breakdown
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections

# The limits for each type of annotation error.
MAX_CROP_COUNT = 12
MAX_LISTED_COUNT = 200


def render_error_report(
    annotations: Annotations, detections: Detections, scores: Scores, intensity_scale: int | None
) -> str:
    """Render the metrics, the curves, the error analyses and the example images.

    Args:
        annotations: The ground truth. An image that cannot be read is drawn as a gray area.
        detections: The detections of every score.
        scores: Their metrics, from `add_details`.
        intensity_scale: The model's 16-bit value for 255, if it has one.

    Returns:
        The HTML. It has no script, and loads no other file.
    """
    threshold = scores.threshold
    assert threshold is not None
    matches = match_detections(annotations, detections)
    breakdown = compute_error_breakdown(annotations, detections)
    examples = ExampleBuilder(
        annotations, matches, breakdown.error_types, threshold, intensity_scale
    )
    confident_score = max(threshold, MIN_CONFIDENT_SCORE)
    annotation_errors = {
        "missing": find_missing_annotations(matches, confident_score),
        "wrong_class": find_wrong_classes(matches, confident_score),
        "duplicate": find_duplicate_boxes(matches),
    }
    pooled_curve = PrecisionRecallCurve.from_matches(matches, range(len(annotations.classes)))
    class_curves = {
        name: PrecisionRecallCurve.from_matches(matches, [label])
        for label, name in enumerate(annotations.classes)
    }

    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percentage"] = format_percentage
    environment.filters["file_name"] = lambda path: PurePath(path).name
    return environment.get_template("report.html").render(
        annotations=annotations,
        scores=scores,
        threshold=threshold,
        ignored_count=int((~matches.is_gt_counted).sum()),
        threshold_series=sample_metrics_by_threshold(pooled_curve),
        pooled_points=sample_precision_by_recall(pooled_curve),
        class_points={
            name: sample_precision_by_recall(curve)
            for name, curve in class_curves.items()
            if curve.gt_count
        },
        breakdown=breakdown,
        error_counts=Counter(
            breakdown.error_types[matches.find_false_positives(threshold)].tolist()
        ),
        confusion=build_confusion_table(annotations, matches, threshold),
        worst_images=examples.build_worst_images(),
        annotation_errors={
            error_type: {
                "count": len(errors),
                "examples": [
                    examples.build_crop(error, with_image=index < MAX_CROP_COUNT)
                    for index, error in enumerate(errors[:MAX_LISTED_COUNT])
                ],
            }
            for error_type, errors in annotation_errors.items()
        },
        max_crop_count=MAX_CROP_COUNT,
        confident_score=confident_score,
        max_unannotated_iou=MAX_UNANNOTATED_IOU,
        min_duplicate_iou=MIN_DUPLICATE_IOU,
        version=__version__,
    )
