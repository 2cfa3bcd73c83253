"""Import a checkpoint of TFA, FSCE, DiGeo, imTED or MMDetection's Faster R-CNN."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_config_arguments, parse_class_names
from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile convert` to `parser`."""
    parser.add_argument("source", type=Path, help="checkpoint to import")
    add_config_arguments(parser)
    parser.add_argument(
        "--out", type=Path, help="output checkpoint (default: the config's final.pth)"
    )
    parser.add_argument(
        "--classes",
        type=parse_class_names,
        default=[],
        metavar="a,b",
        help="class names of the source checkpoint, in label order",
    )
    parser.add_argument(
        "--drop",
        nargs="+",
        default=[],
        metavar="PREFIX",
        help="skip the state_dict keys with these prefixes",
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile convert` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.config.options import parse_options
        from mmsmile.convert import convert_checkpoint

    options = parse_options(args.cfg_options)
    messages = convert_checkpoint(
        args.source, args.config, options, args.out, args.classes, args.drop
    )
    print("\n".join(messages))
