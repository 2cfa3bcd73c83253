import gc
import sys
from types import ModuleType

import pytest

from mmsmile.utils.garbage_collection import LARGE_IMPORT_MODULE_COUNT, accelerate_imports


@pytest.mark.parametrize("module_count", [1, LARGE_IMPORT_MODULE_COUNT + 1])
def test_only_a_large_import_is_frozen(monkeypatch, module_count):
    freeze_calls = []
    monkeypatch.setattr(gc, "freeze", lambda: freeze_calls.append(True))
    with accelerate_imports():
        assert not gc.isenabled()
        for index in range(module_count):
            monkeypatch.setitem(sys.modules, f"fake_module_{index}", ModuleType("fake"))
    assert gc.isenabled()
    assert len(freeze_calls) == (module_count > 1)


def test_collector_is_restored_after_a_failed_import():
    with pytest.raises(ImportError), accelerate_imports():
        raise ImportError
    assert gc.isenabled()
