"""Train and test a tiny PDC + SMILe on a synthetic dataset, in a few minutes on a CPU."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import (
    FINAL_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    get_last_checkpoint,
    read_coco_provenance,
)
from mmsmile.utils.garbage_collection import accelerate_imports

BASE_CONFIG = "demo/tiny_scenes_base.py"
FEW_SHOT_CONFIG = "demo/tiny_scenes_10shot.py"
SCENE_COUNTS = {"train_count": 1600, "test_count": 100}
# Only for the report's learning curves. No checkpoint is selected: the last one is tested.
CURVE_OPTIONS = {"train_cfg.val_interval": 8}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile demo` to `parser`."""
    parser.add_argument(
        "--work-dir",
        type=Path,
        default=Path("work_dirs/demo"),
        help="output directory (default: %(default)s)",
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile demo` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.loading import load_config
        from mmsmile.engine.testing import evaluate_checkpoint
        from mmsmile.engine.training import train
        from mmsmile.experiments.report.builder import write_report

    work_dir: Path = args.work_dir
    data_root = work_dir / "scenes"
    visualization_directory = work_dir / "pictures"
    report_path = work_dir / "report.html"
    options = {"task.data_root": str(data_root)}
    _require_demo_directory(work_dir)

    print("1/4 Generating the synthetic dataset", flush=True)
    _publish_scenes(data_root)

    print("2/4 Training on the base classes", flush=True)
    base_cfg = load_config(BASE_CONFIG, options | {"work_dir": str(work_dir / "base")})
    base_checkpoint = train(base_cfg, overwrite=True)

    print("3/4 Fine-tuning with SMILe on 10 shots per class", flush=True)
    stage_options = {"work_dir": str(work_dir / "finetune"), "load_from": str(base_checkpoint)}
    few_shot_cfg = load_config(FEW_SHOT_CONFIG, options | stage_options | CURVE_OPTIONS)
    few_shot_checkpoint = train(few_shot_cfg, overwrite=True)

    print("4/4 Evaluating on the test set", flush=True)
    evaluate_checkpoint(BASE_CONFIG, base_checkpoint, options)
    scores = evaluate_checkpoint(
        FEW_SHOT_CONFIG, few_shot_checkpoint, options, work_dir, visualization_directory
    )
    assert scores is not None
    write_report([work_dir], report_path)
    print(f"\n{scores.format_table()}\n")
    print(f"Visualizations of the detections are in {visualization_directory}")
    print(f"The report is {report_path}")


def _require_demo_directory(directory: Path) -> None:
    """Reject a directory that contains a user's runs, which the demo would overwrite."""
    from mmsmile.engine.checkpoint import read_checkpoint

    for run_directory in (directory / "base", directory / "finetune"):
        path = run_directory / FINAL_CHECKPOINT_FILE
        if not path.exists() and (run_directory / LAST_CHECKPOINT_FILE).exists():
            path = get_last_checkpoint(run_directory)
        if not path.exists():
            continue
        meta = read_checkpoint(path)["meta"]
        uses_demo_dataset = Path(meta["task"]["data_root"]).name == "scenes"
        if not (uses_demo_dataset and "tiny_scenes" in meta.get("method", "tiny_scenes")):
            raise UserError(f"{path} is not a model of the demo. Choose another --work-dir.")


def _publish_scenes(directory: Path) -> None:
    """Generate the synthetic dataset. Raise if it would overwrite a user's file."""
    from mmsmile.datasets.formats.coco.parser import read_coco
    from mmsmile.datasets.formats.coco.writer import write_coco
    from mmsmile.datasets.synthetic import write_synthetic_dataset
    from mmsmile.utils.outputs.transaction import stage_outputs

    with stage_outputs(directory, "demo") as stage:
        write_synthetic_dataset(stage.path, **SCENE_COUNTS)
        for path in stage.path.glob("*.json"):
            annotations = read_coco(path)
            provenance = read_coco_provenance(path)
            image_paths = [
                stage.get_published_path(Path(record.path)) for record in annotations.records
            ]
            published_paths = [stage.get_published_path(path), *image_paths]
            # Releases up to 0.2.0 wrote no manifest.
            if not stage.has_manifest and read_coco_provenance(published_paths[0]) == provenance:
                stage.adopt_files(published_paths)
            stage.require_replaceable(
                published.relative_to(stage.output_directory).as_posix()
                for published in published_paths
            )
            pairs = zip(annotations.records, image_paths, strict=True)
            records = [replace(record, path=str(image)) for record, image in pairs]
            write_coco(path, replace(annotations, records=records), provenance)
