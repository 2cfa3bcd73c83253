"""Selection of the flips and rotations that `fit` trains with."""

from collections.abc import Sequence
from typing import Any

from mmsmile.apis.fit_settings.symmetry import SymmetryAnalysis
from mmsmile.datasets.transforms.orientations import HORIZONTAL_FLIP, list_orientations
from mmsmile.structures.annotations import Record

ORIENTATION_KEYS = ("flip", "vertical_flip", "rotate")
DESCRIPTIONS = ("horizontal flips", "vertical flips", "90-degree rotations")


def choose_orientations(
    augment: Any,
    records: Sequence[Record],
    classes: Sequence[str],
    base_augment: dict[str, bool] | None = None,
) -> str:
    """Decide each of `ORIENTATION_KEYS` that is None in `augment`.

    Args:
        augment: The config's `augment` block, modified in place.
        records: The training images.
        classes: All the model's classes.
        base_augment: The base model's settings, if there is one. The new data can disable them, but
            cannot show that a transform is valid for the base classes.

    Returns:
        A line for the user, with the enabled transforms and the reasons.
    """
    reasons = []
    undecided_keys = [key for key in ORIENTATION_KEYS if augment[key] is None]
    for key in undecided_keys:
        augment[key] = False
    if base_augment is not None:
        undecided_keys = [key for key in undecided_keys if base_augment.get(key)]
    if undecided_keys:
        analysis = SymmetryAnalysis(records, classes)
        if "flip" in undecided_keys:
            undecided_keys.remove("flip")
            # With an explicit rotation or vertical flip, a flip adds further orientations.
            explicit = list_orientations(False, augment.vertical_flip, augment.rotate)
            combined = list_orientations(True, augment.vertical_flip, augment.rotate)
            added = [item for item in combined if item not in explicit] or [HORIZONTAL_FLIP]
            pair = analysis.find_merged_classes(added)
            augment.flip = pair is None
            if pair:
                reasons.append(f"a horizontal flip would turn {pair[0]!r} into {pair[1]!r}")
        # Combined, a vertical flip and a rotation would mirror the image horizontally.
        if base_augment is None:
            is_candidate = bool(undecided_keys) and augment.flip and analysis.is_isotropic()
        else:
            is_candidate = bool(undecided_keys) and (augment.flip or not base_augment["flip"])
        if is_candidate:
            settings = [augment[key] or key in undecided_keys for key in ORIENTATION_KEYS]
            pair = analysis.find_merged_classes(list_orientations(*settings))
            augment.update(dict.fromkeys(undecided_keys, pair is None))
            if pair:
                reasons.append(f"a flip or rotation would turn {pair[0]!r} into {pair[1]!r}")
            else:
                reasons.append("the objects have no upright direction")
    enabled = [
        text for key, text in zip(ORIENTATION_KEYS, DESCRIPTIONS, strict=True) if augment[key]
    ]
    summary = ", ".join(enabled) or "no flips or rotations"
    return f"Augmentation: {summary}" + "".join(f" ({reason})" for reason in reasons)
