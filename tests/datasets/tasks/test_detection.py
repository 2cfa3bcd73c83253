import json

import pytest

from mmsmile.datasets.metainfo import COCO_BASE_CLASSES, COCO_CLASSES, COCO_NOVEL_CLASSES
from mmsmile.datasets.tasks.detection import Task
from mmsmile.utils.errors import UserError

VOC_BLOCK = {"benchmark": "voc", "split": 2, "stage": "finetune", "shots": 5, "seed": 3}


def test_base_classes_precede_novel_classes():
    task = Task.from_dict(VOC_BLOCK)
    assert task.classes[:3] == ("bicycle", "bird", "boat")
    assert task.classes[15:] == ("aeroplane", "bottle", "cow", "horse", "sofa")
    assert (task.num_classes, task.novel_labels) == (20, [15, 16, 17, 18, 19])
    assert task.run_name == "voc_split2_5shot_seed3"
    assert Task.from_dict(task.to_dict()) == task


def test_base_stage_has_no_novel_class_and_no_shots():
    task = Task.from_dict(VOC_BLOCK | {"stage": "base"})
    assert (task.num_classes, task.novel_labels, task.shots) == (15, [], None)
    assert task.run_name == "voc_split2"


def test_custom_classes_accept_numbers_and_a_single_name():
    task = Task.from_dict({"base_classes": [1, "b"], "novel_classes": "cat", "stage": "finetune"})
    assert (task.classes, task.novel_labels) == (("1", "b", "cat"), [2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shot": 1}, "Did you mean 'shots'"),
        ({"split": 4}, "for voc it must be: 1, 2, 3"),
        ({"benchmark": "coco"}, "task.split is 2"),
        ({"stage": "fine-tune"}, "Did you mean 'finetune'"),
        ({"shots": 0}, "task.shots must be"),
        ({"shots": None}, "needs task.shots"),
        ({"seed": "x"}, "task.seed must be"),
        ({"novel_classes": ["cat"]}, "conflict with voc_split2"),
        ({"benchmark": None, "split": None}, "needs a benchmark"),
        (
            {"benchmark": None, "split": None, "base_classes": "a", "novel_classes": "a"},
            "more than once: a",
        ),
    ],
)
def test_invalid_task_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        Task.from_dict(VOC_BLOCK | overrides)


def test_coco_classes_match_the_official_categories(real_data):
    content = json.loads((real_data / "coco/annotations/instances_val2017.json").read_text())
    name_by_id = {category["id"]: category["name"] for category in content["categories"]}
    novel_ids = [1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 18, 19, 20, 21, 44, 62, 63, 64, 67, 72]
    assert list(COCO_NOVEL_CLASSES) == [name_by_id[category_id] for category_id in novel_ids]
    assert list(COCO_BASE_CLASSES) == [
        name_by_id[category_id]
        for category_id in sorted(name_by_id)
        if category_id not in novel_ids
    ]
    assert list(COCO_CLASSES) == [name_by_id[category_id] for category_id in sorted(name_by_id)]
