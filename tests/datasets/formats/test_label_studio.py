"""Label Studio's JSON and JSON-MIN exports, with hand-computed boxes in 100×80 images."""

import json

import pytest
from dataset_writers import write_files

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.datasets.formats.label_studio.parser import NOT_SUBMITTED
from mmsmile.utils.errors import UserError

SIZE = {"original_width": 100, "original_height": 80}
RECTANGLE = {"x": 10, "y": 25, "width": 30, "height": 50, "rotation": 0}


def build_result(result_type="rectanglelabels", label="cat", geometry=RECTANGLE):
    value = geometry | ({result_type: [label]} if label else {})
    return {"from_name": "label", "to_name": "image", "type": result_type, "value": value, **SIZE}


def build_version(label="cat", **fields):
    return {"result": [build_result(label=label)], **fields}


def build_task(annotations, url="a.jpg", **fields):
    return {"id": 1, "annotations": annotations, "data": {"image": url}, **fields}


def read_export(directory, tasks, images=("a.jpg",)):
    write_files(directory, {"project-1.json": json.dumps(tasks)} | dict.fromkeys(images))
    return read_annotations(directory, "train")


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([build_result()], [10, 20, 40, 60]),
        # Clockwise about (50, 20): the 30 px side points down, and the 40 px side left.
        ([build_result(geometry=RECTANGLE | {"x": 50, "rotation": 90})], [10, 20, 50, 50]),
        ([build_result(geometry=RECTANGLE | {"y": 75, "height": -50})], [10, 20, 40, 60]),
        ([build_result("rectangle", None), build_result("labels")], [10, 20, 40, 60]),
        (
            [build_result("polygonlabels", geometry={"points": [[10, 50], [30, 25], [50, 100]]})],
            [10, 20, 50, 80],
        ),
        (
            [build_result("ellipselabels", "cat", {"x": 50, "y": 50, "radiusX": 9, "radiusY": 25})],
            [41, 20, 59, 60],
        ),
        ([build_result() | {"original_width": 1, "original_height": 1}], [10, 20, 40, 60]),
    ],
)
def test_regions_become_their_enclosing_boxes(tmp_path, caplog, results, expected, is_minimal):
    task = build_task([{"result": results}])
    if is_minimal:
        regions = [result["value"] | {key: result[key] for key in SIZE} for result in results]
        task = {"photo": "a.jpg", "id": 1, "label": regions, "annotator": 1, "annotation_id": 5}
    (record,) = read_export(tmp_path, [task]).records
    assert (record.names, record.boxes.tolist()) == (("cat",), [expected])
    assert not caplog.records


@pytest.mark.parametrize(
    ("url", "image"),
    [
        ("/data/upload/3/0f6142fb-my_photo_1.jpg", "images/my photo (1).jpg"),
        ("/data/upload/3/0f6142fb-a.jpg", "images/0f6142fb-a.jpg"),
        ("/data/local-files/?d=home/site%201/a%2Bb.jpg", "site 1/a+b.jpg"),
        ("https://bucket.example/night/a.jpg?signature=x.png", "images/night/a.jpg"),
        ("s3://bucket/a.jpg", "a.jpg"),
    ],
)
def test_image_urls_resolve_to_local_files(tmp_path, url, image):
    (record,) = read_export(tmp_path, [build_task([build_version()], url)], [image]).records
    assert record.path == str(tmp_path / image)


def test_only_submitted_annotations_are_read(tmp_path, caplog):
    predictions = [build_version("fox")]
    old = build_version("old", updated_at="2024-01-01T00:00:00Z")
    new = build_version("new", updated_at="2024-02-01T00:00:00Z")
    tasks = [
        build_task([new, old], "a.jpg", predictions=predictions),
        build_task([old | {"ground_truth": True}, new], "b.jpg", predictions=[7]),
        build_task([{"result": []}], "c.jpg"),
        build_task([build_version(was_cancelled=True)], "d.jpg"),
        build_task([], "e.jpg", predictions=predictions, drafts=[build_version()]),
    ]
    annotations = read_export(tmp_path, tasks, [f"{stem}.jpg" for stem in "abcde"])
    assert [record.names for record in annotations.records] == [("new",), ("old",), ()]
    assert annotations.excluded_files == {NOT_SUBMITTED: [f"{tmp_path}/{s}.jpg" for s in "de"]}
    assert "2 images have several annotations" in caplog.text


def test_predictions_are_read_until_an_export_is_saved_beside_them(tmp_path, caplog):
    tasks = [{"data": {"image": "a.jpg"}, "predictions": [build_version("fox")]}]
    write_files(tmp_path, {"tasks.json": json.dumps(tasks), "a.jpg": None})
    assert read_annotations(tmp_path, "train").classes == ("fox",)
    assert "unreviewed predictions" in caplog.text
    assert read_export(tmp_path, [build_task([build_version()])]).classes == ("cat",)
    write_files(tmp_path, {"project-2.json": json.dumps([build_task([build_version()])])})
    with pytest.raises(UserError, match="several exports"):
        read_annotations(tmp_path, "train")


def test_regions_without_a_box_or_a_label_are_reported(tmp_path, caplog):
    results = [
        build_result(),
        build_result("keypointlabels", geometry={"x": 1, "y": 1, "width": 0.5}),
        build_result("brushlabels", geometry={"format": "rle", "rle": [0]}),
        build_result("rectangle", None, RECTANGLE | {"x": 0}),
    ]
    (record,) = read_export(tmp_path, [build_task([{"result": results}])]).records
    assert record.names == ("cat",)
    for kind in ("keypointlabels", "brushlabels", "shape without a label"):
        assert repr(kind) in caplog.text


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (build_task([]), "no submitted annotation"),
        (build_task([{"result": [build_result(geometry={"x": 1})]}]), "'y' is missing"),
        (build_task([build_version()]) | {"data": {"text": "a"}}, "one image per task"),
        (build_task([{"result": []}], "b.jpg"), r"tasks\[0\].*b\.jpg does not exist"),
    ],
)
def test_invalid_exports_are_rejected(tmp_path, task, message):
    with pytest.raises(UserError, match=message):
        read_export(tmp_path, [task])
