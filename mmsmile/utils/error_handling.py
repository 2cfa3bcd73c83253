"""Conversion of a command's exception to one message and an exit status."""

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from mmsmile.utils.errors import UserError

# `engine.launch` sets this to a path. Only the process that creates the file prints its error.
FIRST_FAILURE_ENV_VAR = "MMSMILE_FIRST_FAILURE"
INTERRUPTED_EXIT_STATUS = 130
# These packages register components, but are not user code.
FRAMEWORK_PACKAGES = {"mmsmile", "mmengine", "mmcv", "mmdet"}


def run_with_error_handling(command: Callable[[], object]) -> int:
    """Run a command, and print a `UserError` or an `OSError` as a short message.

    Any other exception propagates. An error that originates in user code keeps its traceback.

    Args:
        command: The function to call. Its return value is ignored.

    Returns:
        The exit status: 0 on success, 130 after a keyboard interrupt, otherwise 1.
    """
    try:
        command()
    except UserError as error:
        # A DataLoader worker prepends its traceback to the message.
        message = str(error).rpartition(f"{UserError.__name__}: ")[2].strip()
        _print_first_failure(f"{format_user_traceback(error)}error: {message}")
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python would flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        _print_first_failure(
            f"{format_user_traceback(error)}error: {prefix}{error.strerror or error}."
        )
    except KeyboardInterrupt:
        _print_first_failure("Interrupted.")
        return INTERRUPTED_EXIT_STATUS
    else:
        return 0
    return 1


def format_user_traceback(error: BaseException | None) -> str:
    """Format the outermost exception in a chain that was raised in or below user code.

    Args:
        error: The start of the `__cause__` and `__context__` chain.

    Returns:
        The traceback, or "" if there is no such exception. A `UserError` is skipped.
    """
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if not isinstance(error, UserError) and any(map(_is_user_code, frames)):
            return "".join(traceback.format_exception(error))
        error = error.__cause__ or error.__context__
    return ""


def _is_user_code(frame: FrameType) -> bool:
    """Whether a frame is in a file outside the libraries, or in an installed plugin's module."""
    # Under `python -m`, only the spec has the module's name.
    name = getattr(frame.f_globals.get("__spec__"), "name", frame.f_globals.get("__name__"))
    package = str(name).partition(".")[0]
    path = Path(frame.f_code.co_filename)
    if package in FRAMEWORK_PACKAGES or package in sys.stdlib_module_names or path.suffix != ".py":
        return False
    if {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return any(
        type(value).__module__ == "mmengine.registry.registry" for value in frame.f_globals.values()
    )


def _print_first_failure(message: str) -> None:
    """Print `message`, unless another process of the same launch has reported an error."""
    try:
        if FIRST_FAILURE_ENV_VAR in os.environ:
            Path(os.environ[FIRST_FAILURE_ENV_VAR]).touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass  # A full disk must not suppress the message about it.
    print(message, file=sys.stderr, flush=True)
