"""Train a detector on your own annotated images, in minutes on a CPU."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_device_argument, add_override_argument
from mmsmile.datasets.formats.dispatch import FORMATS_HELP
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile fit` to `parser`."""
    parser.add_argument(
        "data", type=Path, nargs="+", help=f"{FORMATS_HELP}; several are merged by class name"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="output directory")
    parser.add_argument("--val", type=Path, metavar="DATA", help="validation set to evaluate on")
    parser.add_argument("--base", type=Path, metavar="MODEL", help="base model to add classes to")
    parser.add_argument("--encoder", help="dinov2_s (default), dinov2_b or dinov2_l")
    parser.add_argument(
        "--partial", action="store_true", help="the images contain unannotated objects"
    )
    add_device_argument(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    add_override_argument(parser, "--cfg-options", "config overrides, such as augment.flip=False")


def run_command(args: Namespace) -> None:
    """Run `mmsmile fit` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.apis.fitting import fit
        from mmsmile.config.options import parse_options

    options = parse_options(args.cfg_options)
    fit(
        args.data,
        args.out,
        args.val,
        args.base,
        args.encoder,
        args.device,
        options,
        args.overwrite,
        partial=args.partial,
    )
