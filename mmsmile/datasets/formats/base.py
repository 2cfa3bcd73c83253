"""The interface of an annotation format.

To add a format, subclass `AnnotationFormat` and list an instance in `dispatch.FORMATS`.
docs/advanced_guides/extending.md has a complete example.
"""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import ClassVar

import numpy as np

from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items


class Confidence(IntEnum):
    """How strongly a file or directory indicates a format. The highest value selects the format.

    Attributes:
        NONE: The path is not in the format.
        FALLBACK: The format is tried only if nothing else matches, often just for its error.
        PROBABLE: The path has the format's files, but split subdirectories take precedence.
        CERTAIN: The path has the format's files, in its standard layout or with its standard name.
        DECLARED: An index file, such as a VOC image set or a `data.yaml`, defines the dataset.
    """

    NONE = 0
    FALLBACK = 1
    PROBABLE = 2
    CERTAIN = 3
    DECLARED = 4


class AnnotationFormat(ABC):
    """A file format for bounding box annotations.

    `dispatch.read_annotations` calls `detect` and `read`. It then applies what is common to all
    formats: merging split subdirectories, validating boxes, class names and image paths, and
    converting EXIF orientations.

    Attributes:
        name: The name of the format in messages, such as "COCO".
        key: The value of `--format` that selects it, such as "coco".
        description: The paths that `read` accepts, for help texts and error messages.
        reads_subdirectories: Whether `read` selects among a directory's split subdirectories. If
            False, a warning names those that it skips.
        box_flags: Which of a `Record`'s "difficult" and "crowd" flags `write` stores.
    """

    name: ClassVar[str]
    key: ClassVar[str]
    description: ClassVar[str]
    reads_subdirectories: ClassVar[bool] = False
    box_flags: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def detect(self, path: Path) -> Confidence:
        """Determine whether a path is in this format, without parsing its annotations.

        Args:
            path: An existing file or directory.

        Returns:
            The confidence that `read` is the right reader for `path`.
        """

    @abstractmethod
    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Parse the annotations and locate their images.

        `splits.select_split` selects the split, and `image_lookup.build_image_locator` locates
        images by file name. An image is opened only if the annotations lack its size.

        Args:
            path: A file or directory for which `detect` does not return `Confidence.NONE`.
            purpose: Selects the split, if `path` is divided into splits.
            shot_count: Selects among per-class shot files, if the format has them.

        Returns:
            One record per image, with boxes in the pixel coordinates that were annotated.

        Raises:
            UserError: If a file is invalid. The message names it, and the line or entry.
        """

    @abstractmethod
    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write a self-contained dataset, with copies of the images, that `read` accepts.

        Args:
            annotations: The dataset. Its split and its image IDs may not be preserved.
            output_directory: A new or empty directory. See `copy_images`.

        Raises:
            UserError: If `output_directory` is not empty, or an image is missing.
        """

    def write_splits(self, splits: Mapping[Split, Annotations], output_directory: Path) -> None:
        """Write a dataset that is divided into splits, each in the subdirectory of its name.

        Args:
            splits: The annotations of each split, with the same classes.
            output_directory: As for `write`.
        """
        for split, annotations in splits.items():
            self.write(annotations, output_directory / split)

    def write_predictions(
        self, annotations: Annotations, scores: Sequence[np.ndarray], output_directory: Path
    ) -> None:
        """Write detections as pre-annotations. By default, they are written without their scores.

        Args:
            annotations: The images and their N detected boxes.
            scores: The (N,) scores of each record's boxes.
            output_directory: As for `write`.
        """
        self.write(annotations, output_directory)

    def is_self_contained(self, directory: Path) -> bool:
        """Determine whether a directory is a dataset without the files of its parents.

        Args:
            directory: A candidate for a split subdirectory, such as `train`.

        Returns:
            Whether it has annotations in this format, and everything needed to read them.
        """
        return self.detect(directory) >= Confidence.CERTAIN

    def list_dataset_files(self, directory: Path) -> list[Path]:
        """List the files that each hold a whole dataset, to warn if another format is read.

        Args:
            directory: The directory that is being read.

        Returns:
            The files. By default none, which suits a format with one file per image.
        """
        return []


def copy_images(
    annotations: Annotations,
    output_directory: Path,
    subdirectory: str,
    reserved_stems: Collection[str] = (),
) -> list[Path]:
    """Start a new dataset by copying the images into one directory, under distinct stems.

    A stem that is taken in any letter case gets the suffix `_2`, `_3` and so on.

    Args:
        annotations: The dataset.
        output_directory: The root of the new dataset. It must not hold any file, because existing
            files would be read as part of the dataset.
        subdirectory: The name of the image directory in `output_directory`.
        reserved_stems: Lower-case stems that the format uses for other files.

    Returns:
        The path of each record's copy.

    Raises:
        UserError: If `output_directory` is not empty or not writable, or an image is missing.
    """
    missing_paths = [item.path for item in annotations.records if not os.path.isfile(item.path)]
    if missing_paths:
        raise UserError(
            f"Cannot write {output_directory}: these images of {annotations.source} are missing: "
            f"{format_items(missing_paths, 3)}."
        )
    if output_directory.is_dir() and any(output_directory.iterdir()):
        raise UserError(f"{output_directory} is not empty. Pass a new or empty output directory.")
    used_stems = set(reserved_stems)
    copied_paths = []
    try:
        (output_directory / subdirectory).mkdir(parents=True)
        for record in annotations.records:
            source_path = Path(record.path)
            stem = _choose_unused_stem(source_path.stem, used_stems)
            used_stems.add(stem.casefold())
            copied_path = output_directory / subdirectory / f"{stem}{source_path.suffix}"
            shutil.copyfile(source_path, copied_path)
            copied_paths.append(copied_path)
    except OSError as error:
        raise UserError(f"Cannot copy the images to {output_directory}: {error}.") from error
    return copied_paths


def _choose_unused_stem(original_stem: str, used_stems: Collection[str]) -> str:
    # The readers skip hidden files, and compare stems in normalized form.
    base_stem = normalize_class_name(original_stem).lstrip(". ") or "image"
    stem = base_stem
    number = 1
    while stem.casefold() in used_stems:
        number += 1
        stem = f"{base_stem}_{number}"
    return stem
