"""Connects a `RoundClock` to a runner."""

from mmengine.hooks import Hook

from speed_rows.clock import RoundClock


class ClockHook(Hook):
    """Times from the end of one step to the end of the next, which includes data loading."""

    priority = "LOWEST"

    def __init__(self, clock: RoundClock) -> None:
        self.clock = clock

    def before_train(self, runner) -> None:
        self.clock.start_round()

    def after_train_iter(self, runner, *_, **__) -> None:
        self.clock.end_step()
