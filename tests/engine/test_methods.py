"""Every Faster R-CNN method, through all its stages."""

import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import METHODS, ROOT, SMALL_RCNN, build_rcnn_options, format_cfg_options
from model_helpers import find_changed_keys, read_state_dict

from mmsmile.cli import main
from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.tasks.detection import Task
from mmsmile.engine.checkpoint import require_compatible_task
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.engine.testing import evaluate_checkpoint
from mmsmile.engine.training import train, train_all_stages
from mmsmile.utils.errors import UserError

HEAD = "roi_head.bbox_head."
LAST_LAYERS = {f"{HEAD}fc_reg", f"{HEAD}fc_cls"}
BOX_HEAD = {f"{HEAD}shared_fcs.0", f"{HEAD}shared_fcs.1"} | LAST_LAYERS
FPN = {f"neck.{kind}_convs.{n}.conv" for kind in ("lateral", "fpn") for n in range(4)}
RPN = {f"rpn_head.rpn_{name}" for name in ("conv", "cls", "reg")}
PROJECTION = {"roi_head.comb_head.head.0", "roi_head.comb_head.head.2"}
# A ResNet-18's convolutions after its first stage, and none of its BatchNorms.
RESNET = {
    f"backbone.layer{n}.{conv}"
    for n in (2, 3, 4)
    for conv in ("0.conv1", "0.conv2", "0.downsample.0", "1.conv1", "1.conv2")
}
MAPPING = {f"{HEAD}fc_cls.mapping"}
TRAINED_MODULES = {
    "tfa/r101_voc_base": RESNET | FPN | RPN | BOX_HEAD,
    "tfa/r101_voc_10shot": LAST_LAYERS,
    "tfa_fc/r101_voc_10shot": LAST_LAYERS,
    "tfa/r101_coco_novel": LAST_LAYERS,
    "fsce/r101_voc_10shot": FPN | RPN | BOX_HEAD | PROJECTION,
    "fsce/r101_coco_10shot": FPN | RPN | BOX_HEAD,
    "fsce_smile/r101_voc_10shot": FPN | RPN | BOX_HEAD | PROJECTION,
    "agcm/r101_voc_10shot": RPN | BOX_HEAD | PROJECTION,
    "agcm/r101_coco_10shot": FPN | RPN | BOX_HEAD,
    "agcm_smile/r101_voc_10shot": RPN | BOX_HEAD | PROJECTION,
    "digeo/r101_voc_base": RESNET | FPN | RPN | BOX_HEAD - {f"{HEAD}fc_cls"} | MAPPING,
    "digeo/r101_voc_10shot": RPN | BOX_HEAD | MAPPING,
    "digeo_smile/r101_voc_10shot": RPN | BOX_HEAD | MAPPING | PROJECTION,
    "_base_/released/digeo_voc": BOX_HEAD | MAPPING,
}


@pytest.fixture(scope="module")
def options(scenes, tmp_path_factory):
    return build_rcnn_options(scenes, tmp_path_factory.mktemp("methods")) | {
        "optim_wrapper.optimizer.lr": 0.01
    }


@pytest.fixture
def initial_weights(monkeypatch):
    """Record the initial state dict of each stage, in training order."""
    state_dicts = []
    load_or_resume = FewShotRunner.load_or_resume

    def load_and_record(runner):
        load_or_resume(runner)
        state_dict = runner.detector.state_dict()
        state_dicts.append({key: value.cpu().clone() for key, value in state_dict.items()})

    monkeypatch.setattr(FewShotRunner, "load_or_resume", load_and_record)
    return state_dicts


def train_stages(config, options, **kwargs):
    return train_all_stages(load_config(f"{config}.py", options), SMALL_RCNN, **kwargs)


@pytest.mark.parametrize("config", TRAINED_MODULES)
def test_stage_updates_exactly_the_expected_modules(config, options, initial_weights, tmp_path):
    # MMDetection initializes each residual branch to 0 and the norms are frozen, so load weights.
    pretraining = {}
    if config.endswith("base"):
        cfg = resolve_config(load_config(f"{config}.py", options))
        backbone = FewShotRunner.from_cfg(cfg).model.backbone
        torch.save(backbone.state_dict(), tmp_path / "resnet.pth")
        pretraining = {"model.pretrained": str(tmp_path / "resnet.pth")}
    final_path = train_stages(config, options | pretraining | {"work_dir": str(tmp_path / "run")})
    changed = find_changed_keys(initial_weights[-1], read_state_dict(final_path))
    assert {key.rpartition(".")[0] for key in changed} == TRAINED_MODULES[config]
    assert not any(key.endswith("margin") for key in changed)
    assert (f"{HEAD}fc_cls.scale_factor" in changed) == ("agcm" in config)


def test_digeo_classifier_options_and_frozen_teacher(options, initial_weights, tmp_path):
    overrides = {
        "model.roi_head.classifier": {"learn_frame": False, "learn_margin": True},
        "work_dir": str(tmp_path),
    }
    final_weights = read_state_dict(train_stages("digeo/r101_voc_10shot", options | overrides))
    changed = find_changed_keys(initial_weights[-1], final_weights)
    assert f"{HEAD}fc_cls.margin" in changed and f"{HEAD}fc_cls.frame" not in changed
    cfg = resolve_config(load_config("digeo/r101_voc_10shot.py", options))
    for key, expected in read_state_dict(cfg.load_from).items():
        if key.startswith(HEAD):
            assert torch.equal(final_weights[key.replace(HEAD, "roi_head.teacher.head.")], expected)


def test_tfa_on_coco_combines_base_and_novel_rows(options, initial_weights):
    options = options | {"task.shots": 10, "task.seed": 1}
    final_path = train_stages("tfa/r101_coco_10shot", options)
    cfg = resolve_config(load_config("tfa/r101_coco_10shot.py", options))
    base = read_state_dict(cfg.load_from)
    novel = read_state_dict(cfg.novel_from)
    key = f"{HEAD}fc_cls.weight"
    assert torch.equal(
        initial_weights[-1][key], torch.cat([base[key][:2], novel[key][:1], base[key][2:]])
    )
    assert not torch.equal(initial_weights[-2][key][-1], base[key][-1])
    key = f"{HEAD}fc_reg.weight"
    assert torch.equal(initial_weights[-1][key], torch.cat([base[key], novel[key]]))

    # A test must load only the checkpoint, even with the training options.
    training_options = options | {"novel_from": cfg.novel_from, "load_from": cfg.load_from}
    evaluate_checkpoint("tfa/r101_coco_10shot.py", final_path, training_options)
    assert find_changed_keys(read_state_dict(final_path), initial_weights[-1]) == set()

    other_options = options | {"task.name": "other", "randomness.seed": 1}
    other_base = {"load_from": str(train_stages("tfa/r101_coco_base", other_options))}
    stale_rows = {"novel_from": cfg.novel_from}
    with pytest.raises(UserError, match="trained on another base model"):
        train_stages("tfa/r101_coco_10shot", options | other_base | stale_rows, overwrite=True)
    # Unless its weights are named, the novel stage is trained again on the other base model.
    stage_count = len(initial_weights)
    train_stages("tfa/r101_coco_10shot", options | other_base)
    assert len(initial_weights) == stage_count + 2


def test_novel_rows_are_initialized_with_small_weights_and_zero_bias(
    options, initial_weights, tmp_path
):
    train_stages("tfa_fc/r101_voc_10shot", options | {"work_dir": str(tmp_path)})
    for layer, rows in (("fc_cls", slice(2, 3)), ("fc_reg", slice(8, 12))):
        assert initial_weights[-1][f"{HEAD}{layer}.weight"][rows].std() == pytest.approx(
            0.01, rel=0.3
        )
        assert not initial_weights[-1][f"{HEAD}{layer}.bias"][rows].any()


def test_all_stages_trains_only_missing_stages(scenes, tmp_path, initial_weights, capsys):
    options = build_rcnn_options(scenes, tmp_path)

    def count_trained_stages(method, *flags):
        previous_count = len(initial_weights)
        arguments = ["train", f"{method}/r101_voc_10shot.py", "--all-stages", *flags]
        earlier = ["--earlier-options", *format_cfg_options(SMALL_RCNN)[1:]]
        assert main([*arguments, *earlier, *format_cfg_options(options)]) == 0
        return len(initial_weights) - previous_count

    assert [count_trained_stages(method) for method in ("fsce", "agcm_smile", "fsce")] == [2, 1, 0]
    assert "Skipping a finished stage" in capsys.readouterr().err
    assert count_trained_stages("fsce", "--overwrite") == 1


def test_step_based_resume_is_exact_and_loads_no_skipped_batch(options, tmp_path, monkeypatch):
    from mmsmile.datasets.transforms import loading

    config = "digeo_smile/r101_voc_10shot"
    options = options | {"schedule.steps": 6, "schedule.drops": [4]}
    uninterrupted = train_stages(config, options | {"work_dir": str(tmp_path / "a")})
    train_stages(config, options | {"work_dir": str(tmp_path / "b"), "schedule.steps": 3})
    read_image = Mock(wraps=loading.read_image)
    monkeypatch.setattr(loading, "read_image", read_image)
    resumed = train_stages(config, options | {"work_dir": str(tmp_path / "b")}, resume=True)
    assert find_changed_keys(read_state_dict(uninterrupted), read_state_dict(resumed)) == set()
    assert read_image.call_count == 3 * 4


def test_learning_rate_scales_with_total_batch_size(options, tmp_path):
    train_stages("fsce/r101_voc_10shot", options | {"work_dir": str(tmp_path)})
    assert "Scaling the original LR by 0.25" in next(tmp_path.glob("*/*.log")).read_text()
    optimizer = torch.load(tmp_path / "iter_3.pth")["optimizer"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.01 * 4 / 16)


@pytest.mark.parametrize(
    ("trained_overrides", "message"),
    [
        ({"backbone": "resnet50_caffe"}, "has the backbone resnet50_caffe"),
        ({"stage": "joint", "seed": 1}, "from other boxes than this run's shots"),
        ({"stage": "joint", "shot_data": "a.json"}, "from other boxes than this run's shots"),
        ({"split": 2}, "without the base classes aeroplane"),
    ],
)
def test_incompatible_initial_weights_are_rejected(trained_overrides, message):
    task_cfg = {"benchmark": "voc", "split": 1, "shots": 5, "backbone": "resnet50"}
    task = Task.from_dict(task_cfg | {"stage": "finetune"})
    require_compatible_task(task, Task.from_dict(task_cfg | {"stage": "joint"}), "a.pth", True)
    with pytest.raises(UserError, match=message):
        require_compatible_task(task, Task.from_dict(task_cfg | trained_overrides), "a.pth", True)


@pytest.mark.parametrize("method", ["tfa", "fsce", "agcm_smile", "digeo_smile"])
def test_mixed_precision_on_each_device(method, options, tmp_path, device):
    config = f"{method}/r101_voc_10shot"
    final_path = train_stages(config, options | {"amp": True, "work_dir": str(tmp_path)})
    assert all(value.isfinite().all() for value in read_state_dict(final_path).values())
    assert len(evaluate_checkpoint(f"{config}.py", final_path, options).per_class) == 3


def test_every_method_runs_in_two_processes(scenes, tmp_path):
    """Use one launch for all methods, since importing PyTorch takes longer than the runs."""
    options = build_rcnn_options(scenes, tmp_path)
    script = tmp_path / "all_methods.py"
    script.write_text(
        "import torch\n"
        "from mmsmile.config.loading import load_config\n"
        "from mmsmile.engine.training import train_all_stages\n"
        "torch.distributed.init_process_group('gloo')\n"
        f"for method in {METHODS}:\n"
        f"    cfg = load_config(method + '/r101_voc_10shot.py', {options})\n"
        f"    train_all_stages(cfg, {SMALL_RCNN})\n"
    )
    command = ["env", f"PYTHON={sys.executable}", ROOT / "tools/torchrun.sh", "2", script]
    subprocess.run(command, check=True, timeout=300)
    for method in METHODS:
        (final_path,) = tmp_path.glob(f"{method}/r101_voc_10shot/*/final.pth")
        log = next(final_path.parent.glob("*/*.log")).read_text()
        assert "GPU number: 2" in log and "the current batch size is 4" in log


def test_documented_custom_loss_example_trains(options, tmp_path, monkeypatch):
    page = (ROOT / "docs/advanced_guides/extending.md").read_text()
    files = re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, flags=re.DOTALL)
    for name, text in files:
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    train_stages("tfa/r101_voc_base", options)
    configs = [name for name, text in files if "_base_" in text]
    assert len(configs) == 2
    for config, term in zip(configs, ("loss_comb", "loss_intra"), strict=True):
        cfg = load_config(config, options | {"default_hooks.logger.interval": 1})
        log = next(Path(train(cfg)).parent.glob("*/*.log")).read_text()
        assert float(re.findall(rf"{term}: (\S+)", log)[-1]) != 0
