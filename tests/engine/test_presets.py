import json

import pytest
import torch
from helpers import FEW_SHOT_CONFIG, format_cfg_options
from model_helpers import build_model, make_batch

from mmsmile.cli import main
from mmsmile.engine import presets
from mmsmile.utils.errors import UserError


@pytest.mark.parametrize("bfloat16", [False, True])
def test_fast_preset_limits_proposals_and_uses_half_precision(bfloat16, device, monkeypatch):
    monkeypatch.setattr(presets, "has_bfloat16", lambda _: bfloat16)
    options = {f"model.test_cfg.rpn.{key}": 1000 for key in ("nms_pre", "max_per_img")}
    model = presets.apply_preset(build_model(options=options).to(device).eval(), "fast")
    logits = []
    model.roi_head.bbox_head.fc_cls.register_forward_hook(lambda *args: logits.append(args[2]))
    with torch.no_grad():
        detections = model.test_step(make_batch([]))[0].pred_instances
    expected_dtype = (
        torch.bfloat16 if bfloat16 else {"cpu": torch.float32, "cuda": torch.float16}[device]
    )
    assert (len(logits[0]), logits[0].dtype, detections.bboxes.dtype) == (
        300,
        expected_dtype,
        torch.float32,
    )
    with pytest.raises(UserError, match="mean 'fast'"):
        presets.apply_preset(model, "faster")


def test_preset_is_recorded_in_separate_result_directory(scenes, tuned_model):
    options = format_cfg_options({"task.data_root": scenes, "test_dataloader.num_workers": 0})
    assert main(["test", FEW_SHOT_CONFIG, str(tuned_model), "--preset", "fast", *options]) == 0
    results = json.loads((tuned_model.with_name("test_final_fast") / "results.json").read_text())
    assert results["preset"] == "fast" and results["AP50"] > 0
