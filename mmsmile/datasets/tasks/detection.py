"""The `task` block of a detection config: the classes, the stage and the data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from hashlib import sha256
from typing import Any, ClassVar

from mmsmile.datasets.metainfo import SPLITS
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import (
    UserError,
    build_unknown_name_error,
    format_items,
    require_integer,
    require_known_names,
)

METRIC_NAMES = ("voc07", "voc12", "coco")
CHOICES = {
    "benchmark": ("voc", "coco", None),
    "stage": ("base", "finetune", "novel", "joint"),
    "records": ("image", "class", "box"),
    "metric": (*METRIC_NAMES, None),
}
INTEGER_MINIMUMS = {"split": 1, "shots": 1, "seed": 0}
CLASS_KEYS = ("benchmark", "split", "base_classes", "novel_classes")
# The keys that a checkpoint fixes: neither a resumed run nor a test can change them.
IDENTITY_KEYS = (*CLASS_KEYS, "stage", "shots", "seed", "shot_data", "backbone")
DATA_KEYS = ("data_root", "train_data", "shot_data", "test_data")
# The keys that a stage passes on to the stages before it.
SHARED_STAGE_KEYS = (*CLASS_KEYS, *DATA_KEYS, "shots", "seed", "backbone", "work_root")
STRING_KEYS = (
    *DATA_KEYS,
    "val_data",
    "backbone",
    "base_config",
    "novel_config",
    "name",
    "work_root",
)


@dataclass(frozen=True)
class Task:
    """A validated detection task. Create one with `from_dict`.

    Attributes:
        benchmark: "voc" or "coco", which fixes the classes and the file layout, or None.
        split: The VOC class split, from 1 to 3.
        base_classes: The base class names. A benchmark fills them in.
        novel_classes: The novel class names. A benchmark fills them in.
        stage: The training data. "base": all base boxes. "finetune": shots of every class.
            "novel": shots of the novel classes. "joint": all base boxes and the novel shots.
        shots: The number of boxes per class, or None for all of them.
        seed: The seed for sampling the shots, which is not the training seed.
        records: Group the shots into one sample per "image", per "class" in an image, or per "box".
        metric: One of `METRIC_NAMES`, or None for the default of the annotation format.
        data_root: The directory to which the data paths are relative.
        train_data: The training annotations, instead of the benchmark's.
        shot_data: The annotations to sample the shots from, instead of the training set.
        val_data: The validation annotations.
        test_data: The test annotations, instead of the benchmark's.
        backbone: The name of the pretrained backbone.
        base_config: The config of the base stage, by which a later stage finds its base model.
        novel_config: The config of a "novel" stage that initializes the novel class weights.
        name: The run's path under `work_root`, instead of the config's name.
        work_root: The parent of the default work directory.
    """

    benchmark: str | None = None
    split: int | None = None
    base_classes: tuple[str, ...] = ()
    novel_classes: tuple[str, ...] = ()
    stage: str = "base"
    shots: int | None = None
    seed: int = 0
    records: str = "image"
    metric: str | None = None
    data_root: str = "data"
    train_data: str | None = None
    shot_data: str | None = None
    val_data: str | None = None
    test_data: str | None = None
    backbone: str | None = None
    base_config: str | None = None
    novel_config: str | None = None
    name: str | None = None
    work_root: str = "work_dirs"

    kind: ClassVar = "detection"
    identity_keys: ClassVar = IDENTITY_KEYS

    @classmethod
    def from_dict(cls, block: Mapping[str, Any]) -> "Task":
        """Validate a config's block, and fill in a benchmark's classes.

        Args:
            block: The `task` block, or the output of `to_dict`. Missing keys take their defaults.

        Returns:
            The task.

        Raises:
            UserError: If a key is unknown, or the values are invalid or inconsistent.
        """
        require_known_names("key in `task`", block, [field.name for field in fields(cls)])
        values = asdict(cls()) | dict(block)
        for key, choices in CHOICES.items():
            if values[key] not in choices:
                raise build_unknown_name_error(f"task.{key}", values[key], map(str, choices))
        for key, minimum in INTEGER_MINIMUMS.items():
            if values[key] is not None or key == "seed":
                require_integer(f"task.{key}", values[key], minimum)
        for key in ("base_classes", "novel_classes"):
            values[key] = _parse_class_names(values[key])
        for key in STRING_KEYS:
            values[key] = None if values[key] is None else str(values[key])
        task = cls(**values)
        if task.benchmark:
            task = task._resolve_benchmark_classes()
        else:
            task._validate_custom_classes()
        if task.stage == "base":
            # The base stage has no shots, so one set of options can serve both stages.
            return replace(task, shots=None, seed=0, shot_data=None)
        if task.benchmark and task.shots is None and not task.shot_data:
            raise UserError(f"Fine-tuning on {task.benchmark} needs task.shots.")
        return task

    def to_dict(self) -> dict[str, Any]:
        """Convert to a `task` block.

        Returns:
            Every key except an unset `val_data`, since stored runs were hashed without that key.
        """
        block = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(self).items()
        }
        if self.val_data is None:
            del block["val_data"]
        return block

    @property
    def classes(self) -> tuple[str, ...]:
        """This stage's classes in label order: base first, then novel."""
        base_classes = () if self.stage == "novel" else self.base_classes
        novel_classes = () if self.stage == "base" else self.novel_classes
        return base_classes + novel_classes

    @property
    def shot_classes(self) -> tuple[str, ...]:
        """The classes for which this stage trains on shots only, and not on all boxes."""
        if self.shots is None and not self.shot_data:
            return ()
        return self.classes if self.stage == "finetune" else self.novel_classes

    @property
    def num_classes(self) -> int:
        """The number of this stage's classes, without the background."""
        return len(self.classes)

    @property
    def novel_labels(self) -> list[int]:
        """The indices of the novel classes in `classes`."""
        return [label for label, name in enumerate(self.classes) if name in self.novel_classes]

    @property
    def split_name(self) -> str:
        """`voc_split1` to `voc_split3`, `coco`, or `own_` and a hash of the class names."""
        if self.benchmark:
            return self.benchmark + (f"_split{self.split}" if self.split else "")
        # The base stage's name omits the novel classes, so one base model serves any of them.
        return f"own_{_compute_short_digest(sorted(self.classes))}"

    @property
    def run_name(self) -> str:
        """The last component of the default work directory."""
        components = [self.backbone, self.split_name]
        if self.stage != "base":
            components.append(f"{self.shots or 'all'}shot_seed{self.seed}")
        # A model trained on other data must never be mistaken for the benchmark's.
        data_paths = [self.train_data, self.shot_data]
        if any(data_paths):
            components.append(f"data_{_compute_short_digest(data_paths)}")
        return "_".join(filter(None, components))

    def _resolve_benchmark_classes(self) -> "Task":
        if (self.benchmark, self.split) not in SPLITS:
            splits = format_items(split for name, split in SPLITS if name == self.benchmark)
            raise UserError(
                f"task.split is {self.split}, but for {self.benchmark} it must be: {splits}."
            )
        base, novel = SPLITS[str(self.benchmark), self.split]
        if self.base_classes not in ((), base) or self.novel_classes not in ((), novel):
            raise UserError(
                f"task.base_classes and task.novel_classes conflict with {self.split_name}, which "
                "fixes them. For custom classes, set task.benchmark=None task.split=None."
            )
        return replace(self, base_classes=base, novel_classes=novel)

    def _validate_custom_classes(self) -> None:
        if self.split is not None:
            raise UserError("task.split needs a task.benchmark. Without one, set task.split=None.")
        if not self.classes:
            missing_key = "novel_classes" if self.stage == "novel" else "base_classes"
            raise UserError(f"`task` needs a benchmark ('voc' or 'coco') or {missing_key}.")
        counts = Counter(self.base_classes + self.novel_classes)
        duplicates = [name for name, count in counts.items() if count > 1]
        if duplicates:
            raise UserError(
                f"`task` names these classes more than once: {format_items(duplicates)}."
            )


def _compute_short_digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:8]


def _parse_class_names(value: Any) -> tuple[str, ...]:
    """Normalize a class list. `--cfg-options` may give a single name, or a number such as 7."""
    if value is None:
        return ()
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(map(normalize_class_name, names))
