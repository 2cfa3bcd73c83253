"""A standard MMEngine setting is honored or rejected."""

from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import BASE_CONFIG, SMALL_DINOV2, build_quick_options, build_rcnn_options
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from model_helpers import build_model, find_changed_keys, read_state_dict

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.config.standard_settings import require_supported_settings
from mmsmile.datasets.samplers.batch_sampler import EpochBatchSampler, StreamBatchSampler
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.optimizers.amp_wrapper import configure_mixed_precision
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train
from mmsmile.utils.errors import UserError

EMA = {"custom_hooks": [dict(type="EMAHook", momentum=0.25)]}
WEIGHT_KEY = "rpn_head.rpn_conv.weight"


class RecorderHook(Hook):
    priority = "LOWEST"

    def __init__(self):
        self.learning_rates = []
        self.weights = []
        self.validated_weights = None

    def before_train_iter(self, runner, **_):
        self.learning_rates.append(runner.optim_wrapper.get_lr()["lr"][0])

    def after_train_iter(self, runner, **_):
        self.weights.append(runner.model.state_dict()[WEIGHT_KEY].clone())

    def before_val_iter(self, runner, **_):
        self.validated_weights = {k: v.clone() for k, v in runner.model.state_dict().items()}


def test_ema_weights_are_validated_saved_and_resumed(train_tiny_model, scenes, tmp_path):
    options = EMA | {"train_cfg.val_interval": 3}
    recorder = RecorderHook()
    final_path = train_tiny_model("uninterrupted", 3, options, hooks=[recorder])
    first, second, third = recorder.weights
    expected = 0.75 * (0.75 * first + 0.25 * second) + 0.25 * third
    saved = torch.load(final_path, weights_only=True)["state_dict"]
    assert torch.allclose(saved[WEIGHT_KEY], expected) and not torch.allclose(third, expected)
    assert not find_changed_keys(saved, recorder.validated_weights)

    train_tiny_model("resumed", 2, EMA)
    with pytest.raises(UserError, match="without the EMAHook"):
        train_tiny_model("resumed", 3, resume=True)
    resumed_path = train_tiny_model("resumed", 3, EMA, resume=True)
    assert not find_changed_keys(saved, read_state_dict(resumed_path))
    scores = evaluate_checkpoint(
        BASE_CONFIG, final_path, build_quick_options(scenes, tmp_path) | EMA
    )
    assert (
        scores.compute_summary()["AP50"] == read_checkpoint(final_path)["meta"]["curve"][-1]["AP50"]
    )


def test_ema_does_not_average_replay_memory(scenes, tmp_path):
    task = {k: v for k, v in build_rcnn_options(scenes, tmp_path).items() if k.startswith("task.")}
    ema = {"custom_hooks": [dict(type="EMAHook", update_buffers=True)]}
    options = SMALL_DINOV2 | task | ema | {"task.backbone": "dinov2_s"}
    final_path = train(load_config("imted/dinov2_s_voc_base.py", options))
    unaveraged = torch.load(final_path.with_name("iter_3.pth"))["ema_state_dict"]
    for key in ("roi_head.memory.rows", "roi_head.memory.writes"):
        assert torch.equal(read_state_dict(final_path)[key], unaveraged[f"module.{key}"])
        assert unaveraged[f"module.{key}"].any()


def test_hook_state_must_be_plain_data(train_tiny_model):
    class StatefulHook(Hook):
        def __init__(self, state):
            self.state = state

        def before_save_checkpoint(self, runner, checkpoint):
            checkpoint["counter"] = self.state

        def after_load_checkpoint(self, runner, checkpoint):
            self.state = checkpoint["counter"]

    train_tiny_model(hooks=[StatefulHook({"count": np.int64(7)})])
    hook = StatefulHook(None)
    train_tiny_model(hooks=[hook], resume=True)
    assert hook.state == {"count": 7}
    with pytest.raises(UserError, match=r"checkpoint\.counter, of type \w*Path"):
        train_tiny_model("unsafe", hooks=[StatefulHook(Path())])


@pytest.mark.parametrize(
    ("convert", "factors"), [(True, [0.1, 0.55, 1, 1, 1, 1]), (False, [0.1, 0.1, 0.1, 1, 1, 1])]
)
def test_one_epoch_warmup_learning_rates(train_tiny_model, convert, factors):
    warmup = dict(type="LinearLR", start_factor=0.1, end=1, convert_to_iter_based=convert)
    options = {"param_scheduler": [warmup], "train_dataloader.num_batch_per_epoch": 3}
    recorder = RecorderHook()
    train_tiny_model("run", 2, options, hooks=[recorder])
    assert recorder.learning_rates == pytest.approx([1.5e-3 * factor for factor in factors])


@pytest.mark.parametrize(
    ("constructor", "constructor_cfg", "factor", "bias_decay"),
    [
        ("LayerDecayConstructor", dict(module="backbone", decay=0.5), 0.5, 0),
        ("RateFactorsConstructor", dict(backbone=3), 3, 0.1),
    ],
)
def test_standard_paramwise_keys_combine_with_custom_constructors(
    constructor, constructor_cfg, factor, bias_decay
):
    custom_keys = {"blocks.1.attn": dict(lr_mult=0.1), "fc_cls": dict(decay_mult=2)}
    wrapper_cfg = dict(
        constructor=constructor,
        optimizer=dict(type="AdamW", lr=1.0, weight_decay=0.1),
        paramwise_cfg=dict(custom_keys=custom_keys, norm_decay_mult=0.5, **constructor_cfg),
    )
    model = build_model(BASE_CONFIG)
    groups = build_optim_wrapper(model, wrapper_cfg).optimizer.param_groups
    settings = {
        parameter: (group["lr"], group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }
    for name, expected in {
        "backbone.blocks.1.attn.qkv.weight": (0.1 * factor, 0.1),
        "backbone.blocks.1.attn.qkv.bias": (0.1 * factor, bias_decay),
        "backbone.blocks.1.norm1.weight": (factor, 0.05),
        "roi_head.bbox_head.fc_cls.weight": (1, 0.2),
        WEIGHT_KEY: (1, 0.1),
    }.items():
        assert settings[model.get_parameter(name)] == pytest.approx(expected), name
    for extra in (
        dict(norm_decay=0),
        dict(custom_keys={"backbon.": dict(lr_mult=0)}),
        dict(custom_keys={"backbone": dict(lr_mul=0)}),
    ):
        with pytest.raises(UserError, match="paramwise_cfg"):
            build_optim_wrapper(model, wrapper_cfg | {"paramwise_cfg": constructor_cfg | extra})


def test_unshuffled_batches_are_in_dataset_order():
    dataset = SimpleNamespace(is_wide=np.arange(6) // 2 == 1, box_counts=np.ones((6, 1)))
    sampler = SimpleNamespace(dataset=dataset, shuffle=False, seed=0, epoch=1, rank=0, world_size=1)
    for batches in (EpochBatchSampler(sampler, 2, 4), islice(StreamBatchSampler(sampler, 2), 4)):
        indices = [[index for index, _ in batch] for batch in batches]
        assert indices == [[0, 1], [2, 3], [4, 5], [0, 1]]


def test_epoch_can_be_longer_than_dataset(train_tiny_model):
    # Three classes of one shot are in at most three images.
    classes = {"task.base_classes": [], "task.stage": "joint", "task.shots": 1}
    options = classes | {"train_dataloader.num_batch_per_epoch": 5}
    assert read_checkpoint(train_tiny_model(options=options))["meta"]["iter"] == 5
    with pytest.raises(UserError, match="num_batch_per_epoch=5 needs 10 samples"):
        train_tiny_model(
            "default_sampler", options=options | {"train_dataloader.batch_sampler": None}
        )


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (BASE_CONFIG, "train_dataloader.sampler.type", "ClassAwareSampler"),
        (BASE_CONFIG, "train_dataloader.sampler.round_up", False),
        (BASE_CONFIG, "train_dataloader.total_batch_size", 4),
        (BASE_CONFIG, "train_dataloader.batch_sampler.type", "StreamBatchSampler"),
        (BASE_CONFIG, "test_dataloader.drop_last", True),
        (BASE_CONFIG, "test_dataloader.num_batch_per_epoch", 2),
        (BASE_CONFIG, "train_cfg.val_begin", 2),
        (BASE_CONFIG, "default_hooks.checkpoint.by_epoch", False),
        (BASE_CONFIG, "resume", "epoch_3.pth"),
        (BASE_CONFIG, "optimizer", dict(type="SGD", lr=0.1)),
        (BASE_CONFIG, "data_preprocessor", dict(pad_size_divisor=7, type="Other")),
        ("tfa/r101_voc_base.py", "train_dataloader.num_batch_per_epoch", 2),
        ("tfa/r101_voc_base.py", "param_scheduler", [dict(type="StepLR", step_size=2)]),
    ],
)
def test_setting_without_effect_is_rejected(config, key, value):
    cfg = load_config(config)
    require_supported_settings(resolve_config(cfg))
    cfg.merge_from_dict({key: value})
    with pytest.raises(UserError, match="is not supported"):
        require_supported_settings(resolve_config(cfg))


@pytest.mark.parametrize("key", ["out_dir", "filename_tmpl", "published_keys", "keep"])
def test_unsupported_checkpoint_keys_are_rejected(train_tiny_model, key):
    with pytest.raises(UserError, match=f"key of CheckpointHook: '{key}'"):
        train_tiny_model(options={f"default_hooks.checkpoint.{key}": "text"})


def test_amp_does_not_replace_a_custom_wrapper():
    with pytest.raises(UserError, match=r"would replace optim_wrapper\.type=MyWrapper"):
        configure_mixed_precision({"type": "MyWrapper"}, True, "cpu")
