import pytest
from helpers import make_annotations, make_detections, make_record, read_detections, save_json

from mmsmile.datasets.formats.detection_results import write_detections
from mmsmile.evaluation.functional.scores import evaluate_detections
from mmsmile.utils.errors import UserError

BOX = (0, 0, 10, 10)
ANNOTATIONS = make_annotations(
    make_record("007", ("car", BOX)), make_record("my photo", ("red_car", BOX))
)


def test_devkit_files_are_parsed(tmp_path):
    (tmp_path / "comp4_det_test_red_car.txt").write_text("my photo\t0.5 1 2 10 20\r\n\r\n")
    (tmp_path / "car.txt").write_text("007 0.25 1 1 5 5\n")
    actual = read_detections(tmp_path, ANNOTATIONS)
    assert (actual.image_indices.tolist(), actual.labels.tolist()) == ([0, 1], [0, 1])
    assert actual.boxes.tolist() == [[0, 0, 5, 5], [0, 1, 10, 20]]
    assert actual.scores.tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("car", "008 0.5 1 1 2 2", r"car\.txt, line 2: image '008' is not among"),
        ("car", "007 0.5 1 1 2", r"car\.txt, line 2: expected"),
        ("car", "007 nan 1 1 2 2", r"car\.txt, line 2: it needs a finite score"),
        ("Car", "007 0.5 1 1 2 2", "Did you mean 'car'"),
    ],
)
def test_invalid_devkit_file_is_rejected(tmp_path, name, line, message):
    (tmp_path / f"{name}.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=message):
        read_detections(tmp_path, ANNOTATIONS)


def test_coco_results_round_trip(tmp_path):
    expected = make_detections((1, 0, (1, 2, 3.5, 4), 0.75))
    write_detections(tmp_path / "d.json", expected, ANNOTATIONS)
    actual = read_detections(tmp_path / "d.json", ANNOTATIONS)
    for field in ("image_indices", "labels", "boxes", "scores"):
        assert getattr(actual, field).tolist() == getattr(expected, field).tolist()


def test_category_name_is_required_if_the_dataset_has_no_ids(tmp_path):
    entry = {"image_id": 7, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}
    with pytest.raises(UserError, match="no category ids"):
        read_detections(save_json(tmp_path / "d.json", [entry]), ANNOTATIONS)
    named_path = save_json(tmp_path / "d.json", [entry | {"category_name": "red_car"}])
    actual = read_detections(named_path, ANNOTATIONS)
    assert (actual.image_indices.tolist(), actual.labels.tolist()) == ([0], [1])


def test_nfd_file_name_matches_nfc_class_name(tmp_path):
    (tmp_path / "cafe\u0301.txt").write_text("a 0.5 1 1 5 5")
    annotations = make_annotations(make_record("a", ("caf\u00e9", BOX)))
    assert read_detections(tmp_path, annotations).labels.tolist() == [0]


@pytest.mark.parametrize("metric", ["voc07", "voc12", "coco"])
@pytest.mark.parametrize("corners", [(9, 0, 2, 10), (0, 9, 10, -4), (10, 10, 0, 0)])
def test_an_inverted_box_is_a_false_positive(tmp_path, metric, corners):
    """It outranks the one true positive, whose precision is then 1/2."""
    annotations = make_annotations(make_record("a", ("car", BOX)))
    x1, y1, x2, y2 = corners
    (tmp_path / "car.txt").write_text(f"a 0.9 {x1 + 1} {y1 + 1} {x2} {y2}\na 0.5 1 1 10 10")
    write_detections(
        tmp_path / "d.json", make_detections((0, 0, corners, 0.9), (0, 0, BOX, 0.5)), annotations
    )
    for path in (tmp_path, tmp_path / "d.json"):
        assert evaluate_detections(
            annotations, read_detections(path, annotations), metric
        ).compute_summary()["AP"] == pytest.approx(50)


def test_mostly_inverted_boxes_are_rejected(tmp_path):
    (tmp_path / "car.txt").write_text("007 0.5 50 50 10 10\n" * 10)
    with pytest.raises(UserError, match=r"10 of the 10 boxes .* hold xmin ymin xmax ymax"):
        read_detections(tmp_path, ANNOTATIONS)
