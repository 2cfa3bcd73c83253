"""Files written by 0.1.0 and 0.2.0 load whole, and their models compute what they did then."""

import csv
import json
import shutil
from collections import Counter
from functools import cache
from statistics import fmean

import numpy as np
import pytest
import torch
from release_fixtures import extract_release

from mmsmile import Detector, FewShotClassifier
from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.engine.inference import TrainedModel
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train

VERSIONS = ("0.1.0", "0.2.0")
STAGES = ("vit/base", "vit/finetune", "faster_rcnn/base", "faster_rcnn/finetune")
# The release, the run's directory, and that of its results within it.
DETECTOR_RUNS = [
    *((version, stage, "test_final") for version in VERSIONS for stage in STAGES),
    ("0.2.0", "fit/model", "val_results"),
]


@pytest.fixture(scope="module")
def get_release(tmp_path_factory):
    return cache(lambda version: extract_release(version, tmp_path_factory.mktemp("release")))


def load_json(path):
    return json.loads(path.read_text())


def assert_same_detections(actual, expected):
    """Both are COCO results. They are matched by value, because close scores may swap ranks."""
    assert len(actual) == len(expected) > 0
    for entry in expected:
        assert any(
            (other["image_id"], other["category_name"])
            == (entry["image_id"], entry["category_name"])
            and abs(other["score"] - entry["score"]) < 1e-4
            and np.allclose(other["bbox"], entry["bbox"], rtol=0, atol=0.02)
            for other in actual
        ), entry


@pytest.mark.parametrize(("version", "run", "results"), DETECTOR_RUNS)
def test_a_checkpoint_gives_the_stored_detections(get_release, version, run, results):
    directory = get_release(version)
    detector = Detector(directory / run, "cpu")
    actual = [
        {"image_id": image_id, "category_name": name, "score": score, "bbox": [x, y, r - x, b - y]}
        for image_id, prediction in enumerate(detector(directory / "scenes/test", 0), start=1)
        for (x, y, r, b), score, name in prediction
    ]
    assert_same_detections(actual, load_json(directory / run / results / "detections.json"))


@pytest.mark.parametrize(("version", "run"), [run[:2] for run in DETECTOR_RUNS])
def test_every_stored_inference_tensor_is_loaded(get_release, version, run):
    path = get_release(version) / run / "final.pth"
    stored = torch.load(path, weights_only=True)
    loaded = TrainedModel(path, "cpu").model.state_dict()
    assert stored["meta"]["mmsmile_version"] == version
    for key, tensor in stored["state_dict"].items():
        if not key.startswith("roi_head.comb_head."):
            assert torch.equal(loaded[key], tensor), key


@pytest.mark.parametrize("version", VERSIONS)
def test_the_test_command_reproduces_stored_results(get_release, version, tmp_path, monkeypatch):
    monkeypatch.chdir(get_release(version))
    run = get_release(version) / "vit/finetune"
    stored = load_json(run / "test_final/results.json")
    scores = evaluate_checkpoint(stored["config"], run / "final.pth", stored["options"], tmp_path)
    assert scores.compute_summary()["AP50"] == pytest.approx(stored["AP50"], abs=0.01)
    assert_same_detections(
        load_json(tmp_path / "detections.json"), load_json(run / "test_final/detections.json")
    )


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["scenes/shots.json", "vit/finetune/shots.json"])
def test_a_shot_file_is_read_whole(get_release, version, name):
    path = get_release(version) / name
    content, data = load_json(path), read_annotations(path, "train")
    names = {category["id"]: category["name"] for category in content["categories"]}
    paths = {image["id"]: image["file_name"] for image in content["images"]}
    expected = Counter(
        (paths[entry["image_id"]], names[entry["category_id"]], *entry["bbox"])
        for entry in content["annotations"]
    )
    actual = Counter(
        (record.path, name, x1, y1, x2 - x1, y2 - y1)
        for record in data.records
        for name, (x1, y1, x2, y2) in zip(record.names, record.boxes.tolist(), strict=True)
    )
    assert actual == expected and actual.total() == 18


@pytest.mark.parametrize("version", VERSIONS)
def test_overwrite_replaces_the_files_of_a_stored_run(get_release, version, tmp_path, monkeypatch):
    monkeypatch.chdir(get_release(version))
    run = shutil.copytree("vit/finetune", tmp_path / "run")
    options = {"work_dir": str(run), "train_cfg.max_epochs": 1, "task.seed": 7}
    train(load_config(run / "config.py", options), overwrite=True)
    assert load_json(run / "shots.json")["info"]["mmsmile"]["seed"] == 7
    assert load_config(run / "config.py").task.seed == 7
    assert not list(run.glob("test_final/*.json"))


def read_accuracy_table(directory, output_directory):
    assert main(["report", str(directory), "--out", str(output_directory / "report.html")]) == 0
    with (output_directory / "report_files/accuracy.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("version", VERSIONS)
def test_results_are_reported_with_their_stored_values(get_release, version, tmp_path):
    run = get_release(version) / "vit/finetune"
    (row,) = read_accuracy_table(run, tmp_path)
    stored = load_json(run / "test_final/results.json")
    assert float(row["bAP50"]) == stored["bAP50"] > 0


def test_a_sweep_directory_is_reported_whole(get_release, tmp_path):
    sweep = get_release("0.2.0") / "sweep/small"
    expected = {"A": [], "B": []}
    for entry in load_json(sweep / "sweep.json")["runs"]:
        if "row" in entry:
            results = load_json(sweep / entry["folder"] / "test/results.json")
            expected[entry["row"]].append(results["bAP50"])
    rows = {row["Method"]: row for row in read_accuracy_table(sweep, tmp_path)}
    assert len(rows) == 3
    for name, values in expected.items():
        assert (rows[name]["n"], float(rows[name]["bAP50"])) == ("2", pytest.approx(fmean(values)))


def test_a_predictions_file_is_read_whole(get_release):
    path = get_release("0.2.0") / "fit/predicted/predictions.json"
    box_count = sum(len(record.names) for record in read_annotations(path, "train").records)
    assert box_count == len(load_json(path)["annotations"]) > 0


def test_a_classifier_gives_the_stored_scores(get_release):
    directory = get_release("0.2.0")
    images = directory / "birds/images"
    examples = {name: images / f"{name}.bird/0.png" for name in ("003", "007")}
    labels = FewShotClassifier(directory / "classifier", "cpu")(examples, images / "003.bird")
    expected = load_json(directory / "classifier/scores.json")
    assert [label.scores for label in labels] == [pytest.approx(s, abs=1e-4) for s in expected]
