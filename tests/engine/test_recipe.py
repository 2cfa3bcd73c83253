"""Every method on the dinov2_s recipe, and the views that it trains on."""

import numpy as np
import pytest
import torch
from helpers import SMALL_DINOV2, SMALL_RCNN, build_rcnn_options
from mmengine.hooks import Hook
from model_helpers import find_changed_keys, read_state_dict
from PIL import Image

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.transforms.views import VIEW_SCALES, PlainView, RandomView
from mmsmile.engine.proposal_stats import measure_proposal_stds
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train, train_all_stages
from mmsmile.utils.errors import UserError

METHODS = ["tfa", "imted", "fsce", "agcm", "pdc", "digeo"]
METHODS += [f"{method}_smile" for method in METHODS[2:]]


class BoxCounterHook(Hook):
    def __init__(self):
        self.box_count = 0

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.worker_count = runner.train_dataloader.num_workers
        self.box_count += sum(len(sample.gt_instances) for sample in data_batch["data_samples"])


@pytest.fixture(scope="module")
def options(scenes, tmp_path_factory):
    task = build_rcnn_options(scenes, tmp_path_factory.mktemp("recipe"))
    task = {key: value for key, value in task.items() if key not in SMALL_RCNN}
    return task | SMALL_DINOV2 | {"task.backbone": "dinov2_s"}


@pytest.mark.parametrize("method", METHODS)
def test_method_trains_only_heads_and_preserves_base_memory(method, options):
    config = f"{method}/dinov2_s_voc_10shot.py"
    path = train_all_stages(load_config(config, options), SMALL_DINOV2)
    before = read_state_dict(resolve_config(load_config(config, options)).load_from)
    after = read_state_dict(path)
    changed = {key.split(".")[0] for key in find_changed_keys(before, after)}
    assert changed == ({"roi_head"} if method == "tfa" else {"roi_head", "rpn_head"})
    if not method.startswith("digeo"):
        assert torch.equal(after["roi_head.memory.rows"][:2], before["roi_head.memory.rows"])
    assert after["roi_head.memory.writes"].all()
    assert evaluate_checkpoint(config, path, options).compute_summary()["nAP50"] is not None


def test_run_resumed_without_cache_equals_uninterrupted_cached_run(options, tmp_path):
    config = "fsce_smile/dinov2_s_voc_10shot.py"
    train_all_stages(load_config(config, options), SMALL_DINOV2)
    options = options | {"default_hooks.checkpoint.interval": 2, "work_dir": str(tmp_path)}
    uninterrupted = read_state_dict(train(load_config(config, options)))
    (tmp_path / "last_checkpoint").write_text("iter_2.pth")
    uncached = {"feature_cache.memory_gb": 0, "feature_cache.disk_gb": 0}
    resumed = read_state_dict(train(load_config(config, options | uncached), resume=True))
    assert not find_changed_keys(uninterrupted, resumed)


def test_pseudo_labels_reach_loader_workers(options, tmp_path):
    config = "tfa/dinov2_s_voc_10shot.py"
    train_all_stages(load_config(config, options), SMALL_DINOV2)
    box_counts = {}
    for name, worker_count, threshold in (("none", 0, 2.0), ("main", 0, 0.0), ("worker", 1, 0.0)):
        overrides = {
            "work_dir": str(tmp_path / name),
            "train_dataloader.num_workers": worker_count,
            "custom_hooks": [dict(type="BaseModelLabelsHook", threshold=threshold)],
        }
        counter = BoxCounterHook()
        train(load_config(config, options | overrides), hooks=[counter])
        assert counter.worker_count == worker_count
        box_counts[name] = counter.box_count
    assert box_counts["worker"] == box_counts["main"] > box_counts["none"]
    overrides |= {"work_dir": str(tmp_path / "stock"), "train_cfg.type": "IterBasedTrainLoop"}
    with pytest.raises(UserError, match="StreamTrainLoop"):
        train(load_config(config, options | overrides))


def test_proposal_stats_rejects_anchor_free_detector(options):
    config = "pdc/dinov2_s_voc_base.py"
    path = train_all_stages(load_config(config, options))
    with pytest.raises(UserError, match="not for dinov2_s"):
        measure_proposal_stds(config, path, options, 0.5, 1)


def test_box_matches_object_in_every_view(tmp_path):
    pixels = np.zeros((90, 150, 3), np.uint8)
    pixels[20:50, 10:70] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    data_info = {"img_path": str(tmp_path / "a.png"), "width": 150, "height": 90}
    data_info["instances"] = [{"bbox": [10, 20, 70, 50], "bbox_label": 4}]
    transform = RandomView((200, 200), len(VIEW_SCALES))
    images_by_shape = {}
    np.random.seed(0)
    for _ in range(120):
        view = transform(data_info)
        ys, xs = (view["img"][..., 0] > 127).nonzero()
        object_bbox = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        assert view["gt_bboxes"][0] == pytest.approx(object_bbox, abs=1)
        images_by_shape[view["img_shape"]] = view["img"]
    assert len(images_by_shape) == len(VIEW_SCALES)
    flipped_count = sum(image[:, -image.shape[1] // 4].any() for image in images_by_shape.values())
    assert flipped_count == len(VIEW_SCALES) // 2
    assert np.array_equal(images_by_shape[120, 200], PlainView((200, 200))({"img": pixels})["img"])
