"""One intensity scale applies to `fit`, `fit --base`, visualizations and reports."""

import io
import re
from base64 import b64decode

import cv2
import numpy as np
import pytest
from helpers import SMALL_DINOV2, build_coco_content, save_json
from PIL import Image

from mmsmile import Detector, fit
from mmsmile.experiments.report.builder import write_report
from mmsmile.utils.errors import UserError

SCHEDULE = {"schedule.steps": 2, "schedule.warmup": 0, "augment.views": 1}


def write_dataset(directory, class_name, maximum, row_count=1):
    """One image of the value 800, which is 50 at 12 bits, with `maximum` in its first rows."""
    pixels = np.full((80, 100), 800, np.uint16)
    pixels[:row_count, :50] = maximum
    content = build_coco_content({1: class_name}, [(1, 1, (10, 10, 40, 40))])
    content["images"][0]["file_name"] = f"{maximum}.png"
    cv2.imwrite(str(directory / f"{maximum}.png"), pixels)
    return save_json(directory / f"{maximum}.json", content)


@pytest.fixture(scope="module")
def base_model_12_bit(tmp_path_factory):
    """A 12-bit model. At its native 10-bit scale, the validation image would have the value 200."""
    directory = tmp_path_factory.mktemp("16_bit")
    train_path = write_dataset(directory, "a", 4000)
    val_path = write_dataset(directory, "a", 900)
    fit(train_path, directory / "model", val_path, options=SMALL_DINOV2 | SCHEDULE)
    return directory / "model"


def test_visualizations_and_thumbnails_use_the_models_scale(base_model_12_bit, tmp_path):
    write_report([base_model_12_bit], tmp_path / "page.html")
    thumbnail = re.search(r"image/jpeg;base64,([\w+/=]+)", (tmp_path / "page.html").read_text())[1]
    for file in (
        base_model_12_bit / "val_results/pictures/0000_900.jpg",
        io.BytesIO(b64decode(thumbnail)),
    ):
        assert np.bincount(np.asarray(Image.open(file)).ravel()).argmax() == 50


@pytest.mark.parametrize("maximum", [901, 60_000])
def test_fit_keeps_the_base_models_scale(base_model_12_bit, tmp_path, maximum):
    """The image is darker than the base model's, or has a few saturated pixels."""
    data = write_dataset(tmp_path, "b", maximum)
    detector = fit(data, tmp_path / "model", base=base_model_12_bit, options=SCHEDULE)
    assert detector.meta["intensity_scale"] == 4095
    pixels = cv2.imread(str(tmp_path / f"{maximum}.png"), cv2.IMREAD_UNCHANGED)
    expected, actual = detector([np.uint8((pixels // 16).clip(max=255)), pixels], 0)
    assert len(expected)
    assert actual.scores.tolist() == expected.scores.tolist()


def test_images_of_a_greater_bit_depth_are_rejected(base_model_12_bit, tmp_path):
    data = write_dataset(tmp_path, "b", 60_000, row_count=40)
    with pytest.raises(UserError, match=r"60000\.png is brighter.*intensity_scale=65535"):
        fit(data, tmp_path / "model", base=base_model_12_bit, options=SCHEDULE)
    detector = fit(
        data, tmp_path / "m", base=base_model_12_bit, options=SCHEDULE | {"intensity_scale": 65535}
    )
    assert detector.meta["intensity_scale"] == 65535
    with pytest.raises(UserError, match="would be white"):
        Detector(base_model_12_bit).predict(np.full((80, 100), 60_000, np.uint16))
