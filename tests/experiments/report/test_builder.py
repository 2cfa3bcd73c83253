import csv
import json
import re
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from fault_injection import assert_atomic
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, save_json
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mmsmile.cli import main
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.evaluation.functional.confidence_interval import estimate_mean
from mmsmile.experiments.report.builder import write_report
from mmsmile.experiments.report.tables import build_detection_tables
from mmsmile.experiments.runs import find_runs
from mmsmile.utils.errors import UserError


def save_run(directory, method, seed, novel_ap50, classes=("cat", "dog"), **overrides):
    """Write results with the keys of release 0.1.0, plus `method`."""
    results = {
        "format_version": 1,
        **dict.fromkeys(("AP", "AP50", "bAP", "bAP50", "nAP"), 50),
        "nAP50": novel_ap50,
        "metric": "voc07",
        "novel_classes": classes[1:],
        "per_class": {name: {} for name in classes},
        "benchmark": "voc",
        "split": 1,
        "stage": "finetune",
        "shots": 10,
        "seed": seed,
        "training_seed": 0,
        "iter": 300,
        "base_model": {"sha256": "base"},
        "test_data": "test.txt",
        "test_images": 9,
        "checkpoint": "final.pth",
        "options": {},
        "checkpoint_sha256": f"{method} {seed} {novel_ap50}",
        "config": "configs/old/r101_voc_10shot.py",
        **({"method": method} if method else {}),
    }
    return save_json(
        directory / str(len(list(directory.iterdir()))) / "results.json", results | overrides
    )


def read_tables(directory):
    """Return each table by name, as a list of {column title: text} rows."""
    tables = {}
    for table in build_detection_tables(find_runs([directory])[0]):
        header, *rows = table.format_rows()
        tables[table.name] = [dict(zip(header, row, strict=True)) for row in rows]
    return tables


@given(st.lists(st.floats(0, 100), min_size=2, max_size=12))
def test_the_confidence_interval_uses_students_t(values):
    actual = estimate_mean(values)
    standard_error = np.std(values, ddof=1) / len(values) ** 0.5
    expected_half_width = -stats.t.ppf(0.025, len(values) - 1) * standard_error
    assert actual.mean == pytest.approx(np.mean(values))
    assert actual.half_width == pytest.approx(expected_half_width, abs=1e-9)


def test_differences_are_paired_by_seed(tmp_path):
    """Differences of 1, 2 and 3 give a half-width of 4.303 / √3. Unpaired seeds are omitted."""
    for seed, value in ((0, 10), (1, 50), (2, 90), (3, 0)):
        save_run(tmp_path, "pdc/vit", seed, value)
    for seed, value in ((2, 93), (0, 11), (1, 52), (9, 100)):
        save_run(tmp_path, "pdc_smile/vit", seed, value)
    save_run(tmp_path, "pdc_smile/vit", 0, 5, shots=1)
    tables = read_tables(tmp_path)
    (row,) = tables["differences"]
    assert [row[key] for key in ("Baseline", "n", "nAP50")] == ["pdc/vit", "3", "+2.0 ± 2.5"]
    assert [(row["n"], row["nAP50"][:4]) for row in tables["accuracy"]] == [
        ("4", "37.5"),
        ("4", "64.0"),
        ("1", "5.0"),
    ]


def test_different_settings_are_not_averaged_and_duplicates_count_once(tmp_path):
    save_run(tmp_path, "a", 0, 10, settings="x")
    save_run(tmp_path, "a", 0, 10, settings="x")
    save_run(tmp_path, "a", 0, 11, settings="x")
    save_run(tmp_path, "a", 1, 20, settings="y")
    save_run(tmp_path, "a", 1, 30, settings="x", preset="fast")
    save_run(tmp_path, "a", 1, 40, settings="x", test_images=5)
    save_run(tmp_path, None, 1, 50)
    rows = [
        (row["Data"][-2:], row["Method"], row["n"]) for row in read_tables(tmp_path)["accuracy"]
    ]
    names = "a #1", "a #2", "a (fast)", "old/r101_voc_10shot"
    assert rows == [*(("#1", name, "1") for name in names), ("#2", "a", "1")]
    assert len(find_runs([tmp_path])[1]) == 1


def test_different_base_models_and_test_settings_get_separate_rows(tmp_path):
    save_run(tmp_path, "a", 0, 10)
    save_run(tmp_path, "a", 1, 10, base_model={"settings": "longer"})
    save_run(tmp_path, "a", 0, 10, test_settings="larger")
    save_run(tmp_path, "a_smile", 0, 10)
    grouped_runs, [note] = find_runs([tmp_path])
    assert list(grouped_runs["VOC split 1, 10 shots"]) == ["a #1", "a #2", "a #3", "a_smile"]
    assert "a_smile is not paired" in note


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((41.6, 58.8), "50.2 (41.6 to 58.8)"),
        ((1, 2, 30), "11.0 (1.0 to 30.0)"),
        ((49, 50, 51), "50.0 ± 2.5"),
    ],
)
def test_the_range_replaces_the_interval_for_two_runs_or_out_of_bounds(tmp_path, values, expected):
    for seed, value in enumerate(values):
        save_run(tmp_path, "a", seed, value)
    assert read_tables(tmp_path)["accuracy"][0]["nAP50"] == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"training_data": "a/train.json"}, {"training_data": "b/train.json"}),
        ({"base_model": {"training_data": "a"}}, {"base_model": {"training_data": "b"}}),
        ({"metric": "coco"}, {"metric": "coco", "max_detections": None}),
        ({"training_pool": "x"}, {"training_pool": "y"}),
        ({"base_model": {"training_pool": "x"}}, {"base_model": {"training_pool": "y"}}),
        ({"test_image_files": "x"}, {"test_image_files": "y"}),
        ({}, {"on_training_set": True}),
    ],
)
def test_runs_on_different_data_are_not_averaged(tmp_path, first, second):
    for seed, overrides in enumerate((first, second, first)):
        save_run(tmp_path, "a", seed, 10, **overrides)
    assert [row["n"] for row in read_tables(tmp_path)["accuracy"]] == ["2", "1"]


def test_moved_data_is_averaged_and_other_data_is_not_paired(tmp_path):
    save_run(tmp_path, "a", 0, 10, training_pool="x", training_data="here", test_image_files="z")
    save_run(tmp_path, "a", 1, 20, training_pool="x", training_data="there")
    save_run(tmp_path, "a_smile", 0, 30, training_pool="y", training_data="here")
    tables = read_tables(tmp_path)
    assert [row["n"] for row in tables["accuracy"]] == ["2", "1"]
    assert "differences" not in tables


def test_a_baseline_on_other_training_data_is_not_paired(tmp_path):
    save_run(tmp_path, "a", 0, 10, training_data="here")
    save_run(tmp_path, "a_smile", 0, 30, training_data="there")
    assert "differences" not in read_tables(tmp_path)
    assert "other training data" in find_runs([tmp_path])[1][-1]


@pytest.mark.parametrize("has_key", [True, False])
def test_unofficial_shots_are_labeled_and_get_a_separate_cell(tmp_path, has_key):
    sources = "official shots in vocsplit", "official shots in vocsplit/seed1", "shots drawn from x"
    for seed, source in enumerate(sources):
        key = {"official_shots": seed < 2} if has_key else {}
        save_run(tmp_path, "a", seed, 10, training_data=source, **key)
    assert [(row["Data"], row["n"]) for row in read_tables(tmp_path)["accuracy"]] == [
        ("VOC split 1, 10 shots", "2"),
        ("VOC split 1, 10 shots, UNOFFICIAL SHOTS", "1"),
    ]
    assert "not comparable with published" in find_runs([tmp_path])[1][0]


def test_superseded_manifests_and_runs_are_included_only_on_request(tmp_path):
    (tmp_path / "runs").mkdir()
    for seed, name in enumerate(("old", "new", "new.superseded1")):
        path = save_run(tmp_path / "runs", "a", seed, 10 * (seed + 1))
        job = tmp_path / "runs" / name
        save_json(job / "job.json", {"started_from": {}})
        path.parent.rename(job / "test")
        (job / "done").touch()
    for sweep_name, run_name in (("small", "new"), ("small.superseded1", "old")):
        runs = [{"folder": f"../runs/{run_name}", "row": "A"}]
        save_json(tmp_path / sweep_name / "sweep.json", {"format_version": 1, "runs": runs})
    for name, expected in (("", "20.0"), ("small", "20.0"), ("small.superseded1", "10.0")):
        (row,) = read_tables(tmp_path / name)["accuracy"]
        assert (row["n"], row["nAP50"]) == ("1", expected)


def test_a_report_overwrites_only_generated_files(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mmsmile.experiments.report.builder._build_section", lambda *_: {"figures": {}}
    )
    runs = tmp_path / "runs"
    page = tmp_path / "out/page.html"
    runs.mkdir()
    save_run(runs, "a", 0, 10)
    save_run(runs, "a_smile", 0, 10)
    files = write_report([runs], page)
    assert_atomic(lambda: write_report([runs / "0"], page), page.parent, sample_count=12)
    # Release 0.2.0 wrote no manifest.
    write_report([runs], page)
    (files / ".mmsmile-report.json").unlink()
    (files / "notes.md").write_text("user")
    write_report([runs / "0"], page)
    assert sorted(path.stem for path in files.glob("*.md")) == ["accuracy", "analyses", "notes"]
    for path, output in ((files / "accuracy.tex", page), (tmp_path / "index.html",) * 2):
        path.write_text("user")
        with pytest.raises(UserError, match="Cannot overwrite"):
            write_report([runs], output)
        assert path.read_text() == "user"


def test_analyses_equal_manually_computed_values(tmp_path):
    base = {"stage": "base", "shots": None, "novel_classes": [], "AP50": 57}
    save_run(tmp_path, "base", 0, None, classes=["cat"], checkpoint_sha256="base", **base)
    confusion = {"classes": ["dog", "cat"], "counts": [[1, 1, 8], [2, 6, 9]]}
    for method, values in (("a", (10, 20, 30)), ("a_smile", (20, 31, 33))):
        curve = [{"iter": 100 * n, "nAP50": value} for n, value in enumerate(values, start=1)]
        path = save_run(tmp_path, method, 0, values[-1], confusion=confusion, curve=curve)
    features = [[1, 0], [0.6, 0.8], [0, 1]]
    np.savez(
        path.with_name("embeddings"),
        format_version=1,
        names=["cat", "cat", "dog"],
        features=features,
    )
    tables = read_tables(tmp_path)
    assert list(tables["analyses"][1].values())[3:] == ["7.0", "25.0", "50.0", "0.600", "0.400"]
    assert list(tables["convergence"][0].values())[4:] == ["30.0", "200", "300", "300"]


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_names_are_escaped_in_every_output_format(tmp_path):
    name = "=1+1 <b>|_50%\\"
    classes = ("$x^$", "<script>猫")
    boxes = {"names": classes[1:], "boxes": [[0, 0, 5, 5]]}
    example = {"path": "missing.jpg", "size": [9, 9], "truth": boxes, "found": boxes}
    confusion = {"classes": classes, "counts": [[1, 0, 0], [0, 1, 0]]}
    save_run(tmp_path, name, 0, 1, classes, examples=[example], confusion=confusion)
    files = write_report([tmp_path], tmp_path / "page.html")
    tags = TagCollector((tmp_path / "page.html").read_text()).tags
    assert not {"b", "script"} & {tag for tag, _ in tags}
    assert list(csv.reader((files / "accuracy.csv").open()))[1][1] == f"'{name}"
    latex = r"=1+1 \textless{}b\textgreater{}\textbar{}\_50\%\textbackslash{} &"
    assert latex in (files / "accuracy.tex").read_text()
    assert r"| =1+1 \<b\>\|\_50%\\ |" in (files / "accuracy.md").read_text()
    assert {name, *classes} <= set(
        ElementTree.parse(files / "1_confusion.svg").getroot().itertext()
    )


def test_a_test_on_the_training_set_is_labeled(scenes, base_model, tmp_path):
    from mmsmile.engine.testing import evaluate_checkpoint

    annotations = read_annotations(scenes / "train.json", "train")
    records = [record for record in annotations.records if "red ball" in record.names]
    write_coco(tmp_path / "training_images.json", replace(annotations, records=records), {})
    options = {
        "task.test_data": str(tmp_path / "training_images.json"),
        "test_dataloader.num_workers": 0,
    }
    evaluate_checkpoint(BASE_CONFIG, base_model, options, tmp_path / "run")
    assert read_tables(tmp_path)["accuracy"][0]["Data"].endswith("SCORED ON THE TRAINING SET")


def test_the_report_of_a_trained_run_is_complete_and_self_contained(scenes, tuned_model, tmp_path):
    from mmsmile.config.stage_inputs import StageInputs
    from mmsmile.engine.checkpoint import read_checkpoint, read_trained_task
    from mmsmile.engine.testing import evaluate_checkpoint

    options = {"task.data_root": str(scenes), "test_dataloader.num_workers": 0}
    evaluate_checkpoint(FEW_SHOT_CONFIG, tuned_model, options, tmp_path / "run")
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "page.html")]) == 0
    tags = TagCollector((tmp_path / "page.html").read_text()).tags
    links = [
        attributes[key] for _, attributes in tags for key in ("src", "href") if key in attributes
    ]
    assert all(link.startswith(("data:", "#")) for link in links)
    svg_text = "".join(
        b64decode(attributes["src"].split(",")[1]).decode()
        for tag, attributes in tags
        if tag == "img"
    )
    assert all(text in svg_text for text in ("Forgetting", "Predicted class", "Cosine within"))

    results = json.loads((tmp_path / "run/results.json").read_text())
    meta = read_checkpoint(tuned_model)["meta"]
    task = read_trained_task({"meta": meta})
    inputs = StageInputs()
    # Another seed samples other shots from the same pool.
    assert results["training_pool"] == inputs.digest_pool(replace(task, seed=4), "shots drawn")
    assert results["training_pool"] != results["base_model"]["training_pool"]
    assert len(results["test_image_files"]) == 64
    assert results["method"] == "demo/tiny_scenes"
    assert sum(link.startswith("data:image/jpeg") for link in links) == len(results["examples"]) > 0
    assert np.sum(results["confusion"]["counts"]) == len(
        json.loads((scenes / "test.json").read_text())["annotations"]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 2, "nAP50": "new"}, "has format 2"),
        ({"nAP50": "x"}, re.escape("$.nAP50")),
    ],
)
def test_invalid_results_raise_an_error_that_names_the_file(tmp_path, overrides, message):
    with pytest.raises(UserError, match="contains no results"):
        find_runs([tmp_path])
    save_run(tmp_path, "a", 0, 1, **overrides)
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        find_runs([tmp_path])
