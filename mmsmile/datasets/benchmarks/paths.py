"""The file layouts of the VOC and COCO benchmarks under `task.data_root`."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from os.path import isfile
from pathlib import Path

from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.datasets.formats.voc.layout import read_voc_image_set
from mmsmile.structures.annotations import Annotations, concatenate_annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.errors import UserError

LAYOUT_HELP = "Set task.data_root; docs/user_guides/reproduce.md shows the layout."
DATASET_DIRECTORIES = ("VOCdevkit", "VOC2007", "VOC2012", "coco")


def find_voc_directory(root: Path, year: str) -> Path | None:
    """Find the directory of a VOC release.

    Args:
        root: `task.data_root`, which may be that directory itself.
        year: "2007" or "2012".

    Returns:
        The `VOC<year>` directory, or None if there is none.
    """
    name = f"VOC{year}"
    candidates = [root / name, root / "VOCdevkit" / name]
    if root.resolve().name == name:
        candidates.append(root)
    return _find_first_directory(candidates)


def get_coco_2014_image_directories(root: Path) -> list[Path]:
    """Get the directories in which to search for COCO 2014 images.

    Args:
        root: `task.data_root`.

    Returns:
        TFA's merged `trainval2014`, then COCO's `train2014` and `val2014`. They may not exist.
    """
    return [root / "coco" / name for name in ("trainval2014", "train2014", "val2014")]


def get_shot_file_name(benchmark: str, shots: int, class_name: str) -> str:
    """Get the name of one class's official shot file.

    Args:
        benchmark: "voc" or "coco".
        shots: The number of shots.
        class_name: The class, or a glob pattern.

    Returns:
        The file name, without a directory.
    """
    if benchmark == "voc":
        return f"box_{shots}shot_{class_name}_train.txt"
    return f"full_box_{shots}shot_{class_name}_trainval.json"


def find_official_shots_directory(root: Path, benchmark: str, shots: int, seed: int) -> Path | None:
    """Find the official shot files, in the layout of TFA, DeFRCN or mmfewshot.

    Args:
        root: `task.data_root`.
        benchmark: "voc" or "coco".
        shots: The number of shots.
        seed: The seed of the official sample.

    Returns:
        The directory in which the files must be, or None if `root` has no official files at all.

    Raises:
        UserError: If the layout has no such seed, or the files seem to be misplaced.
    """
    tfa_directory = root / f"{benchmark}split"
    if tfa_directory.is_dir():
        # TFA keeps seed 0 at the top level, and DeFRCN in `seed0`.
        has_top_level_files = any(tfa_directory.glob(get_shot_file_name(benchmark, shots, "*")))
        if seed == 0 and (has_top_level_files or not (tfa_directory / "seed0").is_dir()):
            return tfa_directory
        return tfa_directory / f"seed{seed}"
    mmfewshot_directory = root / "few_shot_ann" / benchmark
    if mmfewshot_directory.is_dir():
        if seed:
            raise UserError(
                f"{mmfewshot_directory} contains seed 0 only. task.seed={seed} needs "
                f"{tfa_directory}/seed{seed}."
            )
        return mmfewshot_directory / f"benchmark_{shots}shot"
    _reject_misplaced_splits(root, benchmark)
    return None


def _reject_misplaced_splits(root: Path, benchmark: str) -> None:
    """Raise if `root` lacks the official split directory but has a misnamed or misplaced one.

    Without this check, a typo would replace the official shots with sampled ones.
    """
    expected = root / f"{benchmark}split"
    directories = [root, *(root / name for name in (*DATASET_DIRECTORIES, "few_shot_ann"))]
    candidates = [path for parent in directories for path in sorted(parent.glob("[!.]*"))]
    if root.resolve().name in DATASET_DIRECTORIES:
        candidates += root.resolve().parent.glob(expected.name)
    for path in (root, *candidates):
        has_similar_name = path != root and _has_split_directory_name(path, benchmark)
        if has_similar_name or _contains_shot_files(path, benchmark):
            raise UserError(
                f"{path} looks like the official {benchmark} split files, but they are read from "
                f"the directory {expected}, which does not exist. Move, unpack or link them there. "
                "To sample unofficial shots instead, use a task.data_root without them."
            )


def _has_split_directory_name(path: Path, benchmark: str) -> bool:
    name = re.sub(r"[^a-z]", "", path.name.partition(".")[0].lower())
    if name == "fewshotann":
        # Under its exact name, mmfewshot's directory may hold the other benchmark alone.
        return path.name != "few_shot_ann"
    closest = get_close_matches(name, ["vocsplit", "cocosplit"], n=1, cutoff=0.8)
    return closest == [f"{benchmark}split"]


def _contains_shot_files(directory: Path, benchmark: str) -> bool:
    """Probe known file names, because listing an image directory is slow."""
    return directory.is_dir() and any(
        isfile(directory / subdirectory / get_shot_file_name(benchmark, shots, "person"))
        for shots in (1, 2, 3, 5, 10, 30)
        for subdirectory in ("", "seed0", "seed1", f"benchmark_{shots}shot")
    )


def get_coco_year(source: str) -> int | None:
    """Identify the COCO release of a dataset.

    Args:
        source: An `Annotations.source`.

    Returns:
        2014 or 2017, or None if `source` names no split of either.
    """
    if re.search(r"instances_(train|val)2017\.json", source):
        return 2017
    return 2014 if re.search(r"\b(cocosplit|few_shot_ann/coco)\b", source) else None


def read_benchmark(root: Path, benchmark: str, purpose: Purpose) -> Annotations:
    """Read the training pool or the test set of a benchmark.

    Args:
        root: `task.data_root`.
        benchmark: "voc" or "coco".
        purpose: "train" for the training pool. Any other value selects the test set.

    Returns:
        The annotations of all classes.

    Raises:
        UserError: If `root` does not contain the benchmark.
    """
    return _read_voc(root, purpose) if benchmark == "voc" else _read_coco(root, purpose)


def _read_voc(root: Path, purpose: Purpose) -> Annotations:
    voc2007 = find_voc_directory(root, "2007")
    voc2012 = find_voc_directory(root, "2012")
    if voc2007 is None:
        raise UserError(f"{root} contains neither VOC2007 nor VOCdevkit/VOC2007. {LAYOUT_HELP}")
    directories = [voc2007, voc2012] if voc2012 and purpose == "train" else [voc2007]
    image_set = "trainval" if purpose == "train" else "test"
    paths = [directory / "ImageSets/Main" / f"{image_set}.txt" for directory in directories]
    return concatenate_annotations([read_voc_image_set(path) for path in paths])


def _read_coco(root: Path, purpose: Purpose) -> Annotations:
    is_training = purpose == "train"
    image_directories = get_coco_2014_image_directories(root)
    # If the 2014 split exists, never fall back on 2017: its training set overlaps `5k.json`.
    if (root / "cocosplit").is_dir():
        name = "trainvalno5k.json" if is_training else "5k.json"
        return read_coco(root / "cocosplit" / "datasplit" / name, image_directories)
    if (root / "few_shot_ann" / "coco").is_dir():
        name = "train.json" if is_training else "val.json"
        path = root / "few_shot_ann/coco/annotations" / name
        return read_coco(path, [root / "coco", *image_directories])
    _reject_misplaced_splits(root, "coco")
    directory = _find_first_directory([root / "coco" / "annotations", root / "annotations"])
    if directory is None:
        raise UserError(
            f"{root} contains neither cocosplit nor COCO 2017's annotations. {LAYOUT_HELP}"
        )
    name = "instances_train2017.json" if is_training else "instances_val2017.json"
    return read_coco(directory / name)


def _find_first_directory(candidates: Iterable[Path]) -> Path | None:
    return next((directory for directory in candidates if directory.is_dir()), None)
