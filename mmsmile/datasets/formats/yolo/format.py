"""The YOLO text format."""

from collections.abc import Mapping
from pathlib import Path

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.sidecars import has_yolo_annotations
from mmsmile.datasets.formats.yolo.class_names import (
    LABELIMG_NAMES_FILE,
    YAML_SUFFIXES,
    find_names_file,
    is_names_file,
)
from mmsmile.datasets.formats.yolo.layout import find_yolo_files
from mmsmile.datasets.formats.yolo.parser import read_yolo
from mmsmile.datasets.formats.yolo.writer import write_data_yaml, write_yolo_rows
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose, Split
from mmsmile.utils.errors import UserError


class YoloFormat(AnnotationFormat):
    """YOLO: one text file per image with normalized boxes, and a file of class names."""

    name = "YOLO"
    key = "yolo"
    description = "a YOLO data.yaml, or a directory or image list with a data.yaml or classes.txt"
    reads_subdirectories = True

    def detect(self, path: Path) -> Confidence:
        """Detect a class names file, or a directory or image list that has one nearby."""
        if not path.is_dir():
            is_image_list = path.suffix.lower() == ".txt"
            if is_names_file(path) or (is_image_list and find_names_file(path.parent)):
                return Confidence.CERTAIN
            return Confidence.NONE
        names_file = find_names_file(path)
        if names_file is None:
            return Confidence.NONE
        has_annotations = has_yolo_annotations(path)
        if names_file.parent == path and names_file.suffix.lower() in YAML_SUFFIXES:
            # It may point to other directories, and has the splits that plain XML files lack.
            return Confidence.DECLARED if has_annotations else Confidence.CERTAIN
        if not has_annotations:
            # A `classes.txt` often accompanies other formats.
            return Confidence.FALLBACK
        return Confidence.CERTAIN if names_file.parent == path else Confidence.PROBABLE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read the split that suits `purpose`. The image headers give the scale of the boxes."""
        if path.is_dir():
            names_file = find_names_file(path)
        elif is_names_file(path):
            names_file = path
            path = path.parent
        else:
            names_file = find_names_file(path.parent)
        if names_file is None:
            raise UserError(f"{path} has no data.yaml or classes.txt that names its YOLO classes.")
        return read_yolo(find_yolo_files(path, names_file, purpose))

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `data.yaml`, `images` and `labels`.

        See `write_yolo_rows` for the boxes that YOLO cannot represent.
        """
        _write_images_and_rows(annotations, output_directory)
        write_data_yaml(output_directory / "data.yaml", annotations.classes, {"train": "images"})

    def write_splits(self, splits: Mapping[Split, Annotations], output_directory: Path) -> None:
        """Write `images` and `labels` in each split's subdirectory, and one `data.yaml`."""
        for split, annotations in splits.items():
            _write_images_and_rows(annotations, output_directory / split)
        classes = next(iter(splits.values())).classes
        image_directories = {split: f"{split}/images" for split in splits}
        write_data_yaml(output_directory / "data.yaml", classes, image_directories)

    def is_self_contained(self, directory: Path) -> bool:
        """Return whether the class names file is in the directory itself."""
        try:
            names_file = find_names_file(directory)
        except UserError:
            # Several candidates are an error only if this directory is read.
            return True
        return names_file is not None and names_file.parent == directory


def _write_images_and_rows(annotations: Annotations, directory: Path) -> None:
    reserved_stems = [Path(LABELIMG_NAMES_FILE).stem]
    image_paths = copy_images(annotations, directory, "images", reserved_stems)
    class_indices = {name: index for index, name in enumerate(annotations.classes)}
    for record, image_path in zip(annotations.records, image_paths, strict=True):
        write_yolo_rows(directory / "labels" / f"{image_path.stem}.txt", record, class_indices)
