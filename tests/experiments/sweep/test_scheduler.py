import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit  # Imported later, it would close the log files of earlier tests.
import torch
from helpers import FEW_SHOT_CONFIG, ROOT, build_quick_options, save_json

from mmsmile.cli import main
from mmsmile.experiments.jobs import Job, execute_job, is_done
from mmsmile.experiments.runs import find_runs
from mmsmile.experiments.sweep import run_hash
from mmsmile.experiments.sweep.launchers import LocalLauncher, SlurmLauncher
from mmsmile.experiments.sweep.scheduler import Sweep
from mmsmile.utils.errors import UserError

ETA_KEY = "model.roi_head.comb_head.loss.eta"
LOSS_WEIGHT_KEY = "model.roi_head.comb_head.loss.loss_weight"


def write_sweep(directory, scenes, **overrides):
    options = build_quick_options(scenes, directory, epochs=2)
    content = {
        "config": FEW_SHOT_CONFIG,
        "seeds": [4],
        "options": options | {"default_hooks.checkpoint.interval": 1},
        "earlier_options": {"train_cfg.max_epochs": 1, "test_dataloader.num_workers": 0},
        "rows": [{"name": "valid"}],
    }
    (directory / "small.yaml").write_text(json.dumps(content | overrides))
    return directory / "small.yaml"


def plan_sweep(file, **options):
    """Double underscores in the option names stand for dots."""
    options = {key.replace("__", "."): value for key, value in options.items()}
    return Sweep(file, file.parent / "out", options, {})


def test_identical_runs_and_base_models_are_deduplicated(scenes, tmp_path):
    rows = [
        {"name": "a"},
        {"name": "b", "grid": {ETA_KEY: [0.5, 1]}},
        {"name": "c", "options": {ETA_KEY: 1.0}},
    ]
    sweep = plan_sweep(write_sweep(tmp_path, scenes, rows=rows, seeds=2))
    base, *few_shot_jobs = sweep.jobs.values()
    assert base.is_earlier
    assert len(few_shot_jobs) == 4
    assert len(sweep.entries) == 9
    assert {job.options["load_from"] for job in few_shot_jobs} == {f"{base.directory}/final.pth"}
    with pytest.raises(UserError, match="two runs of 'a'"):
        plan_sweep(write_sweep(tmp_path, scenes, rows=[rows[0], rows[2] | rows[0]]))


def test_a_job_can_have_two_parents(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mmsmile.experiments.sweep.run_hash.RunHasher.compute_hash",
        lambda _, cfg, *__: cfg.task.stage,
    )
    content = {"rows": [{"name": "TFA", "config": "tfa/r101_coco_10shot.py"}]}
    (tmp_path / "tfa.yaml").write_text(json.dumps(content))
    jobs = plan_sweep(tmp_path / "tfa.yaml").jobs
    base, novel, few_shot = jobs
    assert jobs[novel].parents == (base,)
    assert jobs[few_shot].parents == (base, novel)


def test_the_run_hash_depends_on_settings_data_weights_and_code(scenes, tmp_path, monkeypatch):
    data = Path(shutil.copytree(scenes, tmp_path / "copy"))
    file = write_sweep(tmp_path, scenes)
    base, few_shot = plan_sweep(file).jobs
    moved = plan_sweep(
        file, task__data_root=str(data), train_dataloader__num_workers=1, log_level="ERROR"
    )
    assert list(moved.jobs) == [base, few_shot]

    def find_changed_hashes(**options):
        return [name not in (base, few_shot) for name in plan_sweep(file, **options).jobs]

    assert (
        find_changed_hashes(optim_wrapper__optimizer__lr=0.1)
        == find_changed_hashes(randomness__seed=9)
        == [False, True]
    )
    annotations = json.loads((data / "test.json").read_text())
    annotations["annotations"][0]["bbox"][0] += 1
    (data / "test.json").write_text(json.dumps(annotations))
    assert find_changed_hashes(task__data_root=str(data)) == [True, True]
    checkpoint = tmp_path / "initial.pth"
    names = set()
    for text in "ab":
        checkpoint.write_text(text)
        names.add(next(iter(plan_sweep(file, load_from=str(checkpoint)).jobs)))
    assert len(names) == 2
    monkeypatch.setattr(run_hash, "HASHED_PACKAGES", run_hash.HASHED_PACKAGES[1:])
    assert find_changed_hashes() == [False, True]


def test_the_base_run_hash_covers_custom_imports(scenes, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    imports = {"custom_imports": {"imports": ["my_backbone"]}}
    file = write_sweep(tmp_path, scenes, earlier_options=imports)
    names = set()
    for text in ("WIDTH = 1", "WIDTH = 2"):
        (tmp_path / "my_backbone.py").write_text(text)
        names.add(next(iter(plan_sweep(file).jobs)))
    assert len(names) == 2


def test_killed_failed_and_stale_runs_are_not_reported(scenes, tmp_path, capsys):
    rows = [
        {"name": "valid"},
        {"name": "broken", "baseline": "valid", "options": {LOSS_WEIGHT_KEY: "nan"}},
    ]
    file = write_sweep(tmp_path, scenes, rows=rows)
    root = tmp_path / "out"
    base, few_shot, _ = (job.directory for job in plan_sweep(file).jobs.values())
    arguments = ["sweep", str(file), "--out", str(root), "--jobs", "1"]
    command = [sys.executable, "-m", "mmsmile", *arguments]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        while not (few_shot / "last_checkpoint").exists():
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert is_done(base)
    assert not is_done(few_shot)
    base_mtime = (base / "final.pth").stat().st_mtime_ns

    assert main(arguments) == 1
    output = capsys.readouterr()
    assert "1 of 3 runs are done" in output.out
    assert "not finite" in output.out
    assert "1 runs failed" in output.err
    assert is_done(few_shot)
    assert (base / "final.pth").stat().st_mtime_ns == base_mtime
    assert "Resumed from" in (few_shot / "job.log").read_text()
    grouped_runs, notes = find_runs([root])
    assert list(grouped_runs["9 classes, 2 shots"]) == ["valid"]
    assert "in: broken" in notes[0]
    assert main(["report", str(root / "small"), "--out", str(tmp_path / "page.html")]) == 0
    assert "bAP50 forgotten" in (tmp_path / "page_files/analyses.csv").read_text()

    # Without its weights, the base model is retrained only if a run needs it.
    (base / "final.pth").unlink()
    assert len(plan_sweep(file).find_pending_jobs()) == 3
    assert plan_sweep(write_sweep(tmp_path, scenes)).find_pending_jobs() == {}

    # As if the base model had been retrained.
    results = json.loads((base / "test/results.json").read_text())
    (base / "test/results.json").write_text(json.dumps(results | {"checkpoint_sha256": "other"}))
    assert not is_done(few_shot)
    assert list(find_runs([root])[0]) == ["6 classes, base stage"]


def test_descendants_of_a_failed_job_do_not_run(scenes, tmp_path):
    attempted_jobs = []

    class FailingLauncher:
        max_jobs = 2

        def __call__(self, job):
            attempted_jobs.append(job)
            job.directory.mkdir(parents=True)
            (job.directory / "job.log").touch()
            return False

        def close(self):
            pass

    sweep = plan_sweep(write_sweep(tmp_path, scenes))
    with pytest.raises(UserError, match="1 runs failed, and 1 that depend on them did not run"):
        sweep.run_jobs(FailingLauncher())
    assert [job.is_earlier for job in attempted_jobs] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({ETA_KEY: 7}, "0 ≤ eta ≤ 1"), ({"model.pretrained": "absent.pth"}, "no file absent.pth")],
)
def test_every_job_is_validated_before_the_first_starts(scenes, tmp_path, options, message):
    rows = [{"name": "valid"}, {"name": "invalid", "options": options}]
    sweep = plan_sweep(write_sweep(tmp_path, scenes, rows=rows))
    with pytest.raises(UserError, match=message):
        sweep.run_jobs(launcher=None)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("parent_sha256", ["current", "replaced"])
def test_a_finished_run_is_archived_before_retraining(tmp_path, monkeypatch, parent_sha256):
    """Either its checkpoint was deleted, or its parent was retrained."""
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: 0)
    for name, started_from in (("base", {}), ("run", {"base": parent_sha256})):
        save_json(tmp_path / name / "job.json", {"started_from": started_from})
        save_json(tmp_path / name / "test/results.json", {"checkpoint_sha256": "current"})
        (tmp_path / name / "done").touch()
    if parent_sha256 == "replaced":
        (tmp_path / "run/final.pth").write_text("weights")
    expected = sorted(path.name for path in (tmp_path / "run").rglob("*"))
    assert execute_job(Job(str(tmp_path / "run"), "key", "config.py", {}, ("base",), True, 1))
    assert sorted(path.name for path in (tmp_path / "run.superseded1").rglob("*")) == expected
    assert not (tmp_path / "run/test").exists()


def test_a_worker_rejects_a_job_whose_inputs_have_changed(scenes, tmp_path):
    from mmsmile.experiments.sweep.worker import run_job

    job = next(iter(plan_sweep(write_sweep(tmp_path, scenes)).jobs.values()))
    with pytest.raises(UserError, match="has changed since"):
        run_job(Job(**vars(job) | {"options": job.options | {"train_cfg.max_epochs": 3}}))


def test_concurrent_jobs_get_disjoint_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,1,0")
    launcher = LocalLauncher(None, processes=2)
    environments = [launcher._idle_environments.get() for _ in range(launcher.max_jobs)]
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["7,6", "5,1"]
    with pytest.raises(UserError, match="there are 5"):
        LocalLauncher(None, processes=6)


def test_submitit_runs_a_job_in_two_processes(scenes, base_model, tmp_path, monkeypatch):
    """submitit's `LocalExecutor` replaces the cluster."""
    monkeypatch.setattr(
        submitit, "AutoExecutor", lambda folder, cluster: submitit.LocalExecutor(folder)
    )
    file = write_sweep(tmp_path, scenes)
    sweep = Sweep(file, tmp_path, {"load_from": str(base_model)}, {}, processes=2)
    sweep.run_jobs(SlurmLauncher(None, 2, {"gpus_per_node": 0}, tmp_path / "slurm"))
    (job,) = sweep.jobs.values()
    assert job.is_done()
    assert "GPU number: 2" in next(job.directory.glob("*/*[0-9].log")).read_text()
