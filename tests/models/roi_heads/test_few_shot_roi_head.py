"""`FewShotRoIHead`, with its projection head and its extra proposals."""

import pytest
import torch
from helpers import FEW_SHOT_CONFIG, ROOT
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from model_helpers import build_model, compute_comb_losses, compute_losses, make_batch

from mmsmile.config.loading import load_config
from mmsmile.models import BoxJitter, CombHead
from mmsmile.models.roi_heads import embedding_bank
from mmsmile.models.task_modules.batch_random_sampler import sample_boxes
from mmsmile.models.task_modules.box_jitter import compute_box_offsets
from mmsmile.models.task_modules.padding import pad_ground_truth

# The first image has a base and a novel object, and the second another novel object.
IMAGE_OBJECTS = [[(0, (4, 4, 44, 40)), (7, (50, 40, 90, 90))], [(8, (20, 20, 70, 60))]]


def compute_seeded_losses(model, image_objects):
    torch.manual_seed(1)
    return compute_losses(model, make_batch(*image_objects))


def compute_roi_head_inputs(model):
    data = model.data_preprocessor(make_batch(*IMAGE_OBJECTS), training=True)
    feature_maps = model.extract_feat(data["inputs"])
    proposals = model.rpn_head.predict(feature_maps, data["data_samples"])
    return feature_maps, proposals, data["data_samples"]


def jitter_boxes(jitter, boxes):
    proposals = jitter(pad_ground_truth([boxes], [torch.zeros(len(boxes))], boxes.device))
    return proposals.boxes[proposals.valid]


def test_each_loss_term_is_logged_for_both_roi_sets():
    set_keys = {"loss_cls", "acc", "loss_bbox", "loss_intra", "loss_inter"}
    expected = {"loss_rpn_cls", "loss_rpn_bbox", *set_keys, *(f"extra_{key}" for key in set_keys)}
    assert set(compute_seeded_losses(build_model(), IMAGE_OBJECTS)) == expected


@pytest.mark.parametrize("term", ["loss_intra", "loss_inter", "extra_loss_intra"])
def test_smile_gradient_reaches_shared_layers_but_not_classifier(term, device):
    model = build_model().to(device)
    compute_seeded_losses(model, IMAGE_OBJECTS)[term].backward()
    head = model.roi_head.bbox_head
    for layer in (head.decoder_box_norm, head.decoder_blocks[0].attn.qkv, head.decoder_embed):
        assert layer.weight.grad.abs().sum() > 0
    assert head.fc_cls.weight.grad is None


def test_losses_match_standard_roi_head_without_optional_submodules():
    options = {
        "model.roi_head.comb_head": None,
        "model.roi_head.extra_proposals": None,
        "model.train_cfg.rcnn.sampler.num": 1000,
    }
    model = build_model(options=options)
    cfg = load_config(FEW_SHOT_CONFIG).model.roi_head
    cfg.bbox_head.num_classes = 9
    reference_cfg = dict(
        type="StandardRoIHead",
        bbox_roi_extractor=cfg.bbox_roi_extractor,
        bbox_head=cfg.bbox_head,
        train_cfg=model.train_cfg.rcnn,
    )
    reference_head = MODELS.build(reference_cfg)
    reference_head.load_state_dict(model.roi_head.state_dict())
    inputs = compute_roi_head_inputs(model)
    _, actual = model.parse_losses(model.roi_head.loss(*inputs))
    _, expected = model.parse_losses(reference_head.loss(*inputs))
    torch.testing.assert_close(actual, expected)


def test_extra_roi_set_is_weighted_and_normalized_separately():
    """With the RPN's proposals as extra proposals and no sampling limit, both sets are equal."""
    model = build_model(options={"model.train_cfg.rcnn.sampler.num": 1000})
    feature_maps, proposals, samples = compute_roi_head_inputs(model)
    proposal_iterator = iter(proposals)
    model.roi_head.extra_proposals = lambda gt_boxes: next(proposal_iterator).bboxes
    model.roi_head.extra_negative_fraction = None
    losses = model.roi_head.loss(feature_maps, proposals, samples)
    model.roi_head.extra_proposals = None
    for key, expected in model.roi_head.loss(feature_maps, proposals, samples).items():
        torch.testing.assert_close(losses[key], expected)
        torch.testing.assert_close(losses[f"extra_{key}"], expected * (0.1 if "loss" in key else 1))


@pytest.mark.parametrize(
    "config", [FEW_SHOT_CONFIG, ROOT / "configs/pdc/vit_t_voc_10shot.py"], ids=["smile", "pdc"]
)
def test_batch_without_boxes_gives_every_parameter_a_gradient(config, device):
    model = build_model(config).to(device)
    loss, terms = model.parse_losses(compute_seeded_losses(model, [[], []]))
    loss.backward()
    assert all(value.isfinite() for value in terms.values())
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_comb_head_excludes_background_and_low_iou_rois():
    head = CombHead(8, dict(type="mmdet.SMILeLoss", novel_labels=[1]), iou_threshold=0.7)
    features = torch.randn(5, 8)
    labels = torch.tensor([0, 1, 1, 2, 0])
    ious = torch.tensor([0.7, 1, 0.6, 0.9, 0.8])
    losses = compute_comb_losses(head, features, labels, ious, background_label=2)
    included_indices = [0, 1, 4]
    expected = head.loss_comb(head(features[included_indices]), labels[included_indices])
    torch.testing.assert_close(sum(losses.values()), expected)
    torch.testing.assert_close(head(features).norm(dim=1), torch.ones(5))
    assert head(features).shape == (5, 128)


def test_skip_single_label_counts_background_as_label():
    head = CombHead(8, dict(type="mmdet.ContrastiveLoss"), skip_single_label=True)
    features = torch.randn(4, 8)

    def compute_loss(labels):
        losses = compute_comb_losses(
            head, features, torch.tensor(labels), torch.ones(4), background_label=2
        )
        return losses["loss_comb"]

    assert compute_loss([0, 0, 0, 0]) == 0
    assert compute_loss([0, 0, 0, 2]) > 0


def test_smile_trains_mmdetection_faster_rcnn(device):
    init_default_scope("mmdet")
    config_text = "_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'"
    cfg = Config.fromstring(config_text, ".py").model
    cfg.backbone.update(depth=18, init_cfg=None)
    cfg.neck.in_channels = [64, 128, 256, 512]
    cfg.train_cfg.rcnn.sampler.num = 16
    comb_head = dict(type="CombHead", loss=dict(type="SMILeLoss", novel_labels=[7, 8]))
    cfg.roi_head.update(type="FewShotRoIHead", comb_head=comb_head)
    model = MODELS.build(cfg).to(device)
    losses = compute_seeded_losses(model, IMAGE_OBJECTS)
    (losses["loss_intra"] + losses["loss_inter"]).backward()
    assert model.roi_head.bbox_head.shared_fcs[0].weight.grad.abs().sum() > 0
    assert model.backbone.layer2[0].conv1.weight.grad.abs().sum() > 0


def test_jitter_offsets_have_configured_standard_deviations():
    torch.manual_seed(0)
    gt_boxes = torch.tensor([[0.0, 0, 100, 20], [50, 50, 60, 250]])
    stds = [0.02, 0.04, 0.06, 0.08]
    jittered_boxes = jitter_boxes(BoxJitter(stds, count=5000), gt_boxes)
    for boxes, gt_box in zip(jittered_boxes.split(5000), gt_boxes, strict=True):
        offsets = compute_box_offsets(boxes, gt_box.expand_as(boxes))
        assert offsets.std(dim=0).tolist() == pytest.approx(stds, rel=0.05)
        assert offsets.mean(dim=0).abs().max() < 0.004
    assert jittered_boxes.min() < 0
    assert jitter_boxes(BoxJitter(stds), torch.zeros(0, 4)).shape == (50, 4)


@pytest.mark.parametrize(("std", "max_slot_count"), [(0.07, 140), (0.25, 512)])
def test_extra_slot_count_bounds_sampled_box_count(std, max_slot_count):
    options = {
        "model.roi_head.extra_proposals.stds": [std] * 4,
        "model.train_cfg.rcnn.sampler.num": 512,
        "model.train_cfg.rcnn.sampler.pos_fraction": 0.25,
    }
    head = build_model(options=options).roi_head
    boxes = torch.tensor([[0.0, 0, 30, 50]]) + 100 * torch.arange(6)[:, None]
    gt = pad_ground_truth([boxes] * 200, [torch.zeros(6)] * 200, boxes.device)
    sampled = sample_boxes(head.bbox_assigner, head.bbox_sampler, head.extra_proposals(gt), gt)
    assert 128 <= sampled.valid.sum(dim=1).max() <= head._count_extra_slots(6) <= max_slot_count


def test_box_offsets_match_worked_example():
    boxes = torch.tensor([[0.0, 5, 20, 15]])
    gt_boxes = torch.tensor([[0.0, 0, 10, 40]])
    assert compute_box_offsets(boxes, gt_boxes).tolist() == [[0.5, -0.25, 1, -0.75]]


def capture_loss_inputs(head, features, labels, ious, background_label):
    """Return the embeddings and labels that `head` passes to its loss."""
    captured_inputs = []

    def record_inputs(*inputs):
        captured_inputs.extend(inputs)
        return {}

    head.loss_takes_membership = False
    head.loss_comb.terms = record_inputs
    compute_comb_losses(head, features, labels, ious, background_label)
    return captured_inputs


def test_comb_head_includes_background_without_projection():
    head = CombHead(
        2, dict(type="mmdet.ContrastiveLoss"), embed_channels=None, with_background=True
    )
    embeddings, labels = capture_loss_inputs(
        head,
        features=torch.tensor([[3.0, 4]] * 4),
        labels=torch.tensor([0, 1, 1, 2]),
        ious=torch.tensor([1.0, 1, 0, 0]),
        background_label=2,
    )
    assert labels.tolist() == [0, 1, 2]
    assert not list(head.parameters())
    torch.testing.assert_close(embeddings, torch.tensor([[0.6, 0.8]] * 3))


def test_embedding_bank_appends_latest_embeddings_of_each_class(device):
    bank_cfg = dict(per_class=2, num_classes=2)
    head = CombHead(4, dict(type="mmdet.ContrastiveLoss"), embed_channels=None, others=bank_cfg)
    bank = head.others.to(device)
    unit_vectors = torch.eye(4, device=device, requires_grad=True)
    valid = torch.tensor([True], device=device)
    for index, label in enumerate((0, 1, 1, 1)):
        bank(unit_vectors[[index]], torch.tensor([label], device=device), valid)
    embeddings, labels, valid = bank(unit_vectors[:1], torch.zeros(1, device=device).long(), ~valid)
    assert labels[valid].tolist() == [0, 1, 1]
    assert embeddings[valid].argmax(dim=1).tolist() == [0, 3, 2]
    assert not bank.kept.requires_grad


def test_embedding_bank_gathers_other_ranks_and_scales_local_gradient(monkeypatch):
    remote_batch = (torch.ones(2, 3), torch.tensor([5, 6]), torch.tensor([True, True]))
    monkeypatch.setattr(embedding_bank, "all_gather_object", lambda batch: [batch, remote_batch])
    monkeypatch.setattr(embedding_bank, "get_world_size", lambda: 2)
    local_embeddings = torch.zeros(1, 3, requires_grad=True)
    bank = embedding_bank.EmbeddingBank(3, gather=True)
    embeddings, labels, _ = bank(local_embeddings, torch.tensor([4]), torch.tensor([True]))
    embeddings.sum().backward()
    assert labels.tolist() == [4, 5, 6]
    # Twice the single-process gradient, because DDP averages over the two ranks.
    assert local_embeddings.grad.tolist() == [[2, 2, 2]]
