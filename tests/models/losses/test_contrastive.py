"""The supervised contrastive loss, and FSCE's use of it."""

import math

import pytest
import torch
from mmengine.logging import MessageHub
from model_helpers import compute_comb_losses
from pytorch_metric_learning.losses import SupConLoss
from pytorch_metric_learning.reducers import DoNothingReducer

from mmsmile.models import CombHead, ContrastiveLoss


def test_loss_matches_worked_example():
    """Two RoIs of one class have cosine 0.6. A third has cosines 0 and 0.8 to them. τ is 0.2."""
    embeddings = torch.tensor([[1.0, 0], [0.6, 0.8], [0, 1]])
    first_anchor_loss = -(3 - math.log(math.exp(3) + math.exp(0))) / 2
    second_anchor_loss = -(3 - math.log(math.exp(3) + math.exp(4))) / 2
    expected = 0.1 * (first_anchor_loss + second_anchor_loss + 0) / 3
    loss = ContrastiveLoss(loss_weight=0.1)(embeddings, torch.tensor([0, 0, 1]))
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("labels", [[], [0], [0, 1]])
def test_loss_and_gradient_are_zero_without_positive_pair(labels, device):
    embeddings = torch.randn(len(labels), 4, device=device, requires_grad=True)
    loss = ContrastiveLoss()(embeddings, torch.tensor(labels, device=device))
    loss.backward()
    assert loss == 0
    assert not embeddings.grad.any()


@pytest.mark.parametrize("iou_threshold", [0.0, 0.7])
def test_fsce_loss_matches_pytorch_metric_learning(iou_threshold):
    """The threshold selects anchors only. Unlike SupCon, FSCE counts the anchor in its divisor."""
    torch.manual_seed(0)
    features = torch.randn(40, 8)
    labels = torch.randint(4, (40,))
    ious = torch.rand(40)
    head = CombHead(
        8, dict(type="mmdet.ContrastiveLoss"), iou_threshold=iou_threshold, contrast_all=True
    )
    supcon = SupConLoss(0.2, reducer=DoNothingReducer())
    supcon_losses = supcon(head(features), labels)["loss"]["losses"]
    class_sizes = labels.bincount()[labels]
    expected = (supcon_losses * (class_sizes - 1) / class_sizes)[ious >= iou_threshold].mean()
    losses = compute_comb_losses(head, features, labels, ious, background_label=3)
    torch.testing.assert_close(losses["loss_comb"], expected)


def test_loss_weight_halves_at_each_milestone():
    head = CombHead(8, dict(type="mmdet.ContrastiveLoss"), halve_at=[0.4, 0.75])
    features = torch.randn(6, 8)
    labels = torch.arange(6) % 2
    message_hub = MessageHub.get_instance("halving")
    values = []
    for iteration in (39, 40, 74, 75):
        message_hub.update_info_dict({"iter": iteration, "max_iters": 100})
        head.update_schedule()
        losses = compute_comb_losses(head, features, labels, torch.ones(6), background_label=2)
        values.append(losses["loss_comb"].item())
    assert [value / values[0] for value in values] == [1, 0.5, 0.5, 0.25]
