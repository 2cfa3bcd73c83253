"""Finds and reads the COCO files in a directory."""

import re
from dataclasses import replace
from pathlib import Path

from mmsmile.datasets.benchmarks.paths import get_coco_2014_image_directories
from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.datasets.formats.image_lookup import get_subset_name, list_image_directories
from mmsmile.datasets.formats.merging import merge_annotations
from mmsmile.datasets.formats.sidecars import read_file_prefix
from mmsmile.datasets.formats.splits import (
    index_subdirectories,
    parse_split,
    select_split,
    warn_unread_annotations,
)
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.image_files import find_files

# TFA's `cocosplit` holds one file for each class and number of shots.
CLASS_FILE_NAME = re.compile(r"full_box_(\d+)shot_.+_trainval\.json")
# The names of Roboflow's, COCO's, CVAT's and TFA's files.
EXPORT_NAME = re.compile(rf".*\.coco\.json|instances_.*|{CLASS_FILE_NAME.pattern}")
# COCO's files for other tasks than detection.
OTHER_TASK_NAME = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info)_.*")
COCO_START = re.compile(rb'\s*\{\s*"(info|licenses|images|categories|annotations|type)"\s*:')


def find_coco_files(directory: Path) -> list[Path]:
    """Find the COCO files of a directory, by their name or their first bytes.

    Files that mmsmile wrote, such as shots and predictions, are read only if passed explicitly.

    Args:
        directory: It is searched together with its `annotations` subdirectory.

    Returns:
        The sorted files of each of the two directories.
    """
    parents = filter(None, (directory, index_subdirectories(directory).get("annotations")))
    paths = [path for parent in parents for path in find_files(parent, {".json"}, recursive=False)]
    return [path for path in paths if EXPORT_NAME.fullmatch(path.name) or _is_coco_file(path)]


def has_export_name(path: Path) -> bool:
    """Determine whether a COCO file has a standard name.

    Args:
        path: The file.

    Returns:
        Whether it is named as an annotation tool names it, or after a split.
    """
    is_label_studio = path.name == "result.json"
    return is_label_studio or bool(EXPORT_NAME.fullmatch(path.name) or parse_split(path.stem))


def read_coco_directory(directory: Path, purpose: Purpose, shot_count: int | None) -> Annotations:
    """Read and merge the COCO files of one split.

    Args:
        directory: A directory in which `find_coco_files` finds at least one file.
        purpose: Selects the split.
        shot_count: Selects among TFA's per-class files, if there are files for several counts.

    Returns:
        The annotations, with `split` set if the file names denote splits.

    Raises:
        UserError: If the split is missing, or the files belong to several datasets.
    """
    all_paths = find_coco_files(directory)
    paths = list(filter(has_export_name, all_paths)) or all_paths
    unread_paths = [path for path in all_paths if path not in paths]
    warn_unread_annotations(directory, unread_paths, "belong to no split")
    if all(CLASS_FILE_NAME.fullmatch(path.name) for path in paths):
        _, paths = select_split([("train", path) for path in paths], purpose, directory)
        return _read_per_class_files(directory, paths, shot_count)
    named_paths = [(get_subset_name(path).removesuffix(".coco"), path) for path in paths]
    split, paths = select_split(named_paths, purpose, directory)
    # COCO's releases divide the same images differently: val2014 overlaps train2017.
    has_year = any(re.search(r"(19|20)\d\d$", path.stem) for path in paths)
    if len(paths) > 1 and (split is None or has_year):
        raise UserError(
            f"{directory} holds several COCO datasets. Pass one: {format_items(paths)}."
        )
    return replace(merge_annotations([read_coco(path) for path in paths]), split=split)


def _is_coco_file(path: Path) -> bool:
    # Label Studio's YOLO export repeats its classes in a file that starts like COCO's.
    is_class_list = path.name == "notes.json" and path.with_name("classes.txt").exists()
    if is_class_list or OTHER_TASK_NAME.fullmatch(path.name):
        return False
    prefix = read_file_prefix(path)
    if b'"mmsmile"' in prefix:
        return False
    # A malformed `test.json` must fail to parse, not leave `val.json` to be scored instead.
    is_detection_list = prefix.lstrip().startswith(b"[")
    return not is_detection_list if has_export_name(path) else COCO_START.match(prefix) is not None


def _read_per_class_files(
    directory: Path, paths: list[Path], shot_count: int | None
) -> Annotations:
    paths_by_count: dict[int | None, list[Path]] = {}
    for path in paths:
        count = int(path.name.removeprefix("full_box_").partition("shot")[0])
        paths_by_count.setdefault(count, []).append(path)
    if shot_count in paths_by_count:
        paths = paths_by_count[shot_count]
    elif len(paths_by_count) > 1:
        shot_counts = sorted(filter(None, paths_by_count))
        raise UserError(
            f"{directory} holds files for {format_items(shot_counts)} shots. "
            "Merge those of one K with `mmsmile shots DATA --shots K`."
        )
    # The files of further seeds are one level deeper, in `cocosplit/seed1` and so on.
    roots = directory.resolve().parents[:2]
    benchmark_directories = [
        path for root in roots for path in get_coco_2014_image_directories(root)
    ]
    image_directories = [*benchmark_directories, *list_image_directories(paths[0])]
    subsets = [read_coco(path, image_directories) for path in paths]
    merged = merge_annotations(subsets, allow_shared_images=True)
    return replace(merged, source=str(directory), split="train")
