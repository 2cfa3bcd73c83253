"""The exports of annotation tools are read correctly, and no annotation file is skipped."""

import os
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import format_coco, format_voc, write_files
from helpers import build_coco_content, collect_boxes
from PIL import ExifTags, Image

from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError

BOX = (10, 10, 40, 30)
ROW = "0 0.25 0.25 0.3 0.25\n"
XML = format_voc([("cat", BOX)])
NAMES = "names: [cat]\n"
CAT = {("a", "cat", BOX)}


def read_boxes(path, files=None, purpose="train"):
    return collect_boxes(read_annotations(write_files(path, files or {}), purpose).records)


def build_coco(file_name="a.jpg", size=(100, 80)):
    return format_coco({file_name: (size, [("cat", BOX)])}, ["cat"])


@pytest.mark.parametrize(
    ("angle", "expected"),
    [
        (90.0, [45, 10, 55, 70]),
        (180, [20, 35, 80, 45]),
        # Cosine 0.8 and sine 0.6: 60 × 0.8 + 10 × 0.6 wide, and 60 × 0.6 + 10 × 0.8 high.
        (360 - np.degrees(np.arcsin(0.6)), [23, 18, 77, 62]),
        ("left", [20, 35, 80, 45]),
    ],
)
def test_cvat_rotation_gives_the_enclosing_box(tmp_path, angle, expected):
    content = build_coco_content({1: "pen"}, [(1, 1, (20, 35, 60, 10))] * 2)
    for entry, segmentation in zip(content["annotations"], ([], {"counts": [1]}), strict=True):
        entry |= {"attributes": {"rotation": angle, "track_id": 3}, "segmentation": segmentation}
    attribute = f"<attribute><name>rotation</name><value>{angle}</value></attribute>"
    xml = format_voc([("pen", (20, 35, 80, 45), f"<attributes>{attribute}</attributes>")])
    write_files(tmp_path, {"coco.json": content, "voc/a.xml": xml})
    (coco_record,) = read_annotations(tmp_path / "coco.json", "train").records
    assert coco_record.boxes.tolist() == [expected, [20, 35, 80, 45]]
    assert read_annotations(tmp_path / "voc", "train").records[0].boxes.tolist() == [expected]


@pytest.mark.parametrize(
    "signature",
    [
        "<source><database>Unknown</database><annotation>Unknown</annotation>"
        "<image>Unknown</image></source>",
        "<owner><flickrid>NULL</flickrid><name>Label Studio</name></owner>",
    ],
)
def test_voc_corners_of_cvat_and_label_studio_are_zero_based(tmp_path, signature):
    xml = format_voc([("cat", BOX)], extra=signature, origin=0)
    assert read_boxes(tmp_path, {"Annotations/a.xml": xml}) == CAT


def test_voc_file_name_selects_the_image(tmp_path):
    def locate_image(file_name, *image_names):
        xml = format_voc([("cat", BOX)], file_name=file_name)
        write_files(tmp_path, {"a.xml": xml, **dict.fromkeys(image_names)})
        return Path(read_annotations(tmp_path, "train").records[0].path).name

    assert locate_image("C:\\photos\\IMG_1.jpg", "IMG_1.jpg") == "IMG_1.jpg"
    assert locate_image("IMG_1.jpg", "a.png") == "a.png"
    assert locate_image("a.jpg", "a.jpg") == "a.jpg"
    assert locate_image("a.png") == "a.png"
    with pytest.raises(UserError, match=r"a\.xml: its <filename> must name one of .*jpg.*png"):
        locate_image("")


def test_label_studio_coco_directory(tmp_path):
    content = build_coco("images\\4/a.jpg") | {"info": {"contributor": "Label Studio"}}
    unannotated = {"id": 9, "file_name": "s3://bucket/b.jpg", "width": None, "height": None}
    content["images"].append(unannotated)
    write_files(tmp_path, {"result.json": content, "images/a.jpg": None})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 80)).save(tmp_path / "images/a.jpg", exif=exif)
    (record,) = read_annotations(tmp_path, "train").records
    assert record.path == str(tmp_path / "images/a.jpg")
    # The stated size is the stored one, but the browser showed the image upright.
    assert (record.width, record.height, record.boxes.tolist()) == (80, 100, [list(BOX)])


def test_boxes_on_a_missing_image_of_unknown_size_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"images\[0\]: its size is not stated, and .*a\.jpg"):
        read_boxes(tmp_path, {"result.json": build_coco(size=(None, None))})


def test_roboflow_parent_category_in_another_letter_case(tmp_path):
    content = build_coco_content({0: "Fish", 1: "fish"}, [(1, 1, BOX)])
    annotations = read_annotations(
        write_files(tmp_path, {"train/_annotations.coco.json": content}), "train"
    )
    assert annotations.get_category_ids() == {"fish": 1}


def test_per_class_shot_files_are_merged(tmp_path):
    files = {
        f"cocosplit/seed1/full_box_{count}shot_{name}_trainval.json": build_coco_content(
            {category_id: name}, [(7, category_id, (category_id, count, 9, 9))]
        )
        for count in (1, 2)
        for category_id, name in ((3, "cat"), (5, "hot dog"))
    }
    write_files(tmp_path, files | {"coco/val2014/7.jpg": None})
    directory = tmp_path / "cocosplit/seed1"
    output = tmp_path / "shots.json"
    assert main(["shots", str(directory), "--shots", "1", "--out", str(output)]) == 0
    (record,) = read_annotations(output, "train").records
    assert collect_boxes([record]) == {
        ("7", "cat", (3, 1, 12, 10)),
        ("7", "hot dog", (5, 1, 14, 10)),
    }
    assert (record.image_id, record.path) == (7, str(tmp_path / "coco/val2014/7.jpg"))
    with pytest.raises(UserError, match="files for 1, 2 shots"):
        read_annotations(directory, "train")


GRID = [(x, y) for x in (10, 30, 50, 70, 90) for y in (10, 30, 50, 70)]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([(60, 50, 90, 70), (70, 10, 95, 30)], "look like corners"),
        ([(0.6, 0.62, 0.3, 0.25)], "look normalized"),
        ([(x, y, 20, 20) for x, y in GRID], "look like the center"),
    ],
)
def test_coco_boxes_in_another_form_are_rejected(tmp_path, boxes, message):
    content = build_coco_content({1: "cat"}, [(1, 1, box) for box in boxes])
    with pytest.raises(UserError, match=rf"a\.json: the boxes {message}"):
        read_boxes(tmp_path, {"a.json": content})


def test_voc_and_yolo_boxes_in_another_form_are_rejected(tmp_path):
    with pytest.raises(UserError, match="look normalized"):
        read_boxes(
            tmp_path / "voc", {"a.xml": format_voc([("cat", (0.1, 0.1, 0.5, 0.5))], origin=0)}
        )
    with pytest.raises(UserError, match="look like corners"):
        read_boxes(tmp_path / "yolo", {"a.jpg": None, "a.txt": "0 .1 .1 .9 .5", "data.yaml": NAMES})


def test_boxes_that_only_overhang_are_accepted(tmp_path):
    boxes = [(80, 60, 40, 40), (-10, 5, 30, 30), (5, 5, 90, 70)]
    content = build_coco_content({1: "cat"}, [(1, 1, box) for box in boxes])
    assert len(read_boxes(tmp_path, {"a.json": content})) == 3


def test_yaml_with_only_a_class_count(tmp_path):
    files = {"pets.yaml": "nc: 2\ntrain: .", "model.yaml": "nc: 80", "a.jpg": None, "a.txt": ROW}
    assert read_annotations(write_files(tmp_path, files), "train").classes == ("class_0", "class_1")
    assert read_boxes(tmp_path, {"classes.txt": "cat\ndog"}) == CAT


def test_yaml_path_in_the_configured_datasets_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "config"))
    settings = {"config/Ultralytics/settings.json": {"datasets_dir": str(tmp_path / "disk")}}
    images = {"disk/pets/images/train/a.jpg": None, "disk/pets/labels/train/a.txt": ROW}
    write_files(tmp_path, settings | images)
    yaml_file = {"data.yaml": f"{NAMES}path: pets\ntrain: images/train"}
    assert read_boxes(tmp_path / "project", yaml_file) == CAT


@pytest.mark.parametrize("name", ["data.yaml", "classes.txt"])
def test_oversized_names_file_is_rejected_without_reading_it(tmp_path, name):
    write_files(tmp_path, {name: NAMES})
    os.truncate(tmp_path / name, 3_000_000_000)
    with pytest.raises(UserError, match=f"{name} has 3,000,000,000 bytes"):
        read_annotations(tmp_path, "train")


def test_polygon_that_resembles_keypoints(tmp_path):
    resembling = "0 .2 .5 .5 .2 .9 .5 0 .6 .5 1\n"
    files = {"a.jpg": None, "classes.txt": "cat"}
    for row in ("0 .1 .1 .4 .1 .4 .3 2", resembling):
        with pytest.raises(UserError, match="line 1: it may be a polygon or keypoints"):
            read_boxes(tmp_path, files | {"a.txt": row})
    boxes = read_boxes(tmp_path, {"a.txt": f"{resembling}0 .1 .125 .4 .125 .4 .375"})
    assert boxes == CAT | {("a", "cat", (0, 16, 90, 80))}


YOLO = {"data.yaml": NAMES, "images/a.jpg": None, "labels/a.txt": ROW}
VOC = {"a.jpg": None, "a.xml": XML}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (YOLO | {"labels/b.txt": ROW, "labels/c.txt": ROW, "images/b_1.jpg": None}, "b.txt.*c.txt"),
        (YOLO | {"labels/night/b.txt": ROW}, "no image of the same name: .*night/b.txt"),
        (YOLO | {"images/a.png": None}, "a.txt may belong to .*a.jpg or to .*a.png"),
        (YOLO | {"images/a.txt": ROW * 2}, "annotate one image differently"),
        (YOLO | {"images/b.jpg": None, "images/b.xml": XML}, "only in another: .*b.xml"),
        (YOLO | {"images/b.heic": "", "labels/b.txt": ROW}, "b.heic: HEIC"),
        (VOC | {"b.jpg": None, "b.txt": ROW}, "only in another: .*b.txt"),
        (VOC | {"b.jpg": None, "b.json": {"shapes": []}}, "only in another: .*b.json"),
        (VOC | {"b.xml": "<annotation><objects><object/></objects></annotation>"}, "direct child"),
    ],
)
def test_unmatched_annotation_file_is_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_boxes(tmp_path, files, "test")


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (YOLO | {"more/b.jpg": None, "more/b.txt": ROW}, "b.txt"),
        (YOLO | {"result.json": build_coco()}, "result.json"),
        (VOC | {"backup/b.xml": XML}, "b.xml"),
        (VOC | {"b.xml": XML, "ImageSets/Main/train.txt": "a"}, "b.xml"),
        ({"train/a.xml": XML, "extra/b.xml": XML}, "extra"),
        ({"train.json": build_coco(), "extra.json": build_coco("b.jpg")}, "extra.json"),
    ],
)
def test_annotation_file_outside_the_dataset_is_logged(tmp_path, caplog, files, name):
    assert read_boxes(tmp_path, files) == CAT
    assert f"{name}." in caplog.text and "are not read" in caplog.text


def test_class_list_beside_a_coco_export(tmp_path):
    files = {"classes.txt": "cat", "annotations/instances_default.json": build_coco()}
    assert read_boxes(tmp_path, files) == CAT


def test_shots_replace_only_a_shot_file_that_is_not_their_input(tmp_path):
    def run_shots(source, output):
        return main(["shots", str(tmp_path / source), "--shots=1", f"--out={tmp_path / output}"])

    write_files(tmp_path, {"train/a.xml": XML, "other.json": build_coco("b.jpg")})
    assert [run_shots(".", "train.json"), run_shots(".", "train.json")] == [0, 0]
    assert read_annotations(tmp_path, "train").source == str(tmp_path / "train")
    contents = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert [run_shots(".", "other.json"), run_shots("train.json", "train.json")] == [1, 1]
    assert {path: path.read_bytes() for path in contents} == contents


@pytest.mark.parametrize(
    ("image", "misplaced", "content"),
    [
        ("images/train/b.jpg", "labels/b.txt", ROW),
        ("images/train/b.jpg", "labels/val/b.txt", ROW),
        ("images/train/b.jpg", "labels/train/b.xml", XML),
        ("more/images/b.jpg", "more/label/b.txt", ROW),
    ],
)
def test_misplaced_yolo_file_does_not_make_its_image_background(
    tmp_path, image, misplaced, content
):
    # The validation image has the same stem, and a separate annotation file.
    files = {"data.yaml": NAMES + "train: [images/train, more/images]", "labels/train/a.txt": ROW}
    files |= dict.fromkeys(("images/train/a.jpg", "more/images/c.jpg", image), (100, 80))
    files |= {"images/val2/b.jpg": (100, 80), "labels/val2/b.txt": ROW}
    assert read_boxes(tmp_path, files) == CAT
    with pytest.raises(UserError, match=misplaced):
        read_boxes(tmp_path, {misplaced: content})


def test_yolo_file_in_the_voc_annotation_directory(tmp_path):
    files = dict.fromkeys(("JPEGImages/a.jpg", "JPEGImages/b.jpg"), (100, 80))
    with pytest.raises(UserError, match=r"Annotations/b\.txt"):
        read_boxes(tmp_path, files | {"Annotations/a.xml": XML, "Annotations/b.txt": ROW})


def test_label_studio_yolo_export_is_read_without_a_warning(tmp_path, caplog):
    files = {"images/a.jpg": (100, 80), "labels/a.txt": ROW, "classes.txt": "cat"}
    assert read_boxes(tmp_path, files | {"notes.json": '{"categories": []}'}) == CAT
    assert not caplog.records
