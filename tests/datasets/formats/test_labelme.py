"""LabelMe's JSON files, with hand-computed boxes."""

import pytest
from dataset_writers import write_files

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.structures.annotations import UNANNOTATED
from mmsmile.utils.errors import UserError


def build_shape(shape_type="rectangle", points=((40, 20), (10, 60)), label="cat", **fields):
    return {"label": label, "points": points, "shape_type": shape_type, **fields}


def build_file(*shapes, image_path="a.jpg"):
    size = {"imageHeight": 80, "imageWidth": 100}
    return {"version": "5.5.0", "shapes": shapes, "imagePath": image_path, **size}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([build_shape()], [[10, 20, 40, 60]]),
        ([build_shape(points=[(1, 2), (9, 2), (9, 8), (1, 8)])], [[1, 2, 9, 8]]),
        ([build_shape(None, [(5, 1), (9, 7), (2, 4)])], [[2, 1, 9, 7]]),
        ([build_shape("circle", [(50, 40), (53, 44)])], [[45, 35, 55, 45]]),
        ([build_shape("mask", [(4, 5), (6, 6)])], [[4, 5, 7, 7]]),
        (
            [
                build_shape("polygon", [(0, 0), (9, 0), (9, 9)], group_id=0),
                build_shape("polygon", [(20, 5), (30, 5), (30, 15)], group_id=0),
                build_shape(group_id=0),
            ],
            [[0, 0, 30, 15], [10, 20, 40, 60]],
        ),
    ],
)
def test_shapes_become_their_enclosing_boxes(tmp_path, shapes, expected):
    write_files(tmp_path, {"a.json": build_file(*shapes), "a.jpg": None})
    for path in (tmp_path, tmp_path / "a.json"):
        (record,) = read_annotations(path, "train").records
        assert record.boxes.tolist() == expected


def test_images_are_located_by_stem_and_then_by_image_path(tmp_path, caplog):
    files = {
        "train/renamed.json": build_file(build_shape(), build_shape("point", [(1, 1)])),
        "train/labels/b.json": build_file(image_path="..\\photos\\b.png"),
        "val/a.json": build_file(build_shape(label="dog")),
    }
    images = ["train/renamed.jpg", "train/photos/b.png", "train/a.jpg", "val/a.jpg"]
    annotations = read_annotations(write_files(tmp_path, files | dict.fromkeys(images)), "train")
    assert [(record.path, record.names) for record in annotations.records] == [
        (str(tmp_path / images[1]), ()),
        (str(tmp_path / images[0]), ("cat",)),
    ]
    assert annotations.excluded_files == {UNANNOTATED: [str(tmp_path / images[2])]}
    assert "'point' cannot be converted" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.json": ""}, r"b\.json is not valid JSON"),
        ({"b.json": build_file(build_shape(label=""))}, r"b\.json, shapes\[0\].*class name"),
        ({"b.json": build_file(build_shape(points=[(1, 1)]))}, "at least two"),
        ({"b.txt": "0 0.5 0.5 0.2 0.2"}, "annotated only in another"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, files, message):
    write_files(tmp_path, {"a.json": build_file(build_shape()), "a.jpg": None, "b.jpg": None})
    with pytest.raises(UserError, match=message):
        read_annotations(write_files(tmp_path, files), "train")
