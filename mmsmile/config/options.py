"""Parsing and validation of `--cfg-options`, which rejects overrides that would have no effect."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from mmengine.config import Config, DictAction

from mmsmile.datasets.tasks.classification import EpisodeTask
from mmsmile.datasets.tasks.parsing import get_task_kind
from mmsmile.utils.errors import UserError, build_unknown_name_error

# Top-level keys that have an effect even if the config does not define them.
# fmt: off
OPTIONAL_KEYS = (
    "amp", "auto_scale_lr", "custom_hooks", "custom_imports", "device", "experiment_name",
    "feature_cache", "find_unused_parameters", "frozen", "head_growth", "intensity_scale",
    "load_from", "log_level", "model_wrapper_cfg", "novel_from", "randomness", "resume",
    "visualizer", "work_dir",
)
# fmt: on
# No constructor validates the keys of these blocks. Each accepts the keys that the config already
# defines, and those listed here.
CLOSED_BLOCKS = {
    r"schedule|augment|episode": (),
    r"auto_scale_lr": ("enable", "base_batch_size"),
    r"head_growth": ("keep_regressor", "keep_classifier", "discard", "new"),
    r"randomness": ("seed", "deterministic", "diff_rank_seed"),
    r"model\.(train|test)_cfg(\.\w+)?": ("rpn_proposal", "min_bbox_size", "debug"),
}
# Top-level templates in the classification base configs, and the keys that inheriting configs copy
# them to. Overriding a template has no effect.
TEMPLATE_KEYS = {"arl": "model.arl", "table": "task.vectors"}
# Keys that accept a string as well as a number or a boolean.
STRING_ACCEPTING_KEYS = ("amp", "loss_scale", "window_size")

# `earlier.KEY=VALUE` overrides the earlier stages. A config stores these in `earlier_options`.
EARLIER_PREFIX = "earlier."
EARLIER_OPTIONS = "earlier_options"
# Keys that select the initial weights of the first stage.
PRETRAINING_KEYS = ("model.pretrained", "model.random_decoder")
# The architecture, which must agree between stages that share weights, and the hardware.
SHARED_KEY_PATTERN = re.compile(
    r"device|intensity_scale|\w+_dataloader\.num_workers|(pyramid_)?channels"
    r"|model\.(data_preprocessor|backbone|neck|rpn_head|roi_head\.bbox_(head|roi_extractor))\..+"
)
# Settings within the architecture that may differ between stages.
STAGE_KEY_PATTERN = re.compile(r"\.(loss_\w+|drop_path|dropout|init_cfg|modulator_channels)\b")


def prefix_earlier_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Restrict overrides to the earlier stages.

    Args:
        options: Overrides by dotted key.

    Returns:
        The same overrides, with `EARLIER_PREFIX` on each key.
    """
    return {EARLIER_PREFIX + key: value for key, value in options.items()}


def select_earlier_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Select the overrides that apply to the earlier stages.

    Args:
        options: Overrides of the current stage, by dotted key.

    Returns:
        The pretraining, architecture and hardware overrides, and those with `EARLIER_PREFIX`,
        which is removed.
    """
    shared = {
        key: value
        for key, value in options.items()
        if key in PRETRAINING_KEYS
        or (SHARED_KEY_PATTERN.fullmatch(key) and not STAGE_KEY_PATTERN.search(key))
    }
    prefixed = [key for key in options if key.startswith(EARLIER_PREFIX)]
    return shared | {key.removeprefix(EARLIER_PREFIX): options[key] for key in prefixed}


def validate_option(cfg: Config, key: str, value: Any) -> None:
    """Reject an override that would be ignored or has the wrong type.

    Args:
        cfg: The config, before the override is applied.
        key: The dotted key.
        value: The new value.

    Raises:
        UserError: If `key` is unknown or has no effect, or if `value` is a string where a number
            or a boolean is expected.
    """
    names = key.split(".")
    if names[0] not in cfg and names[0] not in OPTIONAL_KEYS:
        raise build_unknown_name_error("key in --cfg-options", names[0], [*cfg, *OPTIONAL_KEYS])
    if names[0] in TEMPLATE_KEYS and get_task_kind(cfg.get("task", {})) == EpisodeTask.kind:
        raise UserError(f"--cfg-options: {key} has no effect. Set {TEMPLATE_KEYS[names[0]]}.")
    node = cfg.get(names[0], {})
    for depth, name in enumerate(names[1:], start=1):
        if isinstance(node, list | tuple) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        elif isinstance(node, Mapping):
            if name not in node:
                _validate_new_key(key, ".".join(names[:depth]), name, list(node))
            node = node.get(name)
        else:
            return
    is_string_literal = isinstance(value, str) and not value.startswith("$")
    if (
        is_string_literal
        and isinstance(node, int | float)
        and names[-1] not in STRING_ACCEPTING_KEYS
    ):
        expected = "True or False" if isinstance(node, bool) else "a number"
        raise UserError(f"--cfg-options: {key} takes {expected}, not {value!r}.")


def _validate_new_key(key: str, block: str, name: str, existing_keys: list[str]) -> None:
    description = f"key in --cfg-options {key}"
    for pattern, optional_keys in CLOSED_BLOCKS.items():
        if re.fullmatch(pattern, block) and name not in optional_keys:
            raise build_unknown_name_error(description, name, [*existing_keys, *optional_keys])
    # Some components ignore unknown keys, so reject a likely misspelling of an existing key.
    close_matches = get_close_matches(name, existing_keys, 1, cutoff=0.85)
    if close_matches:
        raise build_unknown_name_error(description, name, close_matches)


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse command-line overrides in mmengine's syntax.

    Args:
        pairs: `KEY=VALUE` arguments.

    Returns:
        The parsed values by dotted key.

    Raises:
        UserError: If an argument is malformed.
    """
    options = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not (key and separator):
            raise UserError(f"--cfg-options takes KEY=VALUE, not {pair!r}.")
        try:
            options[key] = _unescape_spaces(DictAction._parse_iterable(_escape_spaces(text)))
        except AssertionError as error:
            raise UserError(f"--cfg-options {pair} has unbalanced brackets.") from error
    return options


def _escape_spaces(text: str) -> str:
    """Replace spaces inside values, as in "potted plant", with NUL: mmengine deletes all spaces."""
    return re.sub(r"(?<=[^\s,(\[]) +(?=[^\s,)\]])", lambda match: "\0" * len(match[0]), text)


def _unescape_spaces(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unescape_spaces, value))
    return value.replace("\0", " ") if isinstance(value, str) else value
