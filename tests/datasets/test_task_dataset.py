import json

import pytest
from helpers import BASE_CONFIG, build_quick_options, save_json
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.utils.errors import UserError
from mmsmile.utils.setup_env import register_all_modules


def build_loader(data_root, **options):
    register_all_modules()
    init_default_scope("mmdet")
    options = build_quick_options(data_root, "unused") | options
    cfg = resolve_config(load_config(BASE_CONFIG, options))
    return Runner.build_dataloader(cfg.train_dataloader, seed=0)


def collect_flips(loader, epoch):
    loader.batch_sampler.sampler.set_epoch(epoch)
    return {sample.img_id: sample.flip for batch in loader for sample in batch["data_samples"]}


def test_labels_follow_the_class_order_of_the_task(scenes, tmp_path):
    content = json.loads((scenes / "train.json").read_text())
    content["categories"].reverse()
    save_json(tmp_path / "train.json", content)
    name_by_id = {category["id"]: category["name"] for category in content["categories"]}
    options = {"task.base_classes": ["green box", "red ball", "blue cone"]}
    dataset = build_loader(tmp_path, **options).dataset
    classes = dataset.metainfo["classes"]
    actual = [
        classes[instance["bbox_label"]]
        for index in range(len(dataset))
        for instance in dataset.get_data_info(index)["instances"]
    ]
    annotated_names = [name_by_id[entry["category_id"]] for entry in content["annotations"]]
    assert actual == [name for name in annotated_names if name in classes]


def test_missing_image_raises_when_the_dataset_is_built(scenes, tmp_path):
    content = json.loads((scenes / "train.json").read_text())
    for index, image in enumerate(content["images"][5:]):
        image["file_name"] = f"{index}absent.jpg"
    save_json(tmp_path / "train.json", content)
    with pytest.raises(UserError, match=r"missing: .*absent\.jpg"):
        build_loader(tmp_path)


def test_augmentation_depends_on_the_epoch_but_not_on_the_worker_count(scenes):
    serial = build_loader(scenes)
    parallel = build_loader(scenes, **{"train_dataloader.num_workers": 2})
    assert collect_flips(parallel, 0) == collect_flips(serial, 0)
    assert collect_flips(parallel, 1) == collect_flips(serial, 1)
    # Compared by position, because unseeded workers would flip the same positions in each epoch.
    assert list(collect_flips(parallel, 1).values()) != list(collect_flips(parallel, 0).values())
