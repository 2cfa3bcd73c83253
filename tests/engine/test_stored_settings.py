"""A checkpoint's stored settings determine how it is tested and how it reads images."""

import json

import cv2
import numpy as np
import pytest
import torch
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, build_coco_content, save_json
from mmengine.hooks import Hook

from mmsmile import Detector
from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.datasets.transforms.views import RandomView
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.testing import build_test_config, evaluate_checkpoint


def test_test_and_evaluate_use_the_same_settings(scenes, base_model, train_tiny_model):
    changes = {"image_size": [96, 96], "model.test_cfg.rcnn.max_per_img": 2}
    final_path = train_tiny_model(options=changes | {"load_from": str(base_model)})
    options = {"task.data_root": str(scenes), "test_dataloader.num_workers": 0}
    tested = evaluate_checkpoint(BASE_CONFIG, final_path, options)
    evaluated = Detector(final_path).evaluate(
        read_annotations(scenes / "test.json", "test"), "voc07"
    )
    detections = json.loads(
        final_path.with_name("test_final").joinpath("detections.json").read_text()
    )
    scores = sorted(entry["score"] for entry in detections)
    assert scores == pytest.approx(sorted(evaluated.detections.scores), abs=1e-4)
    assert len(scores) == 2 * 7 and len(tested.per_class) == 6

    # The option equals the config file's value, and still overrides the checkpoint's.
    cfg = build_test_config(
        BASE_CONFIG, read_checkpoint(final_path), final_path, {"image_size": [128, 128]}
    )
    assert cfg.test_dataloader.dataset.pipeline[1].image_size == [128, 128]
    assert cfg.model.test_cfg.rcnn.max_per_img == 2


def test_replaced_backbone_is_recorded_by_its_type(tmp_path):
    swin = {"model.backbone": dict(_delete_=True, type="mmdet.SwinTransformer")}
    cfg = resolve_config(load_config("tfa/r101_voc_base.py", swin))
    assert cfg.task.backbone == "SwinTransformer" and "resnet" not in cfg.work_dir
    assert resolve_config(load_config("tfa/r101_voc_base.py")).task.backbone == "resnet101_caffe"

    meta = {"task": {"backbone": "resnet101_caffe"}, "model": {"backbone": {"type": "ConvNeXt"}}}
    torch.save({"format_version": 1, "meta": meta, "state_dict": {}}, tmp_path / "old.pth")
    assert read_checkpoint(tmp_path / "old.pth")["meta"]["task"]["backbone"] == "ConvNeXt"


def write_16_bit_dataset(directory, name, maxima):
    """Fill each image with 800, which is 50 in uint8 on a 12-bit scale, except for one pixel."""
    for image_id, maximum in maxima.items():
        pixels = np.full((80, 100), 800, np.uint16)
        pixels[0, 0] = maximum
        cv2.imwrite(str(directory / f"{image_id}.png"), pixels)
    boxes = [(image_id, label, (10, 10, 40, 40)) for image_id in maxima for label in (1, 2)]
    content = build_coco_content({1: "a", 2: "b"}, boxes)
    for image in content["images"]:
        image["file_name"] = f"{image['id']}.png"
    return save_json(directory / name, content)


class PixelRecorder(Hook):
    def __init__(self):
        self.values = set()

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.values.update(int(image.median()) for image in data_batch["inputs"])

    before_val_iter = before_train_iter


def test_16_bit_images_share_the_models_scale(train_tiny_model, tmp_path):
    write_16_bit_dataset(tmp_path, "train.json", {1: 900, 2: 4000})
    write_16_bit_dataset(tmp_path, "shots.json", {3: 901, 4: 902})
    test_file = write_16_bit_dataset(tmp_path, "test.json", {5: 903})
    options = {"task.data_root": str(tmp_path), "model.test_cfg.rcnn.score_thr": 0.0}
    options |= {"task.base_classes": ["a"], "task.novel_classes": ["b"]}
    recorder = PixelRecorder()
    base = train_tiny_model("base", 1, options, hooks=[recorder])
    tuning = {"load_from": str(base), "task.shot_data": "shots.json", "train_cfg.val_interval": 1}
    final_path = train_tiny_model("tuned", 1, options | tuning, FEW_SHOT_CONFIG, hooks=[recorder])
    assert recorder.values == {50}
    assert read_checkpoint(final_path)["meta"]["intensity_scale"] == 4095

    pixels = cv2.imread(str(tmp_path / "5.png"), cv2.IMREAD_UNCHANGED)
    detector = Detector(final_path)
    expected, *actual = detector([np.uint8(pixels // 16), pixels, tmp_path / "5.png"], 0)
    evaluated = detector.evaluate(read_annotations(test_file, "test")).detections
    evaluate_checkpoint(
        FEW_SHOT_CONFIG, final_path, options | {"test_dataloader.num_workers": 0}, tmp_path
    )
    tested = [entry["score"] for entry in json.loads((tmp_path / "detections.json").read_text())]
    for scores in (actual[0].scores, actual[1].scores, evaluated.scores, tested):
        assert sorted(scores) == pytest.approx(sorted(expected.scores), abs=1e-5) and len(scores)

    sample = {"img_path": str(tmp_path / "5.png"), "width": 100, "height": 80, "instances": []}
    assert np.median(RandomView([100, 80], 1)(sample | {"intensity_scale": 4095})["img"]) == 50
