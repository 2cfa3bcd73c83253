"""Evaluate a checkpoint on its task's test set."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_config_arguments, add_preset_argument
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile test` to `parser`."""
    add_config_arguments(parser)
    parser.add_argument("checkpoint", type=Path, help="checkpoint to evaluate")
    parser.add_argument(
        "--work-dir", type=Path, help="output directory (default: next to the checkpoint)"
    )
    parser.add_argument("--show-dir", type=Path, help="output directory for visualizations")
    add_preset_argument(parser)


def run_command(args: Namespace) -> None:
    """Run `mmsmile test` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.options import parse_options
        from mmsmile.engine.testing import evaluate_checkpoint

    options = parse_options(args.cfg_options)
    scores = evaluate_checkpoint(
        args.config, args.checkpoint, options, args.work_dir, args.show_dir, args.preset
    )
    if scores is not None:
        print(scores.format_table())
