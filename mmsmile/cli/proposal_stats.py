"""Measure the standard deviations of a base model's proposal offsets, for PDC."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_config_arguments, parse_positive_integer
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile proposal-stats` to `parser`."""
    add_config_arguments(parser)
    parser.add_argument("checkpoint", type=Path, help="checkpoint of the base model")
    parser.add_argument(
        "--min-iou",
        type=float,
        default=0.5,
        help="minimum IoU with a ground-truth box (default: 0.5)",
    )
    parser.add_argument(
        "--images",
        type=parse_positive_integer,
        default=1000,
        help="maximum number of images (default: 1000)",
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile proposal-stats` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.options import parse_options
        from mmsmile.engine.proposal_stats import measure_proposal_stds

    options = parse_options(args.cfg_options)
    stds, proposal_count = measure_proposal_stds(
        args.config, args.checkpoint, options, args.min_iou, args.images
    )
    values = ",".join(f"{std:.6f}" for std in stds)
    print(f"Measured on {proposal_count} proposals. To fine-tune with these values, add:")
    print(f"--cfg-options model.roi_head.extra_proposals.stds={values}")
