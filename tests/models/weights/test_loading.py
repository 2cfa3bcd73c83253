import os
from fractions import Fraction

import pytest
import torch

from mmsmile.models.weights.loading import force_weights_only_load
from mmsmile.utils.errors import UserError


def test_forced_weights_only_load_rejects_objects_and_restores_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", raising=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"value": Fraction(1, 2)}, tmp_path / "object.pth")

    with pytest.raises(UserError, match="could run code"), force_weights_only_load():
        torch.load(tmp_path / "object.pth", weights_only=False)

    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
    assert os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] == "1"
