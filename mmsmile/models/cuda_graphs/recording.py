"""The forward and the backward graph of a function at one set of input shapes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from mmsmile.models.cuda_graphs.recorder import GraphRecorder

ALIGNMENT_BYTES = 512


def describe_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy the metadata of tensors without their storage.

    Args:
        tensors: Tensors on any device.

    Returns:
        Dense meta tensors with the same shapes, layouts, data types and `requires_grad`.
    """
    return [torch.empty_like(t, device="meta", requires_grad=t.requires_grad) for t in tensors]


def list_buffers(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> list[Sequence[Tensor]]:
    """List templates for the static buffers of a `Recording`.

    Args:
        inputs: The function's input tensors.
        outputs: Its output tensors.
        parameters: The trainable parameters that it reads.

    Returns:
        Five groups: inputs, outputs, input gradients, output gradients and parameter gradients.
    """
    differentiable_inputs = [tensor for tensor in inputs if tensor.requires_grad]
    differentiable_outputs = [tensor for tensor in outputs if tensor.requires_grad]
    return [inputs, outputs, differentiable_inputs, differentiable_outputs, parameters]


def count_bytes(tensor: Tensor) -> int:
    """Compute the size of a tensor in an `Arena`.

    Args:
        tensor: A tensor on any device.

    Returns:
        Its size in bytes, rounded up to a multiple of `ALIGNMENT_BYTES`.
    """
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT_BYTES


class Arena:
    """One storage for the static inputs, outputs and gradients of several recordings.

    Args:
        byte_count: The size of the storage.
        device: The device of the storage.

    Attributes:
        replay_count: The number of forward replays. Each overwrites the previous one's tensors.
    """

    def __init__(self, byte_count: int, device: torch.device) -> None:
        self.storage = torch.empty(byte_count, dtype=torch.uint8, device=device).untyped_storage()
        self.replay_count = 0

    def allocate(self, groups: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        """Allocate consecutive buffers from offset 0, overlapping those of earlier calls.

        Args:
            groups: Groups of template tensors.

        Returns:
            One buffer with the shape, layout and data type of each template, in the same groups.
        """
        offset = 0
        buffers: list[list[Tensor]] = [[] for _ in groups]
        for group, group_buffers in zip(groups, buffers, strict=True):
            for template in describe_tensors(group):
                # Not views of one tensor, which would share a version counter.
                buffer = torch.empty(0, dtype=template.dtype, device=self.storage.device)
                buffer.set_(
                    self.storage, offset // template.itemsize, template.shape, template.stride()
                )
                group_buffers.append(buffer)
                offset += count_bytes(template)
        return buffers


class Recording:
    """The forward graph of a function, and its backward graph if any output is differentiable.

    Args:
        function: Maps the list of input tensors to the list of output tensors.
        inputs: Templates of the input tensors.
        outputs: Templates of the output tensors.
        parameters: The trainable parameters that `function` reads.
        arena: An arena large enough for `list_buffers(inputs, outputs, parameters)`.
        recorder: The recorder whose memory pool belongs to `arena`.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        parameters: Sequence[nn.Parameter],
        arena: Arena,
        recorder: GraphRecorder,
    ) -> None:
        self.arena = arena
        self.recorder = recorder
        (
            self.inputs,
            self.outputs,
            self.input_gradients,
            self.output_gradients,
            self.parameter_gradients,
        ) = arena.allocate(list_buffers(inputs, outputs, parameters))
        self.input_requires_grad = [tensor.requires_grad for tensor in inputs]
        self.output_requires_grad = [tensor.requires_grad for tensor in outputs]
        self.has_gradient: list[bool] = []
        leaves = [
            buffer.detach().requires_grad_(requires_grad)
            for buffer, requires_grad in zip(self.inputs, self.input_requires_grad, strict=True)
        ]
        results: list[Tensor] = []

        def run_forward() -> None:
            # A weight that autocast had cast outside the graph would never be cast again.
            torch.clear_autocast_cache()
            try:
                results.extend(function(leaves))
            finally:
                torch.clear_autocast_cache()
            copy_tensors(self.outputs, results)

        def run_backward() -> None:
            with torch.autocast(arena.storage.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    list(compress(results, self.output_requires_grad)),
                    [*compress(leaves, self.input_requires_grad), *parameters],
                    self.output_gradients,
                    allow_unused=True,
                )
            self.has_gradient = [gradient is not None for gradient in gradients]
            buffers = compress(
                [*self.input_gradients, *self.parameter_gradients], self.has_gradient
            )
            copy_tensors(list(buffers), list(compress(gradients, self.has_gradient)))

        self.replay_forward = recorder.record(run_forward)
        if any(self.output_requires_grad):
            self.replay_backward = recorder.record(run_backward)


class Replay(torch.autograd.Function):
    """A `Recording` as one autograd node, so that DDP, loss scaling and accumulation apply."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Replay the forward graph.

        Args:
            ctx: The autograd context.
            recording: The graphs to replay.
            *tensors: The inputs, followed by the trainable parameters.

        Returns:
            Copies of the output buffers.
        """
        copy_tensors(recording.inputs, tensors[: len(recording.inputs)])
        recording.replay_forward()
        recording.arena.replay_count += 1
        ctx.recording = recording
        ctx.replay_count = recording.arena.replay_count
        outputs = tuple(buffer.clone() for buffer in recording.outputs)
        is_constant = [not requires_grad for requires_grad in recording.output_requires_grad]
        ctx.mark_non_differentiable(*compress(outputs, is_constant))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Replay the backward graph.

        Args:
            ctx: The autograd context.
            *output_gradients: The gradient of each output.

        Returns:
            The gradient of each argument of `forward`, or None where it has none.

        Raises:
            RuntimeError: A later replay has overwritten the activations.
        """
        # The losses may outlive the step, and must not keep the graphs' memory alive.
        recording = ctx.recording
        ctx.recording = None
        if recording is None or ctx.replay_count != recording.arena.replay_count:
            raise RuntimeError(
                "A later pass has overwritten the activations of this CUDA graph. For several "
                "forward or backward passes per step, set MMSMILE_DISABLE_CUDA_GRAPHS=1."
            )
        copy_tensors(
            recording.output_gradients,
            list(compress(output_gradients, recording.output_requires_grad)),
        )
        recording.replay_backward()
        copies = [buffer.clone() for buffer in recording.input_gradients]
        if recording.parameter_gradients:
            copies += torch._foreach_mul(recording.parameter_gradients, 1)
        gradients = (
            gradient if has_gradient else None
            for gradient, has_gradient in zip(copies, recording.has_gradient, strict=True)
        )
        input_gradients = [
            next(gradients) if requires_grad else None
            for requires_grad in recording.input_requires_grad
        ]
        # The remaining gradients are the parameters'.
        return None, *input_gradients, *gradients


@torch.no_grad()
def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors pairwise, with few kernel launches.

    Args:
        targets: The destination tensors.
        sources: One source tensor for each of `targets`.
    """
    # torch fuses a list only if it has one data type, and each pair has equal strides.
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[source.dtype, source.stride() == target.stride()].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])
