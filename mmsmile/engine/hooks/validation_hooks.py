"""Hooks that record and replay validation metrics."""

from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import EpochBasedTrainLoop

from mmsmile.config.validation_loop import (
    find_monitored_metrics,
    get_curve_split,
    require_disjoint_from_test_set,
)
from mmsmile.utils.errors import build_unknown_name_error, format_items


class ValidationCurveHook(Hook):
    """Records each validation's metrics, which the checkpoint passes on to its test results."""

    def before_train(self, runner: Any) -> None:
        """Warn if validation uses the test set, and check a custom validation set for overlap."""
        if get_curve_split(runner.cfg) == "test" and is_main_process():
            runner.logger.warning(
                "The `val` scores below are on the TEST set, for curves only. "
                "Set task.val_data to score validation data."
            )
        selectors = format_items(find_monitored_metrics(runner.cfg))
        if selectors and "task" not in runner.cfg.val_dataloader.dataset:
            dataset = runner.val_dataloader.dataset
            paths = (dataset.get_data_info(index)["img_path"] for index in range(len(dataset)))
            require_disjoint_from_test_set(runner.task, paths, selectors)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        """Append a point to `runner.curve`."""
        monitored = {key for keys in find_monitored_metrics(runner.cfg).values() for key in keys}
        unknown_keys = monitored - {"auto", *metrics}
        if unknown_keys:
            raise build_unknown_name_error(
                "metric in save_best or monitor", min(unknown_keys), metrics
            )
        keys = [key for key in metrics if "AP" in key or key == "accuracy" or key in monitored]
        runner.curve.append({"iter": runner.iter, **{key: float(metrics[key]) for key in keys}})


class ResumeValidationHook(Hook):
    """Restores the hooks that read validation metrics to their state in an uninterrupted run."""

    priority = "LOWEST"

    def before_train(self, runner: Any) -> None:
        """Replay the recorded metrics, then run the validation that followed the checkpoint.

        A checkpoint is saved before the validation of the same step.
        """
        if runner.val_loop is None or not runner.iter:
            return
        for hook in runner.hooks:
            if isinstance(hook, EarlyStoppingHook):
                for point in runner.curve:
                    hook.after_val_epoch(runner, point)
        loop = runner.train_loop
        loop._decide_current_val_interval()
        progress = runner.epoch if isinstance(loop, EpochBasedTrainLoop) else runner.iter
        is_due = progress % loop.val_interval == 0 or runner.iter == loop.max_iters
        is_recorded = any(point["iter"] == runner.iter for point in runner.curve)
        if is_due and progress >= loop.val_begin and not is_recorded:
            runner.val_loop.run()
