import torch
from torch import nn

from mmsmile.models.layers.linear import CpuAwareLinear, replace_linear_layers


class CustomLinear(nn.Linear):
    pass


def test_replacement_preserves_parameters_mode_and_random_state():
    nested = nn.Sequential(nn.Linear(4, 2, bias=False).requires_grad_(False))
    model = nn.Sequential(nn.Linear(3, 4), nested, CustomLinear(2, 1)).eval()
    inputs = torch.randn(5, 3)
    expected_output = model(inputs)
    expected_parameters = [(name, id(value)) for name, value in model.named_parameters()]
    random_state = torch.get_rng_state()

    assert replace_linear_layers(model) is model

    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(model[0]) is CpuAwareLinear
    assert type(nested[0]) is CpuAwareLinear
    assert type(model[2]) is CustomLinear
    assert [(name, id(value)) for name, value in model.named_parameters()] == expected_parameters
    assert not any(module.training for module in model.modules())
    assert torch.equal(model(inputs), expected_output)
