"""Arguments and argument types that several subcommands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from mmsmile.datasets.formats.dispatch import FORMATS, FORMATS_HELP
from mmsmile.structures.detections import DEFAULT_SCORE_THRESHOLD
from mmsmile.utils.class_names import normalize_class_name


def add_config_arguments(parser: ArgumentParser) -> None:
    """Add `config` and `--cfg-options` to `parser`."""
    parser.add_argument("config", help="config file, such as configs/pdc/vit_b_voc_base.py")
    add_override_argument(
        parser, "--cfg-options", "config overrides, such as task.split=2 task.seed=3"
    )


def add_override_argument(parser: ArgumentParser, flag: str, help_text: str) -> None:
    """Add a repeatable option that takes `KEY=VALUE` config overrides.

    Args:
        parser: The subcommand's parser.
        flag: The option's name, such as "--cfg-options".
        help_text: The option's description in `--help`.
    """
    parser.add_argument(
        flag, nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=help_text
    )


def add_data_argument(parser: ArgumentParser) -> None:
    """Add `data`, the path of an annotated dataset, to `parser`."""
    parser.add_argument("data", type=Path, help=FORMATS_HELP)


def add_format_argument(parser: ArgumentParser, help_text: str, required: bool = False) -> None:
    """Add `--format`, an annotation format to write.

    Args:
        parser: The subcommand's parser.
        help_text: The option's description in `--help`.
        required: Whether the option is mandatory.
    """
    keys = sorted(annotation_format.key for annotation_format in FORMATS)
    parser.add_argument("--format", type=str.lower, choices=keys, required=required, help=help_text)


def add_model_arguments(parser: ArgumentParser, help_text: str) -> None:
    """Add `model` and `--threshold`.

    Args:
        parser: The subcommand's parser.
        help_text: The description of `model` in `--help`.
    """
    parser.add_argument("model", type=Path, help=help_text)
    parser.add_argument(
        "--threshold",
        type=float,
        help="minimum score of a detection (default: the model's, or "
        f"{DEFAULT_SCORE_THRESHOLD} if it stores none)",
    )


def add_device_argument(parser: ArgumentParser) -> None:
    """Add `--device` to `parser`."""
    parser.add_argument("--device", help="cpu or cuda (default: cuda if available)")


def add_preset_argument(parser: ArgumentParser) -> None:
    """Add `--preset` to `parser`."""
    parser.add_argument(
        "--preset", help="inference preset; fast: half precision and at most 300 proposals"
    )


def parse_positive_integer(text: str) -> int:
    """Parse a count argument.

    Args:
        text: The command-line value.

    Returns:
        The integer.

    Raises:
        ArgumentTypeError: If `text` is not an integer of at least 1.
    """
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer >= 1, got {text!r}")
    return int(text)


def parse_class_names(text: str) -> list[str]:
    """Parse a class list argument.

    Args:
        text: Comma-separated class names.

    Returns:
        The normalized names, without empty entries.
    """
    return [normalize_class_name(name) for name in text.split(",") if name.strip()]
