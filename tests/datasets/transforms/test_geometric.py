import numpy as np
import pytest
from mmengine.registry import init_default_scope

from mmsmile.datasets.transforms.geometric import CropAroundBox, RandomScale, RandomScaleAndCrop


@pytest.mark.parametrize(
    ("image_size", "short_sides"),
    [((1333, 800), set(range(480, 801, 32))), ((800, 600), {480, 512, 544, 576, 600})],
)
def test_training_sizes_are_bounded_by_the_test_size(image_size, short_sides):
    init_default_scope("mmdet")
    np.random.seed(0)
    transform = RandomScaleAndCrop(image_size)
    shapes = [
        transform({"img": np.zeros((50, 50, 3), np.uint8)})["img"].shape[:2] for _ in range(150)
    ]
    assert {height for height, width in shapes if height == width} == short_sides
    assert any(height != width for height, width in shapes)
    assert max(map(max, shapes)) <= image_size[0]


def test_crop_contains_the_center_of_a_box():
    np.random.seed(0)
    side_lengths = set()
    for box in [(0, 0, 4, 4), (96, 96, 100, 100)] * 50:
        sample = {"img": np.zeros((100, 100, 3)), "gt_bboxes": np.array([box], np.float32)}
        cropped = CropAroundBox(0.9)(sample)
        ((x1, y1, x2, y2),) = cropped["gt_bboxes"].tolist()
        assert min(x2 - x1, y2 - y1) >= 2
        side_lengths.update(cropped["img"].shape[:2])
    assert side_lengths == set(range(90, 101))


@pytest.mark.parametrize(("min_fraction", "min_short_side"), [(0.6, 480), (0.8, 640), (1.0, 800)])
def test_random_scale_matches_the_short_sides_of_detectron2(min_fraction, min_short_side):
    expected = [(1333, short_side) for short_side in range(min_short_side, 801, 32)]
    assert RandomScale([1333, 800], min_fraction).scales == expected
