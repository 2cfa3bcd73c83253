from pathlib import Path

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, init_default_scope

from mmsmile.engine.checkpoint import read_checkpoint, write_checkpoint
from mmsmile.utils.errors import UserError


def test_checkpoint_is_plain_data_and_rebuilds_its_model(tuned_model):
    init_default_scope("mmdet")
    for path in (tuned_model, tuned_model.with_name("epoch_4.pth")):
        content = torch.load(path, weights_only=True)
        assert content["format_version"] == 1
        assert content["meta"]["classes"][-3:] == ["red cone", "green ball", "blue box"]
        MODELS.build(ConfigDict(content["meta"]["model"])).load_state_dict(content["state_dict"])


def test_loading_runs_no_code(tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format_version": 1, "meta": FileCreatingPickle()}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_damaged_foreign_and_newer_files_are_rejected(tmp_path, base_model):
    (tmp_path / "truncated.pth").write_bytes(base_model.read_bytes()[:5000])
    torch.save({"state_dict": {}}, tmp_path / "other.pth")
    torch.save({"format_version": 2}, tmp_path / "later.pth")
    messages = {"truncated": "damaged", "other": "not an mmsmile", "later": "format 2"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=f"{name}.pth.*{message}"):
            read_checkpoint(tmp_path / f"{name}.pth")


def test_failed_save_preserves_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.pth"
    model = torch.nn.Linear(1, 1)
    write_checkpoint(path, model, {"epoch": 1}, None)

    def raise_no_space(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_no_space)
    with pytest.raises(UserError, match=r"a\.pth: No space left"):
        write_checkpoint(path, model, {"epoch": 2}, None)
    assert read_checkpoint(path)["meta"]["epoch"] == 1
    assert list(tmp_path.iterdir()) == [path]
