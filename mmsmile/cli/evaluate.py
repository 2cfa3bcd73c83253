"""Evaluate a model or saved detections against ground truth."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsmile.cli.arguments import (
    add_data_argument,
    add_device_argument,
    add_preset_argument,
    parse_class_names,
)
from mmsmile.datasets.tasks.detection import METRIC_NAMES
from mmsmile.structures.detections import require_score_threshold
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE
from mmsmile.utils.garbage_collection import accelerate_imports

if TYPE_CHECKING:
    from mmsmile.apis.evaluation import Evaluation


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile evaluate` to `parser`."""
    add_data_argument(parser)
    parser.add_argument(
        "detections",
        type=Path,
        help="model, exported .onnx file, output of `predict`, COCO result file, or directory of "
        "VOC devkit files",
    )
    parser.add_argument(
        "--metric",
        choices=METRIC_NAMES,
        help="evaluation protocol (default: voc07 for VOC annotations, otherwise coco)",
    )
    parser.add_argument(
        "--novel",
        type=parse_class_names,
        default=[],
        metavar="a,b",
        help="classes to report as novel",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="score threshold of precision, recall and F1 (default: the model's)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="output directory for an HTML error report"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")
    add_device_argument(parser)
    add_preset_argument(parser)


def run_command(args: Namespace) -> None:
    """Run `mmsmile evaluate` with the parsed `args`."""
    from mmsmile.apis.evaluation import ERROR_REPORT_FILE, analyze_evaluation
    from mmsmile.utils.outputs.transaction import stage_outputs

    if args.threshold is not None:
        require_score_threshold(args.threshold)
    if args.out is None:
        evaluation, meta = _evaluate_source(args)
        scores = analyze_evaluation(evaluation, meta, threshold=args.threshold)
    else:
        with stage_outputs(args.out, "evaluate") as stage:
            stage.require_replaceable([ERROR_REPORT_FILE])
            evaluation, meta = _evaluate_source(args)
            scores = analyze_evaluation(evaluation, meta, stage.path, args.threshold)
    print(json.dumps(scores.to_dict()) if args.json else scores.format_table())
    if args.out is not None and not args.json:
        print(f"The error report is {args.out / ERROR_REPORT_FILE}")


def _evaluate_source(args: Namespace) -> tuple["Evaluation", Mapping[str, Any]]:
    """Return the evaluation, and the model's `meta` or {} for saved detections."""
    from mmsmile.apis.deployment.runtime import is_onnx_path
    from mmsmile.apis.evaluation import evaluate_saved_detections
    from mmsmile.datasets.formats.dispatch import read_annotations

    annotations = read_annotations(args.data, "test")
    source = args.detections
    if (
        source.suffix == ".pth"
        or is_onnx_path(source)
        or (source / FINAL_CHECKPOINT_FILE).is_file()
    ):
        with accelerate_imports():
            from mmsmile.apis.detector import Detector

            # A checkpoint imports torch here.
            detector = Detector(source, args.device, args.preset)
        return detector.evaluate(annotations, args.metric, args.novel), detector.meta
    return evaluate_saved_detections(source, annotations, args.metric, args.novel), {}
