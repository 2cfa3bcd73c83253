"""The RoI classifiers, their margins, and distillation."""

import math

import pytest
import torch
from helpers import SMALL_RCNN
from model_helpers import build_model, compute_losses, make_batch
from torch import nn

from mmsmile.models import CosineClassifier, CosineMarginClassifier, ETFClassifier, Teacher
from mmsmile.models.roi_heads.cls_predictors.cosine_margin import fuse_proposals


def assert_values_close(actual, expected):
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)


def set_weight(classifier, values):
    classifier.weight.data = torch.tensor(values, dtype=torch.float32)


def test_cosine_classifier_normalizes_weight_in_place_in_training():
    classifier = CosineClassifier(2, 2)
    set_weight(classifier, [[2, 0], [0, -5]])
    features = torch.tensor([[3.0, 4]])
    assert_values_close(classifier.eval()(features), [[12, -16]])
    assert_values_close(classifier.weight, [[2, 0], [0, -5]])
    logits = classifier.train()(features)
    logits[0, 0].backward()
    assert_values_close(logits, [[12, -16]])
    assert_values_close(classifier.weight, [[1, 0], [0, -1]])
    # Normalizing within the autograd graph would give (0, 8): no component parallel to the weight
    # vector, and half of the orthogonal one.
    assert_values_close(classifier.weight.grad, [[12, 16], [0, 0]])


def test_proposal_fusion_matches_equations():
    torch.manual_seed(0)
    features = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    normalized = [vector / (vector.norm() + 1e-5) for vector in features]
    attention = [
        [math.exp(-(normalized[i] @ normalized[j]).item()) * (i != j) for j in range(5)]
        for i in range(5)
    ]
    fused = []
    for i in range(5):
        context = sum(
            attention[i][j] / (sum(attention[j]) + 1e-5) * normalized[j] for j in range(5)
        )
        fused.append(0.8 * normalized[i] + 0.2 * context / (context.norm() + 1e-5))
    expected = torch.stack(fused)
    actual = fuse_proposals(features, 0.2)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn(5, 3, dtype=torch.float64)
    torch.testing.assert_close(
        torch.autograd.grad(actual, features, output_gradient),
        torch.autograd.grad(expected, features, output_gradient),
    )


@pytest.mark.parametrize("roi_count", [0, 1])
def test_fusion_gradient_is_finite_with_fewer_than_two_rois(roi_count):
    features = torch.ones(roi_count, 3, requires_grad=True)
    CosineMarginClassifier(3, 2)(features).sum().backward()
    assert features.grad.isfinite().all()


def test_cosine_margin_does_not_apply_to_background():
    classifier = CosineMarginClassifier(2, 3, fusion=0)
    set_weight(classifier, [[2, 0], [0, 3], [-1, 0]])
    logits = classifier(torch.tensor([[3.0, 4]] * 2))
    assert_values_close(logits, [[12, 16, -12]] * 2)
    margin_logits = classifier.apply_margins(logits, torch.tensor([1, 2]))
    assert_values_close(margin_logits, [[12, 12, -12], [12, 16, -12]])
    margin_logits[0, 1].backward()
    assert_values_close(classifier.scale_factor.grad, [0.8 - 0.2])


def test_inference_fuses_proposals_per_image():
    options = SMALL_RCNN | {"task.backbone": "resnet18", "model.test_cfg.rcnn.score_thr": 0}
    model = build_model("agcm/r101_voc_10shot.py", options).eval()
    with torch.no_grad():
        batched = model.test_step(make_batch([], []))[0].pred_instances
        unbatched = model.test_step(make_batch([]))[0].pred_instances
    torch.testing.assert_close(batched.scores, unbatched.scores)


def test_etf_frame_is_equiangular_and_frozen():
    classifier = ETFClassifier(8, 5)
    gram_matrix = classifier.frame @ classifier.frame.T
    assert_values_close(gram_matrix, (1.25 * torch.eye(5) - 0.25).tolist())
    trainable_names = [
        name for name, parameter in classifier.named_parameters() if parameter.requires_grad
    ]
    assert trainable_names == ["mapping.weight"]
    classifier.mapping.weight.data = 2 * torch.eye(8)
    assert_values_close(classifier(classifier.frame[:1]), [[3, -0.75, -0.75, -0.75, -0.75]])


def test_etf_margins_follow_class_prior():
    classifier = ETFClassifier(4, 3, background_count=5, learn_margin=True)
    classifier.set_class_counts(torch.tensor([4, 1]))
    logits = torch.zeros(1, 3)
    labels = torch.tensor([0])
    assert_values_close(classifier.apply_margins(logits, labels).exp(), [[0.4, 0.1, 0.5]])
    classifier.margin.data[0] = -math.log(3)  # 2 · sigmoid(margin) is then 1/2.
    weights = [0.4**0.5, 0.1, 0.5]
    expected = [[weight / sum(weights) for weight in weights]]
    assert_values_close(classifier.apply_margins(logits, labels).exp(), expected)


def test_distillation_matches_worked_example():
    """With zero logits, the teacher predicts its prior, (0.75, 0.25). The student is uniform."""

    class StubHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc_cls = ETFClassifier(2, 2, background_count=1)
            self.fc_cls.set_class_counts(torch.tensor([3]))

        def forward(self, pooled):
            return self.fc_cls(pooled), None

    losses = Teacher(StubHead()).compute_losses(
        pooled=torch.zeros(3, 2),
        logits=torch.ones(3, 2),
        labels=torch.zeros(3),
        cross_entropy=torch.tensor(4.0),
        valid=torch.ones(3, dtype=torch.bool),
    )
    divergence = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    actual = {name: loss.item() for name, loss in losses.items()}
    assert actual == pytest.approx({"loss_cls": 2, "loss_distill": divergence / 2})


def test_margins_apply_in_training_but_not_in_inference():
    model = build_model("digeo/r101_voc_base.py", SMALL_RCNN | {"task.backbone": "resnet18"})
    classifier = model.roi_head.bbox_head.fc_cls
    classifier.set_class_counts(torch.full([20], 150))
    classifier.frame.zero_()
    # Without ground truth, every RoI is background, whose prior is 7000 / 10000.
    assert compute_losses(model, make_batch([]))["loss_cls"].item() == pytest.approx(-math.log(0.7))
    model.roi_head.test_cfg.score_thr = 0
    with torch.no_grad():
        scores = model.eval().test_step(make_batch([]))[0].pred_instances.scores
    assert scores.tolist() == pytest.approx([1 / 21] * 100)
