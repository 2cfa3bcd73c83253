"""Evaluating the output of `predict` equals evaluating the model."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import build_coco_content, save_json
from PIL import Image

from mmsmile import Detector
from mmsmile.apis.evaluation import evaluate_saved_detections
from mmsmile.cli import main
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.mark.parametrize("seed", range(6))
def test_predict_then_evaluate_equals_evaluate_model(detector, write_color_dataset, tmp_path, seed):
    """The sets differ in threshold, metric, classes, image order and overlap with training."""
    generator = random.Random(seed)
    classes = generator.choice([("red", "green"), ("green", "blue"), ("blue", "red", "green")])
    train = read_annotations(write_color_dataset("train", *classes), "train")
    test = read_annotations(write_color_dataset("test", *classes), "test")
    # The two directories have files of the same names.
    records = [*train.records[: seed % 3], *test.records[:5]]
    records = [replace(record, image_id=index) for index, record in enumerate(records)]
    generator.shuffle(records)
    annotations = replace(test, records=records).match_class_name_case(
        [name.upper() for name in classes]
    )
    paths = [record.path for record in (*records, train.records[4])]
    generator.shuffle(paths)
    threshold = generator.choice([0.3, 0.8, 1])
    summary = replace(detector.summary, novel_classes=classes[: seed % 2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector, "summary", summary)
        predictions = detector.predict(paths, threshold, tmp_path)
        metric = ("coco", "voc07", "voc12")[seed // 2]
        expected = detector.evaluate(annotations, metric).scores
    assert expected.compute_summary()["AP50"] > 20
    actual = evaluate_saved_detections(tmp_path / "predictions.json", annotations, metric).scores
    assert actual == expected

    saved = read_annotations(tmp_path / "predictions.json", "train")
    assert [record.names for record in saved.records] == [
        prediction.names for prediction in predictions
    ]
    assert all(score >= threshold for prediction in predictions for score in prediction.scores)


def write_single_box_coco(path, file_names, is_correct=(), size=100):
    """One box in each image. With `is_correct`, they are predictions."""
    content = build_coco_content(
        {1: "cat"}, [(image_id, 1, (10, 10, 30, 20)) for image_id in range(len(file_names))]
    )
    for image, name in zip(content["images"], file_names, strict=True):
        image.update(file_name=name, width=size)
    for entry, correct in zip(content["annotations"], is_correct, strict=False):
        entry.update(
            score=0.8 if correct else 0.9, bbox=entry["bbox"] if correct else [60, 50, 9, 9]
        )
    return save_json(path, content)


@pytest.mark.parametrize("root", ["", "/moved/", "C:\\moved\\"])
def test_duplicate_file_names_are_matched_by_directory(tmp_path, capsys, root):
    annotations = write_single_box_coco(tmp_path / "data.json", ["test/1.png", "val/1.png"])
    names = [root + name for name in ("train/1.png", "val/1.png", "test/1.png")]
    predictions = write_single_box_coco(tmp_path / "p.json", names, [False, True, True])
    assert main(["evaluate", str(annotations), str(predictions), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("file_names", "size", "message"),
    [
        (["/a/1.png", "/b/1.png"], 100, "several images that may be"),
        (["2.png"], 100, "no predictions for 1 of the 1 images"),
        (["train/1.png"], 100, "no predictions for 1 of the 1 images"),
        (["test/1.png"], 50, "is 100×80 in .* but 50×80 in"),
    ],
)
def test_predictions_on_other_images_are_rejected(tmp_path, file_names, size, message):
    for name, color in (("train", "red"), ("test", "blue")):
        (tmp_path / name).mkdir()
        Image.new("RGB", (100, 80), color).save(tmp_path / name / "1.png")
    annotations = read_annotations(
        write_single_box_coco(tmp_path / "data.json", ["test/1.png"]), "test"
    )
    predictions = write_single_box_coco(
        tmp_path / "p.json", file_names, [True] * len(file_names), size
    )
    with pytest.raises(UserError, match=message):
        evaluate_saved_detections(predictions, annotations)


def test_thresholded_predictions_are_rejected(write_color_dataset, tmp_path):
    """Release 0.2.0 saved only the detections above the threshold."""
    annotations = read_annotations(write_color_dataset("test", "red"), "test")
    scores = [np.ones(len(record.names)) for record in annotations.records]
    write_coco(tmp_path / "complete.json", annotations, {"threshold": 0.0}, scores)
    evaluation = evaluate_saved_detections(tmp_path / "complete.json", annotations)
    assert evaluation.scores.compute_summary()["AP"] == pytest.approx(100)
    write_coco(tmp_path / "thresholded.json", annotations, {"threshold": 0.3}, scores)
    with pytest.raises(UserError, match=r"lacks the detections below threshold=0\.3"):
        evaluate_saved_detections(tmp_path / "thresholded.json", annotations)


def test_inputs_are_validated_before_inference(
    detector, write_color_dataset, tmp_path, monkeypatch
):
    backend = detector._backend._replace(detect_objects=lambda _: pytest.fail("the model ran"))
    monkeypatch.setattr(detector, "_backend", backend)
    annotations = read_annotations(write_color_dataset("test", "red"), "test")
    *valid_records, last_record = annotations.records
    shutil.copy(__file__, tmp_path / "text.jpg")
    for records, novel_classes, message in [
        ([*valid_records, replace(last_record, width=64)], [], "is 128×128, but"),
        (
            [*valid_records, replace(last_record, path=str(tmp_path / "text.jpg"))],
            [],
            "text.jpg is damaged",
        ),
        ([record.select_boxes([]) for record in valid_records], [], "no box to score against"),
        (valid_records, ["rod"], "Did you mean 'red'"),
    ]:
        with pytest.raises(UserError, match=message):
            detector.evaluate(replace(annotations, records=records), None, novel_classes)
