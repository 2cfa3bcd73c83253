"""The limits on the package layout that import-linter cannot express."""

import re
from pkgutil import iter_modules

from helpers import ROOT

MAX_MODULE_COUNT = 14


def test_no_package_but_cli_exceeds_the_module_limit():
    module_counts = {
        str(path.parent.relative_to(ROOT)): sum(not m.ispkg for m in iter_modules([path.parent]))
        for path in (ROOT / "mmsmile").rglob("__init__.py")
    }
    oversized = {name for name, count in module_counts.items() if count > MAX_MODULE_COUNT}
    assert "mmsmile/utils" in module_counts
    assert oversized <= {"mmsmile/cli"}


def test_every_source_directory_is_a_package():
    """A directory without `__init__.py` would be missing from the wheel."""
    directories = {path.parent for path in (ROOT / "mmsmile").rglob("*.py")}
    assert [path for path in directories if not (path / "__init__.py").exists()] == []


def test_the_mmcv_adapter_is_installed_before_mmdetection_loads():
    """Otherwise a module imports only after another one has, and fails in a fresh process."""
    needs_adapter = re.compile(
        r"^from (mmdet\.(datasets|evaluation|models|structures)|mmcv\.ops)", re.MULTILINE
    )
    installers = ("install_mmcv_adapter()", "import mmsmile.models", "import mmsmile.datasets.tr")
    checked_count = 0
    for path in (ROOT / "mmsmile").rglob("*.py"):
        source = path.read_text()
        match = needs_adapter.search(source)
        if match:
            packages = [directory / "__init__.py" for directory in path.parents]
            preceding = [file.read_text() for file in packages if file.exists()]
            preceding.append(source[: match.start()])
            assert any(text in code for text in installers for code in preceding), path
            checked_count += 1
    assert checked_count > 10
