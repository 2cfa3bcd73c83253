"""Convert a dataset to another annotation format."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.cli.arguments import add_data_argument, add_format_argument


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile convert-data` to `parser`."""
    add_data_argument(parser)
    add_format_argument(parser, "output format", required=True)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="output directory for the annotations and copies of the images",
    )


def run_command(args: Namespace) -> None:
    """Run `mmsmile convert-data` with the parsed `args`."""
    from mmsmile.datasets.conversion import convert_dataset
    from mmsmile.datasets.formats.dispatch import get_format

    annotation_format = get_format(args.format)
    for split, annotations in convert_dataset(args.data, annotation_format, args.out).items():
        print(
            f"Wrote {len(annotations.records)} images from {annotations.source} to "
            f"{args.out / (split or '')} in {annotation_format.name} format"
        )
