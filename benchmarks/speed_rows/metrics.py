"""Times the metrics on synthetic boxes, from in-memory annotations and detections to AP."""

import contextlib
import io
from collections import defaultdict

import numpy as np

from mmsmile.evaluation.functional.scores import evaluate_detections
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.detections import Detections
from speed_rows.clock import BenchmarkContext, measure_median_seconds

IMAGE_COUNT = 5000


def generate_boxes(
    class_count: int, mean_gt_count: int, detection_count: int
) -> tuple[Annotations, Detections]:
    """Generate each image's ground truth, and `detection_count` detections around it."""
    generator = np.random.default_rng(0)
    names = [f"class {label}" for label in range(class_count)]
    records = []
    arrays = []
    for image_index in range(IMAGE_COUNT):
        corners = generator.uniform(0, 300, (generator.integers(1, 2 * mean_gt_count), 2))
        gt_boxes = np.hstack([corners, corners + generator.uniform(20, 200, corners.shape)])
        gt_labels = generator.integers(class_count, size=len(gt_boxes))
        gt_names = [names[label] for label in gt_labels]
        path = f"{image_index}.jpg"
        records.append(Record.from_boxes(image_index, path, 500, 500, gt_boxes, gt_names))
        gt_indices = generator.integers(len(gt_boxes), size=detection_count)
        boxes = gt_boxes[gt_indices] + generator.uniform(-9.9, 9.9, (detection_count, 4))
        random_labels = generator.integers(class_count, size=detection_count)
        is_correct = generator.random(detection_count) < 0.4
        labels = np.where(is_correct, gt_labels[gt_indices], random_labels)
        scores = generator.random(detection_count)
        image_indices = np.full(detection_count, image_index)
        arrays.append(np.column_stack([image_indices, labels, boxes, scores]))
    annotations = Annotations(records, tuple(names), "generated", "coco")
    return annotations, Detections.from_array(np.vstack(arrays))


def compute_voc_ap_by_loop(annotations: Annotations, detections: Detections) -> float:
    """Follow the devkit's procedure, as TFA's evaluator does: one pass per class and threshold."""
    ground_truth = defaultdict(dict)
    for image_index, record in enumerate(annotations.records):
        for name in set(record.names):
            ground_truth[name][image_index] = record.boxes[[n == name for n in record.names]]
    precisions = []
    for label, name in enumerate(annotations.classes):
        ranked = [n for n in np.argsort(-detections.scores) if detections.labels[n] == label]
        for threshold in np.arange(50, 100, 5) / 100:
            matched = set()
            is_correct = np.zeros(len(ranked))
            for rank, index in enumerate(ranked):
                box = detections.boxes[index]
                image_index = detections.image_indices[index]
                gt_boxes = ground_truth[name].get(image_index)
                if gt_boxes is None:
                    continue
                sides = np.minimum(gt_boxes[:, 2:], box[2:]) - np.maximum(gt_boxes[:, :2], box[:2])
                intersections = np.maximum(sides, 0).prod(axis=1)
                gt_areas = (gt_boxes[:, 2:] - gt_boxes[:, :2]).prod(axis=1)
                ious = intersections / (gt_areas + (box[2:] - box[:2]).prod() - intersections)
                if ious.max() > threshold:
                    match = image_index, ious.argmax()
                    is_correct[rank] = match not in matched
                    matched.add(match)
            recall = is_correct.cumsum() / sum(map(len, ground_truth[name].values()))
            precision = is_correct.cumsum() / np.arange(1, len(ranked) + 1)
            precisions += [precision[recall >= r].max(initial=0) for r in np.arange(11) * 0.1]
    return 100 * float(np.mean(precisions))


def compute_coco_ap_by_pycocotools(annotations: Annotations, detections: Detections) -> float:
    """Compute only what mmsmile's metric does: one area range, and 100 detections."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    objects = [
        (record.image_id, name, box)
        for record in annotations.records
        for name, box in zip(record.names, record.boxes.tolist(), strict=True)
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": record.image_id} for record in annotations.records],
        "categories": [{"id": label} for label in range(len(annotations.classes))],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": annotations.classes.index(name),
                "iscrowd": 0,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
            }
            for annotation_id, (image_id, name, (x1, y1, x2, y2)) in enumerate(objects, start=1)
        ],
    }
    corners = detections.boxes[:, :2]
    sizes = detections.boxes[:, 2:] - corners
    columns = [detections.image_indices, corners, sizes, detections.scores, detections.labels]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(np.column_stack(columns)), "bbox")
        evaluator.params.areaRng = [[0, 1e10]]
        evaluator.params.maxDets = [100]
        evaluator.evaluate()
        evaluator.accumulate()
    return 100 * float(evaluator.eval["precision"].mean())


def time_metric(context: BenchmarkContext, metric: str) -> dict:
    """Return the `seconds` and the `value` of AP, for "voc07" or "coco"."""
    is_voc = metric == "voc07"
    annotations, detections = generate_boxes(20, 3, 18) if is_voc else generate_boxes(80, 7, 100)
    compute_baseline_ap = compute_voc_ap_by_loop if is_voc else compute_coco_ap_by_pycocotools
    values = []

    def compute_ap() -> None:
        if context.is_baseline:
            values.append(compute_baseline_ap(annotations, detections))
        else:
            scores = evaluate_detections(annotations, detections, metric)
            values.append(scores.compute_summary()["AP"])

    seconds = measure_median_seconds(compute_ap, 1 if context.is_baseline else 3, warm_up=False)
    return {"seconds": seconds, "value": values[0]}
