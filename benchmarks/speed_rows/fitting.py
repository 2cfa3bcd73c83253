"""Times steps of `fit`'s detector on 20 images, once their features are cached.

The baseline is release 0.2.0, so this module uses only the command line and the registry.
"""

from mmdet.registry import HOOKS

from mmsmile.cli import main
from speed_rows.clock import BenchmarkContext, RoundClock
from speed_rows.clock_hook import ClockHook

STEPS_PER_ROUND = 100


def time_fit_step(context: BenchmarkContext) -> dict:
    """Return the mean `seconds` of a step in the last round."""
    clock = RoundClock(context, STEPS_PER_ROUND)
    HOOKS.register_module("FitClockHook", module=lambda: ClockHook(clock))
    config = context.work_dir / "timed_fit.py"
    config.write_text(
        '_base_ = "{{$MMSMILE_CONFIGS:configs}}/fit/new_model.py"\n'
        'custom_hooks = [dict(type="FitClockHook")]\n'
    )
    options = {
        "task.data_root": context.data_root,
        "task.benchmark": "voc",
        "task.split": 1,
        "task.shots": 1,
        "task.train_data": write_shots(context),
        "device": context.device,
        "model.pretrained": None,
        "schedule.steps": STEPS_PER_ROUND * clock.round_count,
    }
    work_dir = context.work_dir / ("baseline" if context.is_baseline else "mmsmile")
    pairs = [*(f"{key}={value}" for key, value in options.items()), *context.options]
    if main(["train", str(config), "--work-dir", str(work_dir), "--cfg-options", *pairs]):
        raise SystemExit(f"Training {config} failed.")
    return {"seconds": clock.seconds[-1]}


def write_shots(context: BenchmarkContext) -> str:
    """Sample one box of each VOC class, and return the path of the shot file."""
    path = context.work_dir.absolute() / "shots.json"
    if not path.exists():
        voc = context.data_root / "VOCdevkit/VOC2007"
        main(["shots", str(voc), "--shots", "1", "--out", str(path)])
    return str(path)
