from pathlib import Path

import pytest
from helpers import (
    build_coco_content,
    collect_boxes,
    format_voc_object,
    make_annotations,
    make_record,
    save_json,
    write_voc,
)
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError


def build_content():
    return build_coco_content({7: "dog", 0: "cat"}, [(2, 0, (0, 10, 20, 20)), (1, 7, (1, 2, 3, 4))])


def test_ids_only_link_entries(tmp_path):
    """Unsorted categories, and IDs from 0, as strings and duplicated: each breaks CocoDataset."""
    content = build_content()
    content["annotations"][1] |= {"image_id": "1", "category_id": 7.0}
    annotations = read_coco(save_json(tmp_path / "a.json", content))
    assert collect_boxes(annotations.records) == {
        ("2", "cat", (0, 10, 20, 30)),
        ("1", "dog", (1, 2, 4, 6)),
    }


def test_coco_and_voc_yield_the_same_record(tmp_path):
    voc = write_voc(tmp_path / "voc", {"2": format_voc_object("cat", (1, 11, 20, 30))})
    voc_record = read_annotations(voc, "train").records[0]
    coco_record = read_annotations(
        save_json(tmp_path / "a.json", build_content()), "train"
    ).records[0]
    assert collect_boxes([voc_record]) == collect_boxes([coco_record])
    assert voc_record.areas.tolist() == coco_record.areas.tolist() == [400]


@pytest.mark.parametrize("directory", ["annotations", "val2017", "images/val2017", "images"])
def test_images_are_located_in_standard_directories(tmp_path, directory):
    path = save_json(tmp_path / "annotations/instances_val2017.json", build_content())
    (tmp_path / directory).mkdir(parents=True, exist_ok=True)
    (tmp_path / directory / "2.jpg").touch()
    assert Path(read_coco(path).records[0].path) == tmp_path / directory / "2.jpg"


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"category_id": 9}, r"annotations\[1\]: category_id 9 is not among"),
        ("annotations", {"image_id": 9}, r"annotations\[1\]: image_id 9 is not among"),
        ("annotations", {"bbox": [1, 2, 3]}, r"length 4.*annotations\[1\]\.bbox"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[1\]: .* is not x, y, width"),
        ("annotations", {"iscrowd": "no"}, r"annotations\[1\]: iscrowd is 'no'"),
        ("annotations", {"area": -1}, r"annotations\[1\]: its area is -1"),
        ("categories", {"name": None}, r"categories\[1\]: its name is empty"),
        ("images", {"id": 2}, "two images have the id 2"),
        ("images", {"width": 0}, r"images\[1\]: its size is 0×80"),
        ("categories", {"id": 7}, "category id 7 is both 'dog' and 'cat'"),
    ],
)
def test_error_names_the_invalid_entry(tmp_path, section, change, message):
    content = build_content()
    content[section][1] |= change
    with pytest.raises(UserError, match=f"bad.json.*{message}"):
        read_coco(save_json(tmp_path / "bad.json", content))


@pytest.mark.parametrize("text", ["", "{", "[]", '{"images": []}', "[" * 100_000], ids=len)
def test_non_coco_file_is_rejected(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UserError, match=r"bad\.json is not"):
        read_coco(tmp_path / "bad.json")


def test_numeric_strings_and_nan_in_unused_fields_are_accepted(tmp_path):
    content = build_content()
    content["annotations"][0] |= {"bbox": ["0", "10", "20.0", 20], "area": "400", "iscrowd": False}
    for license_value in (None, float("nan")):
        content["images"][0]["license"] = license_value
        first = read_coco(save_json(tmp_path / "a.json", content)).records[0]
        assert (first.boxes.tolist(), first.areas.tolist()) == ([[0, 10, 20, 30]], [400])


def test_newer_shot_file_version_is_rejected(tmp_path):
    content = build_content() | {"info": {"mmsmile": {"format_version": 2}}}
    with pytest.raises(UserError, match="format 2"):
        read_coco(save_json(tmp_path / "a.json", content))


def convert_to_corners(bbox):
    x, y, width, height = bbox
    return x, y, x + width, y + height


# Multiples of 1/8 are exact in floating point.
COORDINATES = st.integers(0, 800).map(lambda value: value / 8)
OBJECTS = st.tuples(
    st.sampled_from(["cat", "potted plant", "猫"]),
    st.tuples(COORDINATES, COORDINATES, COORDINATES, COORDINATES).map(convert_to_corners),
    st.sampled_from(["plain", "difficult", "crowd"]),
)


@given(st.lists(st.lists(OBJECTS, max_size=4), min_size=1, max_size=4))
def test_write_coco_round_trip(tmp_path_factory, images):
    annotations = make_annotations(
        *(make_record(f"photo {index}", *image) for index, image in enumerate(images))
    )
    path = tmp_path_factory.getbasetemp() / "written.json"
    write_coco(path, annotations, {})
    restored = read_coco(path)
    assert restored.classes == annotations.classes
    for expected, actual in zip(annotations.records, restored.records, strict=True):
        assert (actual.names, Path(actual.path)) == (expected.names, Path(expected.path).absolute())
        for field in ("boxes", "difficult", "crowd", "areas"):
            assert getattr(expected, field).tolist() == getattr(actual, field).tolist()
