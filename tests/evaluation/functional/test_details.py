import json

import numpy as np
import pytest
from helpers import (
    build_coco_content,
    make_annotations,
    make_detections,
    make_record,
    read_detections,
    save_json,
)
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.evaluation.functional.confusion import compute_confusion_with_background
from mmsmile.evaluation.functional.details import add_details, get_score_threshold
from mmsmile.evaluation.functional.matching import match_detections
from mmsmile.evaluation.functional.scores import SIZE_KEYS, evaluate_detections

BOXES = [(20 * index, 0, 20 * index + 10, 10) for index in range(6)]


def evaluate_with_details(annotations, detections, threshold, novel_classes=()):
    scores = evaluate_detections(annotations, detections, novel_classes=novel_classes)
    return add_details(scores, annotations, detections, threshold)


def count_outcomes(reference, category_ids, threshold):
    """Count TP, FP and FN in pycocotools' matches for all areas at IoU 0.5."""
    counts = np.zeros(3, dtype=int)
    for image in filter(None, reference.evalImgs):
        if image["aRng"] == [0, 1e10] and image["category_id"] in category_ids:
            is_counted = (np.array(image["dtScores"]) >= threshold) & ~image["dtIgnore"][0]
            true_count = np.sum(is_counted & (image["dtMatches"][0] > 0))
            gt_count = np.sum(image["gtIgnore"] == 0)
            counts += true_count, is_counted.sum() - true_count, gt_count - true_count
    return counts.tolist()


def assert_equals_pycocotools(annotation_file, result_file, threshold):
    annotations = read_coco(annotation_file)
    detections = read_detections(result_file, annotations)
    scores = evaluate_with_details(annotations, detections, threshold)
    actual = scores.to_dict()
    coco_gt = COCO(annotation_file)
    reference = COCOeval(coco_gt, coco_gt.loadRes(str(result_file)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert [actual[key] for key in SIZE_KEYS] == pytest.approx(100 * reference.stats[[3, 4, 5, 8]])
    matrix = compute_confusion_with_background(
        match_detections(annotations, detections), len(annotations.classes), threshold
    )
    for category_id, category in coco_gt.cats.items():
        expected = count_outcomes(reference, [category_id], threshold)
        metrics = scores.per_class_details[category["name"]]
        assert [metrics["TP"], metrics["FP"], metrics["FN"]] == expected
        label = annotations.classes.index(category["name"])
        totals = np.array([matrix[:, label].sum(), matrix[label].sum()])
        assert [matrix[label, label], *(totals - matrix[label, label])] == expected

    def compute_f1(candidate):
        true_count, *error_counts = count_outcomes(reference, coco_gt.cats, candidate)
        return 200 * true_count / (2 * true_count + sum(error_counts))

    assert actual["F1"] == pytest.approx(compute_f1(threshold))
    assert actual["best_F1"] == pytest.approx(compute_f1(actual["best_threshold"]))
    assert actual["best_F1"] >= max(map(compute_f1, np.arange(11) / 10)) - 1e-9


@pytest.mark.parametrize("seed", range(4))
def test_random_datasets_match_pycocotools(tmp_path, seed):
    """Covers crowds, tied scores, tied and exact IoUs, and areas on the size boundaries."""
    generator = np.random.default_rng(seed)

    def sample_instances(count):
        instances = []
        for _ in range(count):
            box = np.append(generator.integers(0, 3, 2), generator.integers(3, 7, 2))
            scale = generator.choice([8, 24])
            image_id, category_id = generator.integers(1, 4, 2).tolist()
            instances.append((image_id, category_id, (scale * box).tolist()))
        return instances

    content = build_coco_content({3: "c", 1: "a", 4: "unused", 2: "b"}, sample_instances(70))
    for annotation_id, entry in enumerate(content["annotations"], start=1):
        entry["id"] = annotation_id
        entry["iscrowd"] = int(annotation_id % 20 == 0)
        entry["area"] = entry["bbox"][2] * entry["bbox"][3]
    results = [
        {"image_id": image_id, "category_id": category_id, "bbox": box}
        | {"score": round(generator.random(), 1)}
        for image_id, category_id, box in sample_instances(150)
    ]
    annotation_file = save_json(tmp_path / "annotations.json", content | {"info": {}})
    assert_equals_pycocotools(annotation_file, save_json(tmp_path / "results.json", results), 0.3)


def test_cocoapi_sample_matches_pycocotools(real_data):
    directory = real_data / "evaluation/coco"
    result_file = directory / "instances_val2014_fakebbox100_results.json"
    assert_equals_pycocotools(directory / "instances_val2014_100.json", result_file, 0.5)


def test_groups_pool_their_counts_and_existing_keys_are_unchanged():
    objects = ("a", BOXES[0]), ("a", BOXES[1]), ("a", BOXES[2], "difficult"), ("b", BOXES[3])
    annotations = make_annotations(make_record(0, *objects), classes="abc")
    detections = make_detections(
        (0, 0, BOXES[0], 0.9),
        (0, 0, BOXES[2], 0.8),  # Both detections of the difficult box are ignored.
        (0, 0, BOXES[2], 0.7),
        (0, 2, BOXES[4], 0.5),  # A false positive exactly at the threshold.
        (0, 0, BOXES[1], 0.4567),
        (0, 1, BOXES[5], 0.451),
    )
    scores = evaluate_with_details(annotations, detections, 0.5, novel_classes=["b"])
    actual = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    keys = "precision", "recall", "F1", "TP", "FP", "FN", "best_threshold", "best_F1"
    assert [actual[key] for key in keys] == pytest.approx(
        [50, 100 / 3, 40, 1, 1, 2, 0.456, 200 / 3]
    )
    details = actual["per_class_details"]
    assert [details["a"][key] for key in keys] == pytest.approx(
        [100, 50, 200 / 3, 1, 0, 1, 0.45, 100]
    )
    assert [details["b"][key] for key in keys] == [None, 0, 0, 0, 0, 1, None, None]
    assert [details["c"][key] for key in keys] == [0, None, 0, 0, 1, 0, None, None]
    assert actual["per_group_details"]["base"]["F1"] == 50
    assert [actual[key] for key in ("AR", "bAR", "nAR", "APl")] == [50, 100, 0, None]
    plain = evaluate_detections(annotations, detections, novel_classes=["b"]).to_dict()
    assert {key: actual[key] for key in plain} == plain

    *table, note = scores.format_table().splitlines()
    assert table[0].split()[-7:] == [*SIZE_KEYS, "precision", "recall", "F1"]
    assert table[2].split()[-3:] == ["100.00", "50.00", "66.67"]
    assert note.endswith("threshold 0.5 and IoU 0.5. The best F1 is 66.67, at threshold 0.456.")


def test_confusion_matrix_counts_each_box_and_detection_once():
    objects = ("a", BOXES[0]), ("a", BOXES[1]), ("b", BOXES[2]), ("b", BOXES[3], "crowd")
    annotations = make_annotations(make_record(0, *objects))
    detections = make_detections(
        (0, 1, BOXES[0], 0.9),  # Its box has a true positive, so this counts as background.
        (0, 0, BOXES[0], 0.6),
        (0, 1, BOXES[1], 0.6),
        (0, 0, BOXES[1], 0.1),
        (0, 1, BOXES[3], 0.9),
    )
    matrix = compute_confusion_with_background(match_detections(annotations, detections), 2, 0.5)
    assert matrix.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("meta", "expected"),
    [({}, 0.3), ({"score_threshold": None}, 0.3), ({"score_threshold": 0.0}, 0.0)],
)
def test_the_threshold_is_read_from_the_checkpoint(meta, expected):
    assert get_score_threshold(meta) == expected
