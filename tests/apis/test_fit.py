import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import (
    SMALL_DINOV2,
    format_cfg_options,
    make_annotations,
    make_record,
    save_in_three_formats,
)
from model_helpers import find_changed_keys, read_state_dict

from mmsmile import Detector, fit
from mmsmile.apis.fit_settings import plan
from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError


def read_val_results(directory):
    return json.loads((directory / "val_results/results.json").read_text())


def test_fit_converges_and_evaluate_reproduces_its_metrics(
    fitted_model, write_color_dataset, capsys
):
    results = read_val_results(fitted_model)
    assert results["AP50"] > 80
    assert list(results["per_class"]) == ["red", "green"]
    assert len(list(fitted_model.glob("val_results/pictures/*.jpg"))) == 7
    assert f"{results['F1']:.2f}" in (fitted_model / "val_results/report.html").read_text()
    val_path = write_color_dataset("test", "red", "green")
    for source in (
        fitted_model,
        fitted_model / "final.pth",
        fitted_model / "val_results/detections.json",
    ):
        assert main(["evaluate", str(val_path), str(source), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(results["AP"])


def test_a_novel_class_is_added_without_base_class_data(
    fitted_model, write_color_dataset, tmp_path
):
    """The new training images also contain unannotated red and green objects."""
    base = shutil.copy(fitted_model / "final.pth", tmp_path)
    train_path = write_color_dataset("train", "blue")
    val_path = write_color_dataset("test", "red", "green", "blue")
    options = {"augment.views": 2, "schedule.steps": 300}
    detector = fit(train_path, tmp_path / "extended", val_path, base, options=options)
    results = read_val_results(tmp_path / "extended")
    assert detector.classes == ("green", "red", "blue")
    assert results["nAP50"] > 60
    assert results["bAP50"] > read_val_results(fitted_model)["AP50"] - 10
    assert read_state_dict(detector.path)["roi_head.memory.writes"].all()


@pytest.mark.parametrize(
    ("shots_flags", "fit_flags", "expected"),
    [([], [], True), (["--whole-images"], [], False), (["--whole-images"], ["--partial"], True)],
)
def test_box_shots_or_the_flag_mark_annotations_as_partial(
    scenes, tmp_path, monkeypatch, shots_flags, fit_flags, expected
):
    def check_config(stage, cfg, *_):
        assert cfg.model.partial_annotations is expected
        raise UserError("Stopped before training.")

    monkeypatch.setattr("mmsmile.apis.fitting._train_in_stage", check_config)
    shots = str(tmp_path / "shots.json")
    assert (
        main(["shots", str(scenes / "test.json"), "--shots=1", "--out", shots, *shots_flags]) == 0
    )
    with pytest.raises(UserError, match="Stopped before training"):
        fit(shots, tmp_path / "model", partial=bool(fit_flags))


def test_several_datasets_are_merged(scenes, tmp_path):
    annotations = read_annotations(scenes / "test.json", "train")
    originals = [record for record in annotations.records if record.names][:2]
    for name, record in zip("ab", originals, strict=True):
        records = [replace(record.select_boxes([0]), image_id=1, names=(name,))]
        subset = replace(annotations, records=records, classes=(name,), categories={})
        write_coco(tmp_path / f"{name}.json", subset, {})
    arguments = ["fit", tmp_path / "a.json", tmp_path / "b.json", "--out", tmp_path / "model"]
    assert main([*map(str, arguments), *format_cfg_options(SMALL_DINOV2)]) == 0
    trained = read_annotations(tmp_path / "model/training_labels.json", "train")
    assert [record.names for record in trained.records] == [("a",), ("b",)]
    assert len(Detector(tmp_path / "model").meta.training_images) == 2


def test_three_formats_give_the_same_model(scenes, tmp_path, capsys):
    annotations = read_annotations(scenes / "test.json", "train")
    state_dicts = []
    for index, path in enumerate(save_in_three_formats(annotations, tmp_path)):
        output_directory = tmp_path / f"model{index}"
        arguments = ["fit", str(path), "--out", str(output_directory)]
        assert main([*arguments, *format_cfg_options(SMALL_DINOV2)]) == 0
        state_dicts.append(read_state_dict(output_directory / "final.pth"))
    assert not find_changed_keys(state_dicts[0], state_dicts[1])
    assert not find_changed_keys(state_dicts[0], state_dicts[2])
    stdout = capsys.readouterr().out
    assert stdout.startswith("Found 7 images with")
    assert "Step 3 of 3" in stdout


def test_special_characters_in_a_class_name_and_a_negative_image(scenes, tmp_path, device):
    name = "$task {{x}} \"ü'\\"
    records = read_annotations(scenes / "test.json", "train").records
    positive = replace(records[0].select_boxes([0]), names=(name,))
    write_coco(tmp_path / "a.json", make_annotations(positive, records[1].select_boxes([])), {})
    detector = fit(tmp_path / "a.json", tmp_path / "$m", device=device, options=SMALL_DINOV2)
    assert detector.classes == (name,)
    assert set(detector.predict(positive.path, threshold=0)[0].names) == {name}
    assert len(read_annotations(tmp_path / "$m/training_labels.json", "train").records) == 2
    fine_tuned = fit(tmp_path / "a.json", tmp_path / "n", base=detector.path, options=SMALL_DINOV2)
    assert fine_tuned.classes == (name,)


def test_the_saved_config_has_the_effective_settings(fitted_model):
    cfg = load_config(fitted_model / "config.py")
    assert (cfg.schedule.steps, cfg.task.novel_classes) == (200, ["green", "red"])


def test_invalid_arguments_are_rejected_before_any_output(
    fitted_model, write_color_dataset, base_model, scenes, tmp_path
):
    train_path = write_color_dataset("train", "blue")
    output_directory = tmp_path / "out"
    (tmp_path / "config.py").touch()
    record = next(
        record for record in read_annotations(train_path, "train").records if record.names
    )
    (tmp_path / "truncated.jpg").write_bytes((scenes / "test/00001.jpg").read_bytes()[:900])
    truncated = make_annotations(replace(record, path=str(tmp_path / "truncated.jpg")))
    write_coco(tmp_path / "truncated.json", truncated, {})
    defaults = {"data": train_path, "out": output_directory, "options": SMALL_DINOV2}
    for arguments, message in [
        ({"out": fitted_model}, "already holds a model"),
        ({"out": fitted_model, "base": fitted_model, "overwrite": True}, "holds the base model"),
        ({"out": tmp_path}, r"Cannot overwrite .*config\.py"),
        ({"base": base_model}, "cannot take more classes"),
        ({"base": fitted_model, "encoder": "dinov2_b"}, "has the encoder dinov2_s"),
        ({"val": write_color_dataset("test", "red")}, "no box of blue"),
        ({"data": tmp_path / "truncated.json"}, r"truncated\.jpg is damaged"),
        ({"val": tmp_path / "truncated.json"}, r"truncated\.jpg is damaged"),
        ({"encoder": "dino_s"}, "Did you mean 'dinov2_s'"),
        ({"options": {"work_dir": "elsewhere"}}, "sets work_dir from its own arguments"),
        ({"device": "tpu"}, "Unknown device"),
        ({"options": {"schedule.step": 3}}, "Did you mean 'steps'"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(**defaults | arguments)
        assert not output_directory.exists()
    assert Detector(fitted_model).classes == ("green", "red")


def test_base_classes_are_matched_case_insensitively(fitted_model, write_color_dataset, tmp_path):
    annotations = read_annotations(
        write_color_dataset("train", "red"), "train"
    ).match_class_name_case(["Red"])
    assert annotations.classes == ("Red",)
    write_coco(tmp_path / "case.json", annotations, {})
    options = SMALL_DINOV2 | {"schedule.steps": 2}
    detector = fit(tmp_path / "case.json", out=tmp_path / "out", base=fitted_model, options=options)
    assert detector.classes == ("green", "red")


def test_validating_on_the_training_set_is_labeled(write_color_dataset, tmp_path, capsys):
    """`fit` excludes surplus negative images, so the model is not trained on those."""
    annotations = read_annotations(write_color_dataset("test", "red"), "train")
    positive = next(record for record in annotations.records if record.names)
    records = [
        record if record is positive else record.select_boxes([]) for record in annotations.records
    ]
    write_coco(tmp_path / "a.json", replace(annotations, records=records), {})
    fit(tmp_path / "a.json", tmp_path, tmp_path / "a.json", options=SMALL_DINOV2)
    results = read_val_results(tmp_path)
    assert (results["on_training_set"], results["test_images"]) == (True, 7)
    assert "coco metric, training set" in capsys.readouterr().out
    assert read_val_results(tmp_path)["checkpoint"] == str(tmp_path / "final.pth")


def test_options_are_inherited_through_a_chain_of_base_models(write_color_dataset, tmp_path):
    data = write_color_dataset("test", "red")
    options = {"augment.flip": False, "model.windows.side": 8, "model.roi_head.comb_head": None}
    fit(data, tmp_path / "0", options=SMALL_DINOV2 | options)
    schedule = {"schedule.steps": 2, "schedule.warmup": 0, "augment.views": 1}
    for index, override in enumerate([{}, {}, {"augment.flip": True}], start=1):
        base = shutil.copy(tmp_path / f"{index - 1}/final.pth", tmp_path / "base.pth")
        fit(data, tmp_path / str(index), base=base, options=schedule | override)
        cfg = load_config(tmp_path / f"{index}/config.py")
        actual = cfg.augment.flip, cfg.model.windows.side, cfg.model.roi_head.comb_head
        assert actual == (bool(override), 8, None)


def test_the_plan_depends_on_the_smallest_class_and_the_image_count():
    def make_records(image_count, box_size):
        objects = [("large", (0, 0, 900, 700))] * 5 + [("small", (0, 0, box_size, box_size))]
        return [make_record(index, *objects, size=(1000, 750)) for index in range(image_count)]

    # A 60 px box in a 1000 px image spans three 14 px patches at a long side of 700 px.
    long_sides = [plan.choose_long_side(make_records(2, size)) for size in (500, 60, 5)]
    assert long_sides == [448, 700, 840]
    view_counts = [plan.choose_view_count(make_records(count, 60), 700) for count in (10, 5000)]
    assert view_counts == [16, 2]
    step_counts = [
        plan.choose_step_count(make_records(count, 60), 1000) for count in (10, 200, 5000)
    ]
    assert step_counts == [1000, 3000, 10000]


def test_fit_on_bccd_with_the_pretrained_encoder(real_data, tmp_path):
    shots = tmp_path / "shots.json"
    main(["shots", str(real_data / "bccd"), "--shots", "3", "--whole-images", "--out", str(shots)])
    validation_set = read_annotations(real_data / "bccd", "test")
    write_coco(
        tmp_path / "val.json", replace(validation_set, records=validation_set.records[:8]), {}
    )
    options = {"image_size": [280, 280], "augment.views": 2, "schedule.steps": 120}
    fit(shots, tmp_path / "model", tmp_path / "val.json", options=options)
    assert read_val_results(tmp_path / "model")["per_class"]["RBC"]["AP50"] > 50
    assert torch.load(tmp_path / "model/final.pth", weights_only=True)["format_version"] == 1
