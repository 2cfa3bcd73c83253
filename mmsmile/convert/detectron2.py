"""Reader for the detectron2 checkpoints of TFA, FSCE, AGCM and DiGeo.

The flatten order, the anchor order, the regressor's layout and the background index equal
MMDetection's, and the anchor offset is 0, so only the keys change.
"""

from torch import Tensor

from mmsmile.convert.source import PROJECTION_HEAD_DROP_REASON, SourceCheckpoint
from mmsmile.models.weights.input_normalization import CAFFE_NORMALIZATION, InputNormalization
from mmsmile.models.weights.loading import RenameRules, rename_key

HEAD_PREFIX = "roi_head.bbox_head."
RENAME_RULES: RenameRules = (
    (r"^backbone\.bottom_up\.stem\.", "backbone."),
    (r"^backbone\.bottom_up\.res(\d)", lambda match: f"backbone.layer{int(match[1]) - 1}"),
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
    (r"^backbone\.fpn_lateral(\d)", lambda match: f"neck.lateral_convs.{int(match[1]) - 2}.conv"),
    (r"^backbone\.fpn_output(\d)", lambda match: f"neck.fpn_convs.{int(match[1]) - 2}.conv"),
    (r"^proposal_generator\.rpn_head\.conv", "rpn_head.rpn_conv"),
    (r"^proposal_generator\.rpn_head\.objectness_logits", "rpn_head.rpn_cls"),
    (r"^proposal_generator\.rpn_head\.anchor_deltas", "rpn_head.rpn_reg"),
    (r"^roi_heads\.student_", "roi_heads."),
    (r"^roi_heads\.box_head\.fc(\d)", lambda match: f"{HEAD_PREFIX}shared_fcs.{int(match[1]) - 1}"),
    (r"^roi_heads\.box_predictor\.cls_score", f"{HEAD_PREFIX}fc_cls"),
    (r"^roi_heads\.box_predictor\.mapping(\.weight)?$", f"{HEAD_PREFIX}fc_cls.mapping.weight"),
    (r"^roi_heads\.box_predictor\.bbox_pred", f"{HEAD_PREFIX}fc_reg"),
)


def is_detectron2_checkpoint(weights: dict[str, Tensor]) -> bool:
    """Check whether a state dict comes from a detectron2 FPN model.

    Args:
        weights: The state dict.

    Returns:
        Whether it has detectron2's backbone keys.
    """
    return any(key.startswith("backbone.bottom_up.") for key in weights)


def read_detectron2_checkpoint(weights: dict[str, Tensor]) -> SourceCheckpoint:
    """Convert the keys of a detectron2 state dict, and infer its input normalization.

    Args:
        weights: The state dict.

    Returns:
        The checkpoint, without class names, which detectron2 does not store.
    """
    reasons_by_prefix = {
        "proposal_generator.anchor_generator.": "anchors, which the config defines",
        "roi_heads.encoder.": PROJECTION_HEAD_DROP_REASON,
        "pixel_": "the input normalization, folded into the stem",
    }
    if any(key.startswith("roi_heads.student_") for key in weights):
        reasons_by_prefix["roi_heads.box_"] = "DiGeo's teacher; its student is imported"
    drop_reasons = {
        key: reason
        for key in weights
        for prefix, reason in reasons_by_prefix.items()
        if key.startswith(prefix)
    }
    renamed = {
        rename_key(key, RENAME_RULES): value
        for key, value in weights.items()
        if key not in drop_reasons
    }
    classifier = f"{HEAD_PREFIX}fc_cls"
    if f"{classifier}.mapping.weight" in renamed and f"{classifier}.weight" in renamed:
        renamed[f"{classifier}.frame"] = renamed.pop(f"{classifier}.weight")
    normalization = CAFFE_NORMALIZATION
    if "pixel_mean" in weights and "pixel_std" in weights:
        mean = tuple(weights["pixel_mean"].flatten().tolist())
        std = tuple(weights["pixel_std"].flatten().tolist())
        # The channel order is not stored, but the red mean of natural images exceeds the blue mean.
        normalization = InputNormalization(mean, std, rgb=mean[0] > mean[2])
    style = "pytorch" if normalization.rgb else "caffe"
    return SourceCheckpoint(
        "detectron2", renamed, drop_reasons, normalization=normalization, style=style
    )
