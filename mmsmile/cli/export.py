"""Export a detector to ONNX, for inference without torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_model_arguments
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile export` to `parser`."""
    add_model_arguments(parser, "checkpoint, or output directory of `fit` or `train`")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE.onnx",
        help="output file (default: next to the checkpoint)",
    )
    parser.add_argument(
        "--int8", action="store_true", help="store the encoder's weights in 8 bits: a smaller file"
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile export` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.apis.detector import get_checkpoint_path
        from mmsmile.apis.export import export_onnx

    output_path = args.out or get_checkpoint_path(args.model).with_suffix(".onnx")
    export_onnx(args.model, output_path, args.threshold, args.int8)
    size_mb = output_path.stat().st_size / 1e6
    print(f"Wrote {output_path} ({size_mb:.0f} MB), verified against the checkpoint")
