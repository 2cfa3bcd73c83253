"""Warmup lengths for runs whose step count depends on the dataset and the process count."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmsmile.config.standard_settings import get_type_name
from mmsmile.utils.errors import UserError


def resolve_warmup(
    schedulers: Sequence[Mapping[str, Any]], epoch_length: int, max_iters: int
) -> list[dict[str, Any]]:
    """Replace each `end=dict(steps=N, max_fraction=F)` with a step count.

    The count is the smaller of N and F times the steps before the first milestone, or before the
    end of training if that comes first. An integer `end` is kept.

    Args:
        schedulers: The config's `param_scheduler`.
        epoch_length: Steps per epoch.
        max_iters: Steps in the whole run.

    Returns:
        Scheduler configs for mmengine, without any warmup that is capped below two steps.

    Raises:
        UserError: If an `end` dict has other keys, or its scheduler has `by_epoch=True`.
    """
    milestone_steps = [
        milestone * (epoch_length if scheduler.get("by_epoch", True) else 1)
        for scheduler in schedulers
        for milestone in scheduler.get("milestones", ())
    ]
    available_steps = min([max_iters, *milestone_steps])
    resolved = []
    for scheduler in schedulers:
        end = scheduler.get("end")
        if not isinstance(end, Mapping):
            resolved.append(_extend_single_step(scheduler, epoch_length))
            continue
        if end.keys() != {"steps", "max_fraction"} or scheduler.get("by_epoch", True):
            raise UserError(
                f"param_scheduler has end={dict(end)}. Expected an integer or, with "
                "by_epoch=False, dict(steps=N, max_fraction=F)."
            )
        step_count = min(end["steps"], int(end["max_fraction"] * available_steps))
        # mmengine's LinearLR never leaves its start factor if it lasts one step.
        if step_count > 1:
            resolved.append({**scheduler, "end": step_count})
    return resolved


def _extend_single_step(scheduler: Mapping[str, Any], epoch_length: int) -> dict[str, Any]:
    """Let a linear scheduler of one step or epoch reach its end factor in the next.

    mmengine's would stay at its start factor until the end of training.
    """
    extended = dict(scheduler)
    if not get_type_name(scheduler).startswith("Linear") or "end" not in scheduler:
        return extended
    steps_per_unit = epoch_length if scheduler.get("convert_to_iter_based") else 1
    if (scheduler["end"] - scheduler.get("begin", 0)) * steps_per_unit == 1:
        extended["end"] += 1
    return extended
