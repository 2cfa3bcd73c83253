"""The `mmsmile` command line.

Each subcommand is a module with `add_arguments` and `run_command`. The module's docstring is the
help text. Heavy dependencies are imported inside `run_command`, so that `--help` starts quickly.
"""

import argparse
import logging
import textwrap
from collections.abc import Sequence

from mmsmile import __version__
from mmsmile.cli import (
    convert,
    convert_data,
    demo,
    evaluate,
    export,
    fit,
    predict,
    proposal_stats,
    report,
    shots,
    sweep,
    test,
    train,
)
from mmsmile.utils.error_handling import run_with_error_handling

COMMAND_GROUPS = {
    "train and use a detector on your own images": {
        "fit": fit,
        "predict": predict,
        "evaluate": evaluate,
        "export": export,
        "convert-data": convert_data,
        "demo": demo,
    },
    "run few-shot experiments from configs": {
        "train": train,
        "test": test,
        "sweep": sweep,
        "report": report,
        "shots": shots,
        "convert": convert,
        "proposal-stats": proposal_stats,
    },
}
COMMANDS = {name: module for group in COMMAND_GROUPS.values() for name, module in group.items()}
HELP_WIDTH = 80


def main(argv: Sequence[str] | None = None) -> int:
    """Parse the command line and run the subcommand.

    Args:
        argv: The arguments, without the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The process exit status.
    """
    parser = argparse.ArgumentParser(
        "mmsmile",
        description=f"Few-shot object detection with SMILe.\n{_format_command_groups()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mmsmile {__version__}")
    subparsers = parser.add_subparsers(
        required=True, metavar="COMMAND", help="see `mmsmile COMMAND --help`"
    )
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(name, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    args = parser.parse_args(argv)

    warning_handler = logging.StreamHandler()
    warning_handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("mmsmile").handlers = [warning_handler]
    return run_with_error_handling(lambda: args.run_command(args))


def _format_command_groups() -> str:
    """Format the command list of `--help`, since argparse cannot group subcommands."""
    name_width = max(map(len, COMMANDS))
    lines = []
    for title, commands in COMMAND_GROUPS.items():
        lines += ["", f"commands to {title}:"]
        for name, module in commands.items():
            prefix = f"  {name:{name_width}}  "
            lines += textwrap.wrap(
                module.__doc__ or name,
                HELP_WIDTH,
                initial_indent=prefix,
                subsequent_indent=" " * len(prefix),
            )
    return "\n".join(lines)
