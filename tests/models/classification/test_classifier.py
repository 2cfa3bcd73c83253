import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from speed_rows.plain_episodes import make_plain

from mmsmile.models.classification.classifier import RelationClassifier
from mmsmile.models.classification.encoder import FusedInputBlock, pool_second_order
from mmsmile.models.classification.heads import compute_soft_relation

ARL_OPTIONS = dict(alpha=0.3, beta=0.2, gamma=0.1, absolute_feedback=True, relative_feedback=True)


def build_classifier(learner="relation", image_size=28, **options):
    torch.manual_seed(0)
    sizes = {"shots": 2, "num_classes": 7, "vector_size": 14}
    model = RelationClassifier(learner, image_size, **sizes | options)
    for name, parameter in model.relative.named_parameters():
        if name.endswith("weight"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def build_episode(image_size=28):
    generator = torch.Generator().manual_seed(1)
    images = torch.randint(
        256, (2, 3, 3, image_size, image_size), generator=generator, dtype=torch.uint8
    )
    vectors = torch.rand(2, 14, generator=generator)
    return {"images": images, "shots": 2, "labels": torch.tensor([5, 1]), "vectors": vectors}


def compute_losses_and_gradients(model, episode):
    torch.manual_seed(2)
    losses = model(**episode, mode="loss")
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


@given(st.integers(0, 1000), st.floats(0.5, 50))
def test_soft_relation_is_symmetric_and_one_for_equal_vectors(seed, tau):
    vectors = torch.rand(4, 6, generator=torch.Generator().manual_seed(seed))[[0, 1, 2, 3, 0]]
    soft_labels = compute_soft_relation(vectors, vectors, tau)
    assert torch.equal(soft_labels, soft_labels.T)
    assert (soft_labels > 0).all()
    assert (soft_labels <= 1).all()
    assert soft_labels[0, 4] == 1
    assert (soft_labels.diagonal() == 1).all()
    assert soft_labels[0, 1] < 1


def test_soft_relation_and_pooling_match_known_values():
    soft_labels = compute_soft_relation(torch.tensor([[0.0, 0]]), torch.tensor([[3.0, 4]]), tau=50)
    assert soft_labels.item() == pytest.approx(math.exp(-0.5))
    # The autocorrelation matrix is [[50, 0.05], [0.05, 0.0001]], over two positions.
    pooled = pool_second_order(torch.tensor([[[[10.0, 0]], [[0.01, 0.01]]]]))[0, 0]
    assert pooled[0].tolist() == pytest.approx([1, math.tanh(100 * 0.05 / 100.0002)])


@given(st.integers(0, 1000), st.floats(0.01, 100))
def test_pooling_is_symmetric_and_invariant_to_permutation_and_scale(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    maps = torch.rand(2, 64, 3, 4, generator=generator)
    pooled = pool_second_order(maps)
    order = torch.randperm(12, generator=generator)
    torch.testing.assert_close(pooled, pooled.mT)
    torch.testing.assert_close(pool_second_order(scale * maps.flatten(2)[..., order, None]), pooled)


def test_pooling_of_zeros_has_finite_gradient():
    maps = torch.zeros(1, 64, 2, 2, requires_grad=True)
    pooled = pool_second_order(maps)
    pooled.sum().backward()
    assert not pooled.any()
    assert maps.grad.isfinite().all()


@pytest.mark.parametrize(
    ("learner", "size", "feature_count"),
    [("relation", 84, 576), ("relation", 28, 64), ("sosn", 84, 256)],
)
def test_feature_sizes_match_published_architectures(learner, size, feature_count):
    model = build_classifier(learner, size)
    assert model.encode_images(torch.zeros(2, 3, size, size)).shape[2] == {84: 19, 28: 5}[size]
    assert model.relative.same_class[0].in_features == feature_count


@pytest.mark.parametrize("learner", ["relation", "sosn"])
def test_zero_loss_weights_without_feedback_match_base_learner(learner):
    base_model = build_classifier(learner)
    arl_model = build_classifier(learner, arl=dict(alpha=0, beta=0, gamma=0))
    assert not arl_model.load_state_dict(base_model.state_dict(), strict=False).unexpected_keys
    base_losses, base_gradients = compute_losses_and_gradients(base_model, build_episode())
    arl_losses, arl_gradients = compute_losses_and_gradients(arl_model, build_episode())
    assert len(arl_losses) == 4
    assert sum(arl_losses.values()) == base_losses["loss_relation"]
    torch.testing.assert_close(
        {name: arl_gradients[name] for name in base_gradients}, base_gradients
    )


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize(("learner", "size"), [("relation", 28), ("relation", 48), ("sosn", 28)])
def test_summed_convolutions_equal_stacked_pairs(learner, size, supervised, device):
    model = build_classifier(
        learner, size, arl=ARL_OPTIONS, num_classes=7 * supervised, views=2
    ).to(device)
    episode = model.data_preprocessor.cast_data(build_episode(size))
    if not supervised:
        episode["images"] = episode["images"][:1, :2]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected_losses, expected_gradients = compute_losses_and_gradients(
            make_plain(copy.deepcopy(model)), episode
        )
        losses, gradients = compute_losses_and_gradients(model, episode)
    torch.testing.assert_close(losses, expected_losses)
    assert len(losses) == 3 + supervised
    for name, gradient in gradients.items():
        assert (gradient - expected_gradients[name]).norm() < 0.01 * expected_gradients[
            name
        ].norm(), name


def test_fused_input_block_matches_unfused_batchnorm():
    torch.manual_seed(0)
    fused_block = FusedInputBlock(3, 0, True).double()
    torch.nn.init.normal_(fused_block.norm.weight)
    reference_block = make_plain(copy.deepcopy(fused_block))
    images = 1 + torch.randn(7, 3, 83, 83).double()
    for training in (True, True, False):
        outputs = [block.train(training)(images) for block in (fused_block, reference_block)]
        torch.testing.assert_close(*outputs)
        for output in outputs:
            output.square().mean().backward()
    torch.testing.assert_close(fused_block.state_dict(), reference_block.state_dict())
    torch.testing.assert_close(
        *(
            [parameter.grad for parameter in block.parameters()]
            for block in (fused_block, reference_block)
        )
    )


def test_class_descriptors_follow_training_shot_count():
    maps = torch.rand(3, 2, 64, 4, 4, generator=torch.Generator().manual_seed(0))
    two_shot_model = build_classifier("sosn", shots=2)
    one_shot_model = build_classifier("sosn", shots=1)
    torch.testing.assert_close(
        two_shot_model.compute_class_descriptors(maps), pool_second_order(maps.sum(dim=1))
    )
    mean = (pool_second_order(maps[:, 0]) + pool_second_order(maps[:, 1])) / 2
    torch.testing.assert_close(one_shot_model.compute_class_descriptors(maps), mean)
    torch.testing.assert_close(
        build_classifier("sosn", num_classes=0).compute_class_descriptors(maps), mean
    )
    torch.testing.assert_close(
        build_classifier(shots=2).compute_class_descriptors(maps[:, :1]), 2 * maps[:, 0]
    )


@pytest.mark.parametrize(
    ("jitter", "changes_colors"), [((0, 0), False), ((0.2, 0), True), ((0, 0.1), True)]
)
def test_nonzero_jitter_changes_view_colors(jitter, changes_colors):
    model = build_classifier(num_classes=0, jitter=jitter)
    views = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: views.append((inputs[0] + 2) / 4))
    color = torch.tensor([150, 100, 50], dtype=torch.uint8)[:, None, None]
    model(color.expand(1, 2, 3, 28, 28), mode="loss")
    assert ((views[0] - color / 255).abs().max() > 1e-3) == changes_colors


@pytest.mark.parametrize("is_centered", [False, True])
def test_backgrounds_are_shuffled_only_for_centered_objects(is_centered):
    model = build_classifier(num_classes=0, jitter=(0, 0), centred=is_centered)
    views = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: views.append((inputs[0] + 2) / 4))
    black_and_white = torch.tensor([0, 255], dtype=torch.uint8)[:, None, None, None]
    model(black_and_white.expand(1, 2, 3, 28, 28), mode="loss")
    assert views[0][:, 0, 14, 14].round().tolist() == [0] * 4 + [1] * 4
    assert (views[0].flatten(1).std(dim=1).max() > 0.01) == is_centered


@pytest.mark.parametrize("feedback_option", ["absolute_feedback", "relative_feedback"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_feedback_path_propagates_relation_gradient(feedback_option, is_enabled):
    model = build_classifier(arl=ARL_OPTIONS | {feedback_option: is_enabled})
    model(**build_episode(), mode="loss")["loss_relation"].backward()
    head = model.absolute if feedback_option == "absolute_feedback" else model.relative.semantic
    gradients = [parameter.grad for parameter in head.parameters()]
    assert all(
        (gradient is not None and bool(gradient.any())) == is_enabled for gradient in gradients
    )


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_score_ignores_labels_and_by_default_other_queries(batch_statistics):
    model = build_classifier(arl=ARL_OPTIONS, batch_statistics=batch_statistics).eval()
    scores = []
    model.relative.register_forward_hook(
        lambda module, inputs, logits: scores.append(logits[0][0, :, 0])
    )
    episode = build_episode()
    initial_state_dict = copy.deepcopy(model.state_dict())
    model(**episode)
    model(episode["images"], shots=2)
    episode["images"][1, 2] = 0
    model(**episode)
    assert torch.equal(scores[0], scores[1])
    assert torch.equal(scores[0], scores[2]) != batch_statistics
    torch.testing.assert_close(model.state_dict(), initial_state_dict)


def test_unsupervised_loss_is_mean_squared_error_of_three_grids():
    model = build_classifier(num_classes=0, views=3)
    scores = []
    model.relative.register_forward_hook(
        lambda module, inputs, logits: scores.extend(logits[0].sigmoid())
    )
    loss = model(build_episode()["images"][:1, :2], mode="loss")["loss_relation"]
    xx_scores, yy_scores, xy_scores = scores
    squared_error = (
        (xx_scores - 1).square().sum() + (yy_scores - 1).square().sum() + xy_scores.square().sum()
    )
    torch.testing.assert_close(loss, squared_error / (3 * 3**2))
