"""`evaluate --out`, on saved detections."""

import io
import json
import re
from base64 import b64decode
from html.parser import HTMLParser

import pytest
from helpers import build_coco_content, make_annotations, make_detections, make_record, save_json
from PIL import Image

from mmsmile.apis.error_report.charts import MAX_CONFUSION_CLASSES, build_confusion_table
from mmsmile.apis.evaluation import Evaluation, analyze_evaluation
from mmsmile.cli import main
from mmsmile.evaluation.functional.matching import match_detections
from mmsmile.evaluation.functional.scores import evaluate_detections

MARKUP_NAME = '</title></svg><script>"$x^$" & {{ 猫 }}'
FILE_NAME = "<img src=x>'.png"


class Page(HTMLParser):
    """The start tags and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def decode_images(self):
        urls = [attributes["href"] for tag, attributes in self.elements if tag == "image"]
        return [Image.open(io.BytesIO(b64decode(url.split(",")[1]))) for url in urls]


@pytest.fixture
def arguments(tmp_path):
    """Image 1 has one true positive. Image 2 has a wrong class and an unannotated red object."""
    boxes = [(1, 1, (10, 10, 20, 20)), (2, 1, (10, 10, 20, 20))]
    content = build_coco_content({1: "cat", 2: MARKUP_NAME}, boxes)
    content["images"][1]["file_name"] = FILE_NAME
    image = Image.new("RGB", (100, 80), "blue")
    image.paste("red", (58, 30, 78, 50))
    image.save(tmp_path / FILE_NAME)
    results = [
        {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20], "score": 0.9},
        {"image_id": 2, "category_id": 2, "bbox": [10, 10, 20, 20], "score": 0.8},
        {"image_id": 2, "category_id": 1, "bbox": [58, 30, 20, 20], "score": 0.7},
    ]
    paths = save_json(tmp_path / "data.json", content), save_json(tmp_path / "found.json", results)
    return ["evaluate", *map(str, paths), "--out", str(tmp_path / "out")]


def test_report_is_self_contained_and_keeps_names_as_text(arguments, tmp_path, capsys):
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["F1"] == 40
    page = Page(tmp_path / "out/report.html")
    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    links = [attributes["href"] for _, attributes in page.elements if "href" in attributes]
    ids = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    assert all(link in ids or link.startswith("data:image/jpeg") for link in links)
    expected_texts = {MARKUP_NAME, f"{MARKUP_NAME} 0.80 Cls", FILE_NAME, "cat 0.70 Bkg"}
    expected_texts |= {"Missing annotations (1)", "Wrong classes (1)", "Duplicate boxes (0)"}
    assert expected_texts <= set(page.texts)
    worst_image, missing_crop, _ = page.decode_images()
    assert (worst_image.size, missing_crop.size) == ((100, 80), (64, 64))
    assert missing_crop.getpixel((32, 32)) == pytest.approx((255, 0, 0), abs=40)


def test_boxes_are_drawn_without_the_image_files(arguments, tmp_path):
    (tmp_path / FILE_NAME).unlink()
    assert main(arguments) == 0
    page = Page(tmp_path / "out/report.html")
    assert not page.decode_images()
    assert {"(the image cannot be read)", "cat 0.70 Bkg"} <= set(page.texts)


def test_threshold_option_overrides_the_default(arguments, capsys):
    assert main([*arguments[:3], "--threshold", "0.85", "--json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert [actual[key] for key in ("threshold", "precision", "recall")] == [0.85, 100, 50]
    assert main([*arguments[:3], "--threshold", "30"]) != 0
    assert "between 0 and 1" in capsys.readouterr().err


def test_only_an_unedited_report_is_replaced(arguments, tmp_path, capsys):
    path = tmp_path / "out/report.html"
    assert main(arguments) == 0
    assert main([*arguments, "--threshold", "0.85"]) == 0
    assert "F1 at 0.85" in Page(path).texts
    path.write_text("notes")
    assert main(arguments) != 0
    assert "Cannot overwrite" in capsys.readouterr().err
    assert path.read_text() == "notes"


BOX = (0, 0, 10, 10)


@pytest.mark.parametrize(
    ("objects", "predictions", "expected_f1"),
    [
        ([("a", BOX)], [], 0),
        ([("a", BOX)], [(0, 0, BOX, 0.7)], 100),
        ([("a", BOX)], [(0, 0, BOX, 0.5)], 0),
        ([("a", BOX, "difficult")], [], None),
        ([("a", (5, 5, 5, 5))], [(0, 0, (300, 300, 250, 400), 7.5), (0, 0, BOX, -2)], 0),
    ],
)
def test_degenerate_inputs_at_the_threshold_of_the_model(
    objects, predictions, expected_f1, tmp_path
):
    annotations = make_annotations(make_record(0, *objects))
    detections = make_detections(*predictions)
    evaluation = Evaluation(annotations, detections, evaluate_detections(annotations, detections))
    scores = analyze_evaluation(evaluation, {"score_threshold": 0.6}, tmp_path)
    assert scores.to_dict()["F1"] == expected_f1
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "F1 at 0.6" in text
    assert not re.search(r'\b(nan|inf|None)\b|(width|height)="-', text)


def test_a_large_confusion_matrix_keeps_the_classes_with_errors():
    classes = [f"class {label}" for label in range(MAX_CONFUSION_CLASSES + 2)]
    records = [make_record(label, (name, BOX)) for label, name in enumerate(classes)]
    annotations = make_annotations(*records, classes=[*classes, "unused"])
    detections = make_detections(*((label, label, BOX, 1) for label in range(len(classes) - 1)))
    table = build_confusion_table(annotations, match_detections(annotations, detections), 0.5)
    assert (table.classes[-1], table.omitted_count) == (classes[-1], 2)
    assert table.counts[-2] == [0] * MAX_CONFUSION_CLASSES + [1]
