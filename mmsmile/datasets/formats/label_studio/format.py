"""Label Studio's JSON and JSON-MIN formats."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.label_studio.parser import has_annotations, read_label_studio
from mmsmile.datasets.formats.label_studio.writer import write_label_config, write_tasks
from mmsmile.datasets.formats.merging import read_split_files
from mmsmile.datasets.formats.sidecars import read_file_prefix
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.image_files import find_files

TASKS_FILE = "tasks.json"
LABEL_CONFIG_FILE = "label_config.xml"
# A list of objects, with a key of a task, of a result or of a JSON-MIN row.
SIGNATURE = re.compile(
    rb'\A\s*\[\s*\{.*?("(result|original_width|annotation_id|drafts)"\s*:|"data"\s*:\s*\{)',
    re.DOTALL,
)
# A first polygon may precede all these keys.
SIGNATURE_BYTES = 65536


class LabelStudioFormat(AnnotationFormat):
    """Label Studio: one JSON list of tasks, with shapes in percent of the image size."""

    name = "Label Studio"
    key = "label-studio"
    description = "a Label Studio JSON or JSON-MIN file or its directory"

    def detect(self, path: Path) -> Confidence:
        """Detect a JSON list of tasks, or a directory that holds one."""
        has_tasks = self.list_dataset_files(path) if path.is_dir() else _is_task_file(path)
        return Confidence.CERTAIN if has_tasks else Confidence.NONE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read one file, or the files of a directory that suit `purpose`."""
        if not path.is_dir():
            return read_label_studio(path)
        paths = self.list_dataset_files(path)
        # An export that is saved beside the pre-annotations supersedes them.
        if len(paths) > 1 and path / TASKS_FILE in paths and not has_annotations(path / TASKS_FILE):
            paths.remove(path / TASKS_FILE)
        return read_split_files(path, paths, purpose, read_label_studio)

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `tasks.json`, `label_config.xml` and `images`. Crowd boxes are omitted."""
        self._write_dataset(annotations, None, output_directory)

    def write_predictions(
        self, annotations: Annotations, scores: Sequence[np.ndarray], output_directory: Path
    ) -> None:
        """Write the boxes as each task's `predictions`, so that no task counts as annotated."""
        self._write_dataset(annotations, scores, output_directory)

    def list_dataset_files(self, directory: Path) -> list[Path]:
        """List the task files in the directory itself."""
        return list(filter(_is_task_file, find_files(directory, {".json"}, recursive=False)))

    def _write_dataset(
        self, annotations: Annotations, scores: Sequence[np.ndarray] | None, directory: Path
    ) -> None:
        image_names = [
            f"images/{path.name}" for path in copy_images(annotations, directory, "images")
        ]
        write_tasks(directory / TASKS_FILE, annotations.records, image_names, scores)
        write_label_config(directory / LABEL_CONFIG_FILE, annotations.classes)


def _is_task_file(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    return SIGNATURE.search(read_file_prefix(path, SIGNATURE_BYTES)) is not None
