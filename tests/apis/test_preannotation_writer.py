"""`predict --format`."""

import shutil

import numpy as np
import pytest

from mmsmile import Detector
from mmsmile.datasets.formats.dispatch import FORMATS, read_annotations
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.fixture
def images(scenes, tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(scenes / "train/00002.jpg", tmp_path / "images/a.jpg")
    return tmp_path / "images"


@pytest.mark.parametrize("key", [annotation_format.key for annotation_format in FORMATS])
def test_the_output_is_a_dataset_of_the_thresholded_detections(detector, images, tmp_path, key):
    sources = [images, np.zeros((40, 50, 3), np.uint8)]
    predictions = detector.predict(sources, out=tmp_path / "output", format=key)
    shutil.rmtree(images)
    records = read_annotations(tmp_path / "output", "train").records
    assert len(predictions[0])
    assert (records[1].width, records[1].height) == (50, 40)
    for record, prediction in zip(records, predictions, strict=True):
        assert record.names == prediction.names
        np.testing.assert_allclose(record.boxes, prediction.boxes, atol=0.02)


def test_corrected_preannotations_are_never_replaced(detector, images):
    output = images / "preannotations"
    for key in ("yolo", None, "labelme"):
        assert len(detector.predict(images, out=output, format=key)) == 1
    assert not (output / "labels").exists()
    with pytest.raises(UserError, match="inside the output directory"):
        detector.predict(output / "images", out=output, format="coco")
    corrected_text = (output / "images/a.json").read_text().replace("red", "orange") + "\n"
    (output / "images/a.json").write_text(corrected_text)
    with pytest.raises(UserError, match=r"edited since: .*a\.json"):
        detector.predict(images, out=output, format="labelme")
    assert (output / "images/a.json").read_text() == corrected_text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "coco"}, "needs an output directory"),
        ({"format": "label_studio"}, "Did you mean 'label-studio'"),
        ({"frame_stride": 0}, "frame_stride must be"),
    ],
)
def test_invalid_options_are_rejected(detector, images, options, message):
    with pytest.raises(UserError, match=message):
        detector.predict(images, **options)
