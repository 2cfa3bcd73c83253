"""Parsing of a `task` block of either kind."""

from collections.abc import Mapping
from typing import Any

from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.datasets.tasks.detection import Task

AnyTask = Task | EpisodeTask


def get_task_kind(block: Mapping[str, Any]) -> str:
    """Get the kind of a task without validating it.

    Args:
        block: The config's `task` block.

    Returns:
        "classification" if that is the block's `kind`, otherwise "detection".
    """
    return EpisodeTask.kind if block.get("kind") == EpisodeTask.kind else Task.kind


def parse_task(block: Mapping[str, Any]) -> AnyTask:
    """Validate a task of either kind.

    Args:
        block: The config's `task` block.

    Returns:
        A `Task` for detection, or an `EpisodeTask` for classification.
    """
    if get_task_kind(block) == Task.kind:
        return Task.from_dict(block)
    return EpisodeTask.from_dict(block)
