"""Training and testing with inconsistent data and invalid options."""

import json
import shutil
from dataclasses import replace

import pytest
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, build_quick_options, format_cfg_options, save_json

from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train
from mmsmile.utils.errors import UserError


def compute_both_metrics(model, scenes, annotation_path, work_dir, capsys):
    """Return the metrics of the `test` and of the `evaluate` command."""
    options = {"task.data_root": str(scenes), "task.test_data": str(annotation_path)}
    tested = evaluate_checkpoint(FEW_SHOT_CONFIG, model, options, work_dir).compute_summary()
    capsys.readouterr()
    assert main(["evaluate", str(annotation_path), str(model), "--json"]) == 0
    return tested, json.loads(capsys.readouterr().out)


def test_class_name_case_and_leaked_images_do_not_change_metrics(
    scenes, tuned_model, tmp_path, capsys, caplog
):
    clean = read_annotations(scenes / "test.json", "test")
    training_record = read_annotations(tuned_model.with_name("shots.json"), "train").records[0]
    copy_path = shutil.copy(training_record.path, tmp_path / "copy.jpg")
    leaked_record = replace(training_record, image_id=999, path=str(copy_path))
    modified = replace(clean, records=[leaked_record, *clean.records])
    modified = modified.match_class_name_case([name.upper() for name in clean.classes])
    modified_path = tmp_path / "modified.json"
    write_coco(modified_path, modified, {})
    assert "RED BALL" in modified_path.read_text()

    expected = compute_both_metrics(
        tuned_model, scenes, scenes / "test.json", tmp_path / "a", capsys
    )
    assert expected[0]["AP50"] > 0 and "trained on" not in caplog.text
    assert compute_both_metrics(tuned_model, scenes, modified_path, tmp_path, capsys) == expected
    assert "trained on 1 of the 8 images" in caplog.text and "copy.jpg" in caplog.text
    assert json.loads((tmp_path / "results.json").read_text())["test_images"] == 7


def test_all_invalid_images_are_reported_before_first_step(scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "data")
    annotation_path = tmp_path / "data/train.json"
    content = json.loads(annotation_path.read_text())
    records = read_annotations(annotation_path, "train").records
    for image in content["images"]:
        image["file_name"] = "train/" + image["file_name"].rpartition("/")[2]
    content["images"][-1]["width"] *= 2
    save_json(annotation_path, content)
    truncated_path = tmp_path / "data/train" / records[-2].path.rpartition("/")[2]
    truncated_path.write_bytes(truncated_path.read_bytes()[:-300])
    options = build_quick_options(tmp_path / "data", tmp_path) | {"work_dir": str(tmp_path / "run")}
    with pytest.raises(
        UserError, match=rf"{truncated_path.name} is damaged.*\n.*but its annotated size is"
    ):
        train(load_config(BASE_CONFIG, options))
    assert not (tmp_path / "run/config.py").exists()


def test_resume_rejects_different_seed(scenes, tmp_path):
    options = build_quick_options(scenes, tmp_path) | {"train_dataloader.num_batch_per_epoch": 1}
    train(load_config(BASE_CONFIG, options | {"randomness.seed": 3}))
    with pytest.raises(UserError, match=r"randomness\.seed=3"):
        train(load_config(BASE_CONFIG, options), resume=True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("schedule.iters=5", "'iters'"),
        ("augment.mirror=False", "'mirror'"),
        ("augment.flip=no", "takes True or False"),
        ("schedule.steps=many", "takes a number"),
        ("model.test_cfg.rcnn.threshold=0.1", "'threshold'"),
        ("randomness.sed=1", "Did you mean 'seed'"),
        ("param_scheduler.7.end=1", "Cannot set"),
        ("optimizer.lr=1", "'optimizer'"),
        ("task.shot=1", "Did you mean 'shots'"),
    ],
)
def test_invalid_option_prints_one_line(option, message, capsys):
    assert main(["train", "fsce/dinov2_s_voc_base.py", "--cfg-options", option]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_loader_worker_error_prints_one_line(scenes, tuned_model, tmp_path, capsys):
    annotations = read_annotations(scenes / "test.json", "test")
    (tmp_path / "empty.jpg").touch()
    record = replace(annotations.records[0], path=str(tmp_path / "empty.jpg"))
    write_coco(tmp_path / "test.json", replace(annotations, records=[record]), {})
    options = {"task.test_data": tmp_path / "test.json", "test_dataloader.num_workers": 1}
    arguments = ["test", FEW_SHOT_CONFIG, str(tuned_model), "--work-dir", str(tmp_path)]
    assert main([*arguments, *format_cfg_options(options)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "empty.jpg is damaged" in line
