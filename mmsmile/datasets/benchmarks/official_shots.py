"""The reader for the official shot files, one per class, of TFA and mmfewshot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from mmsmile.datasets.benchmarks.paths import (
    find_voc_directory,
    get_coco_2014_image_directories,
    get_shot_file_name,
)
from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.datasets.formats.voc.layout import read_voc_images
from mmsmile.datasets.tasks.detection import Task
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_text


def read_official_candidates(directory: Path, task: Task) -> Annotations:
    """Read each class's boxes in the images that its official shot file lists.

    A VOC list can contain more than `task.shots` boxes, so the shots must still be sampled from
    the result. A COCO file can contain fewer: published results use such seed-0 files unchanged.

    Args:
        directory: The result of `find_official_shots_directory`.
        task: A benchmark task with shots.

    Returns:
        The candidate boxes of `task.shot_classes`, with one record per image.

    Raises:
        UserError: If a file is missing, or has too few boxes of its class.
    """
    root = Path(task.data_root)
    shots = task.shots or 0
    if task.benchmark == "voc":
        records_by_class = _read_voc_lists(directory, root, task)
    else:
        image_directories = [*get_coco_2014_image_directories(root), root / "coco"]
        records_by_class = {}
        for name in task.shot_classes:
            path = directory / get_shot_file_name("coco", shots, name)
            records_by_class[name] = read_coco(path, image_directories).records
    min_box_count = shots if task.benchmark == "voc" else 1
    records_by_image = defaultdict(list)
    for name, records in records_by_class.items():
        box_count = sum(record.names.count(name) for record in records)
        if box_count < min_box_count:
            raise UserError(
                f"The {task.shots}-shot file of {name} in {directory} has {box_count} of its "
                f"boxes, but at least {min_box_count} are expected."
            )
        # A VOC list can name an image twice.
        for record in dict.fromkeys(records):
            box_indices = record.get_trainable_indices({name})
            if box_indices:
                records_by_image[record.image_id].append(record.select_boxes(box_indices))
    merged_records = [_merge_records(records) for records in records_by_image.values()]
    metric = "voc07" if task.benchmark == "voc" else "coco"
    return Annotations(merged_records, task.shot_classes, str(directory), metric)


def _read_voc_lists(directory: Path, root: Path, task: Task) -> dict[str, Sequence[Record]]:
    """Return the records that each class's list names, including repeated ones."""
    stems_by_class = {}
    stems_by_year = defaultdict(list)
    for name in task.shot_classes:
        text = read_text(directory / get_shot_file_name("voc", task.shots or 0, name))
        lines = [line.strip() for line in text.splitlines()]
        # Each line is a path on the authors' machine, with either kind of separator.
        stems_by_class[name] = [PureWindowsPath(line).stem for line in lines if line]
        for stem in stems_by_class[name]:
            stems_by_year["2012" if "_" in stem else "2007"].append(stem)
    record_by_stem: dict[int | str, Record] = {}
    for year, stems in stems_by_year.items():
        voc_directory = find_voc_directory(root, year)
        if voc_directory is None:
            raise UserError(f"{directory} lists {stems[0]}, but {root} contains no VOC{year}.")
        for record in read_voc_images(voc_directory, stems, str(directory)).records:
            record_by_stem[record.image_id] = record
    return {
        name: [record_by_stem[stem] for stem in stems] for name, stems in stems_by_class.items()
    }


def _merge_records(records: Sequence[Record]) -> Record:
    """Concatenate the boxes of several records of the same image."""
    return replace(
        records[0],
        names=tuple(name for record in records for name in record.names),
        boxes=np.concatenate([record.boxes for record in records]),
        difficult=np.concatenate([record.difficult for record in records]),
        crowd=np.concatenate([record.crowd for record in records]),
        areas=np.concatenate([record.areas for record in records]),
    )
