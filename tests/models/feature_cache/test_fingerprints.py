from pathlib import Path

import pytest

import mmsmile
from mmsmile.models.feature_cache import fingerprints

PACKAGE_ROOT = Path(mmsmile.__file__).parent


def test_source_files_cover_models_ops_and_precision():
    actual = fingerprints.list_model_source_files()
    expected = {
        *PACKAGE_ROOT.glob("models/**/*.py"),
        *PACKAGE_ROOT.glob("ops/**/*.py"),
        PACKAGE_ROOT / "utils/precision.py",
    }
    assert actual == sorted(expected)
    assert all(path.is_file() for path in actual)
    # Both sides would be empty for a directory that has moved.
    assert PACKAGE_ROOT / "models/backbones/resnet.py" in actual
    assert PACKAGE_ROOT / "ops/triton_kernels/roi_align.py" in actual


@pytest.mark.parametrize(
    ("relative_path", "changes_hash"),
    [
        ("models/backbones/resnet.py", True),
        ("ops/roi_align.py", True),
        ("utils/precision.py", True),
        ("utils/errors.py", False),
    ],
)
def test_source_hash_changes_only_with_model_code(monkeypatch, relative_path, changes_hash):
    hash_without_memoization = fingerprints.hash_model_sources.__wrapped__
    original_hash = hash_without_memoization()
    read_bytes = Path.read_bytes

    def read_edited_bytes(path):
        suffix = b"# edited" if path == PACKAGE_ROOT / relative_path else b""
        return read_bytes(path) + suffix

    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    assert (hash_without_memoization() != original_hash) == changes_hash
