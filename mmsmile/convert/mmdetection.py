"""Reader for MMDetection 2 and 3 checkpoints: stock Faster R-CNN, mmfewshot, imTED and PDC."""

from typing import Any

from torch import Tensor

from mmsmile.config.text_parsing import parse_config_text
from mmsmile.convert.source import PROJECTION_HEAD_DROP_REASON, SourceCheckpoint
from mmsmile.models.weights.input_normalization import InputNormalization
from mmsmile.models.weights.loading import rename_key
from mmsmile.utils.class_names import normalize_class_name

MODULATOR_PREFIX = "roi_head.bbox_roi_extractor.modulator."
RENAME_RULES = (
    (r"roi_head\.mfm_factor", f"{MODULATOR_PREFIX}factor"),
    (r"roi_head\.mfm_fc\.", f"{MODULATOR_PREFIX}project."),
)
# The projection heads of PDC and of mmfewshot's FSCE.
PROJECTION_HEAD_PREFIXES = ("roi_head.contrastive_head.", "roi_head.bbox_head.contrastive_head.")
GEOMETRY_KEY_PATHS = (
    *(f"rpn_head.anchor_generator.{key}" for key in ("type", "scales", "ratios", "strides")),
    *(f"{head}.bbox_coder.target_stds" for head in ("rpn_head", "roi_head.bbox_head")),
)


def read_mmdetection_checkpoint(weights: dict[str, Tensor], meta: Any) -> SourceCheckpoint:
    """Convert the keys of an MMDetection state dict, and read its classes and settings.

    Args:
        weights: The state dict.
        meta: The checkpoint's "meta" entry, if any. Its config text is parsed, never executed.

    Returns:
        The checkpoint, with the settings that `meta` specifies.
    """
    meta = meta if isinstance(meta, dict) else {}
    drop_reasons = {
        key: PROJECTION_HEAD_DROP_REASON
        for key in weights
        if key.startswith(PROJECTION_HEAD_PREFIXES)
    }
    renamed = {
        rename_key(key, RENAME_RULES): value
        for key, value in weights.items()
        if key not in drop_reasons
    }
    source = SourceCheckpoint("MMDetection", renamed, drop_reasons)
    class_names = (
        get_nested_value(meta, "dataset_meta.classes")
        or get_nested_value(meta, "dataset_meta.CLASSES")
        or meta.get("CLASSES")
    )
    # imTED's files may list COCO's classes in an order that its head does not use.
    if "roi_head.bbox_head.decoder_pos_embed" in weights:
        source.framework = "imTED"
    elif class_names:
        source.classes = tuple(map(normalize_class_name, class_names))

    config = parse_config_text(meta.get("cfg") or meta.get("config"))
    model_cfg = config.get("model", {})
    norm_cfg = get_nested_value(model_cfg, "data_preprocessor") or config.get("img_norm_cfg") or {}
    if norm_cfg.get("mean") and norm_cfg.get("std"):
        is_rgb = bool(norm_cfg.get("bgr_to_rgb", norm_cfg.get("to_rgb", False)))
        source.normalization = InputNormalization(
            tuple(norm_cfg["mean"]), tuple(norm_cfg["std"]), is_rgb
        )
    if get_nested_value(model_cfg, "backbone.type") == "ResNet":
        source.style = get_nested_value(model_cfg, "backbone.style") or "pytorch"
    center_offset = get_nested_value(model_cfg, "rpn_head.anchor_generator.center_offset")
    source.anchor_offset = center_offset or 0.0
    for key_path in GEOMETRY_KEY_PATHS:
        value = get_nested_value(model_cfg, key_path)
        if value:
            source.geometry[key_path] = value
    return source


def get_nested_value(tree: Any, key_path: str) -> Any:
    """Look up a value in nested dicts.

    Args:
        tree: The outermost dict.
        key_path: Dot-separated keys.

    Returns:
        The value, or None if a key is missing or a level is not a dict.
    """
    for key in key_path.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
