from dataclasses import replace

import pytest
from helpers import SMALL_DINOV2

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations


@pytest.fixture(scope="session")
def write_color_dataset(scenes, tmp_path_factory):
    """A function that writes a split with colors as classes, annotating only the given classes."""
    directory = tmp_path_factory.mktemp("colors")

    def write_split(split, *classes):
        annotations = read_annotations(scenes / f"{split}.json", split)
        records = []
        for record in annotations.records:
            record = replace(record, names=tuple(name.split()[0] for name in record.names))
            records.append(record.select_boxes(record.get_trainable_indices(classes)))
        path = directory / f"{split} {classes}.json"
        write_coco(path, replace(annotations, records=records, classes=classes, categories={}), {})
        return path

    return write_split


@pytest.fixture(scope="session")
def fitted_model(write_color_dataset, tmp_path_factory):
    """The output directory of a model trained on red and green, with blue as background."""
    from mmsmile import fit

    directory = tmp_path_factory.mktemp("fitted")
    train_path = write_color_dataset("train", "red", "green")
    val_path = write_color_dataset("test", "red", "green")
    # The learning rate for heads that start from random weights.
    options = SMALL_DINOV2 | {"schedule.steps": 200, "lr": 1.5e-3}
    fit(train_path, directory, val_path, options=options)
    return directory


@pytest.fixture(scope="session")
def exported_model(fitted_model, tmp_path_factory):
    """The ONNX file of `fitted_model`. Tracing is slow, so all tests share this one."""
    from mmsmile.cli import main

    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    assert main(["export", str(fitted_model), "--out", str(path)]) == 0
    return path
