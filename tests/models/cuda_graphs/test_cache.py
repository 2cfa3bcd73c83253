"""Replayed graphs against eager steps. On a CPU the graphs are emulated."""

import copy
import weakref

import pytest
import torch
from graph_emulation import EmulatedRecorder, FilledArena
from helpers import FEW_SHOT_CONFIG, SMALL_DINOV2, SMALL_RCNN
from model_helpers import build_model, compute_losses, make_batch
from torch import nn

from mmsmile.models import ETFClassifier
from mmsmile.models.cuda_graphs import cache
from mmsmile.models.cuda_graphs.cache import GraphCache

RCNN_OPTIONS = {key: value for key, value in SMALL_RCNN.items() if "dataloader" not in key}
RCNN_OPTIONS |= {"task.backbone": "resnet18"}


@pytest.fixture(autouse=True)
def emulate_graphs(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(cache, "GraphRecorder", EmulatedRecorder)
        monkeypatch.setattr(cache, "Arena", FilledArena)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def compute_step(model, seed):
    """Return the losses and gradients of a batch whose values, not shapes, depend on `seed`."""
    data = make_batch([(seed, (4, 4, 44 + seed, 40)), (7, (30, 20, 90, 62 + seed))], [])
    data["inputs"] = [image.roll(seed, dims=2) for image in data["inputs"]]
    torch.manual_seed(seed)
    model.zero_grad()
    total, losses = model.parse_losses(compute_losses(model, data))
    total.backward()
    return dict(losses), {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (FEW_SHOT_CONFIG, {"model.roi_head.bbox_roi_extractor.modulator_channels": 16}),
        ("agcm/r101_voc_10shot.py", RCNN_OPTIONS),
        ("digeo_smile/r101_voc_10shot.py", RCNN_OPTIONS),
        ("pdc_smile/dinov2_s_voc_10shot.py", SMALL_DINOV2),
    ],
    ids=["pdc_smile", "agcm", "digeo_smile", "dinov2"],
)
def test_replayed_steps_match_eager_steps(config, options, device):
    model = build_model(config, options).to(device)
    for module in model.modules():
        if isinstance(module, ETFClassifier):
            module.set_class_counts(torch.arange(20))
    if model.roi_head.memory is not None:
        model.roi_head.memory.rows.normal_()
        model.roi_head.memory.writes[:15] = 1
    for seed in range(3):
        # A copy has no graphs, so its first step is eager.
        expected_losses, expected_gradients = compute_step(copy.deepcopy(model), seed)
        losses, gradients = compute_step(model, seed)
        torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-4)
        assert gradients.keys() == expected_gradients.keys()
        for key, expected in expected_gradients.items():
            assert (gradients[key] - expected).norm() <= 1e-2 * expected.norm() + 1e-5, key
        with torch.no_grad():
            for parameter in model.roi_head.parameters():
                parameter.mul_(0.95)
    assert [len(graphs.recordings) for graphs in model.graphs.values()] in ([1], [1, 1])


def test_gradients_are_scaled_and_accumulated_over_shapes(device):
    layer = nn.Linear(3, 1).to(device)
    unused_layer = nn.Linear(1, 1).to(device)
    graphs = GraphCache()
    total_sample_count = 0
    for sample_count in (2, 2, 500, 500, 2, 500):
        inputs = torch.ones(sample_count, 3, device=device, requires_grad=True)
        (4 * graphs(layer, [layer, unused_layer], inputs).sum()).backward()
        total_sample_count += sample_count
        assert layer.weight.grad.tolist() == [[4 * total_sample_count] * 3]
        torch.testing.assert_close(inputs.grad, 4 * layer.weight.expand_as(inputs))
    assert len(graphs.recordings) == 2
    assert unused_layer.weight.grad is None


def test_changed_setting_or_weight_invalidates_graph(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.LeakyReLU(0.5)).to(device)
    graphs = GraphCache()
    value = torch.ones(1, 1, device=device)
    for weight, slope in ((-1.0, 0.5), (-1.0, 0.25), (-8.0, 0.25)):
        if model[0].weight.item() != weight:
            model[0].weight = nn.Parameter(torch.full_like(value, weight))
        model[1].negative_slope = slope
        assert [graphs(model, [model], value).item() for _ in range(3)] == [weight * slope] * 3
        assert graphs.recordings


def test_synchronizing_function_runs_eagerly(device):
    def sum_positives(values):
        return (values[values > 0] + 0 * torch.rand_like(values[0])).sum()

    graphs = GraphCache()
    for values in ([1.0, -2], [-3.0, 4], [5.0, 6]):
        total = graphs(sum_positives, [], torch.tensor(values, device=device))
        assert total.item() == sum(value for value in values if value > 0)
    assert not graphs.recordings


def test_third_party_modules_and_hooks_run_on_every_call(device):
    class CallCountingModule(nn.Module):
        def forward(self, value):
            calls.append("module")
            return value + 1

    calls = []
    hooked_module = nn.ReLU()
    hooked_module.register_forward_hook(lambda *_: calls.append("hook"))
    for module in (CallCountingModule(), hooked_module):
        graphs = GraphCache()
        for _ in range(4):
            graphs(module, [module], torch.ones(1, device=device))
    assert calls == ["module"] * 4 + ["hook"] * 4


def test_backward_after_overwritten_activations_raises(device):
    layer = nn.Linear(1, 1).to(device)
    graphs = GraphCache()
    outputs = [graphs(layer, [layer], torch.ones(1, device=device)) for _ in range(3)]
    with pytest.raises(RuntimeError, match="MMSMILE_DISABLE_CUDA_GRAPHS"):
        outputs[1].backward()


def test_loss_does_not_keep_released_graphs_alive(device):
    layer = nn.Linear(1, 1).to(device)
    graphs = GraphCache()
    for _ in range(2):
        loss = graphs(layer, [layer], torch.ones(1, device=device))
        loss.backward()
    arena = weakref.ref(next(iter(graphs.recordings.values())).arena)
    graphs.release()
    assert arena() is None
    assert loss.grad_fn is not None
