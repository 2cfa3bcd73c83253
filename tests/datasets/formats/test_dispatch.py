"""Format detection and split selection for a directory."""

import pytest
from dataset_writers import format_coco, format_voc, write_files
from helpers import (
    build_coco_content,
    format_voc_object,
    make_annotations,
    make_record,
    save_json,
    write_voc,
)

from mmsmile.cli import main
from mmsmile.datasets.formats import dispatch
from mmsmile.datasets.formats.base import AnnotationFormat, Confidence
from mmsmile.datasets.formats.dispatch import detect_format, read_annotations
from mmsmile.utils.errors import UserError

BOX = (1, 1, 9, 9)


def save_coco(path, name):
    return save_json(path, build_coco_content({1: name}, [(1, 1, BOX)]))


@pytest.mark.parametrize(
    "save_split",
    [
        lambda root, split: save_coco(root / split / "_annotations.coco.json", split),
        lambda root, split: save_coco(root / f"annotations/instances_{split.title()}.json", split),
        lambda root, split: write_voc(root / split, {"a": format_voc_object(split, BOX)}),
    ],
)
def test_purpose_selects_the_split_subdirectory(tmp_path, save_split):
    save_split(tmp_path, "test")
    with pytest.raises(UserError, match="no set named train, only test"):
        read_annotations(tmp_path, "train")
    save_split(tmp_path, "train")
    save_split(tmp_path, "valid")
    actual = [read_annotations(tmp_path, purpose).classes for purpose in ("train", "val", "test")]
    assert actual == [("train",), ("valid",), ("test",)]


def test_flat_voc_layout_takes_precedence_over_subdirectories(tmp_path):
    size = "<size><width>9</width><height>9</height></size>"
    for name in ("a.xml", "a.png", "images/logo.png", "annotations/notes.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"<annotation>{size}</annotation>")
    assert read_annotations(tmp_path, "train").records[0].path == str(tmp_path / "a.png")


def test_shots_do_not_overwrite_the_annotation_file_of_the_input_directory(tmp_path):
    path = save_coco(tmp_path / "_annotations.coco.json", "cat")
    original_text = path.read_text()
    assert main(["shots", str(tmp_path), "--shots", "1", "--out", str(path)]) == 1
    assert path.read_text() == original_text


IMAGE = {"a.jpg": None}
VOC = {"a.xml": format_voc([("cat", BOX)])}
IMAGE_SET = {"ImageSets/Main/train.txt": "a"}
YOLO = {"a.txt": "0 0.5 0.5 0.2 0.2"}
DATA_YAML = {"data.yaml": "names: [cat]"}
CLASS_LIST = {"classes.txt": "cat"}
PARENT_CLASS_LIST = {"../classes.txt": "cat"}
COCO_CONTENT = format_coco({"a.jpg": ((100, 80), [("cat", BOX)])}, ["cat"])
COCO_EXPORT = {"_annotations.coco.json": COCO_CONTENT}
COCO_OTHER = {"boxes.json": COCO_CONTENT}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VOC | IMAGE_SET | YOLO | DATA_YAML, "VOC"),
        (VOC | YOLO | DATA_YAML, "YOLO"),
        (VOC | DATA_YAML, "VOC"),
        (VOC | YOLO | CLASS_LIST, "VOC"),
        (VOC | COCO_EXPORT, "VOC"),
        (COCO_EXPORT | DATA_YAML, "YOLO"),
        (COCO_EXPORT | YOLO | CLASS_LIST, "YOLO"),
        (COCO_EXPORT | YOLO | PARENT_CLASS_LIST, "COCO"),
        (COCO_OTHER | YOLO | PARENT_CLASS_LIST, "YOLO"),
        (COCO_OTHER | CLASS_LIST, "COCO"),
        ({"day/b.jpg": None, "day/b.xml": VOC["a.xml"]} | CLASS_LIST, "VOC"),
        (CLASS_LIST, "YOLO"),
    ],
)
def test_format_precedence_in_a_directory(tmp_path, files, expected):
    directory = tmp_path / "dataset"
    annotation_format, _ = detect_format(write_files(directory, IMAGE | files))
    assert annotation_format.name == expected


@pytest.mark.parametrize("name", ["", "a.jpg"])
def test_error_for_an_unknown_format_lists_the_supported_formats(tmp_path, name):
    write_files(tmp_path, IMAGE)
    with pytest.raises(UserError, match=r"no annotations in a supported format.*VOC.*YOLO.*COCO"):
        read_annotations(tmp_path / name, "train")


def test_ambiguous_yaml_files_are_an_error_only_in_the_selected_split(tmp_path):
    files = {f"{split}/_annotations.coco.json": COCO_CONTENT for split in ("train", "test")}
    files |= dict.fromkeys(("test/a.yaml", "test/b.yaml"), "names: [cat]")
    assert read_annotations(write_files(tmp_path, files), "train").split == "train"
    with pytest.raises(UserError, match="several YOLO dataset files"):
        read_annotations(tmp_path, "test")


class ClassListFormat(AnnotationFormat):
    """A `boxes.csv` that has one image for each of its comma-separated class names."""

    name = "CSV"
    description = "a directory with boxes.csv"

    def detect(self, path):
        return Confidence.CERTAIN if (path / "boxes.csv").is_file() else Confidence.NONE

    def read(self, path, purpose, shot_count=None):
        names = (path / "boxes.csv").read_text().split(",")
        return make_annotations(*(make_record(name, (name, BOX)) for name in names))

    def write(self, annotations, output_directory):
        raise NotImplementedError


def test_new_format_inherits_split_selection_and_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "FORMATS", (*dispatch.FORMATS, ClassListFormat()))
    files = {"train1/boxes.csv": "cat", "train2/boxes.csv": "dog", "test/boxes.csv": "Cat,cat"}
    annotations = read_annotations(write_files(tmp_path, files), "train")
    assert annotations.split == "train"
    assert annotations.classes == ("cat", "dog")
    with pytest.raises(UserError, match="more than letter case"):
        read_annotations(tmp_path, "test")
