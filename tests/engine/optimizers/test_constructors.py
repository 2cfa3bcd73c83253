import pytest
import torch
from helpers import BASE_CONFIG, build_quick_options
from mmengine.optim import build_optim_wrapper
from model_helpers import build_model

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.engine.optimizers.amp_wrapper import configure_mixed_precision
from mmsmile.engine.runner.runner import FewShotRunner

# The real depths, at a width that is quick to build.
NARROW_OPTIONS = {
    **dict.fromkeys(("model.backbone.width", "model.neck.in_channels"), 48),
    **dict.fromkeys(("model.roi_head.bbox_head.in_channels", "model.roi_head.bbox_head.width"), 48),
}
HEAD = "roi_head.bbox_head"


def get_optimizer_settings(config):
    """Map each trainable parameter's name to its learning rate factor and weight decay."""
    model = build_model(config, NARROW_OPTIONS)
    cfg = load_config(config)
    for name in cfg.get("frozen", []):
        model.get_submodule(name).requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    assert len(groups) <= 28
    return {
        names[parameter]: (group["lr"] / 1e-4, group["weight_decay"])
        for group in groups
        for parameter in group["params"]
    }


def test_base_stage_learning_rates_and_weight_decay():
    actual = get_optimizer_settings("imted/vit_b_voc_base.py")
    for name, expected in {
        "backbone.patch_embed.proj.weight": (0.75**13, 0.05),
        "backbone.pos_embed": (0.75**13, 0),
        "backbone.cls_token": (0.75**13, 0),
        "backbone.blocks.0.attn.qkv.weight": (0.75**12, 0.05),
        "backbone.blocks.11.norm1.weight": (0.75, 0),
        "backbone.fpn1.0.weight": (1, 0.05),
        f"{HEAD}.decoder_blocks.0.mlp.fc1.bias": (1, 0),
    }.items():
        assert actual[name] == pytest.approx(expected), name
    assert f"{HEAD}.decoder_pos_embed" not in actual


def test_fine_tuning_learning_rates_and_weight_decay():
    actual = get_optimizer_settings("pdc_smile/vit_b_voc_10shot.py")
    for name, expected in {
        f"{HEAD}.norm.weight": (0.8**9, 0),
        f"{HEAD}.decoder_embed.weight": (0.8**9, 0.05),
        f"{HEAD}.decoder_blocks.0.attn.qkv.weight": (0.8**8, 0.05),
        f"{HEAD}.decoder_blocks.7.attn.qkv.weight": (0.8, 0.05),
        f"{HEAD}.fc_cls.weight": (1, 0.05),
        "roi_head.comb_head.head.0.weight": (1, 0.05),
        "rpn_head.rpn_conv.weight": (1, 0.05),
    }.items():
        assert actual[name] == pytest.approx(expected), name
    assert not any(name.startswith("backbone") for name in actual)


def test_auto_scale_lr_counts_accumulated_batches(scenes, tmp_path):
    options = {
        "auto_scale_lr": {"enable": True, "base_batch_size": 16},
        "optim_wrapper.accumulative_counts": 4,
        "optim_wrapper.optimizer.lr": 0.01,
    }
    runner = FewShotRunner.from_cfg(
        resolve_config(load_config(BASE_CONFIG, build_quick_options(scenes, tmp_path) | options))
    )
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.scale_lr(wrapper, runner.auto_scale_lr)
    assert wrapper.get_lr()["lr"][0] == pytest.approx(0.01 * (8 * 4) / 16)


@pytest.mark.parametrize("amp", [True, "cuda", False])
def test_amp_selects_half_precision_dtype_by_device(amp, device):
    model = build_model(BASE_CONFIG).to(device)
    wrapper = build_optim_wrapper(
        model, configure_mixed_precision(load_config(BASE_CONFIG).optim_wrapper, amp, device)
    )
    with wrapper.optim_context(model):
        dtype = model.backbone.patch_embed(torch.zeros(1, 3, 16, 16, device=device)).dtype
    lacks_bfloat16 = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    half_dtype = torch.float16 if lacks_bfloat16 else torch.bfloat16
    assert dtype == (half_dtype if amp in (True, device) else torch.float32)
