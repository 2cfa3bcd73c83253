import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import (
    build_coco_content,
    collect_boxes,
    format_voc_object,
    make_record,
    save_json,
    write_voc,
)

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.metainfo import COCO_BASE_CLASSES, COCO_NOVEL_CLASSES, VOC_CLASSES
from mmsmile.datasets.subsets import (
    load_test_set,
    load_training_set,
    split_records,
    uses_official_shots,
)
from mmsmile.datasets.tasks.detection import Task
from mmsmile.utils.errors import UserError

BOX = (1, 1, 20, 20)
SPLIT1_NOVEL_CLASSES = ("bird", "bus", "cow", "motorbike", "sofa")


def make_task(root, **overrides):
    return Task.from_dict({"data_root": root, "benchmark": "voc", "split": 1} | overrides)


def count_boxes(annotations):
    return Counter(name for record in annotations.records for name in record.names)


def load_samples(task):
    samples, _ = load_training_set(task)
    return samples


@pytest.fixture
def voc_root(tmp_path):
    """A VOC root with one image per class. Each also contains a person."""
    person = format_voc_object("person", (30, 30, 60, 60))
    images = {
        f"{index:06d}": format_voc_object(name, BOX) + person
        for index, name in enumerate(VOC_CLASSES)
    }
    novel_images = {"000100": format_voc_object("cow", BOX)}
    test_images = {"000200": format_voc_object("cow", BOX), "000201": ""}
    write_voc(
        tmp_path / "VOC2007",
        images | novel_images | test_images,
        trainval=images | novel_images,
        test=test_images,
    )
    write_voc(tmp_path / "VOC2012", {"2009_000001": person}, trainval=["2009_000001"])
    return tmp_path


def write_voc_shot_lists(directory, shots):
    directory.mkdir(parents=True)
    for index, name in enumerate(VOC_CLASSES):
        line = f"C:\\someone\\VOC2007\\JPEGImages\\{index:06d}.jpg\r\n"
        (directory / f"box_{shots}shot_{name}_train.txt").write_text(line * 2)


def test_base_stage_excludes_novel_boxes_and_novel_only_images(voc_root):
    annotations = load_samples(make_task(voc_root))
    assert len(annotations.records) == 21
    assert set(count_boxes(annotations)) == set(VOC_CLASSES) - set(SPLIT1_NOVEL_CLASSES)


def test_test_set_keeps_every_image_and_warns_of_missing_classes(voc_root, caplog):
    annotations = load_test_set(make_task(voc_root, stage="finetune", shots=1))
    assert [record.image_id for record in annotations.records] == ["000200", "000201"]
    assert set(annotations.classes) == set(VOC_CLASSES)
    assert "no class named aeroplane" in caplog.text


@pytest.mark.parametrize(
    ("directory", "seed"),
    [
        ("vocsplit", 0),
        ("vocsplit/seed0", 0),
        ("vocsplit/seed4", 4),
        ("few_shot_ann/voc/benchmark_1shot", 0),
    ],
)
def test_official_list_contributes_only_boxes_of_its_class(voc_root, directory, seed):
    write_voc_shot_lists(voc_root / directory, 1)
    annotations = load_samples(make_task(voc_root, stage="finetune", shots=1, seed=seed))
    names = [record.names for record in annotations.records if record.image_id == "000002"]
    assert names == [("bird",)]
    assert count_boxes(annotations) == dict.fromkeys(VOC_CLASSES, 1)
    assert annotations.source == f"official shots in {voc_root / directory}"


@pytest.mark.parametrize(
    "directory",
    [
        *("voc_split", "VOCsplits", "vocspilt", "my_lists", "my_lists/seed0"),
        *("VOC2007/vocsplit", "few-shot-ann/voc/benchmark_1shot", "few_shot_ann/VOC"),
    ],
)
def test_misnamed_split_directory_is_rejected(voc_root, directory):
    write_voc_shot_lists(voc_root / directory, 1)
    with pytest.raises(UserError, match=f"{directory.split('/')[0]}.* looks like the official voc"):
        load_training_set(make_task(voc_root, stage="finetune", shots=1))


def test_official_shots_are_distinguished_from_sampled_shots(voc_root):
    def get_official_flag(**overrides):
        task = make_task(voc_root, **overrides)
        return uses_official_shots(task, load_samples(task).source)

    (voc_root / "cocosplit").mkdir()
    assert get_official_flag(stage="base") is None
    assert get_official_flag(stage="finetune", shots=1) is False
    write_voc_shot_lists(voc_root / "vocsplit", 1)
    assert get_official_flag(stage="finetune", shots=1) is True
    assert get_official_flag(stage="joint", shots=1) is True


def test_missing_official_seed_does_not_fall_back_to_sampling(voc_root):
    write_voc_shot_lists(voc_root / "vocsplit", 1)
    with pytest.raises(UserError, match="seed4/box_1shot_aeroplane"):
        load_training_set(make_task(voc_root, stage="finetune", shots=1, seed=4))


def test_insufficient_boxes_raise_in_a_benchmark_and_warn_otherwise(voc_root, caplog):
    with pytest.raises(UserError, match=r"fewer than 2 distinct boxes of aeroplane \(1\)"):
        load_training_set(make_task(voc_root, stage="finetune", shots=2))
    custom_task = {"benchmark": None, "split": None, "base_classes": "cow", "novel_classes": "cat"}
    annotations = load_samples(
        make_task(voc_root / "VOC2007", stage="finetune", shots=2, **custom_task)
    )
    assert count_boxes(annotations) == {"cow": 2, "cat": 1}
    assert "cat (1)" in caplog.text


def test_misspelled_class_suggests_the_closest_name(voc_root):
    with pytest.raises(UserError, match="Did you mean 'sheep'"):
        load_training_set(
            Task.from_dict({"data_root": voc_root / "VOC2007", "base_classes": "sheeps"})
        )


def test_coco_is_read_in_tfa_layout(tmp_path):
    names = dict(enumerate(COCO_NOVEL_CLASSES + COCO_BASE_CLASSES))
    for category_id, name in names.items():
        content = build_coco_content(
            names, [(category_id // 2, category_id, (category_id, 0, 9, 9))]
        )
        content["images"].append({"id": 999, "file_name": "empty.jpg", "width": 9, "height": 9})
        save_json(tmp_path / f"cocosplit/full_box_1shot_{name}_trainval.json", content)
    save_json(tmp_path / "cocosplit/datasplit/5k.json", build_coco_content(names, [(500, 0, BOX)]))
    (tmp_path / "coco/val2014").mkdir(parents=True)
    task = make_task(tmp_path, benchmark="coco", split=None, stage="finetune", shots=1)
    shots = load_samples(task)
    assert len(shots.records) == 40
    assert count_boxes(shots) == dict.fromkeys(names.values(), 1)
    assert Path(load_test_set(task).records[0].path) == tmp_path / "coco/val2014/500.jpg"


def test_official_coco_file_with_fewer_boxes_is_accepted(tmp_path):
    names = dict(enumerate(COCO_NOVEL_CLASSES + COCO_BASE_CLASSES))
    expected = dict.fromkeys(names.values(), 2) | {"baseball glove": 1}
    for category_id, name in names.items():
        content = build_coco_content(
            names,
            [(image_id, category_id, (category_id, 0, 9, 9)) for image_id in range(expected[name])],
        )
        save_json(tmp_path / f"cocosplit/seed0/full_box_2shot_{name}_trainval.json", content)
    task = make_task(tmp_path, benchmark="coco", split=None, stage="finetune", shots=2)
    assert count_boxes(load_samples(task)) == expected


@pytest.mark.parametrize(
    ("shots", "incomplete_counts"),
    [
        (10, {"baseball glove": 9}),
        (30, {"snowboard": 28, "baseball bat": 28, "baseball glove": 28}),
    ],
)
def test_real_seed_0_coco_files_have_the_known_box_counts(
    real_data, tmp_path, shots, incomplete_counts
):
    (tmp_path / "cocosplit").symlink_to(real_data / "official-splits/cocosplit-seed0")
    task = make_task(tmp_path, benchmark="coco", split=None, stage="finetune", shots=shots)
    assert count_boxes(load_samples(task)) == dict.fromkeys(task.classes, shots) | incomplete_counts


def test_split_records_by_image_class_and_box():
    source = make_record(0, ("a", BOX), ("b", BOX), ("a", (5, 5, 9, 9)))
    names = {
        granularity: [record.names for record in split_records([source], granularity)]
        for granularity in ("image", "class", "box")
    }
    assert names["image"] == [("a", "b", "a")]
    assert names["class"] == [("a", "a"), ("b",)]
    assert names["box"] == [("a",), ("b",), ("a",)]


@pytest.mark.parametrize("shots", [1, 2, 3, 5, 10])
@pytest.mark.parametrize("split", [1, 2, 3])
def test_real_voc_lists_yield_exactly_k_boxes(real_data, split, shots):
    root = real_data / "official-splits"
    annotations = load_samples(make_task(root, split=split, stage="finetune", shots=shots))
    assert count_boxes(annotations) == dict.fromkeys(VOC_CLASSES, shots)
    assert len(collect_boxes(annotations.records)) == 20 * shots
    for stem, name, _ in collect_boxes(annotations.records):
        assert stem in (root / f"vocsplit/box_{shots}shot_{name}_train.txt").read_text()


def test_real_coco_files_yield_exactly_k_boxes(real_data, tmp_path):
    shutil.copytree(real_data / "official-splits/cocosplit", tmp_path / "cocosplit")
    task = make_task(tmp_path, benchmark="coco", split=None, stage="finetune", shots=10)
    classes = ("person", "cat", "dog", "bus", "car")
    annotations = load_samples(replace(task, base_classes=(), novel_classes=classes))
    assert count_boxes(annotations) == dict.fromkeys(classes, 10)


def test_joint_stage_has_all_base_boxes_and_only_the_novel_shots(voc_root):
    samples, shots = load_training_set(make_task(voc_root, stage="joint", shots=1))
    novel_counts = dict.fromkeys(SPLIT1_NOVEL_CLASSES, 1)
    assert count_boxes(shots) == novel_counts
    base_counts = count_boxes(load_samples(make_task(voc_root)))
    assert count_boxes(samples) == base_counts + Counter(novel_counts)
    _, finetune_shots = load_training_set(make_task(voc_root, stage="finetune", shots=1))
    assert collect_boxes(shots.records) <= collect_boxes(finetune_shots.records)
    assert count_boxes(load_samples(make_task(voc_root, stage="novel", shots=1))) == novel_counts


def test_official_list_may_reach_k_by_repeating_an_image(voc_root, caplog):
    write_voc_shot_lists(voc_root / "vocsplit/seed1", 2)
    samples = load_samples(make_task(voc_root, stage="finetune", shots=2, seed=1))
    assert count_boxes(samples)["cow"] == 1
    assert "fewer than 2 distinct boxes" in caplog.text
    write_voc_shot_lists(voc_root / "vocsplit/seed2", 3)
    with pytest.raises(UserError, match=r"3-shot file of aeroplane .* has 2 of its boxes"):
        load_training_set(make_task(voc_root, stage="finetune", shots=3, seed=2))


@pytest.mark.parametrize("shots", [1, None])
def test_shot_data_supplies_the_shots_and_is_ignored_by_the_base_stage(voc_root, shots):
    _, sampled_shots = load_training_set(make_task(voc_root, stage="finetune", shots=1, seed=5))
    write_coco(voc_root / "shots.json", sampled_shots, {})
    write_voc_shot_lists(voc_root / "vocsplit", 1)
    overrides = {"shot_data": "shots.json", "shots": shots}
    finetune_samples = load_samples(make_task(voc_root, stage="finetune", **overrides))
    base_samples = load_samples(make_task(voc_root, stage="base", **overrides))
    assert collect_boxes(finetune_samples.records) == collect_boxes(sampled_shots.records)
    assert len(base_samples.records) == 21
