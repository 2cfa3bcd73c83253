"""Applies the settings derived from the training data to a config, except those the user sets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.config import Config

from mmsmile.apis.fit_settings import plan, tile_plan
from mmsmile.apis.fit_settings.augmentation import ORIENTATION_KEYS, choose_orientations
from mmsmile.config.loading import apply_options
from mmsmile.datasets.transforms.geometric import sort_image_sides
from mmsmile.ops.tiling import Tiling
from mmsmile.structures.annotations import Record
from mmsmile.utils.errors import UserError, require_known_names

TILING_KEYS = ("tile_size", "overlap", "levels")
# Whole-image transform -> its counterpart for tiles
TILE_TRANSFORMS = {"RandomView": "RandomTileView", "PlainView": "TileView"}


def apply_data_settings(
    cfg: Config,
    records: Sequence[Record],
    options: Mapping[str, Any],
    base_augment: dict[str, bool] | None = None,
    base_tiling: Mapping[str, Any] | None = None,
) -> list[str]:
    """Apply the options, and derive the tiling, the detection limits and the augmentation.

    Args:
        cfg: The unresolved config with its task, modified in place.
        records: The training images.
        options: The user's overrides, which take precedence.
        base_augment: The `augment` settings of the base model, or None if there is none.
        base_tiling: The `tiling` of the base model, if it has one.

    Returns:
        Lines that describe the decisions to the user.

    Raises:
        UserError: If a tiling option is invalid, or needs another option.
    """
    # Placeholders, against which the options' keys and types are validated.
    cfg.augment.update(dict.fromkeys(ORIENTATION_KEYS, False))
    cfg.tiling = dict.fromkeys(TILING_KEYS, 0)
    apply_options(cfg, options)

    lines = []
    tiling = _choose_tiling(cfg, records, options, base_augment is not None, base_tiling)
    box_count = tile_plan.count_densest_boxes(records, tiling)
    tile_plan.raise_detection_limits(cfg.model.test_cfg, box_count)
    apply_options(cfg, {key: options[key] for key in options if key.partition(".")[0] == "model"})
    if tiling:
        cfg.tiling = {key: getattr(tiling, key) for key in TILING_KEYS}
        cfg.image_size = (tiling.input_size, tiling.input_size)
        sizes = ", ".join(map(str, tiling.tile_sizes))
        lines.append(f"Tiling: tiles of {sizes} px, which overlap by {tiling.overlap:.0%}")
    else:
        cfg.pop("tiling")
        if base_tiling and not _is_set(options, "image_size"):
            raise UserError(
                f"The base model's image_size, {max(cfg.image_size)} px, is that of a tile. To "
                "train on whole images with tiling=None, also set image_size."
            )
        if base_augment is not None and not base_tiling and tile_plan.choose_tile_size(records):
            lines.append(
                "Some objects are too small for the base model's input size. To detect them on "
                "tiles, train without --base."
            )

    cfg.augment.update({k: None for k in ORIENTATION_KEYS if not _is_set(options, f"augment.{k}")})
    classes = (*cfg.task.base_classes, *cfg.task.novel_classes)
    lines.append(choose_orientations(cfg.augment, records, classes, base_augment))

    for transform in (
        *cfg.train_dataloader.dataset.pipeline,
        *cfg.test_dataloader.dataset.pipeline,
    ):
        if transform["type"] == "RandomView":
            for key in ORIENTATION_KEYS[1:]:
                transform.setdefault(key, f"$augment.{key}")
        if tiling and transform["type"] in TILE_TRANSFORMS:
            transform.update(type=TILE_TRANSFORMS[transform["type"]], tiling="$tiling")
    return lines


def apply_schedule(cfg: Config, records: Sequence[Record], options: Mapping[str, Any]) -> None:
    """Choose the numbers of steps and views, unless the options set them.

    Args:
        cfg: The config after `apply_data_settings`, modified in place.
        records: The training images.
        options: The user's overrides.
    """
    if not _is_set(options, "schedule.steps"):
        cfg.schedule.steps = plan.choose_step_count(records, cfg.schedule.steps)
    if not _is_set(options, "augment.views"):
        choose_count = (
            tile_plan.choose_tile_view_count if "tiling" in cfg else plan.choose_view_count
        )
        cfg.augment.views = choose_count(records, sort_image_sides(cfg.image_size)[1])


def _choose_tiling(
    cfg: Config,
    records: Sequence[Record],
    options: Mapping[str, Any],
    has_base: bool,
    base_tiling: Mapping[str, Any] | None,
) -> Tiling | None:
    """Combine the options in `cfg.tiling`, the base model's tiling and the data's needs."""
    if not cfg.tiling:
        return None
    if not isinstance(cfg.tiling, Mapping):
        raise UserError(f"tiling must be None or have the keys {TILING_KEYS}, not {cfg.tiling!r}.")
    require_known_names("key in tiling", list(cfg.tiling), TILING_KEYS)
    requested = {key: cfg.tiling[key] for key in TILING_KEYS if _is_set(options, f"tiling.{key}")}
    # A base model or the user has chosen the input size, and with it the objects' scale.
    has_input_size = has_base or _is_set(options, "image_size")
    inherited = base_tiling or {}
    if "tile_size" in requested or inherited:
        tile_size = {**inherited, **requested}["tile_size"]
    else:
        tile_size = None if has_input_size else tile_plan.choose_tile_size(records)
    if tile_size is None:
        if requested and "tile_size" not in requested:
            raise UserError(
                f"tiling.{next(iter(requested))} has no effect, because this run does not tile its "
                "images. Also set tiling.tile_size, or remove the option."
            )
        return None
    input_size = (
        sort_image_sides(cfg.image_size)[1] if has_input_size else tile_plan.TILE_INPUT_SIZE
    )
    # Validates `tile_size` before it is used.
    tiling = Tiling(input_size, tile_size, tile_plan.OVERLAP_RANGE[0], 1)
    overlap = max(tile_plan.choose_overlap(records, tile_size), inherited.get("overlap", 0))
    tiling = replace(tiling, overlap=requested.get("overlap", overlap))
    level_count = max(tile_plan.choose_level_count(records, tiling), inherited.get("levels", 1))
    return replace(tiling, levels=requested.get("levels", level_count))


def _is_set(options: Mapping[str, Any], key: str) -> bool:
    """Check whether an option sets `key`, directly or in a dict for its block."""
    block, _, name = key.rpartition(".")
    return key in options or (isinstance(options.get(block), Mapping) and name in options[block])
