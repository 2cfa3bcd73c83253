import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import FEW_SHOT_CONFIG, ROOT, build_quick_options, format_cfg_options
from mmengine.config import Config
from model_helpers import find_changed_keys
from process_faults import find_free_port

from mmsmile.engine.runner.distributed import configure_distributed
from mmsmile.engine.testing import evaluate_checkpoint


def launch_script(script, *arguments, cwd, **variables):
    paths = filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(paths)}
    command = [ROOT / "tools" / script, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment | variables)


def wait_for_success(*processes):
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()


@pytest.fixture
def world_size(device):
    """Return 2, or 1 on a machine with a single GPU, where NCCL is still exercised."""
    return 2 if device == "cpu" else min(2, torch.cuda.device_count())


def test_training_finishes_when_a_rank_has_no_foreground(
    scenes, base_model, tmp_path, device, world_size
):
    options = build_quick_options(scenes, tmp_path, epochs=2) | {
        "load_from": base_model,
        "work_dir": tmp_path,
        "train_cfg.val_interval": 2,
        "train_dataloader.batch_size": 4,
    }
    probe = 'custom_imports = dict(imports=["rank_probe"])\ncustom_hooks = [dict(type="RankProbe")]'
    (tmp_path / "probed.py").write_text(f"_base_ = {FEW_SHOT_CONFIG!r}\n{probe}")
    wait_for_success(
        launch_script(
            "dist_train.sh", "probed.py", world_size, *format_cfg_options(options), cwd=tmp_path
        )
    )

    first, *others = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(world_size))
    assert (tmp_path / "final.pth").is_file()
    assert first["backend"] == {"cpu": "gloo", "cuda": "nccl"}[device]
    assert first["losses"]["loss_intra"] != 0
    for other in others:
        assert [other["losses"][f"loss_{term}"] for term in ("bbox", "intra", "inter")] == [0, 0, 0]
        assert find_changed_keys(first["parameters"], other["parameters"]) == set()
        assert other["shots"] == first["shots"]


def read_image_ids(work_dir):
    return [entry["image_id"] for entry in json.loads((work_dir / "detections.json").read_text())]


def assert_same_as_one_process(work_dir, tuned_model, options):
    """Seven images do not divide between two ranks, so one is padding and must not count."""
    scores = evaluate_checkpoint(FEW_SHOT_CONFIG, tuned_model, options, work_dir / "single")
    expected = scores.compute_summary()
    results = json.loads((work_dir / "results.json").read_text())
    assert expected["AP50"] > 0
    assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert read_image_ids(work_dir) == read_image_ids(work_dir / "single")
    assert not (work_dir / ".dist_test").exists()


def test_distributed_test_equals_single_process_test(scenes, tuned_model, tmp_path, world_size):
    options = {"task.data_root": str(scenes)}
    arguments = [FEW_SHOT_CONFIG, tuned_model, world_size, "--work-dir", tmp_path]
    arguments += format_cfg_options(options)
    wait_for_success(launch_script("dist_test.sh", *arguments, cwd=tmp_path))
    assert_same_as_one_process(tmp_path, tuned_model, options)


def test_two_nodes_rendezvous_through_environment_variables(scenes, tuned_model, tmp_path):
    port = str(find_free_port())
    options = {"task.data_root": str(scenes)}
    arguments = [FEW_SHOT_CONFIG, tuned_model, 1, "--work-dir", tmp_path]
    arguments += format_cfg_options(options)
    variables = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "PORT": port, "OMP_NUM_THREADS": "1"}
    nodes = [
        launch_script("dist_test.sh", *arguments, cwd=tmp_path, NODE_RANK=node_rank, **variables)
        for node_rank in ("0", "1")
    ]
    wait_for_success(*nodes)
    assert_same_as_one_process(tmp_path, tuned_model, options)


@pytest.mark.parametrize(("batch_statistics", "sync_bn"), [(False, "torch"), (True, None)])
def test_sync_bn_is_enabled_unless_model_uses_batch_statistics(
    monkeypatch, batch_statistics, sync_bn
):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("mmsmile.engine.runner.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cfg = Config({"model": {"batch_statistics": batch_statistics}})
    configure_distributed(cfg)
    assert cfg.sync_bn == sync_bn
