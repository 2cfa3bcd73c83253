"""Each format's `write` produces its standard files, which read back as the same dataset."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from dataset_writers import write_files
from helpers import make_annotations, make_record
from PIL import ExifTags, Image

from mmsmile.datasets.formats.coco.format import CocoFormat
from mmsmile.datasets.formats.dispatch import FORMATS, detect_format, read_annotations
from mmsmile.datasets.formats.voc.format import VocFormat
from mmsmile.datasets.formats.yolo.format import YoloFormat
from mmsmile.utils.errors import UserError

BOX = (10, 20, 40, 60)
FLAGGED_OBJECTS = [("cat", BOX), ("dog", BOX, "difficult"), ("dog", (0, 0, 90, 70), "crowd")]

each_format = pytest.mark.parametrize("annotation_format", FORMATS, ids=lambda item: item.name)


def write_images(directory, objects_by_name, classes=None):
    """Return the annotations of new images, each of which has a distinct size."""
    records = []
    for index, (file_name, objects) in enumerate(objects_by_name.items()):
        size = (100 + index, 80)
        write_files(directory, {file_name: size})
        record = make_record(file_name, *objects, size=size)
        records.append(replace(record, path=str(directory / file_name)))
    return make_annotations(*records, classes=classes)


def index_by_content(annotations):
    """Key each record by its image bytes, since writers may rename the files."""
    return {
        Path(record.path).read_bytes(): (
            (record.width, record.height),
            record.names,
            record.boxes.tolist(),
        )
        for record in annotations.records
    }


@each_format
@pytest.mark.parametrize("purpose", ["train", "test"])
def test_round_trip_after_the_dataset_is_moved(tmp_path, caplog, annotation_format, purpose):
    objects_by_name = {
        "a.jpg": [("猫 & <dog>", (0, 0, 100, 80)), ("no", (1.25, 2.5, 30.75, 40))],
        "night/a.jpg": [("010", BOX)],
        "A.png": [("no", BOX)],
        "a_2.jpg": [],
        "classes.jpg": [("010", BOX)],
        ".hidden é.v1.bmp": [("no", BOX)],
    }
    annotations = write_images(tmp_path / "source", objects_by_name)
    expected = index_by_content(annotations)
    annotation_format.write(annotations, tmp_path / "output")
    shutil.rmtree(tmp_path / "source")
    directory = (tmp_path / "output").rename(tmp_path / "moved")

    actual = read_annotations(directory, purpose)
    assert detect_format(directory)[0] is annotation_format
    assert len(actual.records) == len(objects_by_name)
    assert index_by_content(actual) == expected
    assert actual.classes == annotations.classes
    assert not caplog.records


@each_format
def test_round_trip_of_an_image_annotated_before_exif_rotation(tmp_path, annotation_format):
    stored = write_images(tmp_path / "source", {"a.jpg": [("cat", BOX)]})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 80)).save(tmp_path / "source/a.jpg", exif=exif)
    CocoFormat().write(stored, tmp_path / "stored")
    annotation_format.write(read_annotations(tmp_path / "stored", "train"), tmp_path / "output")
    (record,) = read_annotations(tmp_path / "output", "train").records
    assert (record.width, record.height) == (80, 100)
    assert record.boxes.tolist() == [[20, 10, 60, 40]]


def test_coco_output_keeps_flags_areas_and_category_ids(tmp_path):
    annotations = write_images(tmp_path, {"a.jpg": FLAGGED_OBJECTS})
    record = replace(annotations.records[0], areas=np.array([5.0, 6.0, 7.0]))
    annotations = replace(annotations, records=[record], categories={"8": "cat", "3": "dog"})
    CocoFormat().write(annotations, tmp_path / "output")
    content = json.loads((tmp_path / "output/annotations/instances_default.json").read_text())
    assert content["images"] == [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 80}]
    keys = ("category_id", "bbox", "area", "difficult", "iscrowd")
    assert [[entry[key] for key in keys] for entry in content["annotations"]] == [
        [8, [10, 20, 30, 40], 5, 0, 0],
        [3, [10, 20, 30, 40], 6, 1, 0],
        [3, [0, 0, 90, 70], 7, 0, 1],
    ]


def test_voc_output_has_one_based_corners_and_marks_crowds_difficult(tmp_path):
    objects = [*FLAGGED_OBJECTS, ("cat", (5, 5, 5.5, 9.25))]
    VocFormat().write(write_images(tmp_path, {"a.png": objects}), tmp_path / "output")
    root = ElementTree.parse(tmp_path / "output/Annotations/a.xml").getroot()
    assert root.findtext("filename") == "a.png"
    tags = ("name", "difficult", "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    assert [[node.findtext(tag) for tag in tags] for node in root.findall("object")] == [
        ["cat", "0", "11", "21", "40", "60"],
        ["dog", "1", "11", "21", "40", "60"],
        ["dog", "1", "1", "1", "90", "70"],
        ["cat", "0", "6", "6", "6", "9.25"],
    ]


def test_yolo_output_is_clipped_and_omits_crowds(tmp_path):
    objects = [*FLAGGED_OBJECTS, ("cat", (-20, 40, 50, 200))]
    annotations = write_images(tmp_path, {"a.jpg": objects}, classes=["no", "dog", "cat"])
    YoloFormat().write(annotations, tmp_path / "output")
    assert np.loadtxt(tmp_path / "output/labels/a.txt").tolist() == [
        [2, 0.25, 0.5, 0.3, 0.5],
        [1, 0.25, 0.5, 0.3, 0.5],
        [2, 0.25, 0.75, 0.5, 0.5],
    ]
    content = yaml.safe_load((tmp_path / "output/data.yaml").read_text())
    assert content == {"train": "images", "val": "images", "names": {0: "no", 1: "dog", 2: "cat"}}


@each_format
def test_non_empty_output_directory_is_rejected(tmp_path, annotation_format):
    annotations = write_images(tmp_path, {"a.jpg": [("cat", BOX)]})
    with pytest.raises(UserError, match="is not empty"):
        annotation_format.write(annotations, tmp_path)
    with pytest.raises(UserError, match=r"Cannot copy the images to .*a\.jpg"):
        annotation_format.write(annotations, tmp_path / "a.jpg")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.jpg"]


@each_format
def test_missing_image_is_rejected_before_anything_is_written(tmp_path, annotation_format):
    annotations = write_images(tmp_path, {"a.jpg": [("cat", BOX)], "b.jpg": []})
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(UserError, match=r"are missing: .*b\.jpg"):
        annotation_format.write(annotations, tmp_path / "output")
    assert not (tmp_path / "output").exists()
