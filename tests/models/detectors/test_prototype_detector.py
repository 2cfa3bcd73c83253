"""The components of `fit`'s detector: prototypes, pretrained heads and partial annotations."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_DINOV2
from model_helpers import compute_losses, make_batch
from safetensors.torch import load_file

from mmsmile.config.build import build_detector
from mmsmile.config.loading import CONFIG_ROOT, load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.models.layers.prototypes import WhitenedPrototypes
from mmsmile.models.roi_heads.detections import penalize_contained_boxes
from mmsmile.models.task_modules.padding import Proposals, pad_ground_truth
from mmsmile.models.task_modules.unannotated import find_unannotated_boxes, find_unannotated_points
from mmsmile.models.weights.head_expansion import expand_box_head
from mmsmile.models.weights.pretrained_heads import (
    PACKAGED_HEADS_DIRECTORY,
    load_pretrained_heads,
    select_class_agnostic_weights,
)
from mmsmile.utils.errors import UserError

CPU = torch.device("cpu")
PACKAGED_PATH = PACKAGED_HEADS_DIRECTORY / "dinov2_s_heads.safetensors"
OBJECTS = [(0, (5, 5, 60, 70)), (1, (50, 40, 90, 96))]


def build_fit_model(options=SMALL_DINOV2):
    torch.manual_seed(0)
    cfg = load_config(CONFIG_ROOT / "fit/new_model.py", options)
    cfg.task.update(base_classes=[], novel_classes=["a", "b", "c"], train_data="unused.json")
    return build_detector(resolve_config(cfg).model)


def make_ground_truth(*boxes_per_image):
    boxes = [torch.tensor(image_boxes).float().view(-1, 4) for image_boxes in boxes_per_image]
    return pad_ground_truth(boxes, [torch.zeros(len(item)).long() for item in boxes], CPU)


def test_prototype_similarity_matches_the_mahalanobis_cosine(device):
    generator = np.random.default_rng(0)
    tokens = generator.normal(size=(200, 6)) @ generator.normal(size=(6, 6)) + 3
    features = generator.normal(size=(5, 6))
    prototypes = WhitenedPrototypes(num_classes=3, channels=6, shrinkage=0.5).to(device)
    for chunk in np.split(tokens, [1, 70]):
        prototypes.update_whitening(torch.tensor(chunk, device=device))
    labels = torch.tensor([0, 0, -1, 1], device=device)
    prototypes.update_classes(torch.tensor(tokens[:4], device=device), labels)

    covariance = np.cov(tokens.T, bias=True)
    precision = np.linalg.inv(covariance + 0.5 * np.trace(covariance) / 6 * np.eye(6))
    vectors = np.vstack([features, tokens[:2].mean(axis=0), tokens[3]]) - tokens.mean(axis=0)
    products = vectors @ precision @ vectors.T
    norms = np.sqrt(products.diagonal())
    actual = prototypes(torch.tensor(features, device=device)).cpu().numpy()
    np.testing.assert_allclose(
        actual[:, :2], (products / np.outer(norms, norms))[:5, 5:], atol=1e-4
    )
    assert not actual[:, 2].any()


def test_constant_tokens_give_a_finite_whitening():
    prototypes = WhitenedPrototypes(num_classes=1, channels=4, shrinkage=1.5)
    prototypes.update_whitening(torch.ones(3, 4))
    assert prototypes(torch.ones(1, 4)).isfinite().all()


def test_only_a_box_inside_a_better_box_of_its_class_is_penalized():
    inner = [10.0, 10, 30, 30]
    boxes = torch.tensor([[0.0, 0, 100, 100], inner, inner, [90, 0, 110, 20], [60, 60, 70, 70]])
    scores = torch.tensor([0.8, 0.6, 0.6, 0.4, 0.9])
    labels = torch.tensor([0, 0, 1, 0, 0])
    actual = penalize_contained_boxes(boxes, scores, labels, penalty=0.5)
    assert actual.tolist() == pytest.approx([0.8, 0.3, 0.6, 0.35, 0.9], abs=1e-4)
    assert penalize_contained_boxes(boxes[:0], scores[:0], labels[:0], 0.5).shape == (0,)


def test_unannotated_regions_are_similar_and_apart_from_the_annotations():
    gt = make_ground_truth([[0, 0, 20, 20]], [])
    is_similar = torch.tensor([[True, True, True, False]] * 2)
    expected = [[False, False, True, False], [False] * 4]
    points = torch.tensor([[10.0, 10], [24, 10], [60, 10], [90, 10]])
    assert find_unannotated_points(points, is_similar, gt, margin=5).tolist() == expected
    boxes = torch.tensor([[x, 0.0, x + 20, 20] for x in (0, 14, 50, 80)]).expand(2, 4, 4)
    assert find_unannotated_boxes(boxes, is_similar, gt).tolist() == expected


@pytest.mark.parametrize(("ignore_similarity", "negative_count"), [(1, 1), (-1, 0)])
def test_localization_losses_match_worked_example(ignore_similarity, negative_count):
    head = build_fit_model().roi_head.bbox_head
    head.ignore_similarity = ignore_similarity
    boxes = torch.tensor([[[0.0, 0, 100, 62.5], [200, 200, 300, 300]]])
    rois = Proposals(boxes, torch.ones(1, 2, dtype=torch.bool))
    regression = torch.tensor([[[0.0, 0, 0, 0, 2]] * 2])
    pooled = torch.zeros(1, 2, head.pooled_dim)
    gt = make_ground_truth([[0, 0, 100, 100]])
    losses = head.compute_localization_losses(rois, pooled, regression, gt)
    # The IoU of 0.625 gives the quality target 0.5, and the distant box has the target 0.
    expected_quality_loss = np.log1p(np.exp(2)) - 2 * 0.5 / (1 + negative_count)
    assert losses["loss_quality"].item() == pytest.approx(expected_quality_loss, abs=1e-5)
    assert losses["loss_bbox"].item() == pytest.approx(2 * (1 - 0.625))


def test_only_large_boxes_are_regressed_twice():
    head = build_fit_model().roi_head.bbox_head.eval()
    with torch.no_grad():
        head.fc_reg.weight.zero_()
        # Each regression shifts a box by a tenth of its width.
        head.fc_reg.bias.copy_(torch.tensor([1.0, 0, 0, 0, 0]))
    proposals = torch.tensor([[0.0, 0, size, size] for size in (40, 84, 200)])
    boxes, scores = head.score_proposals(
        proposals, torch.ones(3), lambda _: torch.randn(3, head.pooled_dim), lambda boxes: boxes
    )
    assert boxes[:, 0].tolist() == pytest.approx([4, 1.5 * 8.4, 2 * 20], abs=1e-3)
    assert ((scores > 0) & (scores < 1)).all()


def test_classification_losses_do_not_reach_the_class_agnostic_layers():
    model = build_fit_model()
    losses = compute_losses(model, make_batch(OBJECTS))
    sum(losses[name] for name in ("loss_cls", "loss_probe", "loss_intra", "loss_inter")).backward()
    parameters = dict(model.named_parameters())
    assert all(parameters[key].grad is None for key in select_class_agnostic_weights(model))
    assert model.roi_head.bbox_head.fc_embed.weight.grad.any()


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("objects", [[], OBJECTS])
def test_a_step_has_finite_gradients_and_updates_the_present_classes(device, objects, amp):
    model = build_fit_model(SMALL_DINOV2 | {"model.partial_annotations": True}).to(device)
    with torch.autocast(device, enabled=amp):
        loss, _ = model.parse_losses(compute_losses(model, make_batch(objects, [])))
    loss.backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    counts = model.roi_head.bbox_head.prototypes.class_sums[:, -1]
    assert (counts > 0).tolist() == [bool(objects), bool(objects), False]


@pytest.mark.parametrize("is_partial", [False, True])
def test_partial_annotations_exclude_similar_proposals_from_sampling(is_partial, monkeypatch):
    options = {"model.partial_annotations": is_partial, "model.windows.pastes": 0}
    model = build_fit_model(SMALL_DINOV2 | options)
    model.roi_head.bbox_head.ignore_similarity = -1
    calls = []
    monkeypatch.setattr(model.roi_head, "compute_losses", lambda *args: calls.append(args) or {})
    compute_losses(model, make_batch([(0, (2, 2, 16, 16))]))
    _, proposals, gt = calls[0]
    is_apart = find_unannotated_boxes(proposals.boxes, proposals.valid, gt)
    assert is_apart.any() != is_partial


def test_prototypes_follow_their_class_names_into_a_larger_head():
    key = "roi_head.bbox_head.prototypes.class_sums"
    weights = {key: torch.tensor([[1.0], [2]])}
    expanded = expand_box_head(weights, ["a", "b"], {key: torch.zeros(3, 1)}, ["b", "c", "a"])
    assert expanded[key].flatten().tolist() == [2, 0, 1]


def test_the_default_model_starts_from_the_packaged_heads(monkeypatch):
    model = build_fit_model({})
    monkeypatch.setattr(model.backbone, "load_pretrained", lambda source: None)
    model.init_weights()
    expected = {key: value.float() for key, value in load_file(PACKAGED_PATH).items()}
    torch.testing.assert_close(select_class_agnostic_weights(model), expected, rtol=0, atol=0)
    assert sum(path.stat().st_size for path in PACKAGED_PATH.parent.glob("*.safetensors")) < 10**7


def test_mismatched_heads_are_skipped_if_packaged_and_rejected_if_requested(caplog):
    model = build_fit_model()
    expected = model.neck.project.weight.clone()
    load_pretrained_heads(model, "packaged", "dinov2_s")
    assert "no pretrained heads for dinov2_s" in caplog.text
    with pytest.raises(UserError, match="Shape mismatches"):
        load_pretrained_heads(model, str(PACKAGED_PATH), "dinov2_s")
    assert torch.equal(model.neck.project.weight, expected)


def test_no_benchmark_config_loads_pretrained_heads():
    """The packaged heads were trained on the boxes of the benchmarks' novel classes."""
    paths = [path for path in CONFIG_ROOT.rglob("*.py") if "pretrained_heads" in path.read_text()]
    assert paths == [CONFIG_ROOT / "fit/new_model.py"]


def test_the_pretraining_tool_writes_trained_heads_that_load(scenes, tmp_path):
    tool = runpy.run_path(str(Path(__file__).parents[3] / "tools/pretrain_heads.py"))
    options = ["model.pretrained=None", "model.backbone.depths=[0.09]", "channels=32"]
    options.append("model.roi_head.bbox_head.width=64")
    path = tmp_path / "heads.safetensors"
    arguments = [str(scenes / "test.json"), "--out", str(path), "--sizes", "84", "112"]
    tool["main"]([*arguments, "--views", "2", "--steps", "20", "--cfg-options", *options])
    model = build_fit_model()
    load_pretrained_heads(model, str(path), "dinov2_s")
    weights = load_file(path)
    assert torch.equal(model.neck.project.weight, weights["neck.project.weight"].float())
    # This bias is initialized to zero.
    assert weights["roi_head.bbox_head.fc_reg.bias"].all()
