"""Selection of a detection task's training, validation and test sets."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from mmsmile.datasets.benchmarks.official_shots import read_official_candidates
from mmsmile.datasets.benchmarks.paths import find_official_shots_directory, read_benchmark
from mmsmile.datasets.formats.dispatch import read_annotations, read_evaluation_split
from mmsmile.datasets.shot_sampling import list_insufficient_classes, sample_box_shots
from mmsmile.datasets.tasks.detection import Task
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.structures.splits import Purpose
from mmsmile.utils.errors import UserError, format_items

logger = logging.getLogger(__name__)

AnnotationReader = Callable[[Task, Purpose], Annotations]
# Stored in checkpoints since 0.1.0, as the start of the shots' source.
OFFICIAL_SOURCE_PREFIX = "official shots in "


def read_task_annotations(task: Task, purpose: Purpose) -> Annotations:
    """Read all annotations for one purpose, whatever the task's classes, stage and shots.

    Args:
        task: Supplies `data_root`, the benchmark and the annotation paths.
        purpose: "train" reads `train_data`, "val" reads `val_data`, and any other `test_data`.

    Returns:
        The annotations at that path or, if it is unset, those of the benchmark or of a VOC
        directory at `data_root`.

    Raises:
        UserError: If the annotations are missing or invalid.
    """
    root = Path(task.data_root)
    path = {"train": task.train_data, "val": task.val_data}.get(purpose, task.test_data)
    if purpose == "val" and path is None:
        raise UserError("The task has no validation data. Set task.val_data.")
    location = root / (path or "")
    is_training_directory = (
        location.is_dir() and location.resolve() == (root / (task.train_data or "")).resolve()
    )
    needs_evaluation_split = purpose != "train" and is_training_directory
    reader = read_evaluation_split if needs_evaluation_split else read_annotations
    if path is not None:
        return reader(location, purpose)
    if task.benchmark:
        return read_benchmark(root, task.benchmark, purpose)
    if (root / "ImageSets" / "Main").is_dir():
        return reader(root, purpose)
    raise UserError(
        f"{root} is not a VOC directory with image sets, so set task.{purpose}_data to VOC, "
        "COCO or YOLO annotations, relative to task.data_root."
    )


def load_training_set(
    task: Task, reader: AnnotationReader = read_task_annotations
) -> tuple[Annotations, Annotations | None]:
    """Build the training samples of a stage.

    A sample has only the boxes to train on. Any other object in its image is background.

    Args:
        task: The stage's task.
        reader: Reads the training pool. It is called at most once.

    Returns:
        The samples, and the shots among them with one record per image, or None if the stage
        has no shots.

    Raises:
        UserError: If there is no box to train on, or a benchmark has too few shots.
    """
    read_pool = cache(lambda: reader(task, "train").match_class_name_case(task.classes))
    subsets = []
    shots = None
    many_shot_classes = [name for name in task.classes if name not in task.shot_classes]
    if many_shot_classes:
        subsets.append(
            _select_classes(read_pool(), many_shot_classes, keep_empty=not task.benchmark)
        )
    if task.shot_classes:
        shots = _load_shots(task, read_pool)
        subsets.append(replace(shots, records=split_records(shots.records, task.records)))
    records = [record for subset in subsets for record in subset.records]
    source = " + ".join(subset.source for subset in subsets)
    if not any(record.names for record in records):
        raise UserError(f"{source} has no box of {format_items(task.classes)} to train on.")
    return replace(subsets[0], records=records, classes=task.classes, source=source), shots


def _select_classes(
    pool: Annotations, classes: Sequence[str], keep_empty: bool = False
) -> Annotations:
    """Select the trainable boxes of `classes`. `keep_empty` also keeps images without objects."""
    pool.require_classes(classes)
    class_set = set(classes)
    records = []
    for record in pool.records:
        box_indices = record.get_trainable_indices(class_set)
        if box_indices or (keep_empty and not record.names):
            records.append(record.select_boxes(box_indices))
    return replace(pool, records=records, classes=tuple(classes))


def _load_shots(task: Task, read_pool: Callable[[], Annotations]) -> Annotations:
    """Sample the shots from the official files, from `task.shot_data` or from the pool."""
    root = Path(task.data_root)
    classes = task.shot_classes
    official_directory = None
    if task.benchmark and task.shots and not (task.train_data or task.shot_data):
        official_directory = find_official_shots_directory(
            root, task.benchmark, task.shots, task.seed
        )
    if official_directory:
        pool = read_official_candidates(official_directory, task)
    elif task.shot_data:
        pool = read_annotations(root / task.shot_data, "train").match_class_name_case(classes)
    else:
        pool = read_pool()
    if task.shots is None:
        return _select_classes(pool, classes)
    pool.require_classes(classes)
    records = sample_box_shots(pool.records, classes, task.shots, task.seed)
    insufficient_classes = list_insufficient_classes(records, classes, task.shots)
    if insufficient_classes:
        message = (
            f"{pool.source} has fewer than {task.shots} distinct boxes of "
            f"{format_items(insufficient_classes)}."
        )
        # Official files are already validated by their authors' count, in which a repeated image
        # counts twice.
        if task.benchmark and not official_directory:
            raise UserError(f"{message} The benchmark needs exactly task.shots of each.")
        # Official COCO files with fewer boxes are part of the benchmark. The dataset logs every
        # count.
        if not (official_directory and task.benchmark == "coco"):
            logger.warning("%s Training on the available boxes.", message)
    prefix = OFFICIAL_SOURCE_PREFIX if official_directory else "shots drawn from "
    return replace(pool, records=records, classes=classes, source=prefix + pool.source)


def uses_official_shots(task: Task, source: str) -> bool | None:
    """Check whether a stage's shots are the official ones of its benchmark.

    Args:
        task: The stage's task.
        source: The `source` of the stage's training set.

    Returns:
        Whether they are, or None if the task has no benchmark or no shots.
    """
    if not (task.benchmark and task.shot_classes):
        return None
    return any(subset.startswith(OFFICIAL_SOURCE_PREFIX) for subset in source.split(" + "))


def require_image_files(
    annotations: Annotations, exists: Callable[[str], bool] = os.path.isfile
) -> None:
    """Check that the image file of every record exists. No image is decoded.

    Args:
        annotations: The dataset.
        exists: Returns whether a path is an existing file.

    Raises:
        UserError: If any file is missing.
    """
    paths = dict.fromkeys(record.path for record in annotations.records)
    missing_paths = [path for path in paths if not exists(path)]
    if missing_paths:
        raise UserError(
            f"{annotations.source}: these images are missing: {format_items(missing_paths, 3)}."
        )


def load_test_set(
    task: Task, reader: AnnotationReader = read_task_annotations, purpose: Purpose = "test"
) -> Annotations:
    """Load every test or validation image with all its ground truth.

    Args:
        task: The task.
        reader: Reads the annotations.
        purpose: "test" or "val".

    Returns:
        The annotations. Any class of the task that they lack is appended to their classes, with
        an unused category ID.

    Raises:
        UserError: If they have no image, or none of the task's classes.
    """
    annotations = reader(task, purpose).match_class_name_case(task.classes)
    if not annotations.records:
        raise UserError(f"{annotations.source} contains no image to test on.")
    missing_classes = tuple(name for name in task.classes if name not in annotations.classes)
    if missing_classes:
        if len(missing_classes) == task.num_classes:
            annotations.require_classes(missing_classes)
        logger.warning(
            "%s has no class named %s: they get no AP.",
            annotations.source,
            format_items(missing_classes),
        )
    category_ids = annotations.get_category_ids()
    categories = {str(category_id): name for name, category_id in category_ids.items()}
    for category_id, name in enumerate(missing_classes, start=max(category_ids.values()) + 1):
        categories[str(category_id)] = name
    return replace(
        annotations, classes=annotations.classes + missing_classes, categories=categories
    )


def split_records(records: Sequence[Record], granularity: str) -> list[Record]:
    """Split images into training samples.

    Args:
        records: One record per image.
        granularity: "image", "class" or "box", as in `task.records`.

    Returns:
        One record per image, per class in an image, or per box.
    """
    if granularity == "box":
        return [
            record.select_boxes([box_index])
            for record in records
            for box_index in range(len(record.names))
        ]
    if granularity == "class":
        return [
            record.select_boxes(
                [box_index for box_index, name in enumerate(record.names) if name == class_name]
            )
            for record in records
            for class_name in dict.fromkeys(record.names)
        ]
    return list(records)
