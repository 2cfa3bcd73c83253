"""The components of the dinov2_s recipe."""

import math

import pytest
import timm
import torch
from helpers import SMALL_DINOV2
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import build_model, compute_losses, make_batch
from timm.layers import Attention
from torch.nn import functional as F
from torchvision.ops import roi_align

from mmsmile.models import AreaRoIExtractor, FeatureWindows, FrozenDINOv2, Replay, RoIMemory
from mmsmile.models.dense_heads.center_rpn import compute_center_targets
from mmsmile.models.layers.attention import CpuAwareAttention
from mmsmile.models.roi_heads.roi_extractors.area_pooling import pool_areas
from mmsmile.models.task_modules.padding import GroundTruth, pad_ground_truth
from mmsmile.ops.boxes import apply_deltas
from mmsmile.ops.resize import resize_to_fit

DINOV2_CONFIG = "fsce_smile/dinov2_s_voc_10shot.py"


def fill_base_class_memory(model):
    model.roi_head.memory.rows.normal_()
    model.roi_head.memory.writes[:15] = 1


def test_encoder_tokens_match_timm(real_data):
    encoder = FrozenDINOv2("dinov2_s", depths=[1 / 12, 2 / 12])
    encoder.load_pretrained("dinov2")
    reference = timm.create_model(encoder.timm_name, pretrained=True).eval()
    bgr = torch.randint(256, (3, 518, 518), generator=torch.Generator().manual_seed(0)).byte()
    mean = torch.tensor(reference.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(reference.pretrained_cfg["std"])[:, None, None]
    with torch.no_grad():
        intermediates = reference.forward_intermediates(
            ((bgr.flip(0) / 255 - mean) / std)[None],
            indices=[0, 1],
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
    expected = torch.cat(intermediates, 1)[0].permute(1, 2, 0)
    torch.testing.assert_close(encoder(bgr), expected, atol=1e-3, rtol=0)


def test_chunked_attention_matches_fused_kernel():
    torch.manual_seed(0)
    attention = CpuAwareAttention(32, 4, qkv_bias=True)
    tokens = 3 * torch.randn(2, 1100, 32)
    expected = Attention.forward(attention, tokens)
    torch.testing.assert_close(attention(tokens), expected)
    with torch.autocast("cpu"):
        assert (attention(tokens) - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.parametrize("grid_size", [1, 5])
def test_area_pooling_matches_densely_sampled_roi_align(device, grid_size):
    features = torch.randn(12, 15, 3, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[2.0, 3.0, 9.5, 8.2], [6.0, 6.0, 6.4, 7.0]])
    expected = roi_align(
        features.permute(2, 0, 1)[None], [boxes], grid_size, sampling_ratio=200, aligned=True
    )
    pooled = pool_areas(features[None].to(device), boxes[None].to(device), grid_size, scale=1.0)
    actual = pooled.cpu().view(2, grid_size, grid_size, 3).permute(0, 3, 2, 1)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_area_extractor_preserves_roi_order_across_images():
    features = torch.stack([torch.full((9, 9, 1), value) for value in (1.0, 2.0)])
    rois = torch.tensor([[image_index, 40.0, 40, 70, 70] for image_index in (0, 0, 1, 1)])
    pooled = AreaRoIExtractor(14, size=1)([features, features], rois)
    torch.testing.assert_close(pooled, torch.tensor([[1.0, 1], [1, 1], [2, 2], [2, 2]]))


def test_delta_decoding_matches_mmdetection():
    # mmdet.models is importable only after mmsmile.models has installed the mmcv adapter.
    from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox

    boxes = torch.tensor([[10.0, 20, 50, 40]] * 2)
    deltas = torch.tensor([[0.1, -0.2, 0.3, 9], [0, 0, -9, 0]])
    torch.testing.assert_close(apply_deltas(boxes, deltas), delta2bbox(boxes, deltas))


def test_center_targets_match_worked_example():
    points = torch.tensor([[30.0, 30], [40, 30], [30, 50], [100, 100]])
    gt_boxes = torch.tensor([[0.0, 0, 60, 60], [98, 98, 104, 104]])
    gt = pad_ground_truth([gt_boxes], [torch.zeros(2)], gt_boxes.device)
    valid = torch.ones(1, 4, dtype=torch.bool)
    targets, gt_indices, target_sums = compute_center_targets(points, valid, gt, min_std=5)
    assert targets[0].tolist() == pytest.approx([1, math.exp(-0.5), math.exp(-2), 1])
    assert gt_indices[0].tolist() == [0, 0, 0, 1]
    assert target_sums[0].tolist() == pytest.approx([1 + math.exp(-0.5) + math.exp(-2)] * 3 + [1])


@given(st.integers(0, 10**6), st.integers(8, 40), st.integers(8, 40))
def test_boxes_stay_aligned_with_tokens_after_crop_and_paste(seed, height, width):
    torch.manual_seed(seed)
    token_boxes = [(0, 1, 3, 3), (width - 2, height - 3, width, height)]
    tokens = torch.zeros(height, width, 1)
    for label, (x1, y1, x2, y2) in enumerate(token_boxes, start=1):
        tokens[y1:y2, x1:x2] = label
    gt_boxes = 14.0 * torch.tensor(token_boxes)
    gt = pad_ground_truth([gt_boxes] * 2, [torch.tensor([1, 2])] * 2, tokens.device)
    original_tokens = tokens.clone()
    windows = FeatureWindows(14, side=12, pastes=1)([tokens, tokens], gt)
    for window, boxes, labels, valid in zip(windows.tokens, *windows.gt, strict=True):
        assert valid.any()
        assert max(window.shape) <= 12
        is_in_box = torch.zeros_like(window, dtype=torch.bool)
        for (x1, y1, x2, y2), label in zip((boxes[valid] / 14).int(), labels[valid], strict=True):
            assert (window[y1:y2, x1:x2] == label).float().mean() >= 0.65
            is_in_box[y1:y2, x1:x2] = True
        # Only an object that is almost entirely outside the window may lose its box.
        assert (window[~is_in_box] > 0).sum() <= 1
    assert torch.equal(tokens, original_tokens)


@given(st.integers(1, 300), st.integers(1, 300))
def test_resize_to_fit_reaches_size_limit_and_preserves_aspect_ratio(height, width):
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    _, resized_height, resized_width = resize_to_fit(image, (64, 48)).shape
    scale = min(64 / max(height, width), 48 / min(height, width))
    assert abs(resized_height - height * scale) <= 1
    assert abs(resized_width - width * scale) <= 1


def test_memory_returns_rois_with_their_labels(device):
    memory = RoIMemory(num_classes=3, width=1, slots=2).to(device)
    labels = torch.tensor([0, 3, 0, 1, 3, 2], device=device)
    for iteration in range(3):
        memory.store_rois((labels + 10.0 * iteration)[:, None], labels, frozen_labels=[1])
    assert memory.writes.tolist() == [3, 0, 3]
    pooled, sampled_labels, valid = memory.sample_rois([0, 1], slot_count=50)
    assert valid.all()
    assert set(sampled_labels.tolist()) == {0, 3}
    # The first iteration's slot has been overwritten.
    assert set((pooled[:, 0] - sampled_labels).tolist()) == {10, 20}
    _, _, valid = memory.sample_rois([1], slot_count=50)
    assert not valid.any()


def test_replay_gradient_is_zero_until_logits_change():
    head = build_model(DINOV2_CONFIG, SMALL_DINOV2).roi_head.bbox_head.eval()
    replay = Replay(head, novel_labels=[3])
    pooled = torch.randn(6, head.pooled_dim)

    def compute_max_gradient(logit_offset):
        logits, deltas = head(pooled)
        all_logits = torch.cat([logits, head.compute_probe_logits(pooled)]).detach() + logit_offset
        all_logits[:, 3] = -50
        all_logits.requires_grad_()
        replay.compute_loss(pooled, all_logits[:6], all_logits[6:], deltas).backward()
        return all_logits.grad.abs().max()

    assert compute_max_gradient(0) < 1e-6
    assert compute_max_gradient(torch.eye(21)[0]) > 1e-3


def test_extracted_grid_has_feature_map_orientation():
    head = build_model(DINOV2_CONFIG, SMALL_DINOV2).roi_head
    features = torch.zeros(1, 20, 20, 32)
    features[:, :10] = 1
    boxes = torch.tensor([[[70.0, 70, 210, 210]]])
    pooled = head.bbox_roi_extractor.pool_boxes(features, features, boxes)
    grid = head.bbox_head.extract_grids(pooled)[0, 0]
    torch.testing.assert_close(grid, torch.tensor([1, 1, 0.5, 0, 0])[:, None].expand(5, 5))


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("objects", [[], [(0, (5, 5, 60, 70)), (17, (50, 40, 51, 96))]])
def test_every_trainable_parameter_has_finite_gradient(device, objects, amp):
    model = build_model(DINOV2_CONFIG, SMALL_DINOV2).to(device)
    fill_base_class_memory(model)
    with torch.autocast(device, enabled=amp):
        loss, _ = model.parse_losses(compute_losses(model, make_batch(objects, [])))
    loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != name.startswith(("backbone", "roi_head.replay")), name
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_window_padding_does_not_change_rpn_losses_or_proposals(device):
    model = build_model(DINOV2_CONFIG, SMALL_DINOV2).to(device).eval()
    tokens = torch.randn(1, 6, 7, model.backbone.out_channels, device=device)
    boxes = torch.tensor([[5.0, 5, 60, 70], [50, 40, 98, 84]])
    labels = torch.tensor([0, 17])
    image_sizes = torch.tensor([[98.0, 84]], device=device)
    results = []
    for padding in (0, 3):
        padded_tokens = F.pad(tokens, (0, 0, 0, padding, 0, 2 * padding))
        mask = padded_tokens.any(dim=3)
        # A second image with more boxes forces padding of the first image's ground truth.
        dummy_boxes = torch.zeros(2 + padding, 4)
        dummy_labels = dummy_boxes[:, 0].long()
        gt = pad_ground_truth([boxes, dummy_boxes], [labels, dummy_labels], tokens.device)
        gt = GroundTruth(*(field[:1] for field in gt))
        with torch.backends.cudnn.flags(allow_tf32=False):
            predictions = model.rpn_head(model.neck(padded_tokens, mask), mask)
        proposals = model.rpn_head.generate_proposals(predictions, image_sizes)
        losses = model.rpn_head.compute_losses(predictions, gt)
        results.append((losses, proposals.boxes[proposals.valid]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_smile_gradient_reaches_box_head_from_replayed_rois_only():
    model = build_model(DINOV2_CONFIG, SMALL_DINOV2)
    fill_base_class_memory(model)
    compute_losses(model, make_batch([]))["loss_intra"].backward()
    assert model.roi_head.bbox_head.shared_fcs[0].weight.grad.abs().sum() > 0
