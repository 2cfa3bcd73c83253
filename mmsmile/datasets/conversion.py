"""Publishes a dataset in another annotation format."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmsmile.datasets.formats.base import AnnotationFormat
from mmsmile.datasets.formats.dispatch import read_all_splits
from mmsmile.datasets.formats.yolo.class_names import is_names_file
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Split
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.image_files import IMAGE_SUFFIXES, find_files
from mmsmile.utils.outputs.generated_images import OUTPUT_MARKER
from mmsmile.utils.outputs.transaction import OutputStage, stage_outputs

logger = logging.getLogger(__name__)

DATASET_SUFFIXES = IMAGE_SUFFIXES | {".json", ".xml", ".txt", ".yaml", ".yml"}


def convert_dataset(
    path: Path, annotation_format: AnnotationFormat, output_directory: Path
) -> Mapping[Split | None, Annotations]:
    """Write every split of a dataset in another format, with copies of its images.

    Args:
        path: An annotation file or a dataset directory, in any format.
        annotation_format: The output format.
        output_directory: Receives the dataset. It replaces an unedited earlier conversion.

    Returns:
        The annotations of each split. The only key is None if the dataset has no splits.

    Raises:
        UserError: If the dataset is invalid, or `output_directory` holds another one.
    """
    splits = _unify_classes(read_all_splits(path))
    for annotations in splits.values():
        _warn_lost_content(annotations, annotation_format)
    image_paths = [record.path for item in splits.values() for record in item.records]
    with stage_outputs(output_directory, "convert-data") as stage:
        require_dataset_directory(stage)
        require_outside_directory([str(path), *image_paths], output_directory)
        if None in splits:
            annotation_format.write(splits[None], stage.path)
        else:
            named_splits = {split: item for split, item in splits.items() if split}
            annotation_format.write_splits(named_splits, stage.path)
        hide_from_parent(stage, image_paths)
    return splits


def require_dataset_directory(stage: OutputStage, ignored_paths: Collection[Path] = ()) -> None:
    """Check that no existing file would be read as part of the staged dataset.

    This also protects annotations that were corrected in the directory of an earlier run.

    Args:
        stage: The transaction that will publish the dataset.
        ignored_paths: Files that no reader takes for annotations.

    Raises:
        UserError: If the output directory holds an image or an annotation file that is not an
            unedited output of the same command.
    """
    directory = stage.output_directory
    conflicting_paths = [
        path
        for path in find_files(directory, DATASET_SUFFIXES)
        if not (path.parent == directory and path.suffix == ".txt" and not is_names_file(path))
        and path not in ignored_paths
        and not stage.is_generated(path.relative_to(directory).as_posix())
    ]
    if conflicting_paths:
        raise UserError(
            f"Cannot write a dataset to {directory}: it holds images or annotations that this "
            f"command did not write, or that were edited since: "
            f"{format_items(conflicting_paths, 3)}. Choose a new output directory."
        )


def require_outside_directory(input_paths: Sequence[str], output_directory: Path) -> None:
    """Check that publishing a dataset replaces none of its inputs.

    Args:
        input_paths: The files and directories that are read.
        output_directory: The destination.

    Raises:
        UserError: If an input is in `output_directory`.
    """
    real_directory = output_directory.resolve()
    for path in input_paths:
        if Path(path).resolve().is_relative_to(real_directory):
            raise UserError(
                f"The input {path} is inside the output directory {output_directory}. "
                "Choose a new output directory."
            )


def hide_from_parent(stage: OutputStage, image_paths: Sequence[str]) -> None:
    """Mark a dataset that is published among its source images.

    A later search for those images would otherwise find their copies too.

    Args:
        stage: The transaction that holds the dataset.
        image_paths: The source images.
    """
    directories = {os.path.dirname(os.path.abspath(path)) for path in image_paths}
    if any(
        Path(os.path.abspath(stage.output_directory)).is_relative_to(item) for item in directories
    ):
        (stage.path / OUTPUT_MARKER).touch()


def _unify_classes(splits: Mapping[Split | None, Annotations]) -> dict[Split | None, Annotations]:
    """Give every split the same classes and category IDs, as other tools require."""
    if len({(item.classes, *item.categories.items()) for item in splits.values()}) == 1:
        return dict(splits)
    classes: tuple[str, ...] = ()
    renamed = {}
    for split, annotations in splits.items():
        renamed[split] = annotations.match_class_name_case(classes)
        classes = tuple(dict.fromkeys([*classes, *renamed[split].classes]))
    return {split: replace(item, classes=classes, categories={}) for split, item in renamed.items()}


def _warn_lost_content(annotations: Annotations, annotation_format: AnnotationFormat) -> None:
    for reason, paths in annotations.excluded_files.items():
        if paths:
            logger.warning(
                "%s: %s are not converted: %s.", annotations.source, reason, format_items(paths, 3)
            )
    stores_difficult = "difficult" in annotation_format.box_flags
    outcomes = {
        "difficult": "written as ordinary boxes",
        "crowd": "written as difficult boxes" if stores_difficult else "omitted",
    }
    for flag, outcome in outcomes.items():
        box_count = sum(int(getattr(record, flag).sum()) for record in annotations.records)
        if box_count and flag not in annotation_format.box_flags:
            logger.warning(
                "%s has no %s flag, so %d such boxes of %s are %s.",
                annotation_format.name,
                flag,
                box_count,
                annotations.source,
                outcome,
            )
