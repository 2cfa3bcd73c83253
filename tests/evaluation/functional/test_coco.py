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
from mmsmile.datasets.metainfo import COCO_CLASSES
from mmsmile.evaluation.functional.scores import evaluate_detections


def assert_equals_pycocotools(annotation_file, result_file, novel_classes):
    annotations = read_coco(annotation_file)
    detections = read_detections(result_file, annotations)
    scores = evaluate_detections(annotations, detections, novel_classes=novel_classes)
    coco_gt = COCO(annotation_file)
    id_by_name = {category["name"]: category_id for category_id, category in coco_gt.cats.items()}
    base_classes = [name for name in id_by_name if name not in novel_classes]
    groups = {"": id_by_name, "n": novel_classes, "b": base_classes}
    for prefix, names in groups.items():
        reference = COCOeval(coco_gt, coco_gt.loadRes(str(result_file)), "bbox")
        reference.params.catIds = [id_by_name[name] for name in names]
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        actual = [scores.compute_summary()[prefix + key] for key in ("AP", "AP50", "AP75")]
        assert actual == pytest.approx(100 * reference.stats[:3], abs=1e-9)
        for index, category_id in enumerate(reference.params.catIds):
            ap = 100 * reference.eval["precision"][:, :, index, 0, -1].mean()
            expected = None if ap < 0 else pytest.approx(ap, abs=1e-9)
            assert scores.per_class[coco_gt.cats[category_id]["name"]]["AP"] == expected


@pytest.mark.parametrize("seed", range(5))
def test_random_datasets_match_pycocotools(tmp_path, seed):
    """Covers unsorted IDs, crowds, tied scores, exact IoUs and over 100 detections per image."""
    generator = np.random.default_rng(seed)

    def sample_instances(count):
        instances = []
        for _ in range(count):
            image_id = int(generator.choice([40, 3, 17]))
            category_id = int(generator.choice([9, 2, 5], p=[0.8, 0.1, 0.1]))
            box = np.append(generator.integers(0, 4, 2), generator.integers(6, 10, 2)) * 1.1
            instances.append((image_id, category_id, box.round(1).tolist()))
        return instances

    # The benchmark's classes enable its limit of 100 detections.
    categories = {9: "z", 2: "y", 7: "unused", 5: "x"} | dict(enumerate(COCO_CLASSES, start=100))
    content = build_coco_content(categories, sample_instances(60))
    for annotation_id, entry in enumerate(content["annotations"], start=1):
        entry["id"] = annotation_id
        entry["iscrowd"] = int(annotation_id % 20 == 0)
        entry["area"] = entry["bbox"][2] * entry["bbox"][3]
    results = [
        {
            "image_id": image_id,
            "category_id": category_id,
            "bbox": box,
            "score": round(generator.random(), 1),
        }
        for image_id, category_id, box in sample_instances(500)
    ]
    annotation_file = save_json(tmp_path / "annotations.json", content | {"info": {}})
    result_file = save_json(tmp_path / "results.json", results)
    assert_equals_pycocotools(annotation_file, result_file, ["z"])


def test_cocoapi_sample_matches_pycocotools(real_data):
    directory = real_data / "evaluation/coco"
    annotation_file = directory / "instances_val2014_100.json"
    result_file = directory / "instances_val2014_fakebbox100_results.json"
    assert_equals_pycocotools(annotation_file, result_file, ["person", "tv"])


def test_annotation_with_id_zero_can_be_matched(tmp_path):
    content = build_coco_content({0: "a"}, [(0, 0, (0, 0, 9, 9))])
    annotations = read_coco(save_json(tmp_path / "annotations.json", content))
    results = [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 9, 9], "score": 1}]
    detections = read_detections(save_json(tmp_path / "results.json", results), annotations)
    summary = evaluate_detections(annotations, detections).compute_summary()
    assert summary["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("classes", "box_count", "limit", "expected_ap"),
    [
        (["person"], 300, None, 100),
        (COCO_CLASSES, 300, None, 100),
        (["person"], 1, None, 100 / 101),
        (COCO_CLASSES, 1, 100, 0),
    ],
)
def test_only_the_coco_benchmark_limits_detections(classes, box_count, limit, expected_ap):
    boxes = [(10 * index, 0, 10 * index + 8, 8) for index in range(box_count)]
    record = make_record(1, *(("person", box) for box in boxes))
    annotations = make_annotations(record, classes=classes)
    predictions = [(0, 0, box, 0.5) for box in boxes]
    if box_count == 1:
        # The only true positive ranks after 100 false positives.
        predictions += [(0, 0, (0, 50, 8, 58), 0.9)] * 100
    results = evaluate_detections(annotations, make_detections(*predictions), "coco").to_dict()
    assert results["AP"] == pytest.approx(expected_ap)
    assert results["max_detections"] == limit
