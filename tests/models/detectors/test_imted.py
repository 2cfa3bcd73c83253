"""The components of imTED."""

import pytest
import torch
from helpers import ROOT
from model_helpers import build_model, compute_losses, make_batch
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F
from torchvision.ops import roi_align

from mmsmile.models import EncoderRoIExtractor, LevelNeck, PyramidViT
from mmsmile.models.layers.transformer import resize_position_embedding


def test_encoder_matches_timm_without_final_norm():
    reference = VisionTransformer(
        embed_dim=32, depth=2, num_heads=2, num_classes=0, final_norm=False
    )
    backbone = PyramidViT(32, 2, 2)
    assert not backbone.load_state_dict(reference.state_dict(), strict=False).unexpected_keys
    images = torch.randn(2, 3, 224, 224)
    levels = backbone(images)
    assert [level.shape[2] for level in levels] == [56, 28, 14, 7]
    expected = reference.forward_features(images)[:, 1:]
    torch.testing.assert_close(levels[2].flatten(2).transpose(1, 2), expected)


def test_position_embedding_is_interpolated_at_imted_coordinates():
    pos_embed = torch.randn(1, 197, 3)
    ys, xs = ((torch.arange(length) + 0.5) / (length + 0.1) * 2 - 1 for length in (7, 20))
    points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)[None]
    grid = pos_embed[:, 1:].view(1, 14, 14, 3).permute(0, 3, 1, 2)
    expected = F.grid_sample(grid, points, "bicubic", padding_mode="border", align_corners=False)
    actual = resize_position_embedding(pos_embed, 7, 20)
    torch.testing.assert_close(actual, expected.flatten(2).transpose(1, 2), atol=1e-4, rtol=0)


def test_activation_checkpointing_preserves_gradients():
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        vit = PyramidViT(32, 3, 2, drop_path=0.5, checkpointing=checkpointing)
        vit(torch.randn(4, 3, 32, 64))[2].square().sum().backward()
        gradients.append(vit.pos_embed.grad)
    torch.testing.assert_close(*gradients)


def test_neck_has_no_top_down_path():
    levels = [torch.randn(1, 8, size, size, requires_grad=True) for size in (16, 8, 4, 2)]
    outputs = LevelNeck(8, 4)(levels)
    outputs[0].square().sum().backward()
    assert [level.grad is not None for level in levels] == [True, False, False, False]
    assert torch.equal(outputs[4], outputs[3][..., :1, :1])
    assert outputs[5] is levels[2]


def test_modulator_adds_level_that_matches_roi_size():
    levels = [torch.randn(1, 4, 512 // stride, 512 // stride) for stride in (4, 8, 16, 32, 64)]
    levels.append(torch.randn(1, 6, 32, 32))
    rois = torch.tensor([[0.0, 0, 0, size, size] for size in (111, 113, 225, 449)])
    extractor = EncoderRoIExtractor(6, modulator_channels=4)
    single_scale = roi_align(levels[5], rois, 7, 1 / 16, aligned=True)
    torch.testing.assert_close(extractor(levels, rois), single_scale)
    factor = torch.nn.init.normal_(extractor.modulator.factor)[:, None, None]
    multi_scale = []
    for index, stride in enumerate((4, 8, 16, 32)):
        projected = extractor.modulator.project(levels[index])
        multi_scale.append(roi_align(projected, rois[index, None], 7, 1 / stride, aligned=True))
    expected = single_scale + factor * torch.cat(multi_scale)
    torch.testing.assert_close(extractor(levels, rois), expected)


def test_vit_b_shapes_match_released_checkpoints():
    with torch.device("meta"):
        state_dict = build_model(ROOT / "configs/imted/vit_b_coco_30shot.py").state_dict()
    expected = {
        "backbone.pos_embed": (1, 197, 768),
        "backbone.blocks.11.attn.qkv.weight": (2304, 768),
        "backbone.fpn1.3.weight": (768, 768, 2, 2),
        "neck.lateral_convs.3.conv.weight": (256, 768, 1, 1),
        "neck.fpn_convs.0.ln.bias": (256,),
        "rpn_head.rpn_reg.weight": (12, 256, 1, 1),
        "roi_head.bbox_head.decoder_pos_embed": (1, 197, 512),
        "roi_head.bbox_head.decoder_blocks.7.mlp.fc1.weight": (2048, 512),
        "roi_head.bbox_head.fc_cls.weight": (81, 512),
        "roi_head.bbox_head.fc_reg.weight": (320, 512),
    }
    assert {key: state_dict[key].shape for key in expected} == expected
    assert not any(key.startswith("backbone.norm") for key in state_dict)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_keeps_boxes_in_float32(device, dtype):
    options = {"model.roi_head.bbox_roi_extractor.modulator_channels": 16}
    model = build_model(options=options).to(device)
    with torch.autocast(device, dtype):
        loss, _ = model.parse_losses(compute_losses(model, make_batch([(7, (8, 8, 60, 50))], [])))
        data = model.data_preprocessor(make_batch([]))
        feature_maps = model.eval().extract_feat(data["inputs"])
        proposals = model.rpn_head.predict(feature_maps, data["data_samples"])[0]
        detections = model.predict(data["inputs"], data["data_samples"])[0].pred_instances
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for instances in (proposals, detections):
        assert len(instances) > 0
        assert instances.bboxes.dtype == instances.scores.dtype == torch.float32
