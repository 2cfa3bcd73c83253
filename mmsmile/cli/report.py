"""Summarize tested runs in one HTML page, with tables and figures."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mmsmile.utils.garbage_collection import accelerate_imports


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile report` to `parser`."""
    parser.add_argument(
        "directories",
        type=Path,
        nargs="+",
        metavar="RUN_DIR",
        help="run or sweep directories, searched recursively",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help="output file")


def run_command(args: Namespace) -> None:
    """Run `mmsmile report` with the parsed `args`."""
    with accelerate_imports():
        from mmsmile.experiments.report.builder import write_report

    asset_directory = write_report(args.directories, args.out)
    print(f"Wrote {args.out}. Its tables and figures are also in {asset_directory}")
