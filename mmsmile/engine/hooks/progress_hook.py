"""Prints the training progress and an estimate of the remaining time."""

import sys
import time
from typing import Any

from mmengine.hooks import Hook

TERMINAL_INTERVAL_SECONDS = 1
# For redirected output, where each report is a new line.
LOG_INTERVAL_SECONDS = 10


class ProgressHook(Hook):
    """Prints the step, the loss and the remaining time.

    The first steps also fill the feature cache, so encoding and training are timed separately.

    Args:
        view_count: The total number of image views that the encoder will process.
    """

    def __init__(self, view_count: int) -> None:
        self.view_count = view_count
        self._is_terminal = sys.stdout.isatty()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        """Start the timer at the first step."""
        if batch_idx == 0:
            cache = runner.detector.feature_cache
            self._last_report_time = time.monotonic()
            self._start_time = self._last_report_time - (cache.compute_seconds if cache else 0)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Print the progress if the interval has elapsed, and after the last step."""
        now = time.monotonic()
        step = batch_idx + 1
        is_running = step < runner.max_iters
        interval = TERMINAL_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        if is_running and now - self._last_report_time < interval:
            return
        self._last_report_time = now
        remaining_seconds = self._estimate_remaining_seconds(runner, step, data_batch, now)
        minutes, seconds = divmod(round(remaining_seconds), 60)
        line = (
            f"Step {step} of {runner.max_iters}, loss {outputs['loss']:.2f}, "
            f"{minutes}:{seconds:02} left"
        )
        print(f"{line:50}", end="\r" if self._is_terminal and is_running else "\n", flush=True)

    def _estimate_remaining_seconds(
        self, runner: Any, step: int, data_batch: Any, now: float
    ) -> float:
        cache = runner.detector.feature_cache
        encoding_seconds = cache.compute_seconds if cache else 0
        encoded_count = cache.miss_count if cache else 0
        remaining_steps = runner.max_iters - step
        seconds = (now - self._start_time - encoding_seconds) / step * remaining_steps
        if encoded_count and remaining_steps > 0:
            remaining_samples = remaining_steps * len(data_batch["inputs"])
            remaining_views = min(self.view_count - encoded_count, remaining_samples)
            seconds += encoding_seconds / encoded_count * max(remaining_views, 0)
        return seconds
