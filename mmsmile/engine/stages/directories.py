"""Lookup of a stage's work directory, by the identity stored in its checkpoints.

A stage uses its default directory unless that contains another experiment. It then uses a sibling
directory whose name ends with a hash of the identity.
"""

import copy
import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsmile.config.hashing import digest_training_settings
from mmsmile.config.resolve import resolve_config
from mmsmile.config.stage_inputs import WEIGHT_KEYS, StageInputs
from mmsmile.config.text_parsing import parse_config_text
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.structures.checkpoint_meta import is_converted
from mmsmile.utils.filenames import (
    CONFIG_FILE,
    FINAL_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    get_last_checkpoint,
)
from mmsmile.utils.files import read_text
from mmsmile.utils.hashing import digest_values

SUFFIX_LENGTH = 12
STAGE_IDENTITY_KEYS = ("settings", "data", "weights")


class StageDirectories:
    """The existing and the new work directories of one stage.

    Args:
        cfg: The stage's resolved config.
        is_fixed: Whether the user set `work_dir`, in which case no sibling is considered.
        inputs: The cache of the stage's input files.

    Attributes:
        default: The config's `work_dir`.
        runs: The checkpoint `meta` of each directory that contains a run, `default` first.
    """

    def __init__(self, cfg: Config, is_fixed: bool, inputs: StageInputs) -> None:
        self._cfg = cfg
        self._task = parse_task(cfg.task)
        self._is_fixed = is_fixed
        self._inputs = inputs
        self.default = Path(cfg.work_dir)
        pattern = f"{glob.escape(self.default.name)}_{'[0-9a-f]' * SUFFIX_LENGTH}"
        siblings = [] if is_fixed else sorted(self.default.parent.glob(pattern))
        self.runs: dict[Path, dict[str, Any]] = {}
        for directory in (self.default, *siblings):
            checkpoint_path = directory / FINAL_CHECKPOINT_FILE
            if not checkpoint_path.exists() and (directory / LAST_CHECKPOINT_FILE).exists():
                checkpoint_path = get_last_checkpoint(directory)
            if checkpoint_path.exists():
                self.runs[directory] = read_checkpoint(checkpoint_path, self._task.kind)["meta"]

    def find_runs(self, identity_keys: Sequence[str] = STAGE_IDENTITY_KEYS) -> list[Path]:
        """Find the runs that match this stage.

        Args:
            identity_keys: The keys of the stage identity to compare.

        Returns:
            The directories of the matching runs, `default` first.
        """
        return [path for path in self.runs if self._matches_identity(path, identity_keys)]

    def choose_new_directory(self) -> Path:
        """Return the directory in which to train this stage from its first step."""
        if self._is_fixed or self.default not in self.runs:
            return self.default
        suffix = digest_values(self._inputs.get_identity(self._cfg))[:SUFFIX_LENGTH]
        return self.default.with_name(f"{self.default.name}_{suffix}")

    def has_same_data_paths(self, meta: Mapping[str, Any]) -> bool:
        """Compare the paths of a checkpoint's training files with this stage's.

        Args:
            meta: The checkpoint's metadata.

        Returns:
            Whether `train_data` and `shot_data` resolve to the same paths.
        """
        return _resolve_data_paths(self._task.to_dict()) == _resolve_data_paths(meta["task"])

    def _matches_identity(self, directory: Path, identity_keys: Sequence[str]) -> bool:
        meta = self.runs[directory]
        if is_converted(meta):
            # `mmsmile convert` writes here so that its checkpoint replaces the stage's training.
            return tuple(meta["classes"]) == self._task.classes
        if meta.get("stage_identity"):
            identity = self._inputs.get_identity(self._cfg)
            return all(meta["stage_identity"][key] == identity[key] for key in identity_keys)
        return all(self._matches_legacy_run(directory, key) for key in identity_keys)

    def _matches_legacy_run(self, directory: Path, identity_key: str) -> bool:
        """Compare the values that releases up to 0.2.0 stored instead of an identity."""
        meta = self.runs[directory]
        if identity_key == "data":
            return self.has_same_data_paths(meta) and tuple(meta["classes"]) == self._task.classes
        if identity_key == "weights":
            base_path = Path(self._cfg.get("load_from") or "")
            digest = self._inputs.digest_file(base_path) if base_path.is_file() else None
            return (meta.get("base_model") or {}).get("sha256") == digest
        if not (directory / CONFIG_FILE).is_file():
            return False
        stored_cfg = Config(parse_config_text(read_text(directory / CONFIG_FILE)))
        # With these keys set, `resolve_config` loads no config that the stored one names.
        stored_cfg.update(task=meta["task"], **dict.fromkeys(("work_dir", *WEIGHT_KEYS), "unused"))
        stored_digest = _digest_legacy_settings(resolve_config(stored_cfg))
        return stored_digest == _digest_legacy_settings(self._cfg)


def _resolve_data_paths(task_cfg: Mapping[str, Any]) -> list[Path]:
    return [
        Path(task_cfg["data_root"], task_cfg.get(key) or "").resolve()
        for key in ("train_data", "shot_data")
    ]


def _digest_legacy_settings(resolved_cfg: Config) -> str:
    """Hash the training settings, except those whose defaults changed for speed after 0.2.0."""
    cfg = copy.deepcopy(resolved_cfg)
    cfg.update(default_hooks=None, amp=None)
    for transform in cfg.train_dataloader.dataset.get("pipeline", ()):
        transform.pop("meta_keys", None)
    return digest_training_settings(cfg)
