import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SMALL_DINOV2, make_annotations, make_record
from PIL import Image

from mmsmile import Detector, fit
from mmsmile.apis.export import export_onnx
from mmsmile.config.loading import load_config
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.engine.work_dirs.model_files import is_exported_model
from mmsmile.models import FrozenEncoderRCNN

TILING = {"tile_size": 100, "overlap": 0.25, "levels": 2}


@pytest.fixture(scope="module")
def pixels():
    return np.random.default_rng(0).integers(256, size=(130, 220, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def tiled_model(pixels, tmp_path_factory):
    """The directory of a barely trained tiled model, which also contains its data."""
    directory = tmp_path_factory.mktemp("tiled")
    Image.fromarray(pixels).save(directory / "a.png")
    record = make_record(1, ("a", (5, 5, 17, 17)), ("b", (90, 60, 120, 90)), size=(220, 130))
    data = directory / "a.json"
    write_coco(data, make_annotations(replace(record, path=str(directory / "a.png"))), {})
    options = {
        "tiling.tile_size": 100,
        "image_size": [70, 70],
        "model.test_cfg.rcnn.max_per_img": 6,
    }
    fit(data, directory, data, options=SMALL_DINOV2 | options)
    return directory


def test_validation_and_prediction_use_the_same_tiles(tiled_model, pixels):
    detector = Detector(tiled_model)
    assert detector.meta.test_pipeline[1].tiling == TILING
    (prediction,) = detector.predict(pixels, threshold=0)
    # More than one input's limit, and from the last tile too.
    assert len(prediction.scores) > 6
    assert (prediction.boxes <= [220, 130] * 2).all()
    assert (prediction.boxes[:, :2] > [120, 30]).all(axis=1).any()
    detections = json.loads((tiled_model / "val_results/detections.json").read_text())
    actual_scores = [detection["score"] for detection in detections]
    np.testing.assert_allclose(actual_scores, prediction.scores, atol=1e-4)


def detect_fixed_boxes(model, image, output_shape):
    """Replace the network, which is slow to trace, by boxes whose scores depend on the pixels."""
    fractions = torch.tensor([[0, 0.4, 0.2, 0.6], [0.3, 0.3, 0.7, 0.7], [0.8, 0.7, 0.95, 0.9]])
    boxes = torch.stack([fractions[:, n] * output_shape[1 - n % 2] for n in range(4)], dim=1)
    return boxes, image[:, -1, -1] / 255, torch.tensor([0, 1, 0])


def test_the_onnx_graph_tiles_images_of_any_size(tiled_model, pixels, tmp_path, monkeypatch):
    import onnxruntime

    monkeypatch.setattr(FrozenEncoderRCNN, "detect_objects", detect_fixed_boxes)
    export_onnx(tiled_model, tmp_path / "m.onnx", threshold=0.3)
    assert is_exported_model(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    detector = Detector(tiled_model)
    for image in (pixels, pixels[:60, :45], pixels[:1], np.tile(pixels[:, :40], (3, 1, 1))):
        boxes, scores, labels = session.run(["boxes", "scores", "labels"], {"image": image})
        (expected,) = detector.predict(image, threshold=0.3)
        assert len(boxes) == len(expected.boxes) > 0
        # Nearly equal scores may swap.
        distances = abs(boxes[:, None] - expected.boxes).max(axis=2)
        distances += np.array(detector.classes)[labels, None] != expected.names
        assert distances.min(axis=0).max() < 0.1
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
    (expected,) = detector.predict(pixels, threshold=0)
    (actual,) = Detector(tmp_path / "m.onnx").predict(pixels, threshold=0)
    assert expected.scores.min() < 0.3
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_a_model_inherits_the_tiling_of_its_base(tiled_model, tmp_path):
    content = json.loads((tiled_model / "a.json").read_text())
    content["categories"][0]["name"] = "c"
    content["annotations"] = content["annotations"][:1]
    (tmp_path / "c.json").write_text(json.dumps(content))
    options = {"schedule.steps": 2, "schedule.warmup": 0, "augment.views": 2}
    detector = fit(tmp_path / "c.json", tmp_path / "m", base=tiled_model, options=options)
    assert detector.classes == ("a", "b", "c")
    cfg = load_config(tmp_path / "m/config.py")
    assert (cfg.tiling, list(cfg.image_size)) == (TILING, [70, 70])
    assert detector.meta.test_pipeline[1].tiling == TILING
