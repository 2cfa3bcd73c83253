"""`train`, `test`, `sweep` and `demo` delete no user file, and leave no stale output."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
from fault_injection import Fault, assert_atomic, inject_fault, snapshot_published_files
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, build_quick_options, save_json
from mmengine.hooks import Hook
from model_helpers import find_changed_keys, read_state_dict

from mmsmile.cli import demo
from mmsmile.config.loading import load_config
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.work_dirs.replacement import PENDING_DIRECTORY
from mmsmile.experiments.sweep import scheduler
from mmsmile.utils.errors import UserError

OTHER_SEED = {"randomness.seed": 5}


class InterruptSecondEpoch(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch:
            raise KeyboardInterrupt


@pytest.fixture
def write_test_set(scenes, tmp_path):
    """Return the options for a test on the first images of the test scenes."""

    def write_subset(image_count):
        content = json.loads((scenes / "test.json").read_text())
        content["images"] = content["images"][:image_count]
        content["annotations"] = [
            box for box in content["annotations"] if box["image_id"] <= image_count
        ]
        path = save_json(tmp_path / f"test{image_count}.json", content)
        return build_quick_options(scenes, tmp_path) | {"task.test_data": str(path)}

    return write_subset


def test_user_files_are_preserved(train_tiny_model, base_model, tmp_path):
    directory = tmp_path / "run"
    directory.mkdir()
    files = {"config.py": f"_base_ = {FEW_SHOT_CONFIG!r}  # Mine.", "shots.json": "{}"}
    files |= {"best_model.pth": "weights", "epoch_1_copy.pth": "weights"}
    for name, text in files.items():
        (directory / name).write_text(text)
    options = {"load_from": str(base_model)}
    for seed, kwargs in enumerate(({}, {"overwrite": True})):
        train_tiny_model("run", 1, options | {"task.seed": seed}, directory / "config.py", **kwargs)
        assert {name: (directory / name).read_text() for name in files} == files
        assert load_config(directory / "config_2.py").task.seed == seed
        assert len(read_annotations(directory / "shots_2.json", "train").classes) == 9

    (tmp_path / "other").mkdir()
    (tmp_path / "other/epoch_1.pth").write_text("weights")
    with pytest.raises(UserError, match=r"contains epoch_1\.pth"):
        train_tiny_model("other", overwrite=True)


def test_interrupted_overwrite_preserves_old_run_and_resumes(train_tiny_model, write_test_set):
    final_path = train_tiny_model("run", 3)
    evaluate_checkpoint(BASE_CONFIG, final_path, write_test_set(1))
    old_files = snapshot_published_files(final_path.parent)
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model("run", 2, OTHER_SEED, overwrite=True, hooks=[InterruptSecondEpoch()])
    assert snapshot_published_files(final_path.parent) == old_files
    with pytest.raises(UserError, match="unfinished --overwrite"):
        train_tiny_model("run", 4, resume=True)

    train_tiny_model("run", 2, OTHER_SEED, resume=True)
    uninterrupted_path = train_tiny_model("new", 2, OTHER_SEED)
    assert not find_changed_keys(read_state_dict(final_path), read_state_dict(uninterrupted_path))
    names = {path.name for path in final_path.parent.glob("[!.0-9]*")}
    assert names == {"config.py", "epoch_1.pth", "epoch_2.pth", "final.pth", "last_checkpoint"}
    assert not (final_path.parent / PENDING_DIRECTORY).exists()

    # Results are deleted when their checkpoint is replaced.
    evaluate_checkpoint(BASE_CONFIG, final_path, write_test_set(1))
    for epochs, has_results in ((2, True), (3, False)):
        train_tiny_model("run", epochs, OTHER_SEED, resume=True)
        assert final_path.with_name("test_final").joinpath("results.json").exists() == has_results
        assert read_checkpoint(final_path)["meta"]["epoch"] == epochs


def test_overwrite_is_atomic(train_tiny_model, write_test_set, tmp_path):
    final_path = train_tiny_model()
    evaluate_checkpoint(BASE_CONFIG, final_path, write_test_set(1))
    old_weights = final_path.read_bytes()

    def is_complete(files):
        is_new = files["final.pth"] != old_weights and b"seed=5" in files["config.py"]
        return is_new and "epoch_1.pth" in files and "test_final/results.json" not in files

    def overwrite_run():
        train_tiny_model(options=OTHER_SEED, overwrite=True)

    assert_atomic(overwrite_run, final_path.parent, 6, is_complete)


def test_different_test_set_gets_separate_result_directory(base_model, write_test_set, tmp_path):
    (tmp_path / "run").mkdir()
    final_path = tmp_path / "run" / shutil.copy(base_model, tmp_path / "run")
    for image_count in (1, 2, 2, 1):
        evaluate_checkpoint(BASE_CONFIG, final_path, write_test_set(image_count))
    first, second = sorted(final_path.parent.glob("*/results.json"))
    assert first.parent.name == "test_final"
    assert [json.loads(path.read_text())["test_images"] for path in (first, second)] == [1, 2]
    for options in (write_test_set(2), write_test_set(1) | {"image_size": [64, 64]}):
        with pytest.raises(UserError, match="Choose another directory"):
            evaluate_checkpoint(BASE_CONFIG, final_path, options, first.parent)


def test_test_images_are_validated_before_inference(
    base_model, write_test_set, tmp_path, monkeypatch
):
    options = write_test_set(2)
    path = Path(options["task.test_data"])
    content = json.loads(path.read_text())
    content["images"][-1]["width"] = 200
    path.write_text(json.dumps(content))
    monkeypatch.setattr(FewShotRunner, "test_checkpoint", lambda *_: pytest.fail("the model ran"))
    with pytest.raises(UserError, match="its annotated size is 200×128"):
        evaluate_checkpoint(BASE_CONFIG, base_model, options, tmp_path / "results")


def test_writing_results_is_atomic(base_model, train_tiny_model, write_test_set, tmp_path):
    final_path = train_tiny_model()
    options = write_test_set(1)
    directory = tmp_path / "results"
    evaluate_checkpoint(BASE_CONFIG, final_path, options, directory)
    old_files = snapshot_published_files(directory)
    shutil.copy(base_model, final_path)

    def is_complete(files):
        names = ("results.json", "detections.json", "embeddings.npz")
        return all(files[name] != old_files[name] for name in names)

    assert_atomic(
        lambda: evaluate_checkpoint(BASE_CONFIG, final_path, options, directory),
        directory,
        5,
        is_complete,
    )


def test_previous_sweep_manifest_is_preserved(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "is_done", lambda directory: directory.name == "a")
    path = tmp_path / "small/sweep.json"
    scheduler._write_manifest(path, [{"folder": "../runs/a"}])
    old_manifest = path.read_bytes()
    for index in count():
        path.write_bytes(old_manifest)
        shutil.rmtree(tmp_path / "small.superseded1", ignore_errors=True)
        try:
            with inject_fault(Fault(tmp_path, index, OSError(), persistent=True)):
                scheduler._write_manifest(path, [{"folder": "../runs/b"}])
        except UserError:
            assert old_manifest in snapshot_published_files(tmp_path).values()
        else:
            break
    assert index > 2 and b"runs/b" in path.read_bytes()
    assert (tmp_path / "small.superseded1/sweep.json").read_bytes() == old_manifest

    path.write_text('{"mine": 1}')
    with pytest.raises(UserError, match="is not a sweep's list"):
        scheduler._write_manifest(path, [])


def test_demo_replaces_only_generated_files(train_tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SCENE_COUNTS", {"train_count": 2, "test_count": 1})
    for _ in range(2):
        demo._publish_scenes(tmp_path / "scenes")
    (record,) = read_annotations(tmp_path / "scenes/test.json", "test").records
    assert record.path == str(tmp_path / "scenes/test/00001.jpg")
    (tmp_path / "scenes/train.json").write_text("{}")
    with pytest.raises(UserError, match=r"Cannot overwrite .*train\.json"):
        demo._publish_scenes(tmp_path / "scenes")
    train_tiny_model("base", options={"task.name": "mine"})
    with pytest.raises(UserError, match="not a model of the demo"):
        demo._require_demo_directory(tmp_path)
