"""Detect objects in images and videos, or pre-annotate them."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import (
    add_device_argument,
    add_format_argument,
    add_model_arguments,
    add_preset_argument,
    parse_positive_integer,
)
from mmsmile.utils.errors import UserError
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile predict` to `parser`."""
    add_model_arguments(parser, "checkpoint, output directory of `fit`, or exported .onnx file")
    parser.add_argument(
        "images", type=Path, nargs="+", help="image files, video files or directories"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="output directory for JSON and visualizations"
    )
    add_format_argument(parser, "write pre-annotations in this format, and the images, to --out")
    parser.add_argument(
        "--frame-stride",
        type=parse_positive_integer,
        default=1,
        metavar="N",
        help="process every N-th frame of a video (default: 1)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON line per image or frame"
    )
    add_device_argument(parser)
    add_preset_argument(parser)


def run_command(args: Namespace) -> None:
    """Run `mmsmile predict` with the parsed `args`."""
    # Before the model is loaded, which takes seconds.
    if args.format and args.out is None:
        raise UserError(f"--format {args.format} needs an output directory. Pass --out DIR.")
    with accelerate_imports():
        from mmsmile.apis.detector import Detector

        # A checkpoint imports torch here.
        detector = Detector(args.model, args.device, args.preset)
    predictions = detector.stream(
        args.images, args.threshold, args.out, format=args.format, frame_stride=args.frame_stride
    )
    outputs = set()
    for prediction in predictions:
        is_frame = prediction.frame_index is not None
        outputs.add(
            "videos with per-frame JSON" if is_frame else "predictions.json and visualizations"
        )
        if args.json:
            print(json.dumps(prediction.to_dict()))
            continue
        position = f", frame {prediction.frame_index}" if is_frame else ""
        print(f"{prediction.path}{position}: {len(prediction)} detected")
        for box, score, name in prediction:
            coordinates = " ".join(f"{coordinate:5.0f}" for coordinate in box)
            print(f"  {score:.2f}  {coordinates}  {name}")
    if args.out and not args.json:
        written = (
            f"{args.format} pre-annotations" if args.format else ", and ".join(sorted(outputs))
        )
        print(f"Wrote {written} to {args.out}")
