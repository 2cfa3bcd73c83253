import hashlib
import json

import pytest
import torch
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, format_cfg_options, save_json

from mmsmile.cli import main
from mmsmile.engine.proposal_stats import compute_matched_offsets
from mmsmile.engine.testing import build_test_config, evaluate_checkpoint
from mmsmile.utils.errors import UserError


@pytest.fixture
def options(scenes):
    return {"task.data_root": str(scenes), "test_dataloader.num_workers": 0}


def test_results_record_provenance(scenes, tuned_model, options, tmp_path, capsys):
    """The checkpoint's shots and seed override the config's, which are 10 and 0."""
    arguments = ["test", FEW_SHOT_CONFIG, str(tuned_model), "--show-dir", str(tmp_path)]
    assert main([*arguments, *format_cfg_options(options)]) == 0
    result_directory = tuned_model.with_name("test_final")
    results = json.loads((result_directory / "results.json").read_text())
    assert (results["shots"], results["seed"], results["training_seed"]) == (2, 3, 0)
    assert results["checkpoint"] == str(tuned_model)
    assert results["checkpoint_sha256"] == hashlib.sha256(tuned_model.read_bytes()).hexdigest()
    assert results["base_model"]["training_data"] == str(scenes / "train.json")
    assert results["novel_classes"] == ["red cone", "green ball", "blue box"]
    assert results["bAP50"] > 0 and len(results["per_class"]) == 9
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["base", *(f"{results[key]:.2f}" for key in ("bAP", "bAP50", "bAP75"))] in rows
    assert len(list(tmp_path.glob("*.jpg"))) == 7

    saved = [str(scenes / "test.json"), str(result_directory / "detections.json")]
    novel = ",".join(results["novel_classes"])
    assert main(["evaluate", *saved, "--metric", "voc07", "--novel", novel, "--json"]) == 0
    reevaluated = json.loads(capsys.readouterr().out)
    for key in ("per_class", "novel_classes", "per_class_details", "per_group_details"):
        assert reevaluated.pop(key) == results[key]
    assert reevaluated == pytest.approx({key: results[key] for key in reevaluated})


def test_metrics_are_independent_of_category_order_and_ids(scenes, base_model, options, tmp_path):
    content = json.loads((scenes / "test.json").read_text())
    content["categories"].reverse()
    for category in content["categories"]:
        category["id"] = 9 - category["id"]
    for entry in content["annotations"]:
        entry["category_id"] = 9 - entry["category_id"]
    other = {"task.test_data": str(save_json(tmp_path / "other.json", content))}
    scores = evaluate_checkpoint(BASE_CONFIG, base_model, options, tmp_path)
    assert scores.compute_summary()["AP50"] > 0
    actual = evaluate_checkpoint(BASE_CONFIG, base_model, options | other, tmp_path / "other")
    assert actual == scores


def test_option_that_contradicts_checkpoint_is_rejected(tuned_model, options):
    with pytest.raises(UserError, match=r"task\.seed is 1, but .* has 3"):
        evaluate_checkpoint(FEW_SHOT_CONFIG, tuned_model, options | {"task.seed": 1})


def test_offsets_exclude_proposals_below_min_iou():
    gt_bboxes = torch.tensor([[0.0, 0, 10, 10], [50, 50, 90, 70]])
    proposals = torch.tensor([[60.0, 50, 100, 70], [0, 0, 10, 4], [0, 0, 10, 15]])
    assert compute_matched_offsets(proposals, gt_bboxes, 0.5).tolist() == [
        [0.25, 0, 0, 0],
        [0, 0.25, 0, 0.5],
    ]


def test_proposal_stds_decrease_with_min_iou(base_model, options, capsys):
    stds_by_iou = []
    for iou in ("0.5", "0.7"):
        arguments = ["proposal-stats", BASE_CONFIG, str(base_model), "--min-iou", iou]
        assert main([*arguments, *format_cfg_options(options)]) == 0
        printed = capsys.readouterr().out.split("extra_proposals.stds=")[1]
        stds_by_iou.append([float(value) for value in printed.split(",")])
    assert len(stds_by_iou[0]) == 4
    assert all(
        0 < strict_std < loose_std < 0.5 for loose_std, strict_std in zip(*stds_by_iou, strict=True)
    )


def test_benchmark_split_and_shot_file_come_from_checkpoint():
    task = {"benchmark": "voc", "split": 3, "stage": "finetune", "shot_data": "whole_images.json"}
    cfg = build_test_config("pdc/vit_b_voc_10shot.py", {"meta": {"task": task}}, "a.pth", {})
    assert (cfg.test_evaluator.task.novel_classes[0], cfg.task.shots) == ("boat", None)
    with pytest.raises(UserError, match="trained on voc"):
        build_test_config("pdc/vit_b_coco_10shot.py", {"meta": {"task": task}}, "a.pth", {})
