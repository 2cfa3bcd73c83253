"""`--all-stages`: validation before training, shared options, and the identity of a stage."""

import hashlib
import json
import shutil

import pytest
import torch
from helpers import (
    BASE_CONFIG,
    FEW_SHOT_CONFIG,
    build_coco_content,
    build_quick_options,
    format_cfg_options,
    save_json,
)
from model_helpers import build_model
from PIL import Image

from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.config.resolve import list_earlier_stages
from mmsmile.config.stage_inputs import StageInputs
from mmsmile.datasets.metainfo import COCO_CLASSES
from mmsmile.datasets.tasks.detection import Task
from mmsmile.datasets.validation import compute_image_digest
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train, train_all_stages
from mmsmile.evaluation.metrics.task_metric import TaskMetric
from mmsmile.utils.errors import UserError

ONE_STEP = {
    "train_cfg.max_epochs": 1,
    "train_dataloader.batch_size": 1,
    "train_dataloader.num_batch_per_epoch": 1,
}
BOTH_ONE_STEP = ONE_STEP | {f"earlier.{key}": value for key, value in ONE_STEP.items()}
COCO = {
    "task.benchmark": "coco",
    "task.base_classes": None,
    "task.novel_classes": None,
    "task.train_data": None,
    "task.test_data": None,
    "task.shots": 1,
}


def read_meta(path):
    return read_checkpoint(path)["meta"]


def get_base_digest(path):
    return read_meta(path)["base_model"]["sha256"]


@pytest.fixture
def options(scenes, tmp_path):
    return build_quick_options(scenes, tmp_path / "runs") | BOTH_ONE_STEP


def write_coco_images(path, image_directory, colors, class_indices=range(80)):
    """Write one solid image per color, each with a box of every class in `class_indices`."""
    image_directory.mkdir(parents=True, exist_ok=True)
    for color in colors:
        Image.new("RGB", (100, 80), color).save(image_directory / f"{color}.jpg")
    boxes = [
        (color, index, (index % 9 * 4, index // 9 * 4, 30, 30))
        for color in colors
        for index in class_indices
    ]
    save_json(path, build_coco_content(dict(enumerate(COCO_CLASSES)), boxes))


@pytest.fixture
def coco_root(tmp_path):
    """Write COCO in TFA's layout, with 1-shot files and without a test set."""
    root = tmp_path / "data"
    image_directory = root / "coco/trainval2014"
    write_coco_images(root / "cocosplit/datasplit/trainvalno5k.json", image_directory, ["red"])
    for index, name in enumerate(COCO_CLASSES):
        path = root / f"cocosplit/full_box_1shot_{name}_trainval.json"
        write_coco_images(path, image_directory, ["blue"], [index])
    return root


@pytest.mark.parametrize(
    ("deleted_file", "overrides", "message"),
    [
        # The second stage's data is checked before the first stage's weights are fetched.
        (
            "cocosplit/full_box_1shot_tv_trainval.json",
            {"model.pretrained": "absent.pth"},
            "1shot_tv",
        ),
        ("coco/trainval2014/blue.jpg", {}, "images are missing.*blue.jpg"),
        (None, {"model.pretrained": "absent.pth"}, "no file absent.pth"),
        (None, {"earlier.model.backbone.depth": 1}, "Missing keys: backbone.blocks.1"),
        (None, {"train_cfg.val_interval": 1}, "5k.json"),
    ],
)
def test_invalid_stage_is_rejected_before_any_training(
    coco_root, options, tmp_path, deleted_file, overrides, message
):
    if deleted_file:
        (coco_root / deleted_file).unlink()
    cfg = load_config(
        FEW_SHOT_CONFIG, options | COCO | {"task.data_root": str(coco_root)} | overrides
    )
    with pytest.raises(UserError, match=message):
        train_all_stages(cfg)
    assert not (tmp_path / "runs").exists()


def test_cfg_options_alone_configure_both_stages_and_results_record_the_inputs(
    coco_root, options, tmp_path
):
    options |= COCO | {"task.data_root": str(coco_root), "model.backbone.depth": 1}
    state_dict = build_model(BASE_CONFIG, {"model.backbone.depth": 1}).state_dict()
    prefixes = ("cls_token", "pos_embed", "patch_embed", "blocks", "norm")
    encoder_weights = {}
    for key, value in state_dict.items():
        name = key.removeprefix("backbone.").removeprefix("roi_head.bbox_head.")
        if name.startswith(prefixes):
            encoder_weights[name] = value
    pretrained = tmp_path / "encoder.pth"
    torch.save(encoder_weights, pretrained)
    pretraining = {"model.pretrained": pretrained, "model.random_decoder": True}
    cfg_options = format_cfg_options(options | pretraining)
    assert main(["train", FEW_SHOT_CONFIG, "--all-stages", *cfg_options]) == 0

    (final_path,) = tmp_path.glob("runs/demo/tiny_scenes_10shot/*/final.pth")
    log = next(final_path.parent.glob("*/*.log")).read_text()
    assert "Shots per class: truck 1, traffic light 1" in log
    test_file = coco_root / "cocosplit/datasplit/5k.json"
    write_coco_images(test_file, coco_root / "coco/trainval2014", ["green"])
    evaluate_checkpoint(FEW_SHOT_CONFIG, final_path, options, tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["official_shots"] is True
    assert results["shot_counts"] == dict.fromkeys(COCO_CLASSES, 1)
    digest = hashlib.sha256(pretrained.read_bytes()).hexdigest()
    assert results["pretrained"] == {"source": str(pretrained), "sha256": digest}

    # The base stage's image, under another name.
    shutil.copy(coco_root / "coco/trainval2014/red.jpg", coco_root / "coco/trainval2014/green.jpg")
    with pytest.raises(UserError, match=r"1 of the 1 test images .* were trained on"):
        evaluate_checkpoint(FEW_SHOT_CONFIG, final_path, options, tmp_path)


def test_sampled_shots_are_flagged_and_cannot_be_tested_on_the_other_coco_release(
    options, tmp_path
):
    root = tmp_path / "data"
    for split, color in (("train2017", "red"), ("val2017", "blue")):
        path = root / f"coco/annotations/instances_{split}.json"
        write_coco_images(path, root / "coco" / split, [color])
    options |= COCO | {"task.data_root": str(root)}
    final_path = train_all_stages(load_config(FEW_SHOT_CONFIG, options))
    assert "UNOFFICIAL SHOTS" in next(final_path.parent.glob("*/*.log")).read_text()
    evaluate_checkpoint(FEW_SHOT_CONFIG, final_path, options, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["official_shots"] is False

    # Other bytes, as if the 2014 images had been encoded again.
    write_coco_images(root / "cocosplit/datasplit/5k.json", root / "coco/val2014", ["maroon"])
    metric = TaskMetric(read_meta(final_path)["task"])
    with pytest.raises(UserError, match=r"were trained on.*other COCO release"):
        metric.reject_benchmark_leak([read_meta(final_path)["training_data"]])


def test_only_published_benchmark_duplicates_are_scored(coco_root):
    image_directory = coco_root / "coco/trainval2014"
    colors = ["#ff0000", *(f"#{n:02x}{n:02x}{n:02x}" for n in range(1, 201))]
    write_coco_images(coco_root / "cocosplit/datasplit/5k.json", image_directory, colors, [0])
    metric = TaskMetric({"benchmark": "coco", "data_root": str(coco_root)})
    # The first has the content of the training set's red.jpg. The last is not in that set.
    metric.exclude_training_images(
        [compute_image_digest(str(image_directory / f"{color}.jpg")) for color in colors[::200]]
    )
    assert metric.published_duplicates == [str(image_directory / "#ff0000.jpg")]
    assert metric.image_indices == list(range(200))


def test_only_architecture_and_prefixed_options_reach_the_earlier_stage():
    shared = {"model.backbone.depth": 1, "pyramid_channels": 8, "model.pretrained": "mae.pth"}
    last_stage_only = {"model.backbone.drop_path": 0.5, "optim_wrapper.optimizer.lr": 0.5}
    cfg = load_config(
        FEW_SHOT_CONFIG, shared | last_stage_only | {"earlier.train_cfg.max_epochs": 3}
    )
    ((_, config, options),) = list_earlier_stages(cfg)
    expected = load_config(BASE_CONFIG, shared | {"train_cfg.max_epochs": 3}).to_dict()
    assert load_config(config, options).to_dict() | {"task": None} == expected | {"task": None}
    assert (cfg.model.pretrained, cfg.train_cfg.max_epochs) == (None, 32)


def test_stage_is_reused_only_for_same_settings_data_and_weights(scenes, options, tmp_path):
    def train_stages(overrides):
        return train_all_stages(load_config(FEW_SHOT_CONFIG, options | overrides))

    first = train_stages({})
    expected_content = first.read_bytes()
    data_root = shutil.copytree(scenes, tmp_path / "copy")
    moved = {"task.data_root": str(data_root)}
    assert train_stages(moved | {"model.test_cfg.rcnn.max_per_img": 5}) == first

    annotations = json.loads((data_root / "train.json").read_text())
    for annotation in annotations["annotations"]:
        annotation["bbox"][2] -= 1
    save_json(data_root / "train.json", annotations)
    with pytest.raises(UserError, match="was trained on other data"):
        train(load_config(FEW_SHOT_CONFIG, options | moved | {"task.seed": 1}))
    other_data = train_stages(moved)
    other_lr = train_stages({"earlier.optim_wrapper.optimizer.lr": 0.01})
    assert len({get_base_digest(path) for path in (first, other_data, other_lr)}) == 3
    assert train_stages(moved) == other_data
    assert first.read_bytes() == expected_content

    # Without --all-stages, the base model of the same data is found too.
    other_seed = train(load_config(FEW_SHOT_CONFIG, options | moved | {"task.seed": 1}))
    assert get_base_digest(other_seed) == get_base_digest(other_data)
    with pytest.raises(UserError, match="already contains a run with other settings"):
        train_stages(moved | {"work_dir": str(first.parent)})


def test_data_digest_depends_on_image_content(tmp_path):
    content = build_coco_content({1: "cat"}, [(1, 1, (10, 10, 30, 20))])
    content["images"][0]["file_name"] = "a.bmp"
    digests = []
    for name, color in (("original", "red"), ("copy", "red"), ("filtered", "gray")):
        save_json(tmp_path / name / "train.json", content)
        Image.new("RGB", (100, 80), color).save(tmp_path / name / "a.bmp")
        task = dict(data_root=str(tmp_path / name), train_data="train.json", base_classes=["cat"])
        digests.append(StageInputs().digest_data(Task.from_dict(task), "train"))
    assert digests[0] == digests[1] != digests[2]


def test_different_class_partition_is_different_stage(options):
    """Both partitions have the same default directory for their joint stage."""
    paths = []
    for base_count in (1, 2):
        names = ["red ball", "green box", "blue cone"]
        task = {"task.base_classes": names[:base_count], "task.novel_classes": names[base_count:]}
        paths.append(
            train_all_stages(load_config(BASE_CONFIG, options | task | {"task.stage": "joint"}))
        )
    assert [len(read_meta(path)["task"]["base_classes"]) for path in paths] == [1, 2]


def test_checkpoint_without_identity_is_matched_by_stored_settings(options):
    path = train_all_stages(load_config(BASE_CONFIG, options))
    checkpoint = torch.load(path)
    for key in ("stage_identity", "pretrained", "shot_counts"):
        del checkpoint["meta"][key]
    torch.save(checkpoint, path)
    new_defaults = {"model.backbone.checkpointing": True, "default_hooks.step_seed": None}
    assert train_all_stages(load_config(BASE_CONFIG, options | new_defaults)) == path
    assert train_all_stages(load_config(BASE_CONFIG, options | {"image_size": [96, 96]})) != path
