"""Conversion of a third-party checkpoint to the model of an mmsmile config."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from mmsmile.config.build import build_detector
from mmsmile.config.loading import CONFIG_ROOT, load_config
from mmsmile.config.resolve import get_final_checkpoint_path, resolve_config
from mmsmile.convert.detectron2 import is_detectron2_checkpoint, read_detectron2_checkpoint
from mmsmile.convert.mmdetection import get_nested_value, read_mmdetection_checkpoint
from mmsmile.convert.source import SourceCheckpoint
from mmsmile.datasets.metainfo import COCO_CLASSES
from mmsmile.datasets.tasks.detection import Task
from mmsmile.engine.checkpoint import (
    build_config_meta,
    load_weights_by_class_name,
    write_checkpoint,
)
from mmsmile.engine.work_dirs.run_files import contains_run
from mmsmile.models.weights.input_normalization import (
    NORMALIZATION_BY_STYLE,
    InputNormalization,
    convert_stem_normalization,
)
from mmsmile.models.weights.loading import read_torch_file
from mmsmile.models.weights.pretrained import extract_state_dict
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE

# Keys that the other frameworks may not store. They keep their initial values.
OPTIONAL_KEY_SUFFIXES = ("num_batches_tracked", "fc_cls.margin")
# The test size of the published models. mmsmile's few-shot configs use smaller sizes.
PUBLISHED_IMAGE_SIZE = (1333, 800)


def convert_checkpoint(
    path: Path,
    config: str | Path,
    options: Mapping[str, Any] | None = None,
    output_path: Path | None = None,
    classes: Sequence[str] = (),
    drop: Sequence[str] = (),
) -> list[str]:
    """Convert a detectron2 or MMDetection checkpoint to the final checkpoint of a config.

    Args:
        path: The source checkpoint.
        config: The config whose model receives the weights.
        options: Overrides of config keys, as in `--cfg-options`.
        output_path: The file to write. By default, the one that training `config` would write.
        classes: The source's class names in label order, if they differ from the stored or
            conventional ones.
        drop: Prefixes of the source's keys to ignore.

    Returns:
        The lines of a report on what was imported, dropped and assumed.

    Raises:
        UserError: The source does not match the config, or `output_path` is in use.
    """
    source, tensor_count = _read_source_checkpoint(path, drop)
    cfg = load_config(config, options)
    if classes:
        source.classes = tuple(classes)
    if not cfg.task.get("benchmark") and not cfg.task.get("base_classes"):
        cfg.task.base_classes = source.classes
    task = Task.from_dict(cfg.task)
    if task.split and source.classes is None and "task.split" not in (options or {}):
        raise UserError(
            f"{path} does not record which VOC split it was trained on, and all splits have the "
            "same shapes. Specify it with --cfg-options task.split=N."
        )
    output_path = output_path or get_final_checkpoint_path(cfg)
    _require_unused_output_path(output_path)
    cfg.task.update(base_config=None, novel_config=None)
    is_packaged_config = Path(cfg.filename).resolve().is_relative_to(CONFIG_ROOT)
    uses_published_size = is_packaged_config and "image_size" not in (options or {})
    if uses_published_size:
        cfg.image_size = PUBLISHED_IMAGE_SIZE
    cfg = resolve_config(cfg)
    model: Any = build_detector(cfg.model)

    report = [
        f"Imported {len(source.weights)} of the {tensor_count} tensors in {path} "
        f"({source.framework})."
    ]
    drop_counts = Counter(source.drop_reasons.values())
    report += [f"Dropped {count}: {reason}." for reason, count in drop_counts.items()]
    if uses_published_size:
        report.append(f"Assumed image_size={cfg.image_size}, as in the published models.")
    class_names = _resolve_class_names(source, task, path)
    report.append(f"Source class order: {format_items(class_names, 5)}, then background.")
    _require_same_structure(source, cfg, model, path)
    weights = _fold_anchor_offset(source, model)
    config_normalization = _get_config_normalization(cfg)
    if hasattr(model.backbone, "style"):
        normalization = source.normalization or NORMALIZATION_BY_STYLE[model.backbone.style]
        weights = convert_stem_normalization(
            weights, normalization, config_normalization, "backbone."
        )
        label = "Source input" if source.normalization else "Assumed source input"
        report.append(f"{label}: {normalization}.")
        if source.style is None:
            report.append(f"Assumed task.backbone={task.backbone}: the file does not record it.")
    elif source.normalization not in (None, config_normalization):
        raise UserError(
            f"{path} expects {source.normalization}, but the config has {config_normalization}. "
            "Set model.data_preprocessor to match the checkpoint."
        )

    initial_weights = {
        key: value
        for key, value in model.state_dict().items()
        if key.endswith(OPTIONAL_KEY_SUFFIXES)
    }
    checkpoint = {"state_dict": initial_weights | weights, "meta": {"classes": class_names}}
    load_weights_by_class_name(model, task.classes, checkpoint, path)
    meta = build_config_meta(cfg, task) | {
        "training_data": f"converted from {path}",
        "training_seed": None,
        "epoch": None,
        "iter": None,
        "base_model": None,
    }
    write_checkpoint(output_path, model, meta, None)
    return [*report, f"Wrote {output_path}"]


def _read_source_checkpoint(
    path: Path, drop_prefixes: Sequence[str]
) -> tuple[SourceCheckpoint, int]:
    """Return the checkpoint, and the number of tensors in the file, including dropped ones."""
    content = read_torch_file(path)
    if "format_version" in content:
        raise UserError(f"{path} is already an mmsmile checkpoint and needs no conversion.")
    stored_weights = {
        key.removeprefix("module."): value
        for key, value in extract_state_dict(content, path).items()
    }
    weights = {
        key: value
        for key, value in stored_weights.items()
        if not key.startswith(tuple(drop_prefixes))
    }
    if is_detectron2_checkpoint(weights):
        source = read_detectron2_checkpoint(weights)
    else:
        source = read_mmdetection_checkpoint(weights, content.get("meta"))
    source.drop_reasons |= {
        key: "matched by --drop" for key in stored_weights if key not in weights
    }
    return source, len(stored_weights)


def _require_unused_output_path(output_path: Path) -> None:
    if os.path.lexists(output_path):
        raise UserError(f"{output_path} exists. Remove it, or choose another file with --out.")
    if output_path.name == FINAL_CHECKPOINT_FILE and contains_run(output_path.parent):
        raise UserError(
            f"{output_path.parent} contains an unfinished run. Choose another file with --out."
        )


def _resolve_class_names(source: SourceCheckpoint, task: Task, path: Path) -> tuple[str, ...]:
    """Return the source's class names in label order, validated against `task`."""
    class_names = source.classes
    if class_names is None:
        if not task.benchmark:
            raise UserError(
                f"{path} does not record its class names. Pass them in label order with --classes."
            )
        # Base classes come first, except that detectron2 orders COCO's 80 by category ID.
        is_ordered_by_id = source.framework != "imTED" and set(task.classes) == set(COCO_CLASSES)
        class_names = COCO_CLASSES if is_ordered_by_id else task.classes
    class_count = _count_source_classes(source, path)
    if class_count != len(class_names):
        raise UserError(
            f"{path} has {class_count} classes, not {len(class_names)}. Choose the config of the "
            "stage that it was trained in, or pass its class names with --classes."
        )
    hint = "To use it for custom classes, add task.benchmark=None task.split=None."
    missing_classes = [name for name in task.classes if name not in class_names]
    if missing_classes:
        raise UserError(f"{path} lacks the task's classes {format_items(missing_classes)}. {hint}")
    leaked_classes = [name for name in task.novel_classes if name in class_names]
    if task.benchmark and task.stage == "base" and leaked_classes:
        raise UserError(
            f"{path} was trained on the novel classes {format_items(leaked_classes, 5)}, so it is "
            f"not a valid base model for {task.split_name}. {hint}"
        )
    return class_names


def _count_source_classes(source: SourceCheckpoint, path: Path) -> int:
    """Return the number of the classifier's outputs, excluding the background."""
    for name in ("weight", "frame"):
        weight = source.weights.get(f"roi_head.bbox_head.fc_cls.{name}")
        if weight is not None:
            return len(weight) - 1
    raise UserError(f"{path} has no box classifier, so it is not a Faster R-CNN or imTED model.")


def _require_same_structure(source: SourceCheckpoint, cfg: Config, model: Any, path: Path) -> None:
    """Reject mismatches that change no tensor's shape but invalidate the detections."""
    if source.style not in (None, getattr(model.backbone, "style", None)):
        raise UserError(
            f"{path} has a ResNet in the {source.style} style, unlike {cfg.task.backbone}. "
            "Set task.backbone: resnet50_caffe and resnet101_caffe are in the caffe style, and "
            "resnet18, resnet34, resnet50 and resnet101 in the pytorch style."
        )
    for key_path, source_value in source.geometry.items():
        config_value = get_nested_value(cfg.model, key_path)
        expected_value = list(source_value) if isinstance(source_value, tuple) else source_value
        if config_value != expected_value:
            raise UserError(
                f"{path} has model.{key_path} = {source_value}, but the config has {config_value}. "
                "Set the checkpoint's value with --cfg-options."
            )


def _fold_anchor_offset(source: SourceCheckpoint, model: Any) -> dict[str, Tensor]:
    """Return the weights, with an RPN bias that gives the same proposals on `model`'s anchors."""
    anchor_generator = model.rpn_head.prior_generator
    bias_key = "rpn_head.rpn_reg.bias"
    offset = source.anchor_offset - anchor_generator.center_offset
    if not offset or bias_key not in source.weights:
        return source.weights
    # Anchors scale with the stride, so one level's shift, in anchor sizes, applies to all levels.
    anchors = anchor_generator.base_anchors[0]
    shift = offset * anchor_generator.base_sizes[0] / (anchors[:, 2:] - anchors[:, :2])
    deltas = torch.nn.functional.pad(shift, (0, 2)) / torch.tensor(model.rpn_head.bbox_coder.stds)
    return source.weights | {bias_key: source.weights[bias_key] + deltas.flatten()}


def _get_config_normalization(cfg: Config) -> InputNormalization:
    preprocessor = cfg.model.data_preprocessor
    return InputNormalization(
        tuple(preprocessor.mean), tuple(preprocessor.std), preprocessor.get("bgr_to_rgb", False)
    )
