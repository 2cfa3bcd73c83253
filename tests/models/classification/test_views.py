import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.models.classification.views import (
    KEY_TAU,
    build_center_masks,
    build_views,
    sample_views,
    shuffle_backgrounds,
)


def test_view_and_key_match_augmentation_parameters():
    image = 0.2 + 0.4 * torch.rand(1, 3, 8, 8)
    # No rotation, no flips, the full area, and no color jitter.
    identity_parameters = torch.tensor([[0, 0, 0, 1 - 1e-7, *[0.5] * 7]])

    def build_view(parameter_index, value):
        return build_views(
            image, identity_parameters.index_fill(1, torch.tensor(parameter_index), value)
        )

    for (actual, key), expected, expected_key_bits in [
        (build_view(0, 0), image, [0, 9]),
        (build_view(0, 0.25), image.rot90(1, (2, 3)), [1, 9]),
        (build_view(1, 0.9), image.flip(3), [0, 4, 9]),
        (build_view(2, 0.9), image.flip(2), [0, 5, 9]),
        (build_view(7, 0.75), 1.2 * image, [0, 9, 10]),
    ]:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert key[0].nonzero()[:, 0].tolist() == expected_key_bits


def test_key_tau_is_median_squared_key_distance():
    torch.manual_seed(0)
    keys = sample_views(torch.rand(300, 1, 4, 4))[1]
    assert torch.pdist(keys).square().median().item() == pytest.approx(KEY_TAU)


def test_center_mask_is_one_half_at_its_radius():
    small_mask, large_mask = build_center_masks(5, torch.tensor([0.5, 1.0]))[:, 0]
    # 1 / (1 + e^5) is 0.0067.
    assert small_mask[2].tolist() == pytest.approx([0.0067, 0.5, 0.9933, 0.5, 0.0067], abs=1e-4)
    assert large_mask[0, 2] == large_mask[2, 4] == 0.5
    torch.testing.assert_close(small_mask, small_mask.rot90())


@given(image_count=st.integers(1, 9), size=st.integers(22, 40), seed=st.integers(0, 99))
def test_shuffle_backgrounds_keeps_centers_and_permutes_corners(image_count, size, seed):
    torch.manual_seed(seed)
    gray_levels = torch.arange(image_count).float()
    shuffled = shuffle_backgrounds(
        gray_levels[:, None, None, None].expand(-1, 3, size, size)
    ).round()
    assert torch.equal(shuffled[:, 0, size // 2, size // 2], gray_levels)
    assert torch.equal(shuffled[:, 0, 0, 0].sort().values, gray_levels)
