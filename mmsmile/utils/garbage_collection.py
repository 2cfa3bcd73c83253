"""Suspends the cyclic garbage collector where it would only cost time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# torch alone has more modules than this.
LARGE_IMPORT_MODULE_COUNT = 500


@contextmanager
def disable_gc() -> Iterator[None]:
    """Suspend the collector, which doubles the time to allocate many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def accelerate_imports() -> Iterator[None]:
    """Import without the collector, which takes a third of the time to import MMDetection.

    The objects of a large import live as long as the process, so later collections skip them.
    """
    module_count = len(sys.modules)
    with disable_gc():
        yield
        if len(sys.modules) - module_count > LARGE_IMPORT_MODULE_COUNT:
            gc.freeze()
