import http.server
import threading
from argparse import Namespace
from functools import partial
from urllib.parse import urlparse

import cv2
import pytest
import torch
from helpers import BASE_CONFIG
from model_helpers import build_model
from safetensors.torch import save_file
from torch.nn import functional as F

from mmsmile.config.loading import load_config
from mmsmile.models.layers.transformer import build_sincos_position_embedding
from mmsmile.models.weights.mae import read_mae_weights
from mmsmile.utils.errors import UserError


@pytest.fixture
def mae_weights():
    """Random weights for the demo's model, under the names that MAE's authors use."""
    weights = {"mask_token": torch.zeros(1), "decoder_norm.weight": torch.zeros(64)}
    for key, value in build_model(BASE_CONFIG).state_dict().items():
        name = key.removeprefix("backbone.").removeprefix("roi_head.bbox_head.")
        if name != key and not name.startswith(("fpn", "fc_", "decoder_box_norm")):
            weights[name] = torch.randn_like(value)
    return weights


def build_initialized_model(tmp_path, weights, **options):
    torch.save({"model": weights, "args": Namespace(lr=1)}, tmp_path / "mae.pth")
    options["pretrained"] = str(tmp_path / "mae.pth")
    model = build_model(BASE_CONFIG, {f"model.{key}": value for key, value in options.items()})
    model.init_weights()
    return model


def test_init_weights_does_not_overwrite_pretrained_weights(tmp_path, mae_weights):
    model = build_initialized_model(tmp_path, mae_weights)
    head = model.roi_head.bbox_head
    assert torch.equal(
        model.backbone.blocks[1].mlp.fc1.weight, mae_weights["blocks.1.mlp.fc1.weight"]
    )
    assert torch.equal(head.norm.weight, mae_weights["norm.weight"])
    assert torch.equal(head.decoder_pos_embed, mae_weights["decoder_pos_embed"])
    assert torch.equal(
        head.decoder_blocks[0].attn.qkv.bias, mae_weights["decoder_blocks.0.attn.qkv.bias"]
    )
    assert head.decoder_box_norm.weight.eq(1).all()
    # PyTorch's U(±1/√64), not MMDetection's N(0, 0.01²).
    assert 0.11 < head.fc_cls.weight.abs().max() <= 1 / 8


def test_default_mae_download_is_cached_only_if_complete(tmp_path, mae_weights, monkeypatch):
    """A local server replaces the host, and serves a file with the published layout."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    default_url = urlparse(load_config("pdc_smile/vit_b_coco_base.py").model.pretrained)
    assert default_url.path == "/mae/pretrain/mae_pretrain_vit_base_full.pth"
    path = tmp_path / default_url.path.lstrip("/")
    path.parent.mkdir(parents=True)
    torch.save({"model": mae_weights, "args": Namespace(norm_pix_loss=True), "epoch": 1599}, path)
    content = path.read_bytes()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}{default_url.path}"
        model = build_model(BASE_CONFIG, {"model.pretrained": url})
        try:
            path.write_bytes(content[:1000])
            with pytest.raises(UserError, match="truncated"):
                model.init_weights()
            path.write_bytes(content)
            read_mae_weights(url)
        finally:
            server.shutdown()
    model = build_model(BASE_CONFIG, {"model.pretrained": url})
    model.init_weights()
    assert torch.equal(
        model.roi_head.bbox_head.decoder_embed.bias, mae_weights["decoder_embed.bias"]
    )


def test_encoder_only_weights_require_random_decoder(tmp_path, mae_weights):
    encoder_weights = {
        key: value for key, value in mae_weights.items() if not key.startswith("decoder")
    }
    with pytest.raises(UserError, match=r"holds no decoder.*random_decoder=True"):
        build_initialized_model(tmp_path, encoder_weights)
    model = build_initialized_model(tmp_path, encoder_weights, random_decoder=True)
    assert torch.equal(model.backbone.cls_token, mae_weights["cls_token"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"blocks.1.norm1.bias": None}, "Missing keys: backbone.blocks.1.norm1.bias"),
        ({"blocks.2.norm1.bias": torch.zeros(64)}, "Unexpected keys: backbone.blocks.2.norm1.bias"),
        ({"norm.bias": torch.zeros(9)}, r"\[9\] in the file, \[64\] in the model"),
    ],
)
def test_mismatched_weights_raise(tmp_path, mae_weights, overrides, message):
    with pytest.raises(UserError, match=message):
        build_initialized_model(
            tmp_path,
            {key: value for key, value in (mae_weights | overrides).items() if value is not None},
        )


def test_transformers_directory_is_converted_to_mae_keys(tmp_path):
    layer = "decoder.decoder_layers.3"
    bias_values = {
        f"attention.attention.{name}": value for value, name in enumerate(("query", "key", "value"))
    }
    bias_values |= {"attention.output.dense": 3, "output.dense": 4}
    weights = {f"{layer}.{name}.bias": torch.tensor([value]) for name, value in bias_values.items()}
    save_file(weights, tmp_path / "model.safetensors")
    assert {key: value.tolist() for key, value in read_mae_weights(str(tmp_path)).items()} == {
        "decoder_blocks.3.attn.qkv.bias": [0, 1, 2],
        "decoder_blocks.3.attn.proj.bias": [3],
        "decoder_blocks.3.mlp.fc2.bias": [4],
    }


def test_missing_file_raises(tmp_path):
    with pytest.raises(UserError, match=r"no file .*absent\.pth"):
        read_mae_weights(str(tmp_path / "absent.pth"))


@torch.no_grad()
def test_published_weights_reconstruct_masked_patches(real_data):
    """The encoder and box head reconstruct masked patches only if every key is mapped correctly."""
    model = build_model(
        "imted/vit_b_voc_base.py", {"model.pretrained": "facebook/vit-mae-base"}
    ).eval()
    model.init_weights()
    vit = model.backbone
    head = model.roi_head.bbox_head
    mae_weights = read_mae_weights("facebook/vit-mae-base")
    torch.testing.assert_close(build_sincos_position_embedding(512), head.decoder_pos_embed)

    bgr_image = cv2.imread(str(real_data / "VOCdevkit/VOC2007/JPEGImages/000003.jpg"))
    pixels = torch.from_numpy(cv2.resize(bgr_image, (224, 224), interpolation=cv2.INTER_AREA))
    image = model.data_preprocessor({"inputs": [pixels.permute(2, 0, 1)]})["inputs"]
    patches = image.view(3, 14, 16, 14, 16).permute(1, 3, 2, 4, 0).reshape(196, 768)
    is_visible = torch.cat([torch.tensor([True]), torch.rand(196) < 0.5])
    tokens = torch.cat([vit.cls_token, vit.patch_embed(image).flatten(2).mT], dim=1)
    tokens = torch.nn.Sequential(*vit.blocks)((tokens + vit.pos_embed)[:, is_visible])
    decoder_tokens = mae_weights["mask_token"].repeat(1, 197, 1)
    decoder_tokens[:, is_visible] = head.decoder_embed(head.norm(tokens))
    decoded = torch.nn.Sequential(*head.decoder_blocks)(decoder_tokens + head.decoder_pos_embed)[
        0, 1:
    ]
    decoded = F.layer_norm(
        decoded, [512], mae_weights["decoder_norm.weight"], mae_weights["decoder_norm.bias"]
    )
    reconstruction = F.linear(
        decoded, mae_weights["decoder_pred.weight"], mae_weights["decoder_pred.bias"]
    )
    is_masked = ~is_visible[1:]
    assert (
        F.mse_loss(reconstruction[is_masked], patches[is_masked]) < 0.35 * patches[is_masked].var()
    )
