"""The hash that names a sweep's run: of its settings, data, initial weights and code."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

import mmsmile
from mmsmile.config.hashing import digest_settings
from mmsmile.config.resolve import resolve_config
from mmsmile.config.stage_inputs import StageInputs, list_weight_files
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.utils.hashing import digest_values

# The packages whose code determines a result: every layer from `engine` down, except
# `visualization`.
HASHED_PACKAGES = (
    "engine",
    "evaluation",
    "config",
    "datasets",
    "models",
    "structures",
    "ops",
    "utils",
)
HASH_LENGTH = 12


class RunHasher:
    """Hasher of sweep runs.

    A sweep also tests each stage, so a run hash covers more than `StageInputs.get_identity`.

    Attributes:
        inputs: The memoized hashes of files and datasets.
    """

    def __init__(self) -> None:
        self.inputs = StageInputs()

    def compute_hash(
        self, source: Config, parents: Sequence[str], is_earlier: bool, processes: int
    ) -> str:
        """Hash everything that determines a run's results.

        Args:
            source: The run's unresolved config.
            parents: Run directory names of its earlier stages. They replace the hashes of those
                stages' checkpoints, which may not exist yet.
            is_earlier: Whether the run is an earlier stage. Such a stage can take days, so its
                hash covers mmsmile's version and not its source files.
            processes: Number of training processes.

        Returns:
            `HASH_LENGTH` hex digits.
        """
        cfg = resolve_config(source)
        task = parse_task(cfg.task)
        paths = [path for path in list_weight_files(source) if path.parent.name not in parents]
        weights = [self.inputs.digest_file(path) for path in paths]
        code = [self.inputs.digest_file(path) for path in _list_code_files(cfg, is_earlier)]
        data = self.inputs.digest_training_data(task), self.inputs.digest_data(task, "test")
        settings = digest_settings(cfg, per_run=True)
        version = mmsmile.__version__
        digest = digest_values(settings, data, list(parents), weights, processes, code, version)
        return digest[:HASH_LENGTH]


def _list_code_files(cfg: Config, is_earlier: bool) -> list[Path]:
    """List the source files of `HASHED_PACKAGES`, unless `is_earlier`, and of `custom_imports`."""
    paths = []
    if not is_earlier:
        root = Path(mmsmile.__file__).parent
        paths += sorted(path for name in HASHED_PACKAGES for path in (root / name).rglob("*.py"))
    module_names = cfg.get("custom_imports", {}).get("imports", [])
    if isinstance(module_names, str):
        module_names = [module_names]
    for name in module_names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file:
            continue
        path = Path(file)
        if path.stem == "__init__":
            paths += sorted(path.parent.rglob("*.py"))
        else:
            paths.append(path)
    return paths
