"""Finds and reads the XML files of a PASCAL VOC directory.

An image's key is the path of its XML file within the annotation directory, without the suffix.
It is what the lists in `ImageSets/Main` hold, and the record's image ID.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.box_forms import require_pixel_units
from mmsmile.datasets.formats.sidecars import is_annotation_file, require_single_format
from mmsmile.datasets.formats.splits import (
    DEFAULT_SUBSET,
    find_split_prefix,
    index_subdirectories,
    parse_split,
    select_split,
    warn_unread_annotations,
)
from mmsmile.datasets.formats.voc.parser import FROM_VOC_CORNERS, read_voc_xml
from mmsmile.datasets.formats.xml_files import CVAT_ROOT_TAG, LABEL_STUDIO_ROOT_TAG, read_root_tag
from mmsmile.datasets.metainfo import VOC_CLASSES
from mmsmile.structures.annotations import UNANNOTATED, Annotations
from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import read_text
from mmsmile.utils.image_files import IMAGE_SUFFIXES, find_files, find_images, walk_files

XML_SUFFIXES = {".xml"}


class VocDirectory:
    """An index of the XML files and the images of one VOC directory, at any depth.

    Args:
        directory: The root of the dataset.

    Attributes:
        xml_directory: `Annotations` or its equivalent.
        image_directory: `JPEGImages` or its equivalent.
        xml_paths: Each XML file, by key.
        image_paths: The images, by key. Those with the same key differ in their suffix.
        unmatched_paths: Annotation files that do not belong to the dataset.
    """

    def __init__(self, directory: Path) -> None:
        self.xml_directory = _find_xml_directory(directory)
        self.image_directory = _find_subdirectory(directory, "JPEGImages", "images", IMAGE_SUFFIXES)
        self.image_paths: dict[str, list[Path]] = {}
        for path in find_images(self.image_directory):
            self.image_paths.setdefault(_get_key(path, self.image_directory), []).append(path)
        self.xml_paths: dict[str, Path] = {}
        self.unmatched_paths: list[Path] = []
        for path in find_files(self.xml_directory, XML_SUFFIXES):
            key = _get_key(path, self.xml_directory)
            # Without a directory for XML files, those in subdirectories may be anything.
            if self.xml_directory != directory or "/" not in key or key in self.image_paths:
                self.xml_paths[key] = path
            elif is_annotation_file(path):
                self.unmatched_paths.append(path)

    def read_images(self, keys: Iterable[str], source: str) -> Annotations:
        """Read the XML files of the requested images.

        Args:
            keys: The images, in output order. A repeated key is read once.
            source: The `source` of the result.

        Returns:
            The annotations, with the classes sorted by name.

        Raises:
            UserError: If an XML file is missing or invalid.
        """
        records = []
        for key in dict.fromkeys(keys):
            if key not in self.xml_paths:
                raise UserError(
                    f"{source} names {key!r}, but {self.xml_directory} has no {key}.xml."
                )
            records.append(read_voc_xml(self.xml_paths[key], key, partial(self._locate_image, key)))
        if records:
            boxes = np.concatenate([record.boxes for record in records])
            require_pixel_units((boxes - FROM_VOC_CORNERS).round(6), source)
        classes = tuple(sorted({name for record in records for name in record.names}))
        categories = {}
        # The format has no category IDs, but the 20 VOC classes are conventionally numbered from 1.
        if classes == VOC_CLASSES:
            categories = {str(number): name for number, name in enumerate(classes, start=1)}
        return Annotations(records, classes, source, "voc07", categories)

    def _locate_image(self, key: str, stated_name: str) -> Path:
        """Locate an image by its key first, since <filename> is stale after a file is renamed."""
        candidates = self.image_paths.get(key, [])
        if len(candidates) == 1:
            return candidates[0]
        if not candidates:
            default_path = self.image_directory / f"{key}.jpg"
            stated_path = default_path.parent / stated_name
            # Scoring needs no pixels, so a missing image is not yet an error.
            return stated_path if os.path.isfile(stated_path) else default_path
        suffix = Path(stated_name).suffix.lower()
        matches = [path for path in candidates if path.suffix.lower() == suffix]
        if len(matches) != 1:
            raise ValueError(f"its <filename> must name one of {format_items(candidates)}")
        return matches[0]


def is_voc_directory(directory: Path) -> bool:
    """Determine whether a directory has one of the standard VOC layouts.

    Args:
        directory: The candidate root of a dataset.

    Returns:
        Whether it holds XML files itself or under its annotation directory.
    """
    xml_directory = _find_xml_directory(directory)
    return has_voc_files(xml_directory, recursive=xml_directory != directory)


def has_voc_files(directory: Path, recursive: bool = True) -> bool:
    """Search a directory for XML files other than CVAT's exports and Label Studio's configs.

    Args:
        directory: The directory to search.
        recursive: Whether to search subdirectories.

    Returns:
        Whether there is one. A malformed file counts, so that reading it raises an error.
    """
    root_tags = map(read_root_tag, walk_files(directory, XML_SUFFIXES, recursive))
    return any(tag not in (CVAT_ROOT_TAG, LABEL_STUDIO_ROOT_TAG) for tag in root_tags)


def find_image_sets(directory: Path) -> list[Path]:
    """Find the image sets of a VOC directory.

    Args:
        directory: The root of the dataset.

    Returns:
        The sorted text files in `ImageSets/Main`.
    """
    return sorted(directory.glob("ImageSets/Main/[!.]*.txt"))


def read_voc_directory(directory: Path, purpose: Purpose) -> Annotations:
    """Read one split of a VOC directory, or all of it if it has no splits.

    Args:
        directory: The root of the dataset.
        purpose: Selects among the image sets or, without any, among the split subdirectories.

    Returns:
        The annotations. Without image sets, `excluded_files` lists the images with no XML file.
    """
    index = VocDirectory(directory)
    warn_unread_annotations(directory, index.unmatched_paths, "have no image beside them")
    if find_image_sets(directory):
        split, keys, source = _select_image_set(directory, purpose, index)
        return replace(index.read_images(keys, source), split=split)
    named_keys = ((Path(_get_subset(key)).name, key) for key in index.xml_paths)
    split, keys = select_split(named_keys, purpose, directory)
    subsets = dict.fromkeys(map(_get_subset, keys))
    source = str(directory)
    if split and DEFAULT_SUBSET not in subsets:
        source = " + ".join(str(index.xml_directory / subset) for subset in subsets)
    data = index.read_images(keys, source)
    annotated_paths = {record.path for record in data.records}
    unannotated = [
        path
        for key, paths in index.image_paths.items()
        if key not in index.xml_paths and (split is None or _get_subset(key) in subsets)
        for path in paths
        if str(path) not in annotated_paths
    ]
    for path in unannotated:
        subpath = path.parent.relative_to(index.image_directory)
        require_single_format([path], "VOC", index.xml_directory / subpath)
    return replace(data, excluded_files={UNANNOTATED: list(map(str, unannotated))}, split=split)


def read_voc_image_set(path: Path) -> Annotations:
    """Read the images that an image set lists.

    Args:
        path: A file `<directory>/ImageSets/Main/<name>.txt`.

    Returns:
        The annotations, in the order of the file.
    """
    keys = _read_keys([path])
    if not keys:
        raise UserError(f"{path} lists no image.")
    return read_voc_images(path.resolve().parent.parent.parent, keys, str(path))


def read_voc_images(directory: Path, keys: Iterable[str], source: str) -> Annotations:
    """Read the XML files of the requested images.

    Args:
        directory: The root of the dataset.
        keys: The images, in output order. In the standard layout these are the file stems.
        source: The `source` of the result.

    Returns:
        The annotations, with the classes sorted by name.
    """
    return VocDirectory(directory).read_images(keys, source)


def _select_image_set(
    directory: Path, purpose: Purpose, index: VocDirectory
) -> tuple[Split | None, list[str], str]:
    """Return the split, the keys and the source of the image sets that suit `purpose`."""
    all_paths = find_image_sets(directory)
    named_sets = [(path.stem.lower(), path) for path in all_paths if _is_split_image_set(path)]
    if not named_sets:
        raise UserError(
            f"{directory} has no image set named trainval, train, val, test or default. "
            f"Pass one of its image sets instead of the directory: {format_items(all_paths, 4)}."
        )
    listed_keys = set(_read_keys([path for _, path in named_sets]))
    unlisted_paths = [path for key, path in index.xml_paths.items() if key not in listed_keys]
    warn_unread_annotations(directory, unlisted_paths, "are in no split's image set")

    trainval_paths = [path for name, path in named_sets if name == "trainval"]
    named_sets = [(name, path) for name, path in named_sets if name != "trainval"]
    splits = {parse_split(name) for name, _ in named_sets}
    excluded_keys: set[str] = set()
    # Without a test split, `val` is scored, and so must not be trained on through `trainval`.
    prefers_train_set = splits >= {"train", "val"} and "test" not in splits
    if trainval_paths and not prefers_train_set:
        if purpose == "train" and "test" not in splits:
            val_paths = [path for name, path in named_sets if parse_split(name) == "val"]
            excluded_keys.update(_read_keys(val_paths))
        named_sets = [(name, path) for name, path in named_sets if parse_split(name) != "train"]
        named_sets.append(("train", trainval_paths[0]))
        if purpose == "report":
            purpose = "test"
    split, paths = select_split(named_sets, purpose, directory)
    source = " + ".join(map(str, paths))
    keys = [key for key in _read_keys(paths) if key not in excluded_keys]
    if not keys:
        raise UserError(f"{source} lists no image{' outside val' if excluded_keys else ''}.")
    return split, keys, source


def _is_split_image_set(path: Path) -> bool:
    name = path.stem.lower()
    return parse_split(name) is not None or name in ("trainval", DEFAULT_SUBSET)


def _read_keys(list_paths: Sequence[Path]) -> list[str]:
    lines = (line for path in list_paths for line in read_text(path).splitlines())
    return [normalize_class_name(line).replace("\\", "/") for line in lines if line.strip()]


def _get_key(path: Path, directory: Path) -> str:
    *parents, _ = path.parts[len(directory.parts) :]
    return normalize_class_name("/".join([*parents, path.stem]))


def _get_subset(key: str) -> str:
    """Return the subdirectory of an image's split, or `DEFAULT_SUBSET` if it is in none."""
    return "/".join(find_split_prefix(key.split("/")[:-1])) or DEFAULT_SUBSET


def _find_xml_directory(directory: Path) -> Path:
    return _find_subdirectory(directory, "Annotations", "annotations", XML_SUFFIXES)


def _find_subdirectory(
    directory: Path, voc_name: str, generic_name: str, suffixes: set[str]
) -> Path:
    """Return VOC's subdirectory, or `directory` itself as in LabelImg, or the generic one."""
    if (directory / voc_name).is_dir():
        return directory / voc_name
    if any(walk_files(directory, suffixes, recursive=False)):
        return directory
    return index_subdirectories(directory).get(generic_name, directory)
