"""Trains a detector on a user's annotated images."""

import copy
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from os.path import abspath
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook

from mmsmile.apis.detector import Detector, get_checkpoint_path
from mmsmile.apis.evaluation import ERROR_REPORT_FILE, analyze_evaluation
from mmsmile.apis.fit_settings.base_settings import (
    select_inherited_options,
)
from mmsmile.apis.fit_settings.initial_config import (
    build_finetuning_config,
    build_new_model_config,
    get_base_augment,
)
from mmsmile.apis.fit_settings.overrides import apply_data_settings, apply_schedule
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.filtering import filter_annotations
from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations, read_merged_annotations
from mmsmile.datasets.validation import ImageSizes, require_readable_images
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.hooks.image_check_hook import ImageCheckHook
from mmsmile.engine.hooks.progress_hook import ProgressHook
from mmsmile.engine.training import train
from mmsmile.engine.work_dirs.model_files import find_model_files
from mmsmile.engine.work_dirs.run_files import contains_run
from mmsmile.evaluation.result_writer import write_results
from mmsmile.models.backbones.dinov2 import DINOV2_ARCHITECTURES
from mmsmile.structures.annotations import Annotations
from mmsmile.utils.devices import choose_device
from mmsmile.utils.errors import (
    UserError,
    build_unknown_name_error,
    format_items,
)
from mmsmile.utils.filenames import (
    CONFIG_FILE,
    DETECTIONS_FILE,
    FINAL_CHECKPOINT_FILE,
    RESULTS_FILE,
    TRAIN_COMMAND,
    VALIDATION_RESULTS_DIRECTORY,
    read_coco_provenance,
)
from mmsmile.utils.outputs.transaction import OutputStage, get_manifest_name, stage_outputs
from mmsmile.visualization.detections import (
    VISUALIZATION_DIRECTORY,
    list_unmarked_images,
    write_visualizations,
)

logger = logging.getLogger(__name__)

ANNOTATIONS_FILE = "training_labels.json"
# The keys of `info.mmsmile` in `ANNOTATIONS_FILE`, by which it is told from a user's file.
PROVENANCE_KEYS = {"format_version", "source"}
DERIVED_OPTIONS = {"work_dir", "task.train_data"}


def fit(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    val: str | Path | None = None,
    base: str | Path | None = None,
    encoder: str | None = None,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    partial: bool = False,
) -> Detector:
    """Train a detector on annotated images, print the progress, and save the model.

    Args:
        data: The annotation file or directory of the training set. Several, in any formats, are
            merged by class name.
        out: The output directory.
        val: The annotation file or directory of a validation set to evaluate the model on. It
            affects neither training nor model selection.
        base: A checkpoint or model directory whose classes the new model keeps.
        encoder: "dinov2_s", "dinov2_b" or "dinov2_l". Defaults to that of `base`, or "dinov2_s".
        device: "cpu" or "cuda". Defaults to "cuda" if a GPU is available.
        options: Config overrides, such as `{"schedule.steps": 2000}`.
        overwrite: Whether to replace a model in `out`, once the new one is complete.
        partial: Whether the images contain unannotated objects of the annotated classes. It is
            implied by a file that `mmsmile shots` wrote without `--whole-images`.

    Returns:
        The trained detector.

    Raises:
        UserError: If an argument, an annotation or an image is invalid.
    """
    output_directory = Path(out).absolute()
    device = choose_device(device)
    options = dict(options or {})
    base_checkpoint = None if base is None else get_checkpoint_path(base).absolute()
    _validate_arguments(output_directory, base_checkpoint, encoder, options)

    with stage_outputs(output_directory, "fit") as stage:
        _claim_output_directory(stage, overwrite, has_validation_set=val is not None)
        data_paths = _list_paths(data)
        filter_result = filter_annotations(read_merged_annotations(data_paths, "train"))
        print(filter_result.format_summary(), flush=True)
        train_set = filter_result.valid_annotations
        val_set = None if val is None else read_annotations(Path(val), "report")
        base_augment = None
        base_tiling = None
        if base_checkpoint:
            stage.retain_file(base_checkpoint)
            base_meta = read_checkpoint(base_checkpoint)["meta"]
            train_set = train_set.match_class_name_case(base_meta["classes"])
            options = base_meta.get("fit_options", {}) | options
            cfg = build_finetuning_config(base_checkpoint, base_meta, train_set)
            base_augment = get_base_augment(base_checkpoint, base_meta, options)
            base_tiling = base_meta["test_pipeline"][1].get("tiling")
            if encoder not in (None, cfg.task.backbone):
                raise UserError(
                    f"{base_checkpoint} has the encoder {cfg.task.backbone}, so it cannot be "
                    f"fine-tuned with encoder={encoder!r}. Omit the encoder."
                )
        else:
            cfg = build_new_model_config(train_set)
        classes = (*cfg.task.base_classes, *cfg.task.novel_classes)
        cfg.task.train_data = str(output_directory / ANNOTATIONS_FILE)
        cfg.task.backbone = encoder or cfg.task.backbone
        cfg.update(work_dir=str(output_directory), device=device)
        train_set = replace(train_set, classes=classes)

        records = list(train_set.records)
        if val_set:
            _require_ground_truth(val_set.match_class_name_case(classes), classes)
            records += val_set.records
        # Before the encoder is downloaded. `ANNOTATIONS_FILE` names the images by absolute path.
        image_sizes = {abspath(record.path): (record.width, record.height) for record in records}
        require_readable_images(image_sizes)

        if partial or any(map(_is_box_shot_file, data_paths)):
            cfg.model.partial_annotations = True
            print("Partial annotations: regions that resemble a class are not used as negatives")
        decisions = apply_data_settings(cfg, train_set.records, options, base_augment, base_tiling)
        print(*decisions, sep="\n", flush=True)
        apply_schedule(cfg, train_set.records, options)
        _train_in_stage(stage, cfg, train_set, options, image_sizes)
        if val_set:
            _evaluate_in_stage(stage, val_set, device)
    print(f"The model is in {output_directory}", flush=True)
    return Detector(output_directory, device)


def _list_paths(paths: str | Path | Sequence[str | Path]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))


def _is_box_shot_file(path: Path) -> bool:
    is_json_file = path.is_file() and path.suffix.lower() == ".json"
    return is_json_file and read_coco_provenance(path).get("whole_images") is False


def _validate_arguments(
    output_directory: Path,
    base_checkpoint: Path | None,
    encoder: str | None,
    options: Mapping[str, Any],
) -> None:
    output_checkpoint = output_directory / FINAL_CHECKPOINT_FILE
    if base_checkpoint and base_checkpoint.resolve() == output_checkpoint.resolve():
        raise UserError(
            f"{output_directory} holds the base model. Pass a different output directory."
        )
    if encoder and encoder not in DINOV2_ARCHITECTURES:
        raise build_unknown_name_error("encoder", encoder, DINOV2_ARCHITECTURES)
    derived_keys = sorted(options.keys() & DERIVED_OPTIONS)
    if derived_keys:
        raise UserError(
            f"`fit` sets {derived_keys[0]} from its own arguments. Remove it from the options."
        )


def _claim_output_directory(stage: OutputStage, overwrite: bool, has_validation_set: bool) -> None:
    """Adopt the previous model's files, and raise if an output would replace a user's file."""
    directory = stage.output_directory
    if contains_run(directory) and not overwrite:
        raise UserError(
            f"{directory} already holds a model. Pass a different output directory, or add "
            "--overwrite."
        )
    result_names = [
        f"{VALIDATION_RESULTS_DIRECTORY}/{name}" for name in (RESULTS_FILE, DETECTIONS_FILE)
    ]
    # Releases up to 0.2.0 wrote no manifest.
    if not stage.has_manifest:
        provenance = read_coco_provenance(directory / ANNOTATIONS_FILE)
        if provenance.keys() == PROVENANCE_KEYS:
            previous_names = [ANNOTATIONS_FILE, CONFIG_FILE, *result_names]
            stage.adopt_files(directory / name for name in previous_names)
            image_directory = directory / VALIDATION_RESULTS_DIRECTORY / VISUALIZATION_DIRECTORY
            stage.adopt_files(list_unmarked_images(image_directory))
    stage.adopt_files(find_model_files(directory / FINAL_CHECKPOINT_FILE))
    output_names = [FINAL_CHECKPOINT_FILE, ANNOTATIONS_FILE, CONFIG_FILE]
    if has_validation_set:
        output_names += [*result_names, f"{VALIDATION_RESULTS_DIRECTORY}/{ERROR_REPORT_FILE}"]
    stage.require_replaceable(output_names)


class _CheckpointMetaHook(Hook):
    """Add keys to the `meta` of the saved checkpoint."""

    def __init__(self, meta: Mapping[str, Any]) -> None:
        self.meta = meta

    def before_train(self, runner: Any) -> None:
        runner.extra_meta.update(self.meta)


def _train_in_stage(
    stage: OutputStage,
    cfg: Config,
    train_set: Annotations,
    options: Mapping[str, Any],
    image_sizes: ImageSizes,
) -> None:
    """Train in the staging directory. The saved files name the published paths, as `cfg` does."""
    resolved_cfg = resolve_config(cfg)
    view_count = resolved_cfg.augment.views
    print(
        f"Training for {resolved_cfg.schedule.steps} steps, on {view_count} views of each image, "
        f"at {max(cfg.image_size)} px",
        flush=True,
    )
    meta = {
        "task": resolved_cfg.task,
        "training_data": cfg.task.train_data,
        "fit_options": select_inherited_options(options),
    }
    write_coco(stage.path / ANNOTATIONS_FILE, train_set, {"source": train_set.source})
    staged_cfg = copy.deepcopy(cfg)
    staged_cfg.work_dir = str(stage.path)
    staged_cfg.task.train_data = str(stage.path / ANNOTATIONS_FILE)
    progress_hook = ProgressHook(view_count * len(train_set.records))
    train(staged_cfg, hooks=[ImageCheckHook(image_sizes), progress_hook, _CheckpointMetaHook(meta)])
    (stage.path / CONFIG_FILE).write_text(cfg.pretty_text, encoding="utf-8")
    for name in (".lock", get_manifest_name(TRAIN_COMMAND)):
        (stage.path / name).unlink(missing_ok=True)


def _evaluate_in_stage(stage: OutputStage, val_set: Annotations, device: str) -> None:
    """Evaluate the staged model. If that fails, it is still published unless it replaces one."""
    print(f"Evaluating on the {len(val_set.records)} images of {val_set.source}", flush=True)
    results_directory = stage.path / VALIDATION_RESULTS_DIRECTORY
    try:
        detector = Detector(stage.path, device)
        # A fixed metric, so that the same annotations give the same AP in every format.
        evaluation = detector.evaluate(val_set, "coco")
        published_checkpoint = (stage.output_directory / FINAL_CHECKPOINT_FILE).resolve()
        scores = analyze_evaluation(evaluation, detector.meta, results_directory)
        write_results(
            results_directory,
            scores,
            evaluation.data,
            evaluation.detections,
            detector.path,
            detector.meta,
            {"checkpoint": str(published_checkpoint)},
        )
        image_directory = stage.create_image_directory(
            f"{VALIDATION_RESULTS_DIRECTORY}/{VISUALIZATION_DIRECTORY}"
        )
        intensity_scale = detector.meta.get("intensity_scale")
        write_visualizations(
            image_directory, evaluation.data, evaluation.detections, intensity_scale
        )
    except BaseException:
        if not stage.has_previous_outputs:
            shutil.rmtree(results_directory, ignore_errors=True)
            stage.publish()
            logger.warning("Evaluation failed. The trained model is in %s.", stage.output_directory)
        raise
    print(scores.format_table())
    print(f"The error report is {stage.get_published_path(results_directory / ERROR_REPORT_FILE)}")
    print(f"Visualizations of the detections are in {stage.get_published_path(image_directory)}")


def _require_ground_truth(val_set: Annotations, classes: tuple[str, ...]) -> None:
    if not any(name in classes for record in val_set.records for name in record.names):
        raise UserError(f"{val_set.source} has no box of {format_items(classes)} to score against.")
