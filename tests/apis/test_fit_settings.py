from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import make_record

from mmsmile.apis.fit_settings import plan, tile_plan
from mmsmile.apis.fit_settings.overrides import apply_data_settings, apply_schedule
from mmsmile.config.loading import CONFIG_ROOT, load_config
from mmsmile.utils.errors import UserError

NO_ANALYSIS = {"augment": {"flip": True, "vertical_flip": False, "rotate": False}}
# Polygons in a square from -1 to 1. The flag has no symmetry.
SHAPES = {
    "flag": np.array([[-1, -1], [1, -0.5], [-0.5, 0], [-0.5, 1], [-1, 1]]),
    "triangle": np.array([[0, -1], [1, 1], [-1, 1]]),
    "square": np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
}
SHAPES["mirrored flag"] = SHAPES["flag"] * [-1, 1]
SHAPES["diamond"] = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])


def make_grid_record(box_size, image_size, box_count=6, extra_objects=()):
    starts = [(30 * (index % 20), 30 * (index // 20)) for index in range(box_count)]
    objects = [("small", (x, y, x + box_size, y + box_size)) for x, y in starts]
    return make_record(1, *objects, *extra_objects, size=image_size)


def draw_records(directory, shapes, image_count, has_random_angles=False):
    """Draw one object of each class in each image. `shapes` maps class names to `SHAPES` keys."""
    generator = np.random.default_rng(0)
    records = []
    for index in range(image_count):
        image = generator.integers(90, 110, size=(64, 64 * len(shapes)), dtype=np.uint8)
        objects = []
        for column, (name, shape) in enumerate(shapes.items()):
            angle = generator.uniform(0, 360) if has_random_angles else generator.normal(0, 3)
            rotation = cv2.getRotationMatrix2D((0, 0), angle, generator.uniform(15, 20))[:, :2]
            points = np.int32(SHAPES[shape] @ rotation + [64 * column + 32, 32])
            cv2.fillPoly(image, [points], 255)
            objects.append((name, (*points.min(axis=0), *points.max(axis=0) + 1)))
        path = str(directory / f"{index}.png")
        cv2.imwrite(path, image)
        records.append(replace(make_record(index, *objects, size=image.shape[::-1]), path=path))
    return records


def derive_config(records, options, **base_settings):
    cfg = load_config(CONFIG_ROOT / "fit/new_model.py")
    classes = sorted({name for record in records for name in record.names})
    cfg.task.update(base_classes=[], novel_classes=classes)
    return cfg, "\n".join(apply_data_settings(cfg, records, options, **base_settings))


@pytest.mark.parametrize(
    ("box_size", "image_size", "box_count", "expected"),
    [
        (26, (4000, 3000), 6, 416),  # Two 14 px patches in a large image: 448 / (28 / 26).
        (30, (1400, 800), 6, 320),  # Three patches in a smaller one: 448 / (42 / 30).
        (10, (1400, 800), 6, 224),  # Upsampled at most twice.
        (120, (4000, 3000), 6, None),  # 25 px in an 840 px input.
        (5, (400, 300), 6, None),  # The whole image is upsampled twice already.
        (30, (1400, 800), 1, None),  # One box of 18 px in an 840 px input may be an outlier,
        (26, (4000, 3000), 1, 416),  # but one of 5 px cannot be detected.
    ],
)
def test_the_tile_size_follows_the_object_size(box_size, image_size, box_count, expected):
    record = make_grid_record(box_size, image_size, box_count)
    assert tile_plan.choose_tile_size([record]) == expected


def test_a_minority_of_small_classes_must_gain_more():
    large_objects = [(name, (0, 0, 300, 300)) for name in "abcd"]
    assert tile_plan.choose_tile_size([make_grid_record(10, (640, 480))]) == 224
    assert tile_plan.choose_tile_size([make_grid_record(10, (640, 480), 6, large_objects)]) is None
    assert tile_plan.choose_tile_size([make_grid_record(10, (1280, 960), 6, large_objects)]) == 224


def test_large_objects_add_levels_up_to_the_whole_image():
    cfg, report = derive_config([make_grid_record(26, (4000, 3000))], NO_ANALYSIS)
    assert cfg.tiling == {"tile_size": 416, "overlap": 0.15, "levels": 1}
    assert "tiles of 416 px" in report
    record = make_grid_record(26, (3500, 3000), extra_objects=[("large", (0, 0, 3000, 2000))])
    cfg, report = derive_config([record], NO_ANALYSIS)
    assert "tiles of 416, 1248, 3744 px, which overlap by 25%" in report


def test_the_crops_fit_the_encoding_budget():
    records = [make_grid_record(26, (4000, 3000), 100)] * 30
    cfg, _ = derive_config(records, NO_ANALYSIS)
    # A crop has 1,024 tokens, which cost 1,898.
    apply_schedule(cfg, records, {})
    assert cfg.augment.views == plan.ENCODING_BUDGET // (30 * 1898)


@pytest.mark.parametrize(
    "options", [{"image_size": [980, 980]}, {"tiling": None}, {"tiling.tile_size": None}]
)
def test_an_option_disables_tiling(options):
    cfg, _ = derive_config([make_grid_record(26, (4000, 3000))], NO_ANALYSIS | options)
    assert "tiling" not in cfg
    assert cfg.test_dataloader.dataset.pipeline[1].type == "PlainView"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tiling.size": 300}, "Unknown key"),
        ({"tiling": True}, "must be None or"),
        ({"tiling.levels": 2, "image_size": [980, 980]}, "tiling.levels has no effect"),
    ],
)
def test_an_invalid_tiling_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        derive_config([make_grid_record(26, (4000, 3000))], options)


def test_the_detection_limits_follow_the_densest_image():
    records = [make_grid_record(22, (600, 450), box_count) for box_count in (3, 300)]
    test_cfg = derive_config(records, NO_ANALYSIS)[0].model.test_cfg
    assert (test_cfg.rpn.max_per_img, test_cfg.rcnn.max_per_img) == (600, 600)
    cfg, _ = derive_config(records, NO_ANALYSIS | {"model.test_cfg.rcnn.max_per_img": 7})
    assert cfg.model.test_cfg.rcnn.max_per_img == 7


@pytest.mark.parametrize("image_count", [1, 5])
def test_mirror_image_classes_disable_flips(tmp_path, image_count):
    records = draw_records(
        tmp_path, {"p": "flag", "q": "mirrored flag", "s": "square"}, image_count
    )
    cfg, report = derive_config(records, {})
    assert cfg.augment.flip is False
    assert "would turn 'p' into 'q'" in report
    assert derive_config(records, {"augment.flip": True})[0].augment.flip is True


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("Left hand", "right_hand"), False), (("earL", "earR"), False), (("left", "straight"), True)],
)
def test_class_names_are_evidence_of_mirror_images(tmp_path, names, expected):
    records = draw_records(tmp_path, dict(zip(names, ("square", "triangle"), strict=True)), 1)
    assert derive_config(records, {})[0].augment.flip is expected


@pytest.mark.parametrize(
    ("image_count", "has_random_angles", "expected"),
    [(40, True, True), (5, True, False), (40, False, False)],
)
def test_rotations_need_evidence_that_no_direction_is_upright(
    tmp_path, image_count, has_random_angles, expected
):
    records = draw_records(tmp_path, {"a": "flag", "b": "triangle"}, image_count, has_random_angles)
    augment = derive_config(records, {})[0].augment
    assert (augment.flip, augment.vertical_flip, augment.rotate) == (True, expected, expected)


def test_rotations_are_not_inherited_if_they_would_merge_new_classes(tmp_path):
    base_augment = dict.fromkeys(("flip", "vertical_flip", "rotate"), True)
    for names, expected in ((("a", "b"), True), (("thumb up", "thumb down"), False)):
        records = draw_records(tmp_path, dict(zip(names, ("square", "diamond"), strict=True)), 1)
        augment = derive_config(records, {}, base_augment=base_augment)[0].augment
        assert (augment.flip, augment.rotate) == (True, expected)


def test_disabling_a_base_models_tiling_requires_an_image_size():
    records = [make_grid_record(26, (4000, 3000))]
    base = {"base_augment": {}, "base_tiling": {"tile_size": 416, "overlap": 0.15, "levels": 1}}
    options = NO_ANALYSIS | {"tiling": None}
    with pytest.raises(UserError, match="also set image_size"):
        derive_config(records, options, **base)
    cfg, _ = derive_config(records, options | {"image_size": [980, 980]}, **base)
    assert "tiling" not in cfg
