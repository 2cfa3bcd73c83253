"""The commands of the manual's labeling loop, on a tiny model."""

import re
import shlex
import shutil

from helpers import ROOT, SMALL_DINOV2

from mmsmile.cli import export, main
from mmsmile.datasets.formats.dispatch import get_format, read_annotations


def test_the_documented_loop(scenes, tmp_path, monkeypatch):
    annotations = read_annotations(scenes / "train.json", "train")
    cvat = get_format("cvat")
    for name, image_indices in {"round1": [0, 1], "val": [2], "ground_truth": [3, 4]}.items():
        cvat.write(annotations.select_images(image_indices), tmp_path / name)
    shutil.copytree(tmp_path / "ground_truth/images", tmp_path / "unlabeled")
    monkeypatch.chdir(tmp_path)
    # Tracing is slow and has its own test, so `export` only parses its arguments here.
    export_arguments = []
    monkeypatch.setattr(export, "run_command", export_arguments.append)
    page = (ROOT / "docs/user_guides/labeling.md").read_text(encoding="utf-8")
    commands = [shlex.split(line) for line in re.findall(r"```sh\nmmsmile (.*)", page)]
    assert [command[0] for command in commands] == ["fit", "evaluate", "predict", "fit", "export"]
    options = ["--cfg-options", *(f"{key}={value!r}" for key, value in SMALL_DINOV2.items())]
    for command in commands:
        assert main([*command, *options] if command[0] == "fit" else command) == 0
        if command[0] == "predict":
            assert len(read_annotations(tmp_path / "round2", "train").records) == 2
            shutil.copy("ground_truth/annotations.xml", "round2/annotations.xml")
    training_set = read_annotations(tmp_path / "model2/training_labels.json", "train")
    assert sorted(name for record in training_set.records for name in record.names) == sorted(
        name for index in (0, 1, 3, 4) for name in annotations.records[index].names
    )
    assert list((tmp_path / "errors").glob("*.html"))
    assert (export_arguments[0].model / "final.pth").is_file()
