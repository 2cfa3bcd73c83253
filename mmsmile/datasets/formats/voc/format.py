"""The PASCAL VOC XML format."""

from pathlib import Path

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.voc.layout import (
    VocDirectory,
    find_image_sets,
    has_voc_files,
    is_voc_directory,
    read_voc_directory,
    read_voc_image_set,
)
from mmsmile.datasets.formats.voc.writer import write_voc_lists, write_voc_xml
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.splits import Purpose


class VocFormat(AnnotationFormat):
    """PASCAL VOC: one XML file per image, with boxes as 1-based inclusive corners in pixels."""

    name = "VOC"
    key = "voc"
    description = "a VOC directory or image set (.txt)"
    reads_subdirectories = True
    box_flags = ("difficult",)

    def detect(self, path: Path) -> Confidence:
        """Detect a directory of XML files, or an image set in its `ImageSets`."""
        if not path.is_dir():
            return self._detect_image_set(path)
        if is_voc_directory(path):
            return Confidence.DECLARED if find_image_sets(path) else Confidence.CERTAIN
        # XML files beside their images, in subdirectories. Indexing the images is the slow step.
        if has_voc_files(path) and VocDirectory(path).xml_paths:
            return Confidence.FALLBACK
        return Confidence.NONE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read one image set, or the split of a directory that suits `purpose`."""
        if path.is_dir():
            return read_voc_directory(path, purpose)
        return read_voc_image_set(path)

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `Annotations`, `JPEGImages`, and the lists that CVAT and Datumaro require.

        Classes without a box are not read back. See `write_voc_xml` for the boxes that VOC cannot
        represent.
        """
        image_paths = copy_images(annotations, output_directory, "JPEGImages")
        for record, image_path in zip(annotations.records, image_paths, strict=True):
            xml_path = output_directory / "Annotations" / f"{image_path.stem}.xml"
            write_voc_xml(xml_path, record, image_path.name)
        write_voc_lists(output_directory, [path.stem for path in image_paths], annotations.classes)

    def is_self_contained(self, directory: Path) -> bool:
        """Return whether the directory or its annotation directory has XML files."""
        return is_voc_directory(directory)

    def _detect_image_set(self, path: Path) -> Confidence:
        if path.suffix.lower() != ".txt":
            return Confidence.NONE
        image_sets = path.resolve().parent.parent
        if image_sets.name == "ImageSets" and is_voc_directory(image_sets.parent):
            return Confidence.DECLARED
        return Confidence.FALLBACK
