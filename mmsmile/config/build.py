"""Building components from a config, with invalid keys and values reported as user errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from torch import nn

from mmsmile.utils.errors import UserError
from mmsmile.utils.setup_env import register_all_modules


@contextmanager
def report_build_errors(component: str) -> Iterator[None]:
    """Convert a `TypeError`, `KeyError` or `ValueError` in the block into a `UserError`.

    Args:
        component: Name of the config section that the block builds, for the error message.
    """
    try:
        yield
    except (TypeError, KeyError, ValueError) as error:
        raise UserError(f"The config's {component} cannot be built: {error}") from error


def build_detector(model: Any) -> nn.Module:
    """Build a model in MMDetection's registry scope.

    Args:
        model: The resolved `model` config.

    Returns:
        The model, on which `init_weights` has not been called.

    Raises:
        UserError: If the config has an invalid key or value.
    """
    register_all_modules()
    with report_build_errors("model"), DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(model)
