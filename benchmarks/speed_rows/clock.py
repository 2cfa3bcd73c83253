"""The context of a benchmark, and its time and memory measurements."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class BenchmarkContext:
    """`is_baseline` selects the side to time. `options`, as KEY=VALUE, override its config."""

    is_baseline: bool
    data_root: Path
    work_dir: Path
    device: str = "cpu"
    options: Sequence[str] = ()


def read_clock() -> float:
    """Synchronize the GPU, if one is in use, and return the time in seconds."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class RoundClock:
    """Times rounds of the same steps. All but the last warm up.

    The GPU is synchronized only between rounds, so that host and device overlap as in training.

    Attributes:
        seconds: The mean time of a step in each finished round.
    """

    def __init__(
        self, context: BenchmarkContext, step_count: int, cpu_round_count: int = 2
    ) -> None:
        # A shape runs eagerly, is recorded, and is recorded again if a larger one has followed.
        gpu_round_count = 2 if context.is_baseline else 4
        self.round_count = gpu_round_count if context.device == "cuda" else cpu_round_count
        self.step_count = step_count
        self.done_count = 0
        self.seconds = []

    def start_round(self) -> None:
        self.start = read_clock()

    def end_step(self) -> None:
        self.done_count += 1
        if self.done_count % self.step_count == 0:
            self.end_round()
            self.start_round()

    def end_round(self) -> None:
        self.seconds.append((read_clock() - self.start) / self.step_count)


def measure_median_seconds(
    function: Callable[[], object], repeats: int, warm_up: bool = True
) -> float:
    timings = []
    for _ in range(repeats + warm_up):
        start = read_clock()
        function()
        timings.append(read_clock() - start)
    return median(timings[warm_up:])


def get_peak_gb() -> float:
    """Return this process's peak memory in GB: GPU memory if it uses a GPU."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
