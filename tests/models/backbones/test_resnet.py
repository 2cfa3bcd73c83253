import http.server
import threading
from functools import partial
from hashlib import sha256

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import build_model
from torch.nn import functional as F

from mmsmile.models import NamedResNet
from mmsmile.models.weights.input_normalization import (
    CAFFE_NORMALIZATION,
    IMAGENET_NORMALIZATION,
    InputNormalization,
    convert_stem_normalization,
)
from mmsmile.models.weights.pretrained import read_pretrained_weights
from mmsmile.utils.errors import UserError

channel_values = st.tuples(*[st.floats(1, 200)] * 3)
normalizations = st.builds(InputNormalization, channel_values, channel_values, st.booleans())


def run_stem(weights, normalization, rgb_pixels):
    mean, std = (
        torch.tensor(values)[:, None, None] for values in (normalization.mean, normalization.std)
    )
    image = ((rgb_pixels if normalization.rgb else rgb_pixels.flip(0)) - mean) / std
    return F.conv2d(image, weights["conv1.weight"]) - weights["bn1.running_mean"][:, None, None]


@given(normalizations, normalizations)
def test_stem_output_is_invariant_to_normalization_conversion(old, new):
    torch.manual_seed(0)
    weights = {"conv1.weight": torch.randn(2, 3, 3, 3), "bn1.running_mean": torch.randn(2)}
    pixels = 255 * torch.rand(3, 5, 5)
    actual = run_stem(convert_stem_normalization(weights, old, new), new, pixels)
    torch.testing.assert_close(actual, run_stem(weights, old, pixels), atol=0.01, rtol=1e-4)


def test_caffe_weights_are_converted_to_imagenet_normalization(tmp_path):
    backbone = NamedResNet("resnet50_caffe")
    weights = {
        key: value.clone() for key, value in backbone.state_dict().items() if "tracked" not in key
    }
    torch.save({"state_dict": weights | {"conv1.bias": torch.zeros(64)}}, tmp_path / "msra.pth")
    backbone.load_pretrained(str(tmp_path / "msra.pth"))
    pixels = 255 * torch.rand(3, 9, 9)
    actual = run_stem(backbone.state_dict(), IMAGENET_NORMALIZATION, pixels)
    torch.testing.assert_close(
        actual, run_stem(weights, CAFFE_NORMALIZATION, pixels), atol=0.01, rtol=1e-4
    )
    assert (backbone.layer2[0].conv1.stride, backbone.layer2[0].conv2.stride) == ((2, 2), (1, 1))
    with pytest.raises(UserError, match="does not match"):
        NamedResNet("resnet18").load_pretrained(str(tmp_path / "msra.pth"))


def test_download_is_verified_against_hash_in_file_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    torch.save({"a": torch.ones(1)}, tmp_path / "w-00000000.pth")
    content = (tmp_path / "w-00000000.pth").read_bytes()
    name = f"w-{sha256(content).hexdigest()[:8]}.pth"
    (tmp_path / name).write_bytes(content)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert read_pretrained_weights(f"{base_url}/{name}") == {"a": 1}
            with pytest.raises(UserError, match="invalid hash"):
                read_pretrained_weights(f"{base_url}/w-00000000.pth")
        finally:
            server.shutdown()


@torch.no_grad()
def test_pretrained_backbone_matches_timm(real_data):
    model = build_model("tfa/r101_voc_base.py", {"task.backbone": "resnet18"})
    model.init_weights()
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    # The two memory layouts sum in different orders, which is visible in float32 on some CPUs.
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    torch.testing.assert_close(
        model.train().backbone.double()(images)[-1], reference.double().forward_features(images)
    )
