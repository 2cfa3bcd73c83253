"""Hooks that read a step's losses without synchronizing the host with the GPU."""

from collections import deque
from math import isfinite
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object, all_reduce
from mmengine.hooks import CheckpointHook, Hook, LoggerHook, RuntimeInfoHook
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import Tensor

from mmsmile.utils.errors import UserError, format_items


class DelayedScalarReader:
    """Reads scalars from a GPU one step late, when the next step is already queued.

    The delay is the same on every rank, so all ranks act on a value in the same step.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[list[str], Tensor, torch.Event | None, Any]] = deque()

    def submit_and_read(
        self, runner: Runner, batch_idx: int, scalars: dict[str, Tensor], context: Any = None
    ) -> list[tuple[dict[str, float], Any]]:
        """Submit this step's scalars, and read those of each step that is due.

        All steps are due on a CPU, and before anything is logged, saved or validated.

        Args:
            runner: The training runner.
            batch_idx: The index of this step's batch in its epoch.
            scalars: Zero-dimensional tensors on one device, by name.
            context: Any object, which is returned with this step's values.

        Returns:
            The values by name and the `context` of each step that is due, oldest first.
        """
        values = torch.stack(list(scalars.values())).detach()
        host_values = values.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event() if values.is_cuda else None
        self._pending.append((list(scalars), host_values, event, context))
        delay = int(event is not None and not _is_reporting_step(runner, batch_idx))
        due_steps = []
        while len(self._pending) > delay:
            names, host_values, event, context = self._pending.popleft()
            if event is not None:
                event.synchronize()
            due_steps.append((dict(zip(names, host_values.tolist(), strict=True)), context))
        return due_steps


def _is_reporting_step(runner: Runner, batch_idx: int) -> bool:
    """Return whether the run may log, save, validate or end after this step."""
    step = runner.iter + 1
    if step == runner.max_iters or batch_idx + 1 == len(runner.train_dataloader):
        return True
    loop = runner.train_loop
    if isinstance(loop, IterBasedTrainLoop) and runner.val_loop and step % loop.val_interval == 0:
        return True
    return any(_is_hook_due(hook, runner, batch_idx) for hook in runner.hooks)


def _is_hook_due(hook: Hook, runner: Runner, batch_idx: int) -> bool:
    if isinstance(hook, LoggerHook):
        return hook.every_n_inner_iters(batch_idx, hook.interval)
    if isinstance(hook, CheckpointHook) and not hook.by_epoch:
        return hook.every_n_train_iters(runner, hook.interval, hook.save_begin)
    return False


class AsyncRuntimeInfoHook(RuntimeInfoHook):
    """Logs the same values as `RuntimeInfoHook`, which synchronizes once for each loss."""

    def before_train(self, runner: Runner) -> None:
        """Intercept the gradient norm, which the optimizer wrapper would read immediately."""
        super().before_train(runner)
        self._reader = DelayedScalarReader()
        self._gradient_norms: dict[str, Tensor] = {}
        wrapper = runner.optim_wrapper
        if getattr(wrapper, "clip_grad_kwargs", None):
            original_clip_func = wrapper.clip_func

            def clip_gradients(*args: Any, **kwargs: Any) -> None:
                norm = original_clip_func(*args, **kwargs)
                if norm is not None:
                    self._gradient_norms[wrapper.grad_name] = norm

            wrapper.clip_func = clip_gradients

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Log the losses of each step that is due."""
        scalars = self._gradient_norms | outputs
        self._gradient_norms = {}
        for values, _ in self._reader.submit_and_read(runner, batch_idx, scalars):
            super().after_train_iter(runner, batch_idx, data_batch, values)


@HOOKS.register_module()
class FiniteLossHook(Hook):
    """Stops every rank if any has a non-finite loss, before the resulting weights are saved.

    A float16 overflow in the gradients leaves the loss finite, and the scaler skips that step.
    """

    def __init__(self) -> None:
        self._reader = DelayedScalarReader()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        """Check the losses of each step that is due."""
        # The sum over ranks is finite only if each rank's loss is.
        total = outputs["loss"].detach().clone()
        all_reduce(total)
        context = (runner.iter + 1, data_batch, outputs)
        due_steps = self._reader.submit_and_read(runner, batch_idx, {"total": total}, context)
        for values, step_context in due_steps:
            if not isfinite(values["total"]):
                raise _build_loss_error(*step_context)


def _build_loss_error(step: int, data_batch: Any, losses: dict[str, Tensor]) -> UserError:
    """Describe the first rank whose loss is not finite. Every rank must call this."""
    terms = ", ".join(f"{name} {value.item():.4g}" for name, value in losses.items())
    paths = data_batch.get("paths") or [sample.img_path for sample in data_batch["data_samples"]]
    local_report = f"({terms}), on {format_items(paths, 16)}"
    reports = all_gather_object(None if losses["loss"].isfinite() else local_report)
    first_report = next(filter(None, reports), local_report)
    return UserError(
        f"The loss is not finite at step {step} {first_report}. "
        "Check these images' annotations, or lower the learning rate."
    )
