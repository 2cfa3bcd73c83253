"""Evaluation of a checkpoint on its task's test set."""

import copy
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from mmsmile.config.loading import apply_options, load_config, remove_training_settings
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets.tasks.detection import IDENTITY_KEYS, Task
from mmsmile.datasets.tasks.parsing import get_task_kind
from mmsmile.datasets.validation import require_readable_images
from mmsmile.engine.checkpoint import (
    TRAINING_SUBMODULES,
    Checkpoint,
    load_weights_by_class_name,
    read_checkpoint,
    read_trained_task,
)
from mmsmile.engine.episode_testing import evaluate_classifier
from mmsmile.engine.presets import apply_preset
from mmsmile.engine.runner.distributed import join_process_group
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.engine.stored_settings import apply_stored_settings, log_replaced_settings
from mmsmile.engine.work_dirs.result_directory import choose_result_directory, stage_results
from mmsmile.evaluation.embeddings import write_embeddings
from mmsmile.evaluation.functional.accuracy import Accuracy
from mmsmile.evaluation.functional.scores import Scores
from mmsmile.evaluation.metrics.task_metric import TaskMetric
from mmsmile.evaluation.result_writer import (
    build_provenance,
    describe_test_config,
    identify_test_data,
    write_results,
)
from mmsmile.models import FewShotRoIHead
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import EMBEDDINGS_FILE, RESULTS_FILE
from mmsmile.visualization.detections import publish_visualizations


def evaluate_checkpoint(
    config: str | Path,
    checkpoint_path: Path,
    options: Mapping[str, Any] | None = None,
    work_dir: Path | None = None,
    show_dir: Path | None = None,
    preset: str | None = None,
) -> Scores | Accuracy | None:
    """Evaluate a checkpoint, and write its results, detections and embeddings.

    Args:
        config: The path or name of the config.
        checkpoint_path: The checkpoint of a detector or a classifier.
        options: Overrides of the config.
        work_dir: The output directory. By default, `test_<name>` beside the checkpoint, with a
            suffix if that directory contains another test's results.
        show_dir: The directory for visualizations of the detections, or None to save none.
        preset: One of `PRESETS`. It is appended to the name of the default output directory.

    Returns:
        The metrics on rank 0, and None on the other ranks.

    Raises:
        UserError: If the checkpoint does not match the config, or the test data is invalid.
    """
    options = options or {}
    if get_task_kind(load_config(config).task) != Task.kind:
        if show_dir or preset:
            raise UserError(f"--show-dir and --preset are for detectors, and {config} is not one.")
        return evaluate_classifier(config, checkpoint_path, options, work_dir)
    suffix = f"_{preset}" if preset else ""
    default_directory = checkpoint_path.with_name(f"test_{checkpoint_path.stem}{suffix}")
    checkpoint = read_checkpoint(checkpoint_path)
    meta = checkpoint["meta"]
    cfg = build_test_config(config, checkpoint, checkpoint_path, options)
    test_settings = describe_test_config(config, options, cfg) | {"preset": preset}
    with TemporaryDirectory() as log_directory, join_process_group(cfg):
        cfg.work_dir = log_directory
        runner = FewShotRunner.from_cfg(cfg)
        detector = runner.detector
        load_weights_by_class_name(detector, runner.task.classes, checkpoint, checkpoint_path)
        apply_preset(detector, preset)
        metric = _prepare_task_metric(runner, meta)
        test_settings["trained_test_images"] = len(metric.published_duplicates)
        provenance = build_provenance(checkpoint_path, meta, test_settings)
        provenance |= identify_test_data(metric.annotations.select_images(metric.image_indices))
        work_dir = choose_result_directory(default_directory, work_dir, provenance)
        runner.test_checkpoint(checkpoint)
        if not is_main_process():
            return None
        with stage_results(work_dir, Path(log_directory), provenance) as staging_directory:
            if isinstance(detector.roi_head, FewShotRoIHead):
                dataset = runner.test_dataloader.dataset
                embeddings_path = staging_directory / EMBEDDINGS_FILE
                write_embeddings(embeddings_path, detector, dataset, metric.annotations)
            write_results(
                staging_directory,
                metric.scores,
                metric.scored_annotations,
                metric.detections,
                checkpoint_path,
                meta,
                test_settings,
            )
        runner.logger.info(f"The results are in {work_dir / RESULTS_FILE}")
    if show_dir is not None:
        publish_visualizations(
            show_dir, metric.scored_annotations, metric.detections, cfg.intensity_scale
        )
    return metric.scores


def _prepare_task_metric(runner: FewShotRunner, meta: Mapping[str, Any]) -> TaskMetric:
    """Validate this rank's shard of the test images, and exclude the checkpoint's training set."""
    metric = next(item for item in runner.test_evaluator.metrics if isinstance(item, TaskMetric))
    records = metric.annotations.records[runner.rank :: runner.world_size]
    image_sizes = {record.path: (record.width, record.height) for record in records}
    require_readable_images(image_sizes, runner.cfg.intensity_scale)
    stage_metas = (meta, meta.get("base_model") or {})
    metric.reject_benchmark_leak([stage.get("training_data", "") for stage in stage_metas])
    metric.exclude_training_images(meta.get("training_images", ()))
    return metric


def build_test_config(
    config: str | Path, checkpoint: Checkpoint, checkpoint_path: Path, options: Mapping[str, Any]
) -> Config:
    """Resolve a config for testing a detector's checkpoint.

    The model, the image size, the classes, the shots and the seed come from the checkpoint. The
    location of the test set comes from the config.

    Args:
        config: The path or name of the config.
        checkpoint: The checkpoint's content.
        checkpoint_path: The checkpoint's file, for error messages.
        options: Overrides of the config. They also override the stored model and image size.

    Returns:
        The resolved config, without its training settings.

    Raises:
        UserError: If the config's benchmark or a task option contradicts the checkpoint.
    """
    meta = checkpoint["meta"]
    trained_task = read_trained_task(checkpoint).to_dict()
    cfg = load_config(config)
    benchmark = options.get("task.benchmark", cfg.task.get("benchmark"))
    if trained_task["benchmark"] and benchmark != trained_task["benchmark"]:
        raise UserError(
            f"{checkpoint_path} was trained on {trained_task['benchmark']}, but task.benchmark is "
            f"{benchmark} in {config}."
        )
    _require_matching_task_options(options, trained_task, checkpoint_path)

    def resolve_for_testing(source_cfg: Config) -> Config:
        source_cfg = copy.deepcopy(source_cfg)
        source_cfg.task.update({key: trained_task[key] for key in IDENTITY_KEYS})
        source_cfg.task.update(base_config=None, novel_config=None)
        source_cfg.intensity_scale = options.get("intensity_scale", meta.get("intensity_scale"))
        for name in TRAINING_SUBMODULES:
            source_cfg.model.roi_head.pop(name, None)
        return resolve_config(remove_training_settings(source_cfg))

    requested_cfg = copy.deepcopy(cfg)
    apply_options(requested_cfg, options)
    requested_cfg = resolve_for_testing(requested_cfg)
    apply_stored_settings(cfg, requested_cfg, meta, checkpoint_path, options)
    apply_options(cfg, options)
    cfg = resolve_for_testing(cfg)
    log_replaced_settings(requested_cfg, cfg)
    return cfg


def _require_matching_task_options(
    options: Mapping[str, Any], trained_task: dict[str, Any], checkpoint_path: Path
) -> None:
    """Raise `UserError` if an option changes the identity of the checkpoint's task."""
    task_options = {
        key: options[f"task.{key}"] for key in IDENTITY_KEYS if f"task.{key}" in options
    }
    task_cfg = dict(trained_task)
    if trained_task["benchmark"]:
        # A benchmark derives its classes from the split.
        task_cfg.update(base_classes=None, novel_classes=None)
    requested_task = Task.from_dict(task_cfg | task_options).to_dict()
    for key in task_options:
        if requested_task[key] != trained_task[key]:
            raise UserError(
                f"task.{key} is {requested_task[key]}, but {checkpoint_path} has "
                f"{trained_task[key]}."
            )
