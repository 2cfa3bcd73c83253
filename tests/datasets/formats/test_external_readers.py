"""Other tools read what mmsmile writes. Each test is skipped if its tool is not installed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from dataset_writers import write_files
from helpers import make_annotations, make_record

from mmsmile.datasets.formats.dispatch import get_format, read_annotations

OBJECTS = {
    "a b.jpg": [("cat & <dog>", (10, 20, 40, 60)), ("é", (0, 0, 100, 80))],
    "empty.jpg": [],
    "c.png": [("é", (1.25, 2.5, 30.75, 40))],
}
EXPECTED = {name.rpartition(".")[0]: objects for name, objects in OBJECTS.items()}


def write_preannotations(directory, key):
    write_files(directory, dict.fromkeys(OBJECTS))
    records = [
        replace(make_record(name, *objects, size=(100, 80)), path=str(directory / name))
        for name, objects in OBJECTS.items()
    ]
    scores = [np.full(len(objects), 0.5, np.float32) for objects in OBJECTS.values()]
    get_format(key).write_predictions(make_annotations(*records), scores, directory / "output")
    return directory / "output"


def assert_objects_equal(actual, tolerance):
    assert actual.keys() == EXPECTED.keys()
    for stem, objects in EXPECTED.items():
        assert [name for name, _ in actual[stem]] == [name for name, _ in objects]
        actual_boxes = [box for _, box in actual[stem]]
        np.testing.assert_allclose(actual_boxes, [box for _, box in objects], atol=tolerance)


# supervision subtracts 1 from all four VOC corners.
@pytest.mark.parametrize(("key", "tolerance"), [("coco", 1e-4), ("yolo", 1e-4), ("voc", 1)])
def test_supervision_reads_the_output(tmp_path, key, tolerance):
    dataset_type = pytest.importorskip("supervision").DetectionDataset
    directory = write_preannotations(tmp_path, key)
    read_dataset, names = {
        "coco": (dataset_type.from_coco, ["images", "annotations/instances_default.json"]),
        "yolo": (dataset_type.from_yolo, ["images", "labels", "data.yaml"]),
        "voc": (dataset_type.from_pascal_voc, ["JPEGImages", "Annotations"]),
    }[key]
    dataset = read_dataset(*(str(directory / name) for name in names))
    actual = {
        (directory / path).stem: [
            (dataset.classes[label], box)
            for label, box in zip(detections.class_id, detections.xyxy, strict=True)
        ]
        if len(detections)
        else []
        for path, detections in dataset.annotations.items()
    }
    assert_objects_equal(actual, tolerance)


# Datumaro, on which CVAT's importers are built, takes VOC's corners for 0-based ones.
@pytest.mark.parametrize(
    ("key", "importer", "tolerance"),
    [("cvat", "cvat", 1e-4), ("coco", "coco_instances", 1e-4), ("voc", "voc", 1)],
)
def test_datumaro_reads_the_output(tmp_path, key, importer, tolerance):
    datumaro = pytest.importorskip("datumaro")
    dataset = datumaro.Dataset.import_from(str(write_preannotations(tmp_path, key)), importer)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    actual = {
        item.id: sorted((labels[box.label].name, box.points) for box in item.annotations)
        for item in dataset
    }
    assert_objects_equal(actual, tolerance)


def test_the_label_studio_sdk_validates_and_converts_the_output(tmp_path):
    interface_module = pytest.importorskip("label_studio_sdk.label_interface")
    converter_module = pytest.importorskip("label_studio_sdk.converter")
    directory = write_preannotations(tmp_path, "label-studio")
    config = (directory / "label_config.xml").read_text(encoding="utf-8")
    interface = interface_module.LabelInterface(config)
    interface.validate()
    tasks = json.loads((directory / "tasks.json").read_text(encoding="utf-8"))
    for task in tasks:
        assert interface.validate_task({"data": task["data"]})
        assert interface.validate_prediction(task["predictions"][0], return_errors=True) == []
        task["annotations"] = [{"id": task["id"], "result": task["predictions"][0]["result"]}]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    converter = converter_module.Converter(config, str(tmp_path))
    converter.convert_to_json_min(str(tmp_path / "export.json"), str(directory), is_dir=False)
    actual = {
        record.image_id: list(zip(record.names, record.boxes, strict=True))
        for record in read_annotations(directory / "result.json", "train").records
    }
    assert_objects_equal(actual, 1e-4)
