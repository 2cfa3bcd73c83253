"""Evaluation of a classifier's checkpoint on its task's episodes."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from mmsmile.config.loading import apply_options, load_config, remove_training_settings
from mmsmile.config.resolve import resolve_config
from mmsmile.config.type_allowlist import require_registered_types
from mmsmile.datasets.tasks.class_directories import get_class_root, resolve_class_directory
from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.datasets.validation import compute_image_digest
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.runner.distributed import join_process_group
from mmsmile.engine.runner.runner import FewShotRunner
from mmsmile.engine.work_dirs.result_directory import choose_result_directory, stage_results
from mmsmile.evaluation.functional.accuracy import Accuracy
from mmsmile.evaluation.result_writer import build_provenance, describe_test_config
from mmsmile.models.weights.loading import load_weights_strictly
from mmsmile.utils.class_names import casefold_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.filenames import RESULTS_FILE
from mmsmile.utils.files import write_json
from mmsmile.utils.hashing import digest_values

RESULT_TASK_KEYS = ("kind", "dataset", "part", "ways", "shots", "queries")


def evaluate_classifier(
    config: str | Path, checkpoint_path: Path, options: Mapping[str, Any], work_dir: Path | None
) -> Accuracy | None:
    """Evaluate the checkpoint's model on the config's episodes, and write the results.

    Args:
        config: The path or name of the config.
        checkpoint_path: The classifier's checkpoint.
        options: Overrides of the config.
        work_dir: The output directory, or None for `test_<name>` beside the checkpoint.

    Returns:
        The accuracy on rank 0, and None on the other ranks.

    Raises:
        UserError: If an option contradicts the checkpoint, or a test class was trained on.
    """
    checkpoint = read_checkpoint(checkpoint_path, EpisodeTask.kind)
    meta = checkpoint["meta"]
    cfg = _build_test_config(config, meta, checkpoint_path, options)
    split = cfg.task.part
    suffix = "" if split == "test" else f"_{split}"
    default_directory = checkpoint_path.with_name(f"test_{checkpoint_path.stem}{suffix}")
    provenance = build_provenance(checkpoint_path, meta, describe_test_config(config, options, cfg))
    with TemporaryDirectory() as log_directory, join_process_group(cfg):
        cfg.work_dir = log_directory
        runner = FewShotRunner.from_cfg(cfg)
        load_weights_strictly(runner.detector, checkpoint["state_dict"], checkpoint_path)
        dataset = runner.test_dataloader.dataset
        leaked_classes = _find_trained_classes(dataset.task, meta)
        if leaked_classes and split != "train":
            raise UserError(
                f"{checkpoint_path} was trained on {format_items(leaked_classes)}, which are test "
                f"classes in {dataset.source}."
            )
        image_digests = [compute_image_digest(path) for path in dataset.paths]
        provenance["test_labels"] = dataset.compute_digest()
        provenance["test_image_files"] = digest_values(image_digests)
        work_dir = choose_result_directory(default_directory, work_dir, provenance)
        runner.test_checkpoint(checkpoint)
        if not is_main_process():
            return None
        scores = runner.test_evaluator.metrics[0].scores
        results = {
            **provenance,
            **scores.compute_summary(),
            **{key: cfg.task[key] for key in RESULT_TASK_KEYS},
            "batch_statistics": cfg.model.batch_statistics,
            "episodes": scores.episodes,
        }
        with stage_results(work_dir, Path(log_directory), provenance) as staging_directory:
            write_json(staging_directory / RESULTS_FILE, results, indent=2)
        runner.logger.info(f"The results are in {work_dir / RESULTS_FILE}")
    return scores


def _build_test_config(
    config: str | Path, meta: Mapping[str, Any], checkpoint_path: Path, options: Mapping[str, Any]
) -> Config:
    """Resolve the config with the model in `meta`, and without its training settings."""
    cfg = load_config(config)
    require_registered_types(meta["model"], checkpoint_path)
    # The stored model's sizes came from the training classes and their vectors, which a test does
    # not read.
    batch_statistics = any(model.get("batch_statistics") for model in (cfg.model, meta["model"]))
    cfg.model = meta["model"] | {"batch_statistics": batch_statistics}
    fixed_options = {key: cfg.model[key] for key in ("image_size", "channels")}
    fixed_options |= {f"task.{key}": meta["task"][key] for key in ("supervised", "seed")}
    for key, value in fixed_options.items():
        if options.get(key, value) != value:
            raise UserError(
                f"{checkpoint_path} was trained with {key}={value}. Remove the option "
                f"{key}={options[key]}."
            )
    apply_options(cfg, fixed_options | dict(options))
    class_count = cfg.model.pop("num_classes")
    cfg = resolve_config(remove_training_settings(cfg))
    cfg.model.num_classes = class_count
    cfg.intensity_scale = options.get("intensity_scale", meta.get("intensity_scale"))
    return cfg


def _find_trained_classes(task: EpisodeTask, meta: Mapping[str, Any]) -> list[str]:
    """List the test classes that have the name or the directory of a training class."""
    trained_task = EpisodeTask.from_dict(meta["task"])
    class_root = Path(task.data_root) / get_class_root(
        trained_task.images, trained_task.train_classes
    )
    trained_directories = {str((class_root / name).resolve()) for name in meta["classes"]}
    trained_names = {casefold_name(name) for name in meta["classes"]}
    return [
        name
        for name, image_paths in task.find_class_images(task.part).items()
        if casefold_name(name) in trained_names
        or resolve_class_directory(image_paths) in trained_directories
    ]
