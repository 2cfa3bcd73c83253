import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.models import Float32RoIExtractor
from mmsmile.ops.roi_align import roi_align
from mmsmile.utils.errors import UserError

coordinates = st.floats(-30, 70)
lengths = st.sampled_from([0, 1e-3, 4, 28, 300]) | st.floats(0, 80)
box_lists = st.lists(
    st.tuples(st.integers(0, 1), coordinates, coordinates, lengths, lengths), max_size=6
)


def assert_matches_torchvision(boxes, size, sample_count, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    level = torch.randn(2, 3, 9, 13, generator=generator, dtype=dtype).to(device)
    rois = level.new_tensor(
        [(image_index, x, y, x + width, y + height) for image_index, x, y, width, height in boxes]
    ).view(-1, 5)
    rois_in_cells = rois * rois.new_tensor([1, *[0.25] * 4])
    level_indices = rois[:, 0].long() * 0
    actual = roi_align([level.requires_grad_()], rois_in_cells, level_indices, size, sample_count)
    actual = actual.permute(0, 3, 1, 2)
    expected = torchvision.ops.roi_align(level, rois, size, 0.25, sample_count, aligned=True)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn(expected.shape, generator=generator).to(expected)
    gradients = [
        torch.autograd.grad(output, level, output_gradient) for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@given(box_lists, st.sampled_from([1, 3, 7]), st.sampled_from([0, 0, 2]))
def test_values_and_gradients_match_torchvision(boxes, size, sample_count):
    assert_matches_torchvision(boxes, size, sample_count)


@pytest.mark.parametrize("sample_count", [0, 2])
def test_out_of_bounds_and_empty_boxes_match_torchvision(device, sample_count):
    assert_matches_torchvision(
        [(0, -20, -9, 40, 30), (1, 45, 30, 30, 30), (1, 99, 99, 9, 9), (0, 8, 8, 0, 9)],
        7,
        sample_count,
        device,
        torch.float32,
    )


def test_unaligned_roi_align_is_rejected():
    with pytest.raises(UserError, match="SingleRoIExtractor"):
        Float32RoIExtractor(dict(type="RoIAlign", output_size=7, aligned=False), 1, [1])
