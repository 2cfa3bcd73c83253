"""The NMS and attention operators against torchvision and torch."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import nms

from mmsmile.ops.nms import compute_nms_mask
from mmsmile.ops.short_attention import attend_short


@pytest.mark.parametrize("max_count", [5, 3000])
def test_nms_mask_matches_torchvision(device, max_count):
    generator = torch.Generator().manual_seed(0)
    corners = 100 * torch.rand(3, 2300, 2, generator=generator)
    boxes = torch.cat([corners, corners + 40 * torch.rand(3, 2300, 2, generator=generator)], dim=2)
    valid = torch.rand(3, 2300, generator=generator) < torch.tensor([[1], [0.5], [0]])
    expected = torch.zeros_like(valid)
    for image_index in range(3):
        for start, end in pairwise((0, 2000, 2001, 2300)):
            indices = torch.arange(start, end)[valid[image_index, start:end]]
            kept_indices = nms(
                boxes[image_index, indices], torch.arange(len(indices), 0.0, -1), 0.4
            )
            expected[image_index, indices[kept_indices[:max_count]]] = True
    actual = compute_nms_mask(boxes.to(device), valid.to(device), [2000, 1, 299], 0.4, max_count)
    assert torch.equal(actual.cpu(), expected)


def test_suppressed_box_does_not_suppress_others(device):
    """Each box overlaps only its neighbors, so matrix NMS methods need one iteration per box."""
    starts = torch.arange(200.0, device=device)
    boxes = torch.stack([starts, 0 * starts, starts + 2, 0 * starts + 1], dim=1)[None]
    keep = compute_nms_mask(boxes, starts[None] >= 0, [200], 0.3, 200)
    assert keep[0].tolist() == [True, False] * 100


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("token_count", [9, 49])
def test_short_attention_matches_scaled_dot_product_attention(dtype, tolerance, token_count):
    torch.manual_seed(0)
    qkv = torch.randn(5, token_count, 3, 4, 32, device="cuda", dtype=dtype, requires_grad=True)
    actual = attend_short(qkv).double()
    expected = F.scaled_dot_product_attention(*qkv.double().permute(2, 0, 3, 1, 4)).transpose(1, 2)
    output_gradient = torch.randn_like(expected)
    results = [
        (output, *torch.autograd.grad(output, qkv, output_gradient))
        for output in (actual, expected)
    ]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
