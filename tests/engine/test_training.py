import json
import multiprocessing
import shlex
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, build_quick_options, collect_boxes
from mmengine.hooks import Hook
from model_helpers import find_changed_keys, read_state_dict

from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train
from mmsmile.utils.errors import UserError


@pytest.fixture
def fine_tune(scenes, base_model, tmp_path):
    def run_training(name="run", epochs=1, options=None, **kwargs):
        paths = {"work_dir": str(tmp_path / name), "load_from": str(base_model)}
        options = build_quick_options(scenes, tmp_path, epochs) | paths | (options or {})
        return train(load_config(FEW_SHOT_CONFIG, options), **kwargs)

    return run_training


def test_fine_tuning_trains_all_but_the_backbone(base_model, tuned_model):
    before = read_state_dict(base_model)
    after = read_state_dict(tuned_model)
    changed = find_changed_keys(before, after)
    # A frozen BatchNorm gets no gradient, but still updates its running statistics.
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    changed_in_backbone = {key for key in changed if key.startswith("backbone")}
    assert changed_in_backbone == {f"backbone.fpn1.1.{name}" for name in statistics}
    # A level that has no sampled anchor in so short a run gets no gradient.
    unchanged = {key for key in after.keys() - changed if not key.startswith(("backbone", "neck"))}
    assert unchanged == {"roi_head.bbox_head.decoder_pos_embed"}
    assert "neck.fpn_convs.0.conv.weight" in changed


def test_fine_tuning_loads_base_classifier_rows_by_class_name(base_model, fine_tune):
    order = read_checkpoint(base_model)["meta"]["classes"][::-1]
    final_path = fine_tune(options={"task.base_classes": order, "optim_wrapper.optimizer.lr": 0.0})
    before = read_state_dict(base_model)["roi_head.bbox_head.fc_cls.weight"]
    after = read_state_dict(final_path)["roi_head.bbox_head.fc_cls.weight"]
    assert torch.equal(after[[5, 4, 3, 2, 1, 0, 9]], before)


def test_shots_depend_only_on_task_seed(tuned_model, fine_tune):
    def read_shots(final_path):
        return collect_boxes(read_coco(final_path.with_name("shots.json")).records)

    assert set(Counter(name for _, name, _ in read_shots(tuned_model)).values()) == {2}
    assert read_shots(fine_tune("a", options={"task.seed": 3, "randomness.seed": 9})) == read_shots(
        tuned_model
    )
    assert read_shots(fine_tune("b", options={"task.seed": 4})) != read_shots(tuned_model)


def test_missing_base_model_error_gives_working_train_command(scenes, tmp_path):
    classes = {"task.base_classes": ["red box", "blue ball"]}
    cfg = load_config(FEW_SHOT_CONFIG, build_quick_options(scenes, tmp_path / "my runs") | classes)
    with pytest.raises(UserError, match="is missing") as error:
        train(cfg)
    program, *arguments = shlex.split(str(error.value).split("\n\n")[1])
    assert program == "mmsmile"
    assert main([*arguments, "train_cfg.max_epochs=1"]) == 0
    trained_classes = read_checkpoint(train(cfg))["meta"]["classes"]
    assert trained_classes[:3] == ["red box", "blue ball", "red cone"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"task.base_classes": ["red ball", "red cone"], "task.novel_classes": []},
            "without the base classes red cone",
        ),
        (
            {"model.roi_head.bbox_head.depth": 2},
            "Missing keys: roi_head.bbox_head.decoder_blocks.1",
        ),
        ({"model.backbone.depth": 1}, "Unexpected keys: backbone.blocks.1"),
        ({"model.backbone.layers": 1}, "cannot be built.*layers"),
        ({"frozen": ["backbon"]}, "Did you mean 'backbone'"),
        ({"train_cfg.max_iters": 3}, "train_cfg or train_dataloader cannot be built.*max_iters"),
        ({"load_from": "absent.pth"}, "no file absent.pth"),
    ],
)
def test_model_or_config_mismatch_is_rejected(fine_tune, options, message):
    with pytest.raises(UserError, match=message):
        fine_tune(options=options)


def test_single_scale_model_loads_weights_with_modulator(scenes, tmp_path, fine_tune):
    modulated = {"model.roi_head.bbox_roi_extractor.modulator_channels": 16}
    base = train(load_config(BASE_CONFIG, build_quick_options(scenes, tmp_path) | modulated))
    assert any("modulator" in key for key in read_state_dict(base))
    final_path = fine_tune(options={"load_from": str(base)})
    assert not any("modulator" in key for key in read_state_dict(final_path))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_resumed_run_equals_uninterrupted_run_and_follows_edited_milestones(
    fine_tune, worker_count
):
    """`load_from` is set throughout, and must not be the checkpoint that is resumed."""
    options = {"train_dataloader.num_workers": worker_count, "param_scheduler.1.milestones": [1, 3]}
    options["train_cfg.val_interval"] = None if worker_count else 2
    uninterrupted = fine_tune("uninterrupted", 4, options)
    fine_tune("resumed", 2, options | {"param_scheduler.1.milestones": [1]})
    resumed = fine_tune("resumed", 4, options, resume=True)
    assert find_changed_keys(read_state_dict(uninterrupted), read_state_dict(resumed)) == set()
    curves = [read_checkpoint(path)["meta"]["curve"] for path in (uninterrupted, resumed)]
    assert curves[0] == curves[1] and len(curves[0]) == (0 if worker_count else 2)


def test_loader_workers_stop_when_training_ends(fine_tune):
    class WorkerRecorderHook(Hook):
        def after_train(self, runner):
            # This reference keeps the garbage collector from stopping the workers.
            self.runner = runner
            self.workers = set(multiprocessing.active_children()) - existing_processes

    existing_processes = set(multiprocessing.active_children())
    recorder = WorkerRecorderHook()
    fine_tune(options={"train_dataloader.num_workers": 1}, hooks=[recorder])
    assert [worker.is_alive() for worker in recorder.workers] == [False]


def test_existing_run_is_replaced_only_with_overwrite(fine_tune):
    first = read_state_dict(fine_tune(epochs=2))
    with pytest.raises(UserError, match="already contains a run"):
        fine_tune()
    with pytest.raises(UserError, match="the task differs in seed"):
        fine_tune(options={"task.seed": 1}, resume=True)
    final_path = fine_tune(overwrite=True)
    assert find_changed_keys(first, read_state_dict(final_path))
    assert sorted(path.name for path in final_path.parent.glob("*.pth")) == [
        "epoch_1.pth",
        "final.pth",
    ]


def test_resume_accepts_only_model_changes_that_do_not_affect_training(fine_tune):
    fine_tune()
    for key in ("roi_head.comb_head.loss.loss_weight", "test_cfg.rpn.max_per_img"):
        with pytest.raises(UserError, match=rf"model\.{key} was .* and is 7"):
            fine_tune(epochs=2, options={f"model.{key}": 7}, resume=True)
    allowed_options = {"model.backbone.checkpointing": True, "model.test_cfg.rcnn.max_per_img": 7}
    assert (
        read_checkpoint(fine_tune(epochs=2, options=allowed_options, resume=True))["meta"]["epoch"]
        == 2
    )


def test_rejected_resume_gives_command_that_finishes_run(fine_tune, tmp_path):
    omitted_options = {"model.roi_head.comb_head.loss.loss_weight": 7}
    final_path = fine_tune(
        epochs=2, options=omitted_options | {"default_hooks.checkpoint.interval": 1}
    )
    uninterrupted = read_state_dict(final_path)
    final_path.unlink()
    final_path.with_name("last_checkpoint").write_text("epoch_1.pth")
    moved = final_path.parent.rename(tmp_path / "moved run")
    with pytest.raises(UserError, match="was 7") as error:
        fine_tune(moved.name, epochs=2, resume=True)
    assert main(shlex.split(str(error.value).splitlines()[-1])[1:]) == 0
    assert not find_changed_keys(uninterrupted, read_state_dict(moved / "final.pth"))


def test_failed_startup_does_not_overwrite(fine_tune):
    final_path = fine_tune()
    with pytest.raises(UserError, match="does not match"):
        fine_tune(options={"pyramid_channels": 8}, overwrite=True)
    assert final_path.exists()


def test_saved_config_resolves_to_its_work_dir_and_accepts_task_options(tuned_model):
    saved = tuned_model.with_name("config.py")
    assert Path(resolve_config(load_config(saved)).work_dir) == tuned_model.parent
    other = train(load_config(saved, {"task.seed": 5}))
    expected_name = tuned_model.parent.name.replace("seed3", "seed5")
    assert other.parent == tuned_model.parents[1] / expected_name


def test_resume_with_different_batch_size_keeps_milestones(fine_tune):
    options = {"param_scheduler.0.end": 0, "param_scheduler.1.milestones": [2]}
    fine_tune(epochs=2, options=options)
    final_path = fine_tune(
        epochs=3, options=options | {"train_dataloader.batch_size": 2}, resume=True
    )
    saved = torch.load(final_path.with_name("epoch_3.pth"))
    assert saved["optimizer"]["param_groups"][0]["lr"] == pytest.approx(2e-3 * 0.2)


def test_capped_warmup_reaches_base_learning_rate_in_short_run(fine_tune):
    options = {"param_scheduler.0.end": {"_delete_": True, "steps": 500, "max_fraction": 0.5}}
    final_path = fine_tune(epochs=2, options=options | {"default_hooks.checkpoint.interval": 2})
    saved = torch.load(final_path.with_name("epoch_2.pth"))
    assert saved["optimizer"]["param_groups"][0]["lr"] == pytest.approx(2e-3)


def test_num_batch_per_epoch_shortens_epoch(fine_tune):
    options = {"train_dataloader.batch_size": 2, "train_dataloader.num_batch_per_epoch": 3}
    assert read_checkpoint(fine_tune(options=options))["meta"]["iter"] == 3


def test_non_finite_loss_stops_training(fine_tune, tmp_path):
    options = {"model.roi_head.comb_head.loss.loss_weight": float("nan")}
    with pytest.raises(UserError, match=r"not finite at step 1 .*loss_intra nan.*\.jpg"):
        fine_tune(options=options)
    assert not list((tmp_path / "run").glob("*.pth"))


def test_both_stages_validation_and_resuming_in_mixed_precision(scenes, tmp_path, device):
    options = build_quick_options(scenes, tmp_path) | {"amp": True, "train_cfg.val_interval": 1}
    train(load_config(BASE_CONFIG, options))
    train(load_config(FEW_SHOT_CONFIG, options))
    final_path = train(
        load_config(FEW_SHOT_CONFIG, options | {"train_cfg.max_epochs": 2}), resume=True
    )
    assert all(value.isfinite().all() for value in read_state_dict(final_path).values())
    scalars = sorted(Path(final_path.parent).glob("*/vis_data/scalars.json"))[-1]
    validated = json.loads(scalars.read_text().splitlines()[-1])
    tested = evaluate_checkpoint(FEW_SHOT_CONFIG, final_path, options).compute_summary()
    assert {key: validated[key] for key in tested} == pytest.approx(tested, abs=0.01)
