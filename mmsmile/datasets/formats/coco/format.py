"""The COCO JSON format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.coco.layout import (
    find_coco_files,
    has_export_name,
    read_coco_directory,
)
from mmsmile.datasets.formats.coco.parser import read_coco
from mmsmile.datasets.formats.coco.writer import build_coco_content
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.files import write_json


class CocoFormat(AnnotationFormat):
    """COCO JSON: one file per dataset or split, with boxes as x, y, width, height in pixels."""

    name = "COCO"
    key = "coco"
    description = "a COCO JSON file or its directory"
    box_flags = ("difficult", "crowd")

    def detect(self, path: Path) -> Confidence:
        """Detect a `.json` file, or a directory with COCO files in it or in `annotations`."""
        if not path.is_dir():
            # Not CERTAIN, so that a format that recognizes the content takes precedence.
            return Confidence.PROBABLE if path.suffix.lower() == ".json" else Confidence.NONE
        coco_files = find_coco_files(path)
        if any(map(has_export_name, coco_files)):
            return Confidence.CERTAIN
        return Confidence.PROBABLE if coco_files else Confidence.NONE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read one file, or the files of a directory that suit `purpose` and `shot_count`."""
        if path.is_dir():
            return read_coco_directory(path, purpose, shot_count)
        return read_coco(path)

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `annotations/instances_default.json` and `images`, with every box attribute."""
        self.write_predictions(annotations, (), output_directory)

    def write_predictions(
        self, annotations: Annotations, scores: Sequence[np.ndarray], output_directory: Path
    ) -> None:
        """Write the files of `write`, with a `score` in each annotation."""
        image_paths = copy_images(annotations, output_directory, "images")
        content = build_coco_content(annotations, [path.name for path in image_paths], scores)
        # Other tools expect every key of COCO's own files.
        for entry in content["annotations"]:
            entry["segmentation"] = []
        content = {"info": {}, "licenses": [], **content}
        write_json(output_directory / "annotations" / "instances_default.json", content)

    def is_self_contained(self, directory: Path) -> bool:
        """Return whether the directory has a COCO file of any name."""
        return bool(find_coco_files(directory))

    def list_dataset_files(self, directory: Path) -> list[Path]:
        """List the COCO files in the directory and in its `annotations`."""
        return find_coco_files(directory)
