"""`fit`, `predict` and `export` neither lose files nor leave stale outputs."""

import json
import shutil

import numpy as np
import pytest
import torch
from fault_injection import assert_atomic, snapshot_directory
from helpers import SMALL_DINOV2, save_in_three_formats
from release_fixtures import extract_release

from mmsmile import Detector, fit
from mmsmile.apis.fit_settings.base_settings import get_base_flip
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.fixture
def model_directory(fitted_model, tmp_path):
    return shutil.copytree(fitted_model, tmp_path / "model")


def list_files(directory):
    return sorted(name for name in snapshot_directory(directory) if ".mmsmile-" not in name)


def test_a_diverging_overwrite_keeps_the_model(model_directory, write_color_dataset):
    snapshot = snapshot_directory(model_directory)
    options = SMALL_DINOV2 | {"optim_wrapper.optimizer.lr": 1e9, "schedule.steps": 30}
    with pytest.raises(UserError, match="not finite"):
        fit(write_color_dataset("test", "red"), model_directory, options=options, overwrite=True)
    assert snapshot_directory(model_directory) == snapshot


def test_a_fault_at_any_point_of_fit_keeps_the_model(model_directory, write_color_dataset):
    data = write_color_dataset("test", "red")

    def is_complete(files):
        annotations = json.loads(files["training_labels.json"])
        results = json.loads(files["val_results/results.json"])
        return len(annotations["categories"]) == 1 and list(results["per_class"]) == ["red"]

    def run_fit():
        fit(data, model_directory, data, options=SMALL_DINOV2, overwrite=True)

    assert_atomic(run_fit, model_directory, sample_count=3, is_complete=is_complete)


def test_failed_validation_saves_only_a_first_model(
    model_directory, write_color_dataset, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mmsmile.apis.fitting.write_visualizations", raise_interrupt)
    data = write_color_dataset("test", "red")
    snapshot = snapshot_directory(model_directory)
    new_directory = model_directory.with_name("new")
    for directory in (model_directory, new_directory):
        with pytest.raises(KeyboardInterrupt):
            fit(data, directory, data, options=SMALL_DINOV2, overwrite=True)
    assert snapshot_directory(model_directory) == snapshot
    assert Detector(new_directory).classes == ("red",)
    assert not (new_directory / "val_results").exists()


def test_overwrite_removes_the_old_models_files_and_keeps_the_users(
    model_directory, write_color_dataset
):
    shutil.copytree(model_directory / "val_results", model_directory / "test_final")
    backup = shutil.copytree(model_directory / "test_final", model_directory / "test_final_v1")
    backup_files = snapshot_directory(backup)
    (model_directory / "final.onnx").write_text("mmsmile_version")
    user_files = ["notes.txt", "epoch_1.pth", "val_results/notes.txt"]
    for name in user_files:
        (model_directory / name).write_text("user")
    fit(write_color_dataset("test", "red"), model_directory, options=SMALL_DINOV2, overwrite=True)
    files = snapshot_directory(model_directory)
    assert snapshot_directory(backup) == backup_files
    assert all(files[name] == b"user" for name in user_files)
    assert [name for name in files if name.startswith("val_results")] == user_files[2:]
    assert not {"final.onnx", "test_final/results.json"} & files.keys()
    meta = torch.load(model_directory / "final.pth", weights_only=True)["meta"]
    assert "staging" not in json.dumps(meta) + files["config.py"].decode()
    assert meta["training_data"] == str(model_directory / "training_labels.json")

    (model_directory / "config.py").write_text("edited")
    with pytest.raises(UserError, match=r"Cannot overwrite .*config\.py"):
        fit(
            write_color_dataset("test", "red"),
            model_directory,
            options=SMALL_DINOV2,
            overwrite=True,
        )


def test_validation_visualizations_are_not_read_as_training_images(scenes, tmp_path):
    yolo = save_in_three_formats(read_annotations(scenes / "test.json", "train"), tmp_path)[2]
    (yolo / "data.yaml").write_text(
        json.dumps(
            {"train": ".", "val": ".", "names": (yolo / "classes.txt").read_text().splitlines()}
        )
    )
    (yolo / "classes.txt").unlink()
    fit(yolo, yolo / "model", yolo, options=SMALL_DINOV2)
    assert len(list(yolo.glob("model/val_results/pictures/*.jpg"))) == 7
    assert len(read_annotations(yolo, "train").records) == 7


def test_directories_of_release_0_2_0_are_reused(detector, write_color_dataset, scenes, tmp_path):
    directory = extract_release("0.2.0", tmp_path) / "fit"
    checkpoint = directory / "model/final.pth"
    meta = torch.load(checkpoint, weights_only=True)["meta"]
    assert get_base_flip(checkpoint, meta) is False
    config = (directory / "model/config.py").read_text()
    (directory / "model/config.py").write_text(config.replace("flip=False", "flip=True"))
    assert get_base_flip(checkpoint, meta) is True
    assert get_base_flip(tmp_path / "moved.pth", meta) is None

    fit(
        write_color_dataset("test", "red"),
        directory / "model",
        options=SMALL_DINOV2,
        overwrite=True,
    )
    assert not (directory / "model/val_results").exists()
    detector.predict(scenes / "test/00007.jpg", out=directory / "predicted")
    assert list_files(directory / "predicted") == ["pictures/0000_00007.jpg", "predictions.json"]


def test_a_reused_directory_contains_only_the_last_predictions(detector, scenes, tmp_path):
    detector.predict([scenes / "test/00001.jpg", np.zeros((9, 9), np.uint8)], out=tmp_path)
    expected = ["pictures/0000_00001.jpg", "pictures/0001_array1.jpg", "predictions.json"]
    assert list_files(tmp_path) == ["arrays/array1.png", *expected]
    copied_directory = shutil.copytree(tmp_path, tmp_path / "copy")
    detector.predict(scenes / "test/00002.jpg", out=copied_directory)
    assert list_files(copied_directory) == ["pictures/0000_00002.jpg", "predictions.json"]
    # An earlier output that is now an input is retained.
    detector.predict(tmp_path / "arrays", out=tmp_path)
    assert (tmp_path / "arrays/array1.png").exists()


def test_predict_neither_hides_nor_replaces_user_files(detector, scenes, tmp_path):
    (tmp_path / "pictures").mkdir()
    user_image = tmp_path / "pictures/0000_a.jpg"
    shutil.copy(scenes / "test/00001.jpg", user_image)
    shutil.copy(scenes / "test/00002.jpg", tmp_path / "a.jpg")
    for _ in range(2):
        paths = [prediction.path for prediction in detector.predict(tmp_path, out=tmp_path)]
        assert paths == [tmp_path / "a.jpg", user_image]
    assert user_image.read_bytes() == (scenes / "test/00001.jpg").read_bytes()
    (tmp_path / "predictions.json").write_text("corrected")
    with pytest.raises(UserError, match=r"Cannot overwrite .*predictions\.json"):
        detector.predict(user_image, out=tmp_path)


def test_a_fault_at_any_point_of_predict_keeps_the_outputs(detector, scenes, tmp_path):
    image = scenes / "test/00001.jpg"
    detector.predict(scenes / "test/00002.jpg", out=tmp_path)
    assert_atomic(lambda: detector.predict(image, out=tmp_path), tmp_path, sample_count=12)


def test_an_unfinished_prediction_is_saved_only_if_it_replaces_none(detector, scenes, tmp_path):
    for name in ("test", "train"):
        stream = detector.stream([scenes / name / "00001.jpg"] * 2, out=tmp_path)
        next(stream)
        stream.close()
    with pytest.raises(UserError, match=r"absent\.jpg"):
        detector.predict("absent.jpg", out=tmp_path)
    (record,) = read_annotations(tmp_path / "predictions.json", "train").records
    assert record.path == str(scenes / "test/00001.jpg")
