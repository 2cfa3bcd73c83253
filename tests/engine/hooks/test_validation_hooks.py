"""Model selection uses a validation set, never the test set."""

import json

import pytest
import torch
from helpers import BASE_CONFIG, build_quick_options, save_json
from mmengine.hooks import Hook

from mmsmile.config.hashing import digest_settings
from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.tasks.detection import Task
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train_all_stages
from mmsmile.experiments.runs import find_runs
from mmsmile.utils.errors import UserError

SAVE_BEST = {"default_hooks.checkpoint.save_best": "AP50"}
EARLY_STOPPING = {"custom_hooks": [dict(type="EarlyStoppingHook", monitor="AP50", rule="greater")]}
PLATEAU = {
    "param_scheduler": [dict(type="ReduceOnPlateauLR", monitor="AP50", rule="greater", patience=0)]
}


@pytest.fixture
def split_options(scenes, tmp_path):
    """Return options that split the test scenes into two validation and five test images."""
    content = json.loads((scenes / "test.json").read_text())
    options = {}
    for name, images in (("val", content["images"][:2]), ("test", content["images"][2:])):
        image_ids = {image["id"] for image in images}
        boxes = [box for box in content["annotations"] if box["image_id"] in image_ids]
        subset = content | {"images": images, "annotations": boxes}
        options[f"task.{name}_data"] = str(save_json(tmp_path / f"{name}.json", subset))
    return options


class FixedMetricsHook(Hook):
    """Replaces AP50 before any other hook reads it."""

    priority = "HIGHEST"

    def after_val_epoch(self, runner, metrics):
        metrics["AP50"] = [10.0, 30.0, 20.0, 20.0, 20.0, 90.0][runner.epoch - 1]


@pytest.mark.parametrize("selector", [SAVE_BEST, EARLY_STOPPING, PLATEAU])
def test_selection_requires_disjoint_validation_set(train_tiny_model, selector):
    for options, message in [
        ({}, "scores no data"),
        ({"train_cfg.val_interval": 1}, "scores the test set"),
        ({"task.val_data": "test.json"}, "7 validation images are also in the test set"),
    ]:
        with pytest.raises(UserError, match=message):
            train_tiny_model(options=selector | options)


def test_all_stages_rejects_selection_before_the_first_stage(scenes, tmp_path):
    options = build_quick_options(scenes, tmp_path / "runs") | SAVE_BEST
    with pytest.raises(UserError, match="Selection needs validation data"):
        train_all_stages(load_config("demo/tiny_scenes_10shot.py", options))
    assert not (tmp_path / "runs").exists()


def test_validation_set_of_training_images_is_rejected(train_tiny_model):
    options = {"task.val_data": "train.json", "task.stage": "joint", "task.shots": None}
    with pytest.raises(UserError, match="holds only images that this stage"):
        train_tiny_model(options=options)


def test_val_data_curve_is_recorded_but_not_reported_as_test_curve(
    scenes, base_model, train_tiny_model, split_options, tmp_path
):
    final_path = train_tiny_model(options=split_options | {"load_from": str(base_model)})
    meta = read_checkpoint(final_path)["meta"]
    options = build_quick_options(scenes, tmp_path) | {
        "task.test_data": split_options["task.val_data"]
    }
    expected = evaluate_checkpoint(BASE_CONFIG, final_path, options).compute_summary()["AP50"]
    assert (meta["curve_split"], meta["curve"][0]["AP50"]) == ("val", expected) and expected > 0
    (runs_by_method,) = find_runs([final_path.parent])[0].values()
    (runs,) = runs_by_method.values()
    assert runs[0].results.curve is None


def test_selection_state_is_restored_on_resume(train_tiny_model, split_options):
    stop_hook = EARLY_STOPPING["custom_hooks"][0] | {"patience": 3}
    options = split_options | SAVE_BEST | PLATEAU | {"custom_hooks": [stop_hook]}
    options["param_scheduler"] = [PLATEAU["param_scheduler"][0] | {"end": 9}]
    train_tiny_model("run", 4, options, hooks=[FixedMetricsHook()])
    final_path = train_tiny_model("run", 6, options, hooks=[FixedMetricsHook()], resume=True)
    assert read_checkpoint(final_path)["meta"]["epoch"] == 5
    assert [path.name for path in final_path.parent.glob("best_*")] == ["best_AP50_epoch_2.pth"]
    # The third and the fourth epoch each lowered the learning rate.
    optimizer = torch.load(final_path.with_name("epoch_5.pth"))["optimizer"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(1.5e-3 * 0.1**2)


def test_validation_changes_settings_digest_only_with_selection():
    def get_digest(options):
        return digest_settings(resolve_config(load_config(BASE_CONFIG, options)))

    assert "val_data" not in Task(base_classes=("a",)).to_dict()
    first = {"task.val_data": "val.json", "train_cfg.val_interval": 1}
    second = first | {"train_cfg.val_interval": 2}
    assert get_digest({}) == get_digest(first) == get_digest(second)
    assert get_digest(first | EARLY_STOPPING) != get_digest(second | EARLY_STOPPING)
