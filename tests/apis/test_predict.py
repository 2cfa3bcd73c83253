import json
import shutil

import numpy as np
import pytest
import torch
from helpers import FEW_SHOT_CONFIG, build_quick_options
from PIL import ExifTags, Image

from mmsmile import Detector
from mmsmile.apis.sources import load_source
from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.fixture(scope="module")
def image(scenes):
    """Not square, and not of the model's size."""
    return Image.open(scenes / "train/00002.jpg").resize((200, 170))


def test_every_input_type_gives_the_same_detections(detector, image, tmp_path):
    pixels = np.asarray(image)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "rotated.PNG", exif=exif)
    (expected,) = detector.predict(pixels)
    assert len(expected)
    assert expected.boxes.shape == (len(expected), 4)
    assert list(expected.scores) == sorted(expected.scores, reverse=True)
    sources = [image, image.convert("RGBA"), np.asarray(image.convert("RGBA")), tmp_path]
    sources += [str(tmp_path / "rotated.PNG"), pixels.astype(np.uint16) * 257]
    predictions = detector(sources) + detector(np.stack([pixels] * 2))
    assert [list(prediction) for prediction in predictions] == [list(expected)] * 8
    grayscale = np.asarray(image.convert("L"))
    assert list(detector(grayscale, 0)[0]) == list(detector(np.dstack([grayscale] * 3), 0)[0])


def test_transparent_pixels_are_white_in_every_input_type(tmp_path):
    rgba = np.array([[(0, 0, 0, 0), (10, 20, 200, 255)]], np.uint8)
    Image.fromarray(rgba).save(tmp_path / "a.png")
    for source in (rgba, rgba.astype(np.uint16) * 257, Image.fromarray(rgba), tmp_path / "a.png"):
        assert load_source(source).tolist() == [[[255, 255, 255], [200, 20, 10]]]


@pytest.mark.parametrize("invalid_input", [np.zeros((3, 9, 9), np.uint8), np.zeros((9, 9, 3)), 7])
def test_an_invalid_shape_dtype_or_type_is_rejected(detector, invalid_input):
    with pytest.raises(UserError, match="An image"):
        detector.predict(invalid_input)


def test_the_checkpoint_is_self_contained(fitted_model, detector, image, tmp_path, device):
    copied_detector = Detector(shutil.copy(fitted_model / "final.pth", tmp_path / "m.pth"), device)
    np.testing.assert_allclose(copied_detector(image)[0].boxes, detector(image)[0].boxes, atol=0.5)


def test_the_command_writes_coco_that_can_be_read_and_evaluated(
    fitted_model, write_color_dataset, scenes, tmp_path, capsys
):
    images = shutil.copytree(scenes / "test", tmp_path / "images")
    arguments = ["predict", str(fitted_model), str(images), "--out", str(images)]
    assert main(arguments) == 0
    capsys.readouterr()
    # The visualizations are now inside the input directory, and must not be read as inputs.
    assert main([*arguments, "--json"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    saved = read_annotations(images / "predictions.json", "train")
    assert [list(record.names) for record in saved.records] == [line["names"] for line in lines]
    assert len(lines) == len(list(images.glob("pictures/*.jpg"))) == 7
    val = write_color_dataset("test", "red", "green")
    main(["evaluate", str(val), str(images / "predictions.json"), "--json"])
    expected = json.loads((fitted_model / "val_results/results.json").read_text())["AP50"]
    assert json.loads(capsys.readouterr().out)["AP50"] == pytest.approx(expected)


def test_unreadable_images_do_not_discard_the_other_predictions(detector, image, tmp_path):
    (tmp_path / "corrupt.jpg").write_text("no")
    with pytest.raises(UserError, match=r"(?s)corrupt\.jpg is damaged.*missing\.jpg"):
        detector.predict(
            [tmp_path / "corrupt.jpg", image, tmp_path / "missing.jpg"], out=tmp_path / "out"
        )
    (saved,) = read_annotations(tmp_path / "out/predictions.json", "train").records
    assert np.array_equal(Image.open(saved.path), image)


def test_predict_equals_the_detections_of_test(tuned_model, scenes, tmp_path):
    options = {"task.data_root": build_quick_options(scenes, tmp_path)["task.data_root"]}
    expected = evaluate_checkpoint(FEW_SHOT_CONFIG, tuned_model, options, tmp_path)
    saved = json.loads((tmp_path / "detections.json").read_text())
    predictions = Detector(tuned_model).predict(scenes / "test", threshold=0)
    assert expected is not None
    assert saved
    assert [name for prediction in predictions for name in prediction.names] == [
        entry["category_name"] for entry in saved
    ]
    assert np.concatenate([prediction.scores for prediction in predictions]) == pytest.approx(
        [entry["score"] for entry in saved]
    )


@pytest.mark.parametrize("name", ["pathlib.Path.touch", "print('ran')", "exec"])
def test_a_checkpoint_can_name_only_registered_types(tuned_model, tmp_path, name):
    content = torch.load(tuned_model, weights_only=True)
    content["meta"]["model"]["test_cfg"]["rcnn"]["nms"]["type"] = name
    torch.save(content, tmp_path / "modified.pth")
    with pytest.raises(UserError, match="not registered"):
        Detector(tmp_path / "modified.pth")
