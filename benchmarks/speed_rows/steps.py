"""Times a runner's training steps."""

from mmsmile.config.loading import load_config
from mmsmile.config.options import parse_options
from mmsmile.config.resolve import resolve_config
from speed_rows.clock import BenchmarkContext, RoundClock
from speed_rows.clock_hook import ClockHook


def build_config(config: str, context: BenchmarkContext, options: dict):
    """Build a resolved config that trains from random weights and saves no checkpoint."""
    options = {"task.data_root": str(context.data_root), "device": context.device} | options
    cfg = resolve_config(load_config(config, options | parse_options(context.options)))
    cfg.update(load_from=None, work_dir=str(context.work_dir), log_level="WARNING")
    cfg.default_hooks.checkpoint = None
    return cfg


def train_on_batches(runner, batches: list, clock: RoundClock) -> None:
    """Train on `batches` in each of the clock's rounds, instead of the sampler's."""
    sampler = runner.train_dataloader.batch_sampler
    steps = batches * clock.round_count
    methods = {"__iter__": lambda _: iter(steps), "__len__": lambda _: len(steps)}
    sampler.__class__ = type("FixedBatches", (type(sampler),), methods)
    runner.train_loop._max_iters = len(steps)
    runner.register_hook(ClockHook(clock))
    runner.train()
