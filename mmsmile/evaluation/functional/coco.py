"""COCO average precision, at 101 recall points, and average recall."""

from collections import Counter

import numpy as np
from hotcoco import COCO, COCOeval

from mmsmile.datasets.metainfo import COCO_CLASSES
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections
from mmsmile.structures.ground_truth import GroundTruth

MAX_AREA = 1e10
COCO_MAX_DETECTIONS = 100
# All, small, medium and large objects, in square pixels.
AREA_RANGES: list[list[float]] = [[0, MAX_AREA], [0, 32**2], [32**2, 96**2], [96**2, MAX_AREA]]


def get_detection_limit(annotations: Annotations) -> int | None:
    """Get the limit of detections per image and class that applies to a dataset.

    The COCO benchmark is recognized by its 80 classes, and by having no image with more boxes of
    a class than the limit.

    Args:
        annotations: The test set.

    Returns:
        `COCO_MAX_DETECTIONS` for the COCO benchmark, or None for any other dataset.
    """
    if not set(COCO_CLASSES) <= set(annotations.classes):
        return None
    counts = (count for record in annotations.records for count in Counter(record.names).values())
    return COCO_MAX_DETECTIONS if max(counts, default=0) <= COCO_MAX_DETECTIONS else None


def compute_coco_ap(
    annotations: Annotations, detections: Detections, max_detections: int | None = None
) -> np.ndarray:
    """Compute the COCO AP of each class at the IoU thresholds 0.5, 0.55, ..., 0.95.

    Args:
        annotations: The ground truth, with C classes.
        detections: The detections on its images.
        max_detections: The number of top-scoring detections to keep per image and class, or None
            to keep all.

    Returns:
        (C, 10) AP from 0 to 1, with NaN for a class without ground truth.
    """
    ap, _ = _run_evaluator(annotations, detections, max_detections, AREA_RANGES[:1])
    return ap[..., 0]


def compute_size_metrics(
    annotations: Annotations, detections: Detections, max_detections: int | None = None
) -> np.ndarray:
    """Compute the COCO AP by object size and the COCO AR of each class.

    Args:
        annotations: The ground truth, with C classes.
        detections: The detections on its images.
        max_detections: See `compute_coco_ap`.

    Returns:
        (C, 4) APs, APm, APl and AR from 0 to 1, with NaN where there is no ground truth.
    """
    ap, recall = _run_evaluator(annotations, detections, max_detections, AREA_RANGES)
    return np.column_stack([ap[..., 1:].mean(axis=1), recall[..., 0].mean(axis=1)])


def _run_evaluator(
    annotations: Annotations,
    detections: Detections,
    max_detections: int | None,
    area_ranges: list[list[float]],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AP and the recall, each of shape (classes, IoU thresholds, area ranges)."""
    # Ties in score rank by image ID, so the evaluator's IDs preserve the order of the original IDs.
    keys = [(isinstance(record.image_id, str), record.image_id) for record in annotations.records]
    image_ids = np.argsort(sorted(range(len(keys)), key=keys.__getitem__)) + 1
    coco_gt = _build_coco_ground_truth(annotations, image_ids)
    results = np.column_stack(
        [
            image_ids[detections.image_indices],
            convert_to_xywh(detections.boxes),
            detections.scores,
            detections.labels + 1,
        ]
    )
    evaluator = COCOeval(coco_gt, coco_gt.load_res(results), "bbox")
    evaluator.params.catIds = list(range(1, len(annotations.classes) + 1))
    evaluator.params.areaRng = area_ranges
    evaluator.params.areaRngLbl = ["all", "small", "medium", "large"][: len(area_ranges)]
    evaluator.params.maxDets = [
        max_detections or int(np.bincount(detections.image_indices).max(initial=1))
    ]
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    # (thresholds, recalls, classes, areas) and (thresholds, classes, areas), with -1 where there
    # is no ground truth.
    precision = np.asarray(evaluator.eval["precision"])[..., 0]
    recall = np.asarray(evaluator.eval["recall"])[..., 0]
    ap = np.where(precision < 0, np.nan, precision).mean(axis=1)
    return ap.swapaxes(0, 1), np.where(recall < 0, np.nan, recall).swapaxes(0, 1)


def _build_coco_ground_truth(annotations: Annotations, image_ids: np.ndarray) -> COCO:
    """Build the evaluator's index, with one of `image_ids` per record and category IDs from 1."""
    ground_truth = GroundTruth.from_annotations(annotations)
    # COCO has no `difficult` flag, but ignores a box outside the area range in the same way.
    areas = np.where(ground_truth.difficult, 2 * MAX_AREA, ground_truth.areas)
    instances = zip(
        image_ids[ground_truth.image_indices].tolist(),
        (ground_truth.labels + 1).tolist(),
        convert_to_xywh(ground_truth.boxes).tolist(),
        areas.tolist(),
        ground_truth.crowd.tolist(),
        strict=True,
    )
    images = [
        {"id": image_id, "width": record.width, "height": record.height}
        for image_id, record in zip(image_ids.tolist(), annotations.records, strict=True)
    ]
    categories = [
        {"id": category_id, "name": name}
        for category_id, name in enumerate(annotations.classes, start=1)
    ]
    entries = [
        {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": category_id,
            "bbox": box,
            "area": area,
            "iscrowd": is_crowd,
        }
        for annotation_id, (image_id, category_id, box, area, is_crowd) in enumerate(instances, 1)
    ]
    return COCO({"images": images, "categories": categories, "annotations": entries})


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert boxes to COCO's format.

    Rounding undoes the error of (x + w) - x, which could move an IoU across a threshold. An
    inverted box gets size 0 and so is a false positive: with a negative area it would be ignored.

    Args:
        boxes: (N, 4) x1, y1, x2, y2.

    Returns:
        (N, 4) x, y, width, height.
    """
    sizes = (boxes[:, 2:] - boxes[:, :2]).round(10).clip(min=0)
    return np.hstack([boxes[:, :2], sizes])
