"""Linear layers that are fast in float32 on a CPU."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Below this many multiplications, setting up a convolution costs more than it saves.
MIN_CONVOLUTION_MULTIPLY_COUNT = 2**25


class CpuAwareLinear(nn.Linear):
    """An `nn.Linear` that computes large float32 products on a CPU as convolutions.

    torch dispatches matrix products to MKL, and convolutions to oneDNN, which is twice as fast on
    AMD CPUs.
    """

    @classmethod
    def build_from_linear(cls, linear: nn.Linear) -> "CpuAwareLinear":
        """Build an equivalent layer without consuming random numbers.

        Args:
            linear: The layer to replace.

        Returns:
            A layer with the same `weight` and `bias` objects and the same training mode.
        """
        # Initialization on the meta device does not advance the random number generator.
        layer = cls(linear.in_features, linear.out_features, device="meta")
        layer.weight = linear.weight
        layer.bias = linear.bias
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: (..., in_features) inputs.

        Returns:
            (..., out_features) outputs.
        """
        if (
            torch.is_autocast_enabled("cpu")
            or torch.compiler.is_compiling()
            or not x.is_cpu
            or x.numel() * self.out_features < MIN_CONVOLUTION_MULTIPLY_COUNT
        ):
            return super().forward(x)
        return compute_linear_by_convolution(x, self.weight, self.bias)


def compute_linear_by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` as a 1×1 convolution.

    Args:
        x: (..., in_features) inputs.
        weight: The (out_features, in_features) weight.
        bias: The (out_features,) bias, if any.

    Returns:
        (..., out_features) outputs.
    """
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    # The dilation does not affect the result. Without it, single-threaded torch falls back to MKL.
    image = F.conv2d(image, weight[..., None, None], bias, dilation=2)
    return image.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


def replace_linear_layers(module: ModuleT) -> ModuleT:
    """Replace, in place, each `nn.Linear` submodule by a `CpuAwareLinear` with its parameters.

    Subclasses of `nn.Linear` are not replaced. Hooks are not transferred, so register them later.

    Args:
        module: A newly built module, such as one of timm or MMDetection.

    Returns:
        `module`.
    """
    for path, submodule in list(module.named_modules(remove_duplicate=False)):
        if type(submodule) is nn.Linear:
            module.set_submodule(path, CpuAwareLinear.build_from_linear(submodule))
    return module
