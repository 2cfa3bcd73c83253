"""`Prediction`, on hand-written detections."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

from mmsmile.apis.prediction import Prediction
from mmsmile.utils.errors import UserError

BOXES = np.array([[10, 20, 60, 70], [70, 5, 90, 50], [0, 0, 9, 9]], np.float32)
SCORES = np.array([0.75, 0.5, 0.25], np.float32)
PREDICTION = Prediction(BOXES, SCORES, ("dog", "cat", "dog"), None, ("fox", "dog", "cat"))


def test_selections_keep_boxes_scores_names_and_labels_aligned():
    assert PREDICTION.labels.tolist() == [1, 2, 1]
    assert PREDICTION.filter_by_score(0.5).names == ("dog", "cat")
    assert PREDICTION.filter_by_class("DOG", "fox").scores.tolist() == [0.75, 0.25]
    for selection in (1, [1], slice(1, 2), BOXES[:, 0] > 50):
        assert list(PREDICTION[selection]) == [([70, 5, 90, 50], 0.5, "cat")]
    empty = PREDICTION.filter_by_class("fox")
    assert (empty.boxes.shape, empty.labels.shape) == ((0, 4), (0,))
    assert empty.classes == PREDICTION.classes
    with pytest.raises(UserError, match="Did you mean 'dog'"):
        PREDICTION.filter_by_class("dogs")


def test_to_dict_is_json():
    assert json.loads(json.dumps(pickle.loads(pickle.dumps(PREDICTION[:1])).to_dict())) == {
        "path": None,
        "boxes": [[10, 20, 60, 70]],
        "scores": [0.75],
        "names": ["dog"],
        "labels": [1],
    }


def test_plot_draws_on_a_copy_of_the_same_size(tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (100, 80), (200, 0, 0)).save(path)
    plot = Prediction(BOXES[:1], SCORES[:1], ("dog",), path).plot()
    assert plot.size == (100, 80)
    assert plot.getpixel((35, 50)) == plot.getpixel((35, 72)) == (200, 0, 0)
    assert plot.getpixel((35, 70)) != (200, 0, 0)
    pixels = np.zeros((80, 100, 3), np.uint8)
    assert np.asarray(PREDICTION.plot(pixels)).any()
    assert not pixels.any()
    with pytest.raises(UserError, match="no input image"):
        PREDICTION.plot()


def test_conversion_to_supervision():
    pytest.importorskip("supervision")
    detections = PREDICTION.to_supervision()
    assert detections.area.tolist() == [2500, 900, 81]
    cats = detections[detections.class_id == 2]
    assert (cats["class_name"].tolist(), cats.confidence.tolist()) == (["cat"], [0.5])
    assert len(PREDICTION[:0].to_supervision()) == 0
