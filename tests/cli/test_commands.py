import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from fault_injection import assert_atomic
from helpers import ROOT, build_coco_content, save_json

from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import read_annotations


def test_shot_files_are_deterministic_and_relocatable(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(scenes)
    for name in ("a.json", "b.json"):
        assert main(["shots", "train.json", "--shots", "3", "--out", str(tmp_path / name)]) == 0
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moved").mkdir()
    annotations = read_annotations((tmp_path / "a.json").rename("moved/a.json"), "train")
    box_counts = Counter(name for record in annotations.records for name in record.names)
    assert box_counts == dict.fromkeys(annotations.classes, 3)
    assert all(os.path.isfile(record.path) for record in annotations.records)


@pytest.fixture
def annotation_file(tmp_path):
    boxes = [(1, 1, (0, 0, 9, 9)), (1, 1, (20, 0, 9, 9)), (1, 2, (40, 0, 9, 9))]
    return str(
        save_json(tmp_path / "annotations.json", build_coco_content({1: "cat", 2: "dog"}, boxes))
    )


@pytest.mark.parametrize(
    ("flags", "warning"),
    [([], "2 boxes: dog (1)."), (["--whole-images"], "2 images: cat (1), dog (1).")],
)
def test_classes_with_too_few_shots_are_reported(annotation_file, tmp_path, capsys, flags, warning):
    assert (
        main(["shots", annotation_file, "--shots", "2", "--out", f"{tmp_path}/s.json", *flags]) == 0
    )
    assert warning in capsys.readouterr().err
    assert read_annotations(tmp_path / "s.json", "train").records[0].names == ("cat", "cat", "dog")


def test_shots_do_not_replace_their_source(annotation_file, capsys):
    assert main(["shots", annotation_file, "--shots", "1", "--out", annotation_file]) == 1
    assert "would replace the annotations" in capsys.readouterr().err


def test_a_user_error_prints_one_line_and_exits_with_1(annotation_file, capsys):
    assert main(["evaluate", annotation_file, "absent.json"]) == 1
    assert capsys.readouterr() == (
        "",
        "error: Cannot read absent.json: No such file or directory.\n",
    )


def test_light_commands_import_no_torch_and_print_only_json(annotation_file, tmp_path):
    detections = [{"image_id": 1, "category_id": 2, "bbox": [40, 0, 9, 9], "score": 1}]
    results = str(save_json(tmp_path / "detections.json", detections))
    program = "import sys; sys.modules['torch'] = None; import mmsmile.__main__"

    def run_without_torch(*arguments):
        return subprocess.check_output(
            [sys.executable, "-c", program, *arguments], cwd=ROOT, text=True
        )

    assert "proposal-stats" in run_without_torch("--help")
    assert "2 boxes" in run_without_torch(
        "shots", annotation_file, "--shots", "1", "--out", f"{tmp_path}/s.json"
    )
    metrics = json.loads(
        run_without_torch("evaluate", annotation_file, results, "--novel", "dog", "--json")
    )
    assert [metrics[key] for key in ("AP", "bAP50", "nAP75")] == pytest.approx([50, 0, 100])


def test_shots_replace_only_a_shot_file(annotation_file, tmp_path, capsys):
    user_file = save_json(tmp_path / "test.json", build_coco_content({1: "cat"}, []))
    content = user_file.read_bytes()
    assert main(["shots", annotation_file, "--shots", "1", "--out", str(user_file)]) == 1
    assert "Cannot overwrite" in capsys.readouterr().err
    assert user_file.read_bytes() == content
    arguments = ["shots", annotation_file, "--out", str(tmp_path / "s.json"), "--shots"]
    assert main([*arguments, "1"]) == 0
    assert_atomic(lambda: main([*arguments, "2"]), tmp_path)
