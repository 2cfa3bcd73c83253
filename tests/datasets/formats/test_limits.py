"""Oversized, deeply nested and ambiguous inputs are rejected with the file name."""

import os
import struct
import zlib

import numpy as np
import pytest
from helpers import build_coco_content, format_voc_object, save_json, write_voc
from PIL import Image

from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import read_image

BOX = (1, 2, 30, 40)


@pytest.mark.parametrize(
    ("name", "size"), [("a.json", 4_000_000_001), ("a.xml", 10_000_001), ("a.txt", 10_000_001)]
)
def test_oversized_file_is_rejected(tmp_path, name, size):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "classes.txt").write_text("cat")
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size)
    with pytest.raises(UserError, match=f"{name} has {size:,} bytes"):
        read_annotations(tmp_path / name if name == "a.json" else tmp_path, "train")


@pytest.mark.parametrize(
    ("name", "start"), [("a.json", '{"info": '), ("a.json", '{"other": '), ("data.yaml", "names: ")]
)
def test_deep_nesting_is_rejected(tmp_path, name, start):
    (tmp_path / name).write_text(start + "[" * 100_000)
    with pytest.raises(UserError, match=f"{name} is nested too deeply"):
        read_annotations(tmp_path / name, "train")


def test_oversized_image_is_rejected_by_its_header(tmp_path):
    path = tmp_path / "oversized.png"
    Image.new("L", (1, 1)).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 14_000, 13_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match=r"oversized\.png is too large.*182000000 pixels"):
        read_image(str(path))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK"])
def test_all_color_modes_decode_to_the_same_pixels(tmp_path, mode):
    path = tmp_path / ("é 猫.TIF" if mode == "CMYK" else "é 猫.PNG")
    Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode).save(path)
    assert np.array_equal(read_image(str(path), (6, 4)), np.full((4, 6, 3), 102))


def test_class_names_that_differ_only_in_case_are_rejected(tmp_path):
    write_voc(tmp_path, {"a": format_voc_object("Cat", BOX), "b": format_voc_object("cat", BOX)})
    with pytest.raises(UserError, match=r"'Cat' \(as in .*a\.jpg\) and 'cat' \(as in .*b\.jpg\)"):
        read_annotations(tmp_path, "train")


def test_single_letter_class_names_are_case_sensitive(tmp_path):
    objects = "".join(format_voc_object(name, BOX) for name in "Kqk")
    annotations = read_annotations(write_voc(tmp_path, {"a": objects}), "train")
    assert annotations.match_class_name_case(["Q"]).classes == ("K", "k", "q")


def test_two_image_ids_with_one_file_name_are_rejected(tmp_path):
    content = build_coco_content({1: "cat"}, [(1, 1, BOX), (2, 1, BOX)])
    content["images"][1]["file_name"] = "1.jpg"
    with pytest.raises(UserError, match=r"ids 1 and 2 are both .*1\.jpg"):
        read_annotations(save_json(tmp_path / "merged.json", content), "train")
