import json
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import write_files
from helpers import collect_boxes, save_in_three_formats
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.structures.annotations import UNANNOTATED
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_files import read_upright_size
from mmsmile.utils.image_io import read_image

ROW = "1 0.5 0.25 0.2 0.5\n"
BOX = (40.0, 0.0, 60.0, 40.0)
NAMES = "names: [cat, dog]\n"


def build_split_files(image_directory, label_directory):
    files = {}
    for split, stem in {"train": "a", "val": "b"}.items():
        files[f"{image_directory.format(split)}/{stem}.jpg"] = None
        files[f"{label_directory.format(split)}/{stem}.txt"] = ROW
    return files


ROBOFLOW = build_split_files("{}/images", "{}/labels")
ULTRALYTICS = build_split_files("images/{}", "labels/{}")
LAYOUTS = {
    "roboflow": ROBOFLOW | {"data.yaml": f"{NAMES}train: ../train/images\nval: ../val/images"},
    "windows": ROBOFLOW | {"data.yaml": f"{NAMES}train: D:\\x\\train\\images\nval: D:/val/images"},
    "no split keys": ROBOFLOW | {"data.yaml": NAMES},
    "ultralytics": ULTRALYTICS
    | {
        "pets.yml": "path: ../gone\ntrain: images/train\nval: images/val\ntest:\n"
        "names:\n 0: cat\n 1: dog"
    },
    "lists": ULTRALYTICS
    | {"data.yaml": f"{NAMES}train: t.txt\nval: [v.txt]"}
    | {"t.txt": "data/images/train/a.jpg\r\n\r\n", "v.txt": "./images/val/b.jpg"},
    "colab": ROBOFLOW | {"data.yaml": f"{NAMES}train: /content/x/train\nval: /content/x/val"},
    "no test set": ROBOFLOW | {"data.yaml": f"{NAMES}train: train\nval: val\ntest: ../test/images"},
    "stray coco file": ROBOFLOW | {"data.yaml": NAMES, "annotations/instances_val.json": "{}"},
    "darknet": build_split_files("{}", "{}")
    | {f"{split}/_darknet.labels": "cat\ndog" for split in ("train", "val")},
    "capitalized": {"Images/Train/A.jpg": None, "Labels/Train/a.txt": ROW, "obj.names": "cat\ndog"}
    | {"Images/Validation/b.jpg": None, "Labels/Validation/b.txt": ROW},
    "cvat": build_split_files("obj_{}_data", "obj_{}_data") | {"obj.names": "cat\ndog\n"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_layouts(tmp_path, layout):
    write_files(tmp_path, LAYOUTS[layout])
    for path in (tmp_path, *tmp_path.glob("*.y*ml"), *tmp_path.glob("obj.names")):
        stem = "A" if layout == "capitalized" else "a"
        assert collect_boxes(read_annotations(path, "train").records) == {(stem, "dog", BOX)}
        assert collect_boxes(read_annotations(path, "test").records) == {("b", "dog", BOX)}


@pytest.mark.parametrize("relative_path", ["val", "val/images"])
def test_split_directory_is_read_directly(tmp_path, monkeypatch, relative_path):
    monkeypatch.chdir(write_files(tmp_path, LAYOUTS["roboflow"]))
    assert collect_boxes(read_annotations(Path(relative_path), "train").records) == {
        ("b", "dog", BOX)
    }


def test_roboflow_paths_do_not_resolve_to_the_parent_directory(tmp_path):
    write_files(tmp_path, {"train/images/old.jpg": None, "train/labels/old.txt": ROW})
    annotations = read_annotations(write_files(tmp_path / "v2", LAYOUTS["roboflow"]), "train")
    assert [record.image_id for record in annotations.records] == ["a"]


@pytest.mark.parametrize(
    "relative_path", ["", "images", "labels", "labels/classes.txt", "list.txt"]
)
def test_separate_labels_directory(tmp_path, relative_path):
    files = {"images/a.jpg": None, "labels/a.txt": ROW}
    write_files(
        tmp_path, files | {"labels/classes.txt": "cat\ndog", "list.txt": "data/images/a.jpg"}
    )
    annotations = read_annotations(tmp_path / relative_path, "train")
    assert collect_boxes(annotations.records) == {("a", "dog", BOX)}
    write_files(
        tmp_path, {"labels/gone.txt": f"\ufeff {ROW}", "labels/notes.txt": "1. Check these"}
    )
    with pytest.raises(UserError, match=r"no image of the same name: \S*gone\.txt\. "):
        read_annotations(tmp_path / relative_path, "train")


def test_keypoints_are_not_a_polygon(tmp_path):
    files = {"a.jpg": None, "a.txt": f"{ROW.strip()} .1 .1 .9 .9"}
    write_files(tmp_path, files | {"data.yaml": f"{NAMES}kpt_shape: [2, 2]"})
    assert collect_boxes(read_annotations(tmp_path, "train").records) == {("a", "dog", BOX)}


def test_test_split_does_not_fall_back_on_training(tmp_path):
    write_files(tmp_path, ROBOFLOW | {"data.yaml": f"{NAMES}train: train/images"})
    with pytest.raises(UserError, match="no set named test or val, only train"):
        read_annotations(tmp_path, "test")


def test_missing_annotation_file_follows_the_convention_of_the_tool(tmp_path):
    files = {"a.jpg": None, "a.txt": ROW, "b.JPG": None, "c.png": None, "c.txt": ""}
    labelimg = read_annotations(
        write_files(tmp_path / "x", files | {"classes.txt": "cat\ndog"}), "train"
    )
    assert [(record.image_id, record.names) for record in labelimg.records] == [
        ("a", ("dog",)),
        ("c", ()),
    ]
    assert labelimg.excluded_files[UNANNOTATED] == [str(tmp_path / "x/b.JPG")]
    ultralytics = read_annotations(
        write_files(tmp_path / "y", files | {"data.yaml": NAMES}), "train"
    )
    assert [record.names for record in ultralytics.records] == [("dog",), (), ()]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{ROW}",
        "\r\n1\t.5  0.25 2e-1 0.5 \r\n\r\n",
        "1.0 0.5 0.25 0.2 0.5",
        "1 0.4 0.1 0.5 0 0.6 0.5",
    ],
)
def test_row_formatting_variants_are_accepted(tmp_path, text):
    write_files(
        tmp_path, {"ü 1.jpg": None, "ü 1.txt": text, "classes.txt": "\ufeffcat\r\ndog \r\n\r\n"}
    )
    assert collect_boxes(read_annotations(tmp_path, "train").records) == {("ü 1", "dog", BOX)}


def test_yaml_class_names_remain_strings(tmp_path):
    write_files(
        tmp_path, {"a.jpg": None, "a.txt": ROW, "data.yaml": "names: [no, 010, 1.50, null]"}
    )
    assert read_annotations(tmp_path, "train").classes == ("no", "010", "1.50", "null")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "\n2 .5 .5 .1 .1"}, r"a\.txt, line 2: class 2 has no name"),
        ({"a.txt": "0 50 40 10 10"}, "normalized by the image size"),
        ({"a.txt": "0 nan .5 .1 .1"}, "normalized by the image size"),
        ({"a.txt": "0 0,5 0,5 0,1 0,1"}, "numbers such as 0.25"),
        ({"a.txt": "0 .5 .5 .1 .1 .9"}, "6 fields"),
        ({"a.txt": "0 .5 .5 -.1 .1"}, "negative"),
        ({"a.jpg": "not an image"}, r"Cannot read the image .*a\.jpg"),
        ({"data.yaml": "names: [a"}, "not valid YAML"),
        ({"data.yaml": "names: " + "[" * 5000}, "nested too deeply"),
        ({"data.yaml": "path: x"}, "no list `names`"),
        ({"data.yaml": f"{NAMES}nc: 3"}, "`nc` is not 2"),
        ({"data.yaml": "names: [[a], b]"}, "class 0 needs a number and a name"),
        ({"data.yaml": f"{NAMES}train: gone/images"}, "names gone/images, which is neither"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, files, message):
    write_files(tmp_path, {"a.jpg": None, "a.txt": ROW, "data.yaml": NAMES} | files)
    with pytest.raises(UserError, match=message):
        read_annotations(tmp_path, "train")


@given(st.text("01.-e \n\tnaif,", max_size=30))
def test_arbitrary_row_text_is_parsed_or_rejected(tmp_path_factory, text):
    directory = write_files(
        tmp_path_factory.mktemp("y"), {"a.jpg": None, "a.txt": text, "data.yaml": NAMES}
    )
    try:
        (record,) = read_annotations(directory, "train").records
    except UserError as error:
        assert "a.txt, line" in str(error)
    else:
        assert len(record.names) == sum(bool(line.strip()) for line in text.splitlines())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_header_size_matches_the_decoded_size_after_exif_rotation(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 80)).save(path, exif=exif)
    assert read_upright_size(path) == read_image(str(path)).shape[1::-1] == (80, 100)


def test_three_formats_give_the_same_records_and_the_same_ap(scenes, tmp_path, capsys):
    ground_truth = read_annotations(scenes / "test.json", "test")
    generator = np.random.default_rng(0)
    detections = []
    for record in ground_truth.records:
        for name, (x1, y1, x2, y2) in zip(record.names, record.boxes.tolist(), strict=True):
            bbox = (np.array([x1, y1, x2 - x1, y2 - y1]) + generator.normal(0, 4, 4)).tolist()
            entry = {"image_id": Path(record.path).stem, "category_name": name, "bbox": bbox}
            detections.append(entry | {"score": generator.random()})
    (tmp_path / "detections.json").write_text(json.dumps(detections))
    metrics = []
    for path in save_in_three_formats(ground_truth, tmp_path):
        assert collect_boxes(read_annotations(path, "test").records) == collect_boxes(
            ground_truth.records
        )
        main(
            ["evaluate", str(path), str(tmp_path / "detections.json"), "--metric", "coco", "--json"]
        )
        result = json.loads(capsys.readouterr().out)
        metrics.append({key: value for key, value in result.items() if "AP" in key})
    assert 10 < metrics[0]["AP"] < 90
    assert metrics[1:] == [pytest.approx(metrics[0])] * 2


def test_real_roboflow_export_with_paths_of_another_machine(real_data):
    splits = [read_annotations(real_data / "chess", name) for name in ("train", "val", "test")]
    assert [len(split.records) for split in splits] == [202, 58, 29]
    test_paths = real_data.glob("chess/test/labels/*")
    row_count = sum(len(path.read_text().splitlines()) for path in test_paths)
    assert sum(len(record.names) for record in splits[2].records) == row_count
