"""Each reader either parses a randomly mutated file or raises a `UserError`."""

import copy
import io
import json
from contextlib import suppress

import numpy as np
import pytest
from helpers import (
    build_coco_content,
    format_voc_object,
    make_annotations,
    make_record,
    read_detections,
    save_json,
    write_voc,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmsmile.datasets.filtering import filter_annotations
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.evaluation.functional.scores import evaluate_detections
from mmsmile.utils.errors import UserError
from mmsmile.utils.image_io import read_image

FUZZ_SETTINGS = settings(max_examples=150)
EDGE_STRINGS = [
    "",
    " ",
    "nan",
    "1e999",
    "-1",
    "0",
    "²",
    "9" * 5000,
    "\0",
    "\ud800",
    "a/b",
    "../",
    "\n",
]
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*EDGE_STRINGS, 10**400]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)
GROUND_TRUTH = make_annotations(make_record("a", ("cat", (1, 2, 30, 40))))


@st.composite
def mutate_json(draw, content):
    """One value, anywhere in the tree, is replaced or removed."""
    content = copy.deepcopy(content)
    node = content
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or draw(st.integers(0, 5)) == 5:
            break
        node = node[key]
    if draw(st.integers(0, 5)) == 5:
        del node[key]
    else:
        node[key] = draw(JSON_VALUES)
    return content


@st.composite
def mutate_bytes(draw, content):
    start = draw(st.integers(0, len(content)))
    tokens = [
        token.encode(errors="surrogatepass") for token in (*EDGE_STRINGS, "<", "[", ":", "&", "*")
    ]
    replacement = draw(st.binary(max_size=4) | st.sampled_from(tokens))
    return content[:start] + replacement + content[start + draw(st.integers(0, 6)) :]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def check_annotations(path):
    with suppress(UserError):
        annotations = read_annotations(path, "train")
        annotations.get_category_ids()
        for record in filter_annotations(annotations).valid_annotations.records:
            assert (
                np.isfinite(record.boxes).all()
                and (record.boxes[:, 2:] > record.boxes[:, :2]).all()
            )
            assert record.width > 0 and set(record.names) <= set(annotations.classes)
            read_image(record.path)


def check_detections(path):
    with suppress(UserError):
        assert (
            0
            <= evaluate_detections(
                GROUND_TRUTH, read_detections(path, GROUND_TRUTH)
            ).compute_summary()["AP"]
            <= 100
        )


@FUZZ_SETTINGS
@given(mutate_json(build_coco_content({1: "cat", 2: "dog"}, [(1, 1, (1, 2, 30, 40))])))
def test_coco(directory, content):
    check_annotations(save_json(directory / "labels.json", content))


SIZE = "<size><width>100</width><height>80</height></size>"
XML = f"<annotation>{SIZE}{format_voc_object('cat', (1, 2, 30, 40))}</annotation>"


@FUZZ_SETTINGS
@given(mutate_bytes(XML.encode()), st.just(b"a\n") | mutate_bytes(b"a\n"))
def test_voc(directory, xml, image_set):
    voc = write_voc(directory / "voc", {}, train=[])
    (voc / "Annotations/a.xml").write_bytes(xml)
    (voc / "ImageSets/Main/train.txt").write_bytes(image_set)
    check_annotations(voc)


YAML = {"path": ".", "train": ["images"], "nc": 1, "names": {"0": "cat"}}
YAML_BYTES = b"path: .\ntrain: images\nnc: 1\nnames:\n  0: cat\n"


@FUZZ_SETTINGS
@given(mutate_bytes(YAML_BYTES) | mutate_json(YAML).map(json.dumps).map(str.encode))
def test_yolo_data_yaml(directory, content):
    images = directory / "yolo/images"
    images.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(images / "a.png")
    (images / "a.txt").write_text("0 0.5 0.5 0.5 0.5")
    images.with_name("data.yaml").write_bytes(content)
    check_annotations(images.with_name("data.yaml"))


@FUZZ_SETTINGS
@given(mutate_json([{"image_id": "a", "category_name": "cat", "bbox": [1, 2, 9, 9], "score": 1}]))
def test_coco_results(directory, content):
    check_detections(save_json(directory / "results.json", content))


@FUZZ_SETTINGS
@given(mutate_bytes(b"a 0.9 1 2 30 40\n"))
def test_devkit_results(directory, content):
    (directory / "devkit").mkdir(exist_ok=True)
    (directory / "devkit/cat.txt").write_bytes(content)
    check_detections(directory / "devkit")


def encode_image(image_format):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, image_format)
    return file.getvalue()


@FUZZ_SETTINGS
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "BMP", "WEBP"]).map(encode_image).flatmap(mutate_bytes)
)
def test_images(directory, content):
    (directory / "image").write_bytes(content)
    with suppress(UserError):
        image = read_image(str(directory / "image"))
        assert image.dtype == np.uint8 and image.shape[2] == 3


CVAT_XML = (
    b'<annotations><image name="a" width="9" height="9"><polygon label="a" points="1,1;5,2;3,4"/>'
    b'<box label="a" xtl="1" ytl="2" xbr="3" ybr="4" rotation="5"/></image></annotations>'
)
RECTANGLE = {"x": 1, "y": 2, "width": 30, "height": 40, "rotation": 5, "rectanglelabels": ["cat"]}
RESULT = {"original_width": 100, "original_height": 80, "value": RECTANGLE}
TASKS = [{"data": {"image": "/data/upload/1/a.jpg"}, "annotations": [{"result": [RESULT]}]}]
CIRCLE = {"label": "cat", "points": [[5, 5], [8, 9]], "shape_type": "circle"}
LABELME = {"shapes": [CIRCLE], "imagePath": "a.jpg", "imageWidth": 100, "imageHeight": 80}


@given(mutate_bytes(CVAT_XML), mutate_json(TASKS), mutate_json(LABELME))
def test_cvat_label_studio_and_labelme(directory, xml, tasks, labelme):
    (directory / "tools").mkdir(exist_ok=True)
    files = {"cvat.xml": xml, "tasks.json": json.dumps(tasks).encode()}
    for name, content in (files | {"labelme.json": json.dumps(labelme).encode()}).items():
        (directory / "tools" / name).write_bytes(content)
        check_annotations(directory / "tools" / name)
