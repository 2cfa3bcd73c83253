from pathlib import Path

import pytest

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.experiments.sweep.sweep_file import SWEEP_ROOT, find_sweep, read_sweep
from mmsmile.utils.errors import UserError


def parse_sweep_text(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(text, encoding="utf-8")
    return read_sweep(tmp_path / "sweep.yaml")


def test_rows_inherit_defaults_and_expand_to_a_product(tmp_path):
    runs = parse_sweep_text(
        tmp_path,
        """
        config: a_{shots}shot.py
        baseline: baseline
        splits: [1, 3]
        shots: [5]
        seeds: 2
        options: {lr: 1e-4, base: None}
        rows:
          - {name: baseline, seeds: [7]}
          - {name: method, options: {base: a b}, grid: {loss.eta: [0, 1]}}
        """,
    )
    assert [run.row for run in runs] == ["baseline"] * 2 + ["method, eta=0"] * 4 + [
        "method, eta=1"
    ] * 4
    assert [runs[0].baseline, runs[2].baseline, runs[0].config] == [None, "baseline", "a_5shot.py"]
    task = {"task.split": 3, "task.shots": 5}
    assert (
        runs[1].options == {"lr": 1e-4, "base": None, "task.seed": 7, "randomness.seed": 7} | task
    )
    assert runs[-1].options["base"] == "a b"
    assert runs[-1].options["loss.eta"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a sweep file"),
        ("config: a\nseed: 3", "unknown field `seed`"),
        ("config: a\nshots: 3", r"\$.shots"),
        ("config: [a", "not a sweep file"),
        ("config: !!python/object/apply:os.getcwd []", "not a sweep file"),
        ("seeds: 2", "has no config"),
        ("config: a{shots}", "needs a list of shots"),
        ("config: a\nseeds: 0", "no run"),
        ("config: a\nseeds: 1000000000000", "more than 100000 runs"),
        ("rows: [{name: baseline, config: a}, {config: b, baseline: baselin}]", "mean 'baseline'"),
    ],
)
def test_invalid_sweep_files_are_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=f"sweep.yaml.*{message}"):
        parse_sweep_text(tmp_path, text)


@pytest.mark.parametrize("name", sorted(path.stem for path in SWEEP_ROOT.glob("*.yaml")))
def test_each_builtin_row_resolves_with_its_seed_and_loss(name):
    for run in {run.row: run for run in read_sweep(find_sweep(Path(name)))}.values():
        cfg = resolve_config(load_config(run.config, run.options))
        assert cfg.task.seed == cfg.randomness.seed == run.options["task.seed"]
        if "+" in run.row:
            assert cfg.model.roi_head.comb_head.loss.type == "SMILeLoss"
            assert run.baseline
