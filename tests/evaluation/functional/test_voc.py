import json

import numpy as np
import pytest
from helpers import make_annotations, make_detections, make_record, read_detections
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.evaluation.functional.scores import evaluate_detections

BOX_A = (0, 0, 10, 10)
BOX_B = (20, 0, 30, 10)
BACKGROUND_BOX = (50, 50, 60, 60)
BOXES = st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(7, 10), st.integers(7, 10))
OBJECTS = st.lists(st.tuples(st.just("a"), BOXES, st.sampled_from(["", "difficult"])), max_size=4)


def compute_ap50(annotations, *predictions, metric="voc07"):
    scores = evaluate_detections(annotations, make_detections(*predictions), metric)
    return scores.compute_summary()["AP50"]


def test_ap_of_a_known_precision_recall_curve():
    """True, false and true positive: precision is 1 up to recall 0.5, then 2/3."""
    annotations = make_annotations(make_record(0, ("a", BOX_A), ("a", BOX_B)))
    predictions = (0, 0, BOX_A, 0.9), (0, 0, BACKGROUND_BOX, 0.8), (0, 0, BOX_B, 0.7)
    assert compute_ap50(annotations, *predictions) == pytest.approx(100 * (6 + 5 * 2 / 3) / 11)
    assert compute_ap50(annotations, *predictions, metric="voc12") == pytest.approx(
        100 * (1 + 2 / 3) / 2
    )


def test_iou_must_exceed_the_threshold():
    annotations = make_annotations(make_record(0, ("a", BOX_A)))
    assert compute_ap50(annotations, (0, 0, (0, 0, 10, 5), 1)) == 0
    assert compute_ap50(annotations, (0, 0, (0, 0, 10, 5.01), 1)) == 100


def test_difficult_boxes_and_their_detections_are_ignored():
    annotations = make_annotations(make_record(0, ("a", BOX_A), ("a", BOX_B, "difficult")))
    predictions = (0, 0, BOX_B, 0.9), (0, 0, BOX_B, 0.8), (0, 0, BOX_A, 0.7)
    assert compute_ap50(annotations, *predictions) == 100


def test_recall_of_three_tenths_is_below_the_fourth_recall_threshold():
    annotations = make_annotations(*(make_record(index, ("a", BOX_A)) for index in range(10)))
    predictions = [(index, 0, BOX_A, 1) for index in range(3)]
    assert compute_ap50(annotations, *predictions) == pytest.approx(100 * 3 / 11)


def compute_iou(box1, box2):
    width = min(box1[2], box2[2]) - max(box1[0], box2[0])
    height = min(box1[3], box2[3]) - max(box1[1], box2[1])
    intersection = max(width, 0) * max(height, 0)
    total_area = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (box1, box2))
    return intersection / (total_area - intersection)


def compute_reference_ap(annotations, predictions, threshold):
    """Follow the VOC devkit's loop, one detection at a time."""
    gt_count = sum((~record.difficult).sum() for record in annotations.records)
    matched = set()
    true_positives = 0
    false_positives = 0
    curve = []
    for image_index, _, box, _ in sorted(predictions, key=lambda prediction: -prediction[3]):
        record = annotations.records[image_index]
        ious = [compute_iou(box, gt_box) for gt_box in record.boxes]
        gt_index = int(np.argmax(ious)) if ious and max(ious) > threshold else None
        if gt_index is not None and record.difficult[gt_index]:
            continue
        if gt_index is not None and (image_index, gt_index) not in matched:
            true_positives += 1
        else:
            false_positives += 1
        matched.add((image_index, gt_index))
        recall = true_positives / gt_count
        curve.append((recall, true_positives / (true_positives + false_positives)))
    interpolated_precisions = [
        max([precision for recall, precision in curve if recall >= index * 0.1], default=0)
        for index in range(11)
    ]
    return sum(interpolated_precisions) / 11


@given(OBJECTS, OBJECTS, st.lists(st.tuples(st.integers(0, 2), BOXES), max_size=12))
def test_matches_the_reference_implementation(first_objects, last_objects, predicted_boxes):
    annotations = make_annotations(
        make_record(0, *first_objects), make_record(1, ("a", BOX_A)), make_record(2, *last_objects)
    )
    predictions = [
        (image_index, 0, box, index * 0.618 % 1)
        for index, (image_index, box) in enumerate(predicted_boxes)
    ]
    ap_values = [
        100 * compute_reference_ap(annotations, predictions, percent / 100)
        for percent in range(50, 100, 5)
    ]
    expected = {"AP": np.mean(ap_values), "AP50": ap_values[0], "AP75": ap_values[5]}
    scores = evaluate_detections(annotations, make_detections(*predictions))
    assert scores.compute_summary() == pytest.approx(expected)


def test_matches_the_evaluator_of_tfa(real_data):
    annotations = read_annotations(real_data / "VOCdevkit/VOC2007", "test")
    detections = read_detections(real_data / "evaluation/voc", annotations)
    novel_classes = ["bird", "bus", "cow", "motorbike", "sofa"]
    scores = evaluate_detections(annotations, detections, novel_classes=novel_classes)
    expected = json.loads((real_data / "evaluation/voc/expected.json").read_text())
    per_class = {name: metrics["AP50"] for name, metrics in scores.per_class.items()}
    assert per_class == pytest.approx(expected.pop("per_class_AP50"), abs=0.01)
    summary = scores.compute_summary()
    assert {key: summary[key] for key in expected} == pytest.approx(expected, abs=0.01)
