"""Which split is read for each purpose."""

import pytest
from dataset_writers import format_coco, write_files
from helpers import format_voc_object, write_voc

from mmsmile.datasets.formats.dispatch import read_annotations, read_evaluation_split
from mmsmile.datasets.subsets import read_task_annotations
from mmsmile.datasets.tasks.detection import Task
from mmsmile.utils.errors import UserError

PURPOSES = ("train", "val", "test", "report")
ROW = "0 0.5 0.5 0.2 0.2"


def read_each_purpose(path):
    """Return the image IDs for each of `PURPOSES`, joined, or None if there is no such split."""
    results = []
    for purpose in PURPOSES:
        try:
            results.append(
                "".join(record.image_id for record in read_annotations(path, purpose).records)
            )
        except UserError as error:
            assert "has no set named" in str(error)
            results.append(None)
    return results


def write_image_sets(directory, **image_sets):
    objects = {
        stem: format_voc_object("cat", (1, 1, 9, 9)) for stem in "".join(image_sets.values())
    }
    return write_voc(directory, objects, **image_sets)


def write_yolo(directory, yaml_text):
    files = {f"images/{stem}/{stem}.jpg": None for stem in "abc"}
    files |= {f"labels/{stem}/{stem}.txt": ROW for stem in "abc"}
    return write_files(directory, files | {"data.yaml": f"names: [cat]\n{yaml_text}"})


@pytest.mark.parametrize(
    ("image_sets", "expected"),
    [
        (dict(train="a", val="b", test="c"), ["a", "b", "c", "b"]),
        (dict(train="a", test="c"), ["a", None, "c", "c"]),
        (dict(train="a", val="b", trainval="ab", test="c"), ["ab", "b", "c", "c"]),
        (dict(train="a", val="b", trainval="ab"), ["a", "b", "b", "b"]),
        (dict(val="b", trainval="ab"), ["a", "b", "b", "b"]),
        (dict(default="a", Test="c"), ["a", None, "c", "c"]),
        (dict(Train="a", default="b"), ["a", None, None, None]),
    ],
)
def test_voc_image_sets(tmp_path, image_sets, expected):
    assert read_each_purpose(write_image_sets(tmp_path, **image_sets)) == expected


@pytest.mark.parametrize(
    ("yaml_text", "expected"),
    [
        ("test: images/a\ntest2: images/b", [None, None, "a", "a"]),
        ("train: images/a\nval: images/b\nvalid: images/c", ["a", "b", "b", "b"]),
        ("train1: images/a\ntrain2: images/b\ntest: images/c", ["ab", None, "c", "c"]),
        ("val: images/b\ntest: ../test/images", [None, "b", "b", "b"]),
    ],
)
def test_yaml_keys(tmp_path, yaml_text, expected):
    assert read_each_purpose(write_yolo(tmp_path, yaml_text)) == expected


def test_misspelled_test_path_does_not_fall_back_on_validation(tmp_path):
    with pytest.raises(UserError, match="names images/tset"):
        read_annotations(write_yolo(tmp_path, "val: images/b\ntest: images/tset"), "test")


def test_yaml_splits_take_precedence_over_undivided_xml_files(tmp_path):
    write_voc(tmp_path, dict.fromkeys("abc", format_voc_object("cat", (1, 1, 9, 9))))
    write_yolo(tmp_path, "train: images/a\nval: images/b")
    assert read_each_purpose(tmp_path) == ["a", "b", "b", "b"]


def test_undivided_dataset_has_no_evaluation_split(tmp_path):
    cvat = write_image_sets(tmp_path / "cvat", default="ab")
    yolo = write_yolo(tmp_path / "yolo", "train: [images/a, images/b]\nval: [images/a, images/b]")
    for path in (cvat, yolo):
        assert read_each_purpose(path) == ["ab"] * 4
        with pytest.raises(UserError, match="cannot be both the training and the test data"):
            read_evaluation_split(path, "test")
    divided = write_image_sets(tmp_path / "divided", train="a", val="b")
    assert read_evaluation_split(divided, "test").split == "val"


def test_experiment_does_not_test_on_its_undivided_training_directory(tmp_path):
    def read_test_images(**paths):
        fields = dict(data_root=str(tmp_path), base_classes=["cat"], stage="base", **paths)
        return [
            record.image_id
            for record in read_task_annotations(Task.from_dict(fields), "test").records
        ]

    write_image_sets(tmp_path, default="ab")
    write_image_sets(tmp_path / "other", default="c")
    for paths in ({}, dict(train_data="other", test_data="other")):
        with pytest.raises(UserError, match="cannot be both"):
            read_test_images(**paths)
    assert read_test_images(test_data="other") == ["c"]


def test_coco_releases_are_not_merged(tmp_path):
    files = {
        f"annotations/instances_val{year}.json": format_coco({f"{year}.jpg": ((9, 9), [])}, ["cat"])
        for year in (2014, 2017)
    }
    with pytest.raises(UserError, match=r"Pass one: .*val2014.*val2017"):
        read_annotations(write_files(tmp_path, files), "test")


def test_malformed_test_file_does_not_fall_back_on_validation(tmp_path):
    write_files(tmp_path, {"val.json": format_coco({}, ["cat"]), "test.json": ""})
    with pytest.raises(UserError, match=r"test\.json is not valid JSON"):
        read_annotations(tmp_path, "test")


def test_image_in_two_files_of_one_split_is_rejected(tmp_path):
    content = format_coco({"a.jpg": ((9, 9), [])}, ["cat"])
    with pytest.raises(UserError, match=r"valid\.json: .*a\.jpg, which is already in the split"):
        read_annotations(write_files(tmp_path, {"val.json": content, "valid.json": content}), "val")


def test_split_linked_under_a_second_name_is_read_once(tmp_path):
    write_voc(tmp_path / "val", {"b": format_voc_object("cat", (1, 1, 9, 9))})
    (tmp_path / "valid").symlink_to(tmp_path / "val")
    assert read_each_purpose(tmp_path) == [None, "b", "b", "b"]
