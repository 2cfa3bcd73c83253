"""The module state that a recorded CUDA graph depends on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.dist import get_world_size
from torch import nn

# A replay runs no Python. Other packages' modules may count steps or use the host's RNG.
STATELESS_PACKAGES = (
    "mmsmile.",
    "torch.nn.",
    "timm.layers.",
    "timm.models.vision_transformer",
    "mmcv.cnn.",
    "mmcv.ops.",
    "mmdet.models.backbones.resnet",
    "mmdet.models.layers.res_layer",
    "mmdet.models.losses.",
    "mmdet.models.necks.fpn",
    "mmdet.models.roi_heads.bbox_heads.",
    "mmengine.model.",
)
SCALAR_TYPES = frozenset({bool, int, float, str})


def describe_modules(roots: Sequence[nn.Module]) -> tuple[list[Any], list[nn.Parameter]] | None:
    """Collect the module state whose change invalidates a recorded graph.

    Args:
        roots: The modules that a computation uses, with their submodules.

    Returns:
        A comparable state, and the trainable parameters. None if the modules must run eagerly.
    """
    state: list[Any] = []
    trainable: dict[int, nn.Parameter] = {}
    pending = list(roots)
    while pending:
        module = pending.pop()
        if not _is_recordable(module):
            return None
        state += [value for value in vars(module).values() if type(value) in SCALAR_TYPES]
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                state.append((tensor.data_ptr(), tensor.requires_grad))
                if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                    trainable[id(tensor)] = tensor
        pending += [child for child in module._modules.values() if child is not None]
    return state, list(trainable.values())


def _is_recordable(module: nn.Module) -> bool:
    # NCCL needs all ranks to record a collective together, and input shapes differ by rank.
    if type(module) is nn.SyncBatchNorm and module.training and get_world_size() > 1:
        return False
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return not has_hooks and type(module).__module__.startswith(STATELESS_PACKAGES)


@contextmanager
def alias_parameters(
    roots: Sequence[nn.Module], parameters: Sequence[nn.Parameter]
) -> Iterator[list[nn.Parameter]]:
    """Temporarily replace parameters by new autograd leaves on the same storage.

    The gradient accumulators of the originals belong to the default stream, with which a capture
    must not synchronize.

    Args:
        roots: The modules that contain `parameters`, directly or in submodules.
        parameters: The parameters to replace.

    Yields:
        The replacements, in the order of `parameters`.
    """
    aliases = {id(parameter): nn.Parameter(parameter.detach()) for parameter in parameters}
    replaced = [
        (module, name, parameter)
        for module in nn.ModuleList(roots).modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) in aliases
    ]
    try:
        for module, name, parameter in replaced:
            setattr(module, name, aliases[id(parameter)])
        yield list(aliases.values())
    finally:
        for module, name, parameter in replaced:
            setattr(module, name, parameter)
