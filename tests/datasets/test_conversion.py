"""`mmsmile convert-data`."""

import json
from itertools import pairwise

import numpy as np
import pytest
import yaml
from dataset_writers import format_coco, format_voc, write_files

from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import FORMATS, read_all_splits, read_annotations

BOX = (10, 20, 40, 60)
KEYS = [annotation_format.key for annotation_format in FORMATS]


def convert(source, key, directory):
    return main(["convert-data", str(source), "--format", key, "--out", str(directory)])


def write_split(directory, objects, classes):
    content = format_coco({"a.jpg": ((100, 80), objects)}, classes)
    return write_files(directory, {"a.jpg": None, "_annotations.coco.json": content})


def test_every_split_survives_a_chain_through_all_formats(tmp_path):
    generator = np.random.default_rng(0)
    expected = {}
    for split, name in {"train": "猫 & <dog>", "val": "010", "test": "=1+1"}.items():
        corners = generator.uniform(0, 30, (3, 2))
        boxes = np.hstack([corners, corners + generator.uniform(2, 40, (3, 2))])
        write_split(tmp_path / "source" / split, [(name, box) for box in boxes], [name])
        expected[split] = (name,) * 3, boxes
    for source, key in pairwise(["source", *KEYS]):
        assert convert(tmp_path / source, key, tmp_path / key) == 0
        for split, (names, boxes) in expected.items():
            (record,) = read_annotations(tmp_path / key, split).records
            assert record.names == names
            np.testing.assert_allclose(record.boxes, boxes, atol=0.01)
    content = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text(encoding="utf-8"))
    assert [content[split] for split in expected] == [f"{split}/images" for split in expected]


@pytest.mark.parametrize(
    ("image_sets", "expected"),
    [
        ({"trainval": "a\nb", "train": "a", "val": "b", "test": "c"}, {"train": 2, "test": 1}),
        ({"trainval": "a\nb", "train": "a", "val": "b"}, {"train": 1, "val": 1}),
        ({"test": "c"}, {"test": 1}),
        ({"default": "a\nb\nc"}, {None: 3}),
    ],
)
def test_no_image_is_converted_into_two_splits(tmp_path, image_sets, expected):
    files = {f"Annotations/{stem}.xml": format_voc([("cat", BOX)]) for stem in "abc"}
    files |= {f"JPEGImages/{stem}.jpg": None for stem in "abc"}
    files |= {f"ImageSets/Main/{name}.txt": keys for name, keys in image_sets.items()}
    assert convert(write_files(tmp_path / "voc", files), "yolo", tmp_path / "yolo") == 0
    for directory in ("voc", "yolo"):
        splits = read_all_splits(tmp_path / directory)
        assert {split: len(item.records) for split, item in splits.items()} == expected


@pytest.mark.parametrize(
    ("key", "flags", "warning"),
    [
        ("cvat", [(True, False), (False, True)], ""),
        ("labelme", [(True, False), (False, True)], ""),
        ("voc", [(True, False), (True, False)], "are written as difficult boxes"),
        ("label-studio", [(False, False)], "are omitted"),
    ],
)
def test_box_flags_are_kept_or_reported(tmp_path, capsys, key, flags, warning):
    content = format_coco({"a.jpg": ((100, 80), [("cat", BOX)] * 2)}, ["cat"])
    content["annotations"][0]["difficult"] = content["annotations"][1]["iscrowd"] = 1
    source = write_files(tmp_path / "source", {"a.jpg": None, "boxes.json": json.dumps(content)})
    assert convert(source, key, tmp_path / "output") == 0
    error_text = capsys.readouterr().err
    assert warning in error_text if warning else not error_text
    (record,) = read_annotations(tmp_path / "output", "train").records
    assert list(zip(record.difficult, record.crowd, strict=True)) == flags


def test_only_an_unedited_conversion_is_replaced(tmp_path, capsys):
    source = write_split(tmp_path / "source", [("cat", BOX)], ["cat"])
    output = write_files(tmp_path / "output", {"notes.txt": "mine"})
    assert convert(source, "voc", output) == convert(source, "yolo", output) == 0
    names = sorted(path.name for path in output.glob("[!.]*"))
    assert names == ["data.yaml", "images", "labels", "notes.txt"]
    assert convert(output, "coco", output) == 1
    assert "inside the output directory" in capsys.readouterr().err
    (output / "labels/a.txt").write_text("")
    assert convert(source, "yolo", output) == convert(source, "yolo", source) == 1
    assert "edited since" in capsys.readouterr().err
    assert (output / "labels/a.txt").read_text() == ""


def test_a_name_that_xml_cannot_represent_is_rejected(tmp_path, capsys):
    source = write_split(tmp_path / "source", [("a\x01b", BOX)], ["a\x01b"])
    assert convert(source, "cvat", tmp_path / "output") == 1
    assert "XML cannot represent" in capsys.readouterr().err
    assert not (tmp_path / "output").exists()
