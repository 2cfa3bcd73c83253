import numpy as np
import pytest
import torch

from mmsmile.ops.resize import resize_image, resize_in_strips
from mmsmile.ops.tiling import Tiling, merge_tile_detections
from mmsmile.utils.errors import UserError


def test_tiles_match_hand_computed_windows():
    tiles = Tiling(input_size=200, tile_size=100, overlap=0.25, levels=2).compute_tiles(60, 240)
    expected = [[0, 0, 100, 60], [70, 0, 170, 60], [140, 0, 240, 60], [0, 0, 240, 60]]
    assert tiles.windows.tolist() == expected
    assert tiles.tile_sizes.tolist() == [100, 100, 100, 300]
    assert tiles.input_shapes.tolist() == [[120, 200]] * 3 + [[40, 160]]


@pytest.mark.parametrize("seed", range(5))
def test_each_object_is_detected_once_and_whole(seed):
    """The simulated detector returns the visible part of each object, with a random score."""
    torch.manual_seed(seed)
    tiling = Tiling(input_size=448, tile_size=128, overlap=0.25, levels=4)
    image_size = torch.randint(100, 900, (2,))
    sizes = (4 * 2 ** (7 * torch.rand(200, 2))).minimum(image_size)
    starts = torch.rand(200, 2) * (image_size - sizes)
    gt_boxes = torch.cat([starts, starts + sizes], dim=1)
    tiles = tiling.compute_tiles(*image_size.flip(0).tolist())
    results = []
    for window, tile_size in zip(tiles.windows, tiles.tile_sizes, strict=True):
        visible = gt_boxes.clamp(window[:2].repeat(2), window[2:].repeat(2)) - window[:2].repeat(2)
        labels = (visible[:, 2:] > visible[:, :2]).all(dim=1).nonzero()[:, 0]
        boxes, indices = tiling.select_tile_boxes(visible[labels], window, tile_size, image_size)
        results.append((boxes, torch.rand(len(boxes)), labels[indices]))
    merged = merge_tile_detections(*map(torch.cat, zip(*results, strict=True)), image_size)
    boxes, scores, labels = merged
    assert sorted(labels.tolist()) == list(range(200))
    torch.testing.assert_close(boxes, gt_boxes[labels])
    assert scores.tolist() == sorted(scores.tolist(), reverse=True)


def test_a_coarse_level_drops_the_boxes_of_a_finer_one():
    tiling = Tiling(input_size=448, tile_size=128, overlap=0.25, levels=2)
    boxes = torch.tensor([[10.0, 10, 25, 25], [10, 10, 40, 15]])
    window = torch.tensor([0, 0, 300, 300])
    _, indices = tiling.select_tile_boxes(boxes, window, torch.tensor(384), window[2:])
    assert indices.tolist() == [1]


@pytest.mark.parametrize(
    ("key", "value"),
    [("tile_size", 3), ("tile_size", 99.5), ("overlap", 1.0), ("overlap", 64), ("levels", 99)],
)
def test_invalid_settings_are_named(key, value):
    with pytest.raises(UserError, match=f"tiling.{key} must be"):
        Tiling(**{"input_size": 448, "tile_size": 100, "overlap": 0.2, "levels": 1, key: value})


def test_resizing_in_strips_equals_resizing_at_once():
    image = np.random.default_rng(0).integers(256, size=(1100, 90, 3), dtype=np.uint8)
    expected = resize_image(torch.from_numpy(image).permute(2, 0, 1), (300, 25))
    assert torch.equal(resize_in_strips(image, (300, 25)), expected)
