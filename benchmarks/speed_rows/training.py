"""Times fine-tuning steps through the runner and its data loader, from random weights."""

import os
from itertools import islice

import torch
from torch.utils.flop_counter import FlopCounterMode

from mmsmile.engine.training import build_training_runner
from mmsmile.models.cuda_graphs.recorder import DISABLE_GRAPHS_VARIABLE
from mmsmile.utils.devices import allow_tf32
from speed_rows.clock import BenchmarkContext, RoundClock, read_clock
from speed_rows.steps import build_config, train_on_batches
from speed_rows.stock import make_stock, remove_fast_paths


class CacheClock(RoundClock):
    """Records the feature cache's misses and capacity, before the first round and after each."""

    def __init__(self, cache, *arguments) -> None:
        super().__init__(*arguments)
        self.cache = cache
        self.miss_counts = []
        self.free_bytes = []

    def start_round(self) -> None:
        if self.cache:
            self.miss_counts.append(self.cache.miss_count)
            self.free_bytes.append(
                self.cache.memory.capacity_bytes + self.cache.disk.capacity_bytes
            )
            # A full run's features exceed the page cache, so evict them from it.
            file = self.cache.disk._file
            if file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        super().start_round()


def build_runner(config: str, context: BenchmarkContext, options: dict):
    cfg = build_config(config, context, options)
    if context.is_baseline:
        remove_fast_paths(cfg)
    runner = build_training_runner(cfg)
    if context.is_baseline:
        runner._init_model_weights()
        runner._init_model_weights = lambda: None
        make_stock(runner.detector)
    return runner


def time_faster_rcnn_step(context: BenchmarkContext, config: str) -> dict:
    """Time the schedule's first batches, which fill the cache in the first round."""
    step_count = 12 if context.device == "cuda" else 1 if context.is_baseline else 2
    runner = build_runner(config, context, {"feature_cache.memory_gb": 0})
    steps = runner.train_loop.max_iters
    batches = list(islice(runner.train_dataloader.batch_sampler, steps))
    clock = CacheClock(runner.detector.feature_cache, context, step_count)
    train_on_batches(runner, batches[:step_count], clock)
    warm_seconds = clock.seconds[-1]
    if context.is_baseline:
        return {"seconds": warm_seconds}
    # The extra time of earlier rounds, warm-up included, is attributed to cache misses.
    miss_count = clock.miss_counts[-1]
    seconds_per_miss = (
        step_count * sum(seconds - warm_seconds for seconds in clock.seconds) / miss_count
    )
    entry_bytes = (clock.free_bytes[0] - clock.free_bytes[-1]) / miss_count
    schedule_miss_count = _count_cache_misses(runner, batches, clock.free_bytes[0] / entry_bytes)
    fill_seconds = seconds_per_miss * schedule_miss_count
    return {
        "seconds": warm_seconds + fill_seconds / steps,
        "note": f"with {fill_seconds:.0f} s for {schedule_miss_count} misses in {steps} steps",
    }


def _count_cache_misses(runner, batches: list, capacity: float) -> int:
    """Simulate the schedule, with one cache entry per sample, flip and padded size."""
    sample_cache = runner.train_dataloader.dataset.sample_cache
    indices = {index for batch in batches for index, _ in batch}
    sizes = {
        n: [-(-side // 32) for side in sample_cache._load_variant(n, 0)["inputs"].shape]
        for n in indices
    }
    cached = set()
    schedule_miss_count = 0
    for batch in batches:
        padded = tuple(map(max, zip(*(sizes[index] for index, _ in batch), strict=True)))
        for entry in ((index, seed % 2, padded) for index, seed in batch):
            schedule_miss_count += entry not in cached
            if len(cached) < capacity:
                cached.add(entry)
    return schedule_miss_count


def time_vit_step(context: BenchmarkContext, config: str) -> dict:
    """Time an epoch's first batches. GPU warm-up includes compilation and graph capture."""
    runner = build_runner(config, context, {"train_cfg.max_epochs": 1})
    step_count = 20 if context.device == "cuda" else 1
    batches = list(islice(runner.train_dataloader.batch_sampler, step_count))
    clock = RoundClock(context, step_count)
    train_on_batches(runner, batches, clock)
    result = {"seconds": clock.seconds[-1]}
    if context.device == "cuda" and not context.is_baseline:
        start_up = step_count * sum(seconds - result["seconds"] for seconds in clock.seconds)
        fraction = _measure_peak_fraction(runner, batches, result["seconds"])
        result["note"] = f"{fraction:.0%} of peak matmul throughput; {start_up:.0f} s to start"
    return result


@allow_tf32()
def _measure_peak_fraction(runner, batches: list, seconds: float) -> float:
    """Divide the step's FLOP/s by that of one large matrix product in the same precision."""
    loader = runner.train_dataloader
    wrapper = runner.optim_wrapper
    os.environ[DISABLE_GRAPHS_VARIABLE] = "1"
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        # Every fourth, since counting is slow.
        for batch in batches[::4]:
            runner.model.train_step(loader.collate_fn([loader.dataset[n] for n in batch]), wrapper)
    side = 8192 if runner.device == "cuda" else 256
    with wrapper.optim_context(runner.model):
        square = torch.randn(side, side, device=runner.device)
        square = square @ square.T / side
    timings = []
    for _ in range(10):
        start = read_clock()
        torch.mm(square, square)
        timings.append(read_clock() - start)
    return counter.get_total_flops() / len(batches[::4]) / seconds / (2 * side**3 / min(timings))
