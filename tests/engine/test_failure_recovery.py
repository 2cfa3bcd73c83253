"""A failed run reports the cause, keeps a checkpoint, and resumes to the same weights."""

import os
import signal
import subprocess
import sys
from functools import partial

import process_faults
import pytest
import torch
from filelock import FileLock
from helpers import BASE_CONFIG, ROOT, build_quick_options, build_rcnn_options, format_cfg_options
from mmengine.optim.optimizer import amp_optimizer_wrapper
from model_helpers import find_changed_keys, read_state_dict

from mmsmile.config.loading import load_config
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.training import train
from mmsmile.engine.work_dirs import run_files
from mmsmile.utils.errors import UserError


@pytest.fixture(params=["epoch", "iter"])
def schedule_unit(request):
    return request.param


@pytest.fixture
def run_training(scenes, tmp_path, schedule_unit):
    """Train 8 steps with a loader worker, saving every 2 steps and keeping 1 checkpoint."""
    if schedule_unit == "epoch":
        config = BASE_CONFIG
        options = build_quick_options(scenes, tmp_path, epochs=4)
        options |= {"train_dataloader.batch_size": 2, "train_dataloader.num_batch_per_epoch": 2}
    else:
        config = "tfa/r101_voc_base.py"
        options = build_rcnn_options(scenes, tmp_path)
        options |= {"schedule.steps": 8, "default_hooks.checkpoint.interval": 2}
    options |= {
        "train_dataloader.num_workers": 1,
        "default_hooks.checkpoint.max_keep_ckpts": 1,
        "default_hooks.logger.interval": 1,
    }

    def run_command(name, inject_fault=None, call_number=0, world_size=1):
        arguments = ["train", config, "--resume", "--work-dir", tmp_path / name]
        arguments += format_cfg_options(options)
        return process_faults.run_command(
            arguments, tmp_path, inject_fault, call_number, world_size
        )

    return run_command


def read_saved_steps(work_dir):
    """Load every checkpoint in `work_dir`, and return their step counts."""
    assert (work_dir / (work_dir / "last_checkpoint").read_text()).is_file()
    return sorted(read_checkpoint(path)["meta"]["iter"] for path in work_dir.glob("[!.]*.pth"))


def assert_same_final_weights(tmp_path):
    expected = read_state_dict(tmp_path / "uninterrupted/final.pth")
    actual = read_state_dict(tmp_path / "resumed/final.pth")
    assert find_changed_keys(expected, actual) == set()


def test_repeatedly_kill_run_equals_uninterrupted_run(run_training, tmp_path):
    assert run_training("uninterrupted")[0][0] == 0
    # A run renames each checkpoint and the file that points to it.
    for inject_fault, call_number, steps in [
        (process_faults.kill_in_save, 2, [2]),
        (process_faults.kill_before_rename, 2, [2, 4]),
        (process_faults.kill_after_rename, 2, [2, 4]),
        (process_faults.kill_in_step, 4, [2, 6]),
        (process_faults.kill_in_save, 2, [2, 8]),
    ]:
        assert run_training("resumed", inject_fault, call_number)[0][0] == -signal.SIGKILL
        assert read_saved_steps(tmp_path / "resumed") == steps
    assert run_training("resumed")[0][0] == 0
    assert_same_final_weights(tmp_path)
    assert not list((tmp_path / "resumed").glob("*.part"))


@pytest.mark.parametrize("schedule_unit", ["epoch"])
def test_injected_faults_print_one_message_and_preserve_checkpoint(run_training, tmp_path):
    for inject_fault, call_number, expected_code, message in [
        (process_faults.interrupt_in_step, 3, 130, "Interrupted."),
        (process_faults.inject_full_disk_in_save, 1, 1, "epoch_2.pth: File too large."),
        (process_faults.inject_full_disk_in_log, 1, 1, ".json: No space left on device."),
        (
            process_faults.inject_nan_gradient,
            2,
            1,
            "A gradient was not finite, so epoch_2.pth was not",
        ),
    ]:
        [(exit_code, stderr)] = run_training("resumed", inject_fault, call_number)
        assert exit_code == expected_code, stderr
        assert message in stderr and "Traceback" not in stderr, stderr
        assert read_saved_steps(tmp_path / "resumed") == [2]


def test_two_processes_stop_together_and_resume_exactly(run_training, tmp_path):
    run_training = partial(run_training, world_size=2)
    assert [exit_code for exit_code, _ in run_training("uninterrupted")] == [0, 0]

    # The fourth step ends with a save by rank 0, whose local loss is finite.
    for exit_code, stderr in run_training("resumed", process_faults.inject_nan_loss, 4):
        assert exit_code == 1
        assert "not finite at step 4" in stderr and "loss_cls nan" in stderr and ".jpg" in stderr
    assert read_saved_steps(tmp_path / "resumed") == [2]

    (exit_code, stderr), _ = run_training("resumed", process_faults.kill_in_step, 3)
    assert exit_code == 1 and "Lost the connection" in stderr and "Traceback" not in stderr
    assert read_saved_steps(tmp_path / "resumed") == [4]

    assert [exit_code for exit_code, _ in run_training("resumed")] == [0, 0]
    assert_same_final_weights(tmp_path)


RANK_SCRIPT = """
import os, signal, sys, time
from mmsmile.utils.errors import UserError
from mmsmile.utils.error_handling import run_with_error_handling

def run_rank():
    if sys.argv[1] == "user_error":
        raise UserError("invalid input")
    if os.environ["RANK"] == "1":
        time.sleep(0.5)
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)

sys.exit(run_with_error_handling(run_rank))
"""


@pytest.mark.parametrize(
    ("event", "expected_code", "message"),
    [
        ("user_error", 1, "error: invalid input"),
        ("kill", 1, "error: Process 1 was killed by SIGKILL"),
        ("interrupt", 130, "Interrupted."),
    ],
)
def test_launcher_prints_one_message(tmp_path, event, expected_code, message):
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    process = subprocess.run(
        [ROOT / "tools/torchrun.sh", "2", tmp_path / "rank.py", event],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=40,
    )
    [line] = process.stderr.splitlines()
    assert line.startswith(message)
    assert process.returncode == expected_code


def test_locked_work_dir_rejects_second_run(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(run_files, "LOCK_TIMEOUT_SECONDS", 0)
    cfg = load_config(
        BASE_CONFIG, build_quick_options(scenes, tmp_path) | {"work_dir": str(tmp_path)}
    )
    with (
        FileLock(tmp_path / ".lock"),
        pytest.raises(UserError, match="another process is training"),
    ):
        train(cfg, overwrite=True)


def test_float16_overflow_skips_step(scenes, tmp_path, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(amp_optimizer_wrapper, "is_cuda_available", lambda: True)
        scaler = partial(torch.amp.GradScaler, "cpu")
        monkeypatch.setattr(amp_optimizer_wrapper, "GradScaler", scaler)
    scaling = {"init_scale": 2.0**60, "backoff_factor": 2.0**-58}
    options = build_quick_options(scenes, tmp_path) | {
        "optim_wrapper.type": "AmpOptimWrapper",
        "optim_wrapper.loss_scale": scaling,
        "train_dataloader.batch_size": 1,
        "train_dataloader.num_batch_per_epoch": 3,
    }
    monkeypatch.setattr(
        "mmengine.runner.amp.autocast", lambda **_: torch.autocast(device, torch.float16)
    )
    final_path = train(load_config(BASE_CONFIG, options))
    optimizer = read_checkpoint(final_path.with_name("epoch_1.pth"))["optimizer"]
    assert optimizer["loss_scaler"]["scale"] == 4
    assert {int(state["step"]) for state in optimizer["state"].values()} == {2}
