import numpy as np
import pytest
from PIL import Image

from mmsmile.datasets.transforms.orientations import list_orientations
from mmsmile.datasets.transforms.tiles import RandomTileView, TileView
from mmsmile.datasets.transforms.views import RandomView
from mmsmile.utils.errors import UserError

TILING = {"tile_size": 100, "overlap": 0.25, "levels": 2}
# The box with label n is drawn in channel n of a BGR image.
BOXES = [[30, 40, 48, 50], [500, 330, 512, 350], [200, 100, 262, 150]]


@pytest.fixture
def sample(tmp_path):
    pixels = np.zeros((400, 600, 3), np.uint8)
    for label, (x1, y1, x2, y2) in enumerate(BOXES):
        pixels[y1:y2, x1:x2, label] = 255
    Image.fromarray(pixels[..., ::-1]).save(tmp_path / "a.png")
    instances = [{"bbox": box, "bbox_label": label} for label, box in enumerate(BOXES)]
    return {
        "img_path": str(tmp_path / "a.png"),
        "width": 600,
        "height": 400,
        "instances": instances,
    }


def collect_views(transform, sample):
    """Return the distinct views, after checking their boxes against their pixels."""
    np.random.seed(0)
    views = {id(view["img"]): view for view in (transform(sample) for _ in range(200))}.values()
    for view in views:
        assert view["img"].shape[:2] == view["img_shape"]
        for box, label in zip(view["gt_bboxes"], view["gt_bboxes_labels"], strict=True):
            ys, xs = np.nonzero(view["img"][..., label] > 127)
            np.testing.assert_allclose(
                box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1
            )
    return views


def test_crops_cover_each_object_at_its_level_and_the_background(sample):
    views = collect_views(RandomTileView((200, 200), TILING, 24, rotate=True), sample)
    assert len(views) == 24
    assert max(max(view["img_shape"]) for view in views) == 200
    assert any(len(view["gt_bboxes"]) == 0 for view in views)
    for label, level_scale in enumerate([2, 2, 2 / 3]):
        scales = [view["scale_factor"][0] for view in views if label in view["gt_bboxes_labels"]]
        assert sum(0.7 < scale / level_scale < 1.1 for scale in scales) >= 4


def test_an_image_without_objects_gives_background_crops(sample):
    views = collect_views(RandomTileView((50, 50), TILING, 3), sample | {"instances": []})
    assert [view["gt_bboxes"].shape for view in views] == [(0, 4)] * 3


def test_boxes_follow_the_pixels_of_whole_images_in_each_orientation(sample):
    views = collect_views(RandomView((300, 300), 8, rotate=True), sample)
    assert sorted(view["img_shape"][0] > view["img_shape"][1] for view in views) == (
        [False] * 4 + [True] * 4
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((False, False, False), {"abcd"}),
        ((True, False, False), {"abcd", "badc"}),
        ((False, True, False), {"abcd", "cdab"}),
        ((True, True, False), {"abcd", "badc", "cdab", "dcba"}),
        ((False, False, True), {"abcd", "cadb", "dcba", "bdac"}),
        ((True, False, True), {"abcd", "cadb", "dcba", "bdac", "badc", "cdab", "acbd", "dbca"}),
    ],
)
def test_orientations_are_those_that_the_options_generate(options, expected):
    image = np.array([["a", "b"], ["c", "d"]])
    actual = ["".join(item.transform_image(image).ravel()) for item in list_orientations(*options)]
    assert actual[0] == "abcd"
    assert sorted(actual) == sorted(expected)


def test_a_test_loop_is_directed_to_evaluate():
    with pytest.raises(UserError, match="mmsmile evaluate"):
        TileView((200, 200), TILING)({"img": np.zeros((9, 9, 3), np.uint8)})
