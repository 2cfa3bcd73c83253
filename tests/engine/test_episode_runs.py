"""Classification through the commands, with one color per class."""

import json
import re
import shutil
from pathlib import Path

import arl_untrained
import cv2
import numpy as np
import pytest
import torch
from helpers import FEW_SHOT_CONFIG, ROOT, format_cfg_options
from model_helpers import find_changed_keys, read_state_dict
from PIL import Image

from mmsmile import Detector, FewShotClassifier
from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.datasets.episode_dataset import EpisodeDataset
from mmsmile.datasets.tasks.class_directories import find_class_images
from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train
from mmsmile.experiments.sweep.scheduler import Sweep
from mmsmile.experiments.sweep.worker import run_job
from mmsmile.utils.errors import UserError

ARL_CONFIG = "arl/relation_arl_cub_1shot.py"
BASELINE_CONFIG = "arl/relation_cub_1shot.py"
VIEW_OPTIONS = {"episode.ways": 2, "model.views": 2, "model.centred": True}


@pytest.fixture(scope="module")
def cub_root(tmp_path_factory):
    """Write a dataset in CUB's directory layout."""
    root = tmp_path_factory.mktemp("birds")
    generator = np.random.default_rng(0)
    colors = generator.uniform(20, 235, (24, 3))
    for class_index, color in enumerate(colors):
        directory = root / f"images/{class_index:03}.a bird"
        directory.mkdir(parents=True)
        for image_index in range(4):
            pixels = color + generator.uniform(-20, 20, (24, 30, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{image_index}.png")
    (root / "attributes").mkdir()
    np.savetxt(root / "attributes/class_attribute_labels_continuous.txt", colors)
    (root / "classes.txt").write_text("".join(f"{n + 1} {n:03}.a bird\n" for n in range(24)))
    return root


def build_options(cub_root, work_root, steps=2):
    task = {"data_root": str(cub_root), "work_root": str(work_root), "queries": 2, "episodes": 12}
    sizes = {"image_size": 24, "episode.queries": 2, "schedule.steps": steps}
    return {f"task.{key}": value for key, value in task.items()} | sizes


@pytest.fixture(scope="module")
def classifier_path(cub_root, tmp_path_factory):
    return train(
        load_config(ARL_CONFIG, build_options(cub_root, tmp_path_factory.mktemp("runs"), steps=120))
    )


def test_config_settings_match_file_names():
    files = sorted((ROOT / "configs/arl").glob("*_1shot.py"))
    assert len(files) == 34
    for file in files:
        five_shot_text = file.with_name(file.name.replace("1shot", "5shot")).read_text()
        assert five_shot_text == file.read_text().replace("shots=1", "shots=5")
        cfg = load_config(file)
        prefix = "" if cfg.task.supervised else "u_"
        suffix = "_arl" if "arl" in cfg.model else ""
        name = f"{prefix}{cfg.model.learner}{suffix}_{cfg.task.dataset}"
        assert file.stem == f"{name}_{cfg.task.shots}shot"
        assert ("vectors" in cfg.task) == bool(suffix and cfg.task.supervised)


def test_evaluation_needs_no_training_classes_or_vectors(cub_root, classifier_path, tmp_path):
    options = build_options(cub_root, tmp_path)
    scores = evaluate_checkpoint(ARL_CONFIG, classifier_path, options, tmp_path / "full")
    assert scores.compute_summary()["accuracy"] > 70
    for n in range(3, 24, 4):
        shutil.copytree(cub_root / f"images/{n:03}.a bird", tmp_path / f"test/{n:03}.a bird")
    options |= {"task.data_root": str(tmp_path), "task.test_classes": "test"}
    assert (
        evaluate_checkpoint(ARL_CONFIG, classifier_path, options, tmp_path / "test_only") == scores
    )
    results = json.loads((tmp_path / "test_only/results.json").read_text())
    half_width = 2.201 * np.std(results["episodes"], ddof=1) / 12**0.5
    assert results["margin"] == pytest.approx(half_width, rel=1e-3)


def test_python_api_matches_episode_evaluation(cub_root, classifier_path):
    classifier = FewShotClassifier(classifier_path)
    directories = sorted(cub_root.glob("images/*"))[3::4]
    examples = {directory.name: directory / "0.png" for directory in directories}
    labels = classifier.predict(examples, [directory / "1.png" for directory in directories])
    dataset = EpisodeDataset(
        load_config(ARL_CONFIG, build_options(cub_root, ".")).task | {"shots": 1}, "test", 24, 3
    )
    [episode_result] = classifier._model(dataset.images.unflatten(0, (6, 4))[:, :2], shots=1)
    is_correct = [label.name == label.path.parent.name for label in labels]
    assert (
        np.mean(is_correct) == pytest.approx(episode_result["accuracy"])
        and np.mean(is_correct) > 0.6
    )

    [single] = classifier(examples, np.asarray(Image.open(labels[2].path)))
    assert single.scores == pytest.approx(labels[2].scores, abs=1e-5) and single.path is None
    duplicated = classifier({name: [path, path] for name, path in examples.items()}, labels[2].path)
    assert duplicated[0].scores == pytest.approx(single.scores, abs=1e-5)
    assert len(classifier(cub_root / "images", directories[0])[0].scores) == 24
    with pytest.raises(UserError, match="'b' has no example"):
        classifier({"a": directories[0], "b": []}, directories[0])


def test_unsupervised_training_ignores_labels(cub_root, tmp_path, device):
    """The same images in one directory, without classes, give the same weights."""
    (tmp_path / "flat").mkdir()
    for directory in sorted(cub_root.glob("images/*"))[::2]:
        for path in directory.iterdir():
            shutil.copy(path, tmp_path / "flat" / f"{directory.name}{path.name}")
    options = build_options(cub_root, tmp_path) | VIEW_OPTIONS
    config = "arl/u_sosn_arl_cub_1shot.py"
    expected = read_state_dict(train(load_config(config, options)))
    flat_options = options | {"task.train_classes": str(tmp_path / "flat")}
    actual = read_state_dict(train(load_config(config, flat_options)))
    torch.testing.assert_close(expected, actual, rtol=0, atol=0 if device == "cpu" else 0.05)


def test_untrained_baseline_separates_colors(cub_root, monkeypatch, capsys):
    # Each class has one example and two queries. The last query is closer to the first class.
    descriptors = torch.tensor([[[1.0, 0], [9, 1], [2, 1]], [[0, 5], [1, 2], [3, 2]]])
    assert arl_untrained.compute_nearest_class_accuracy(descriptors, shots=1) == 75
    monkeypatch.setattr(
        "sys.argv",
        ["arl_untrained", BASELINE_CONFIG, *format_cfg_options(build_options(cub_root, "."))],
    )
    arl_untrained.main()
    accuracies = re.findall(r"Accuracy (\S+)", capsys.readouterr().out)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 80


def test_resume_is_exact_and_validation_uses_val_classes(cub_root, tmp_path):
    def train_or_resume(name, steps):
        options = build_options(cub_root, tmp_path / name, steps) | {"train_cfg.val_interval": 2}
        return train(load_config(ARL_CONFIG, options | {"schedule.halve_every": 3}), resume=True)

    uninterrupted = train_or_resume("a", 4)
    train_or_resume("b", 2)
    resumed = train_or_resume("b", 4)
    assert find_changed_keys(read_state_dict(uninterrupted), read_state_dict(resumed)) == set()
    options = build_options(cub_root, tmp_path) | {"task.part": "val"}
    validated = evaluate_checkpoint(ARL_CONFIG, resumed, options).compute_summary()["accuracy"]
    assert resumed.with_name("test_final_val").is_dir()
    assert torch.load(resumed)["meta"]["curve"][-1] == {"iter": 4, "accuracy": validated}


def test_resume_rejects_omitted_option_and_preserves_run(cub_root, tmp_path):
    final_path = train(
        load_config(ARL_CONFIG, build_options(cub_root, tmp_path, 2) | {"model.arl.alpha": 1})
    )
    before = {path: path.read_bytes() for path in (final_path, final_path.with_name("config.py"))}
    with pytest.raises(UserError, match=r"model\.arl\.alpha was 1 and is 0\.1"):
        train(load_config(ARL_CONFIG, build_options(cub_root, tmp_path, 4)), resume=True)
    assert before == {path: path.read_bytes() for path in before}
    train(
        load_config(ARL_CONFIG, build_options(cub_root, tmp_path, 4) | {"model.arl.alpha": 1.0}),
        resume=True,
    )
    assert torch.load(final_path)["meta"]["iter"] == 4


def test_resume_samples_same_views(cub_root, tmp_path):
    def train_or_resume(name, steps):
        options = build_options(cub_root, tmp_path / name, steps) | VIEW_OPTIONS
        return train(load_config("arl/u_relation_arl_cub_1shot.py", options), resume=True)

    uninterrupted = train_or_resume("a", 4)
    train_or_resume("b", 2)
    resumed = train_or_resume("b", 4)
    assert find_changed_keys(read_state_dict(uninterrupted), read_state_dict(resumed)) == set()


def test_symlinked_directories_are_classes_and_top_level_images_are_rejected(cub_root, tmp_path):
    shutil.copytree(cub_root / "images/000.a bird", tmp_path / "a")
    (tmp_path / "b").symlink_to(cub_root / "images/001.a bird")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    image_counts = {name: len(paths) for name, paths in find_class_images(tmp_path).items()}
    assert image_counts == {"a": 4, "b": 4}
    shutil.copy(tmp_path / "a/0.png", tmp_path)
    with pytest.raises(UserError, match=r"0\.png is not in a class directory"):
        find_class_images(tmp_path)


def test_episodes_have_distinct_classes_and_images(cub_root):
    task = {"data_root": str(cub_root), "train_classes": "images", "rotations": True, "queries": 3}
    dataset = EpisodeDataset(task, "train", 24, 1, ways=20, training=True)
    episode = dataset[7]
    assert len(set(episode["labels"].tolist())) == 20
    for way, label in enumerate(episode["labels"].tolist()):
        paths = episode["paths"][4 * way : 4 * way + 4]
        image_indices = [dataset.paths.index(path) for path in paths]
        assert sorted(image_indices) == list(range(label // 4 * 4, label // 4 * 4 + 4))
        expected = dataset.images[image_indices].rot90(label % 4, (2, 3))
        assert torch.equal(episode["images"][way], expected)


def test_sweep_report_pairs_arl_with_its_baseline(cub_root, tmp_path):
    rows = [
        {"name": "plain", "config": BASELINE_CONFIG},
        {"name": "ArL", "config": ARL_CONFIG, "baseline": "plain"},
    ]
    content = {"seeds": 2, "options": build_options(cub_root, tmp_path), "rows": rows}
    (tmp_path / "arl.yaml").write_text(json.dumps(content))
    jobs = Sweep(tmp_path / "arl.yaml", tmp_path, {}, {}).jobs.values()
    for job in jobs:
        run_job(job)
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "page.html")]) == 0
    results = [json.loads(Path(job.folder, "test/results.json").read_text()) for job in jobs]
    gain = np.dot([result["accuracy"] for result in results], [-0.5, -0.5, 0.5, 0.5])
    table = (tmp_path / "page_files/classification_differences.md").read_text()
    assert f"| 2 | {gain:+.2f} ± ".replace("-", "−") in table
    assert [result["training_seed"] for result in results] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task.test_classes": "2::4"}, "train_classes and task.test_classes share 002.a bird"),
        ({"task.train_classes": "[000.a bird,002.a brid]"}, "Did you mean '002.a bird'"),
        ({"task.vector_names": None}, "has no row for these classes: 000.a bird"),
        ({"task.vectors": None}, "need task.vectors"),
        ({"episode.queries": 4}, "takes 5 images of a class"),
        ({"episode.ways": 13}, "too few for 13 ways"),
        ({"task.shots": 1.5}, "Expected `int`"),
        ({"task.test_classes": "images/002.a bird"}, "share 002.a bird"),
        ({"task.train_classes": "80:"}, "selects none of the 24 classes"),
        ({"task.train_classes": "[7]"}, "class directory in"),
        ({"episode.ways": 1}, "an integer of at least 2, not 1"),
        ({"train_dataloader.batch_size": 2}, "A batch is one episode"),
        ({"auto_scale_lr.enable": True}, "needs auto_scale_lr.base_batch_size"),
        ({"table.vectors": "v.csv"}, "Unknown key"),
        ({"model.jitter": 0.2}, "model.jitter must be two numbers"),
        ({"model.jitter": "(40,10)"}, "from 0 to 0.5, not (40, 10)"),
        ({"model.views": 1}, "model.views must be an integer of at least 2, not 1"),
        ({"model.centred": 0.5}, "model.centred must be True or False, not 0.5"),
        ({"task.way": 2}, "Did you mean 'ways'"),
    ],
)
def test_invalid_option_is_reported(cub_root, tmp_path, capsys, options, message):
    assert (
        main(
            ["train", ARL_CONFIG, *format_cfg_options(build_options(cub_root, tmp_path) | options)]
        )
        == 1
    )
    assert message in capsys.readouterr().err


def test_classifier_is_rejected_for_training_classes_and_for_detection(cub_root, classifier_path):
    with pytest.raises(UserError, match=r"was trained on 000\.a bird"):
        evaluate_checkpoint(
            ARL_CONFIG, classifier_path, build_options(cub_root, ".") | {"task.test_classes": ":"}
        )
    renamed = {"task.images": ".", "task.test_classes": ":"}
    with pytest.raises(UserError, match=r"was trained on images/000\.a bird"):
        evaluate_checkpoint(ARL_CONFIG, classifier_path, build_options(cub_root, ".") | renamed)
    with pytest.raises(UserError, match="was trained with image_size=24"):
        evaluate_checkpoint(
            ARL_CONFIG, classifier_path, build_options(cub_root, ".") | {"image_size": 84}
        )
    for load_model in (Detector, lambda path: evaluate_checkpoint(FEW_SHOT_CONFIG, path)):
        with pytest.raises(UserError, match="is a model for classification"):
            load_model(classifier_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("v.csv", '\ufeffname,x,y\r\n\r\n"B, c",0,4\r\nCat,2,1\r\nother,,\r\n', None),
        ("v.csv", "b,\xa0c;0;4;\ncat;2;1;\n", None),
        ("v.tsv", "b, c\t0\t4\ncat\t2\t1\n", None),
        ("v.csv", '"b, c",0,4\ncat,2\n', "line 2: it has 1 numbers"),
        ("v.csv", '"b, c",0,nan\ncat,2,1\n', "line 1: it needs finite"),
        ("v.csv", '"b, c",0,4\ncat,2,1\ncat,2,1', "line 3: 'cat' has a row already"),
    ],
)
def test_class_vector_tables_are_parsed_or_rejected(tmp_path, name, text, message):
    for directory in ("train/cat", "train/b, c"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "1.png").touch()
    (tmp_path / name).write_text(text, encoding="utf-8")
    task = EpisodeTask(data_root=str(tmp_path), vectors=name, test_classes=None)
    if message:
        with pytest.raises(UserError, match=message):
            _ = task.class_vectors
    else:
        assert task.class_vectors.tolist() == [[0, 1], [0.5, 0.25]]


def test_16_bit_images_share_the_training_images_scale(cub_root, tmp_path):
    """At 12 bits, each image equals its 8-bit original. A dark image alone would use fewer bits."""
    root_16_bit = Path(shutil.copytree(cub_root, tmp_path / "16_bit"))
    for path in root_16_bit.rglob("*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path)).astype(np.uint16) * 16)
    final_paths = [
        train(load_config(BASELINE_CONFIG, build_options(root, tmp_path / "runs" / root.name)))
        for root in (cub_root, root_16_bit)
    ]
    assert not find_changed_keys(*map(read_state_dict, final_paths))
    dark = np.full((24, 24, 3), 40, np.uint8)
    examples = {"dark": dark, "light": dark * 5}
    labels = FewShotClassifier(final_paths[1])(examples, [dark, dark.astype(np.uint16) * 16])
    assert labels[0].scores == pytest.approx(labels[1].scores, abs=1e-7)
