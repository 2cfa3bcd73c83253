"""CVAT's XML format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.cvat.parser import read_cvat
from mmsmile.datasets.formats.cvat.writer import write_cvat_xml
from mmsmile.datasets.formats.merging import read_split_files
from mmsmile.datasets.formats.xml_files import CVAT_ROOT_TAG, read_root_tag
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.image_files import find_files


class CvatFormat(AnnotationFormat):
    """CVAT for images or for video: one XML file per export, with shapes in pixels."""

    name = "CVAT"
    key = "cvat"
    description = "a CVAT XML file or its directory"
    box_flags = ("difficult", "crowd")

    def detect(self, path: Path) -> Confidence:
        """Detect an XML file, or a directory with XML files whose root is `<annotations>`."""
        if path.is_dir():
            return Confidence.CERTAIN if self.list_dataset_files(path) else Confidence.NONE
        return Confidence.PROBABLE if path.suffix.lower() == ".xml" else Confidence.NONE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read the files, and the subsets of a project export, that suit `purpose`."""
        if not path.is_dir():
            return read_cvat(path, purpose)
        paths = self.list_dataset_files(path)
        return read_split_files(path, paths, purpose, lambda file: read_cvat(file, purpose))

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `annotations.xml` and `images`, as the export "CVAT for images 1.1" has them."""
        self._write_dataset(annotations, output_directory, "manual")

    def write_predictions(
        self, annotations: Annotations, scores: Sequence[np.ndarray], output_directory: Path
    ) -> None:
        """Write the boxes with `source="auto"`, which marks a model's output."""
        self._write_dataset(annotations, output_directory, "auto")

    def list_dataset_files(self, directory: Path) -> list[Path]:
        """List the CVAT files in the directory itself."""
        paths = find_files(directory, {".xml"}, recursive=False)
        # A LabelImg directory has one XML file per image, which need not all be opened.
        if paths and read_root_tag(paths[0]) == read_root_tag(paths[-1]) == "annotation":
            paths = [path for path in paths if path.name == "annotations.xml"]
        return [path for path in paths if read_root_tag(path) == CVAT_ROOT_TAG]

    def _write_dataset(self, annotations: Annotations, directory: Path, box_source: str) -> None:
        image_names = [path.name for path in copy_images(annotations, directory, "images")]
        write_cvat_xml(directory / "annotations.xml", annotations, image_names, box_source)
