"""No file that a command loads can run code."""

import functools
import http.server
import inspect
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import FEW_SHOT_CONFIG, build_rcnn_options, format_cfg_options

from mmsmile.cli import main
from mmsmile.config.type_allowlist import REGISTRIES, is_allowed_type


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def unsafe_path(tmp_path, monkeypatch):
    """Write a checkpoint that would create a file if it were unpickled."""
    # MMDetection's users often set this, to load old checkpoints.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    torch.save(
        {"format_version": 1, "state_dict": FileCreatingPickle(tmp_path / "ran")}, "unsafe.pth"
    )
    yield tmp_path / "unsafe.pth"
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def unsafe_url(unsafe_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=unsafe_path.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{unsafe_path.name}"
        server.shutdown()


def is_rejected(capsys, *arguments):
    return main(list(map(str, arguments))) == 1 and "could run code" in capsys.readouterr().err


def test_every_command_rejects_unsafe_pickle(unsafe_path, scenes, capsys):
    annotation_path = scenes / "test.json"
    options = ["--cfg-options", f"task.data_root={scenes}"]
    for arguments in [
        ("test", FEW_SHOT_CONFIG, unsafe_path, *options),
        ("train", FEW_SHOT_CONFIG, *options, f"load_from={unsafe_path}"),
        ("predict", unsafe_path, scenes / "test"),
        ("evaluate", annotation_path, unsafe_path),
        ("export", unsafe_path),
        ("fit", annotation_path, "--base", unsafe_path, "--out", "model"),
        ("proposal-stats", FEW_SHOT_CONFIG, unsafe_path, *options),
        ("convert", unsafe_path, FEW_SHOT_CONFIG, "--out", "converted.pth"),
    ]:
        assert is_rejected(capsys, *arguments), arguments


@pytest.mark.parametrize("by_url", [False, True])
@pytest.mark.parametrize("key", ["model.pretrained", "model.neck.init_cfg.checkpoint"])
def test_unsafe_pretrained_weights_are_rejected(
    unsafe_path, unsafe_url, scenes, tmp_path, capsys, key, by_url
):
    options = build_rcnn_options(scenes, tmp_path) | {key: unsafe_url if by_url else unsafe_path}
    if "init_cfg" in key:
        options["model.neck.init_cfg.type"] = "Pretrained"
    assert is_rejected(capsys, "train", "tfa/r101_voc_base.py", *format_cfg_options(options))


def test_builtin_type_that_evaluates_its_argument_is_rejected(
    tuned_model, scenes, tmp_path, capsys
):
    content = torch.load(tuned_model)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    coder = {"type": "CameraMotionCompensation", "warp_mode": code}
    content["meta"]["model"]["rpn_head"]["bbox_coder"] = coder
    torch.save(content, tmp_path / "model.pth")
    assert is_rejected(capsys, "predict", tmp_path / "model.pth", scenes / "test")
    assert not (tmp_path / "ran").exists()


def test_allowed_builtin_constructors_load_no_file_and_evaluate_no_code():
    unsafe_calls = re.compile(r"(?<![.\w])eval\(|fromfile\(|load_checkpoint\(|from_pretrained\(")
    registries = [*REGISTRIES, *(registry.root for registry in REGISTRIES)]
    builtin_classes = {
        cls
        for registry in registries
        for name, cls in registry.module_dict.items()
        if is_allowed_type(name)
        and cls.__module__.startswith(("mmdet", "mmcv"))
        and inspect.isclass(cls)
    }
    assert len(builtin_classes) > 300
    for cls in builtin_classes:
        if inspect.isfunction(cls.__init__) and cls.__init__.__module__ in sys.modules:
            assert not unsafe_calls.search(inspect.getsource(cls.__init__)), cls
