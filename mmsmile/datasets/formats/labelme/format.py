"""LabelMe's JSON format, which AnyLabeling and X-AnyLabeling write too."""

import re
from pathlib import Path

from mmsmile.datasets.formats.base import AnnotationFormat, Confidence, copy_images
from mmsmile.datasets.formats.labelme.parser import add_labelme_file
from mmsmile.datasets.formats.labelme.writer import write_labelme_json
from mmsmile.datasets.formats.shapes import AnnotationBuilder
from mmsmile.datasets.formats.sidecars import read_file_prefix, require_single_format
from mmsmile.datasets.formats.splits import DEFAULT_SUBSET, find_split_prefix, select_split
from mmsmile.structures.annotations import UNANNOTATED, Annotations
from mmsmile.structures.splits import Purpose
from mmsmile.utils.image_files import find_files, find_images, walk_files

# With sorted keys, the embedded image precedes the shapes.
SIGNATURE = re.compile(rb'\A\s*\{.*?("shapes"\s*:\s*\[|"imageData"\s*:)', re.DOTALL)


class LabelMeFormat(AnnotationFormat):
    """LabelMe: one JSON file per image, with shapes as points in pixels."""

    name = "LabelMe"
    key = "labelme"
    description = "a directory of LabelMe JSON files"
    reads_subdirectories = True
    box_flags = ("difficult", "crowd")

    def detect(self, path: Path) -> Confidence:
        """Detect a LabelMe file, or a directory that holds one at any depth."""
        if not path.is_dir():
            return Confidence.CERTAIN if _is_labelme_file(path) else Confidence.NONE
        # Not CERTAIN, because the files often remain beside their conversion to another format.
        return Confidence.PROBABLE if self.is_self_contained(path) else Confidence.NONE

    def read(self, path: Path, purpose: Purpose, shot_count: int | None = None) -> Annotations:
        """Read one file, or the files of the split that suits `purpose`."""
        builder = AnnotationBuilder(path)
        directory = path if path.is_dir() else path.parent
        images = find_images(directory, recursive=path.is_dir())
        images_by_stem: dict[Path, list[Path]] = {}
        for image in images:
            images_by_stem.setdefault(image.with_suffix(""), []).append(image)
        # A malformed file beside its image must fail to parse, not leave the image unannotated.
        json_paths = [
            json_path
            for json_path in (find_files(path, {".json"}) if path.is_dir() else [path])
            if json_path.with_suffix("") in images_by_stem or _is_labelme_file(json_path)
        ]
        named_paths = [(_get_subset(json_path, directory), json_path) for json_path in json_paths]
        split, json_paths = select_split(named_paths, purpose, path)
        annotated_paths = set()
        for json_path in json_paths:
            siblings = images_by_stem.get(json_path.with_suffix(""), [])
            annotated_paths.add(add_labelme_file(builder, json_path, siblings).resolve())
        subsets = {_get_subset(json_path, directory) for json_path in json_paths}
        for image in images if path.is_dir() else ():
            if _get_subset(image, directory) in subsets and image.resolve() not in annotated_paths:
                require_single_format([image], self.name, ignored_suffix=".json")
                builder.exclude_image(str(image), UNANNOTATED)
        return builder.build(split=split)

    def write(self, annotations: Annotations, output_directory: Path) -> None:
        """Write `images`, with a JSON file beside each image. Classes without a box are lost."""
        image_paths = copy_images(annotations, output_directory, "images")
        for record, image_path in zip(annotations.records, image_paths, strict=True):
            write_labelme_json(image_path.with_suffix(".json"), record, image_path.name)

    def is_self_contained(self, directory: Path) -> bool:
        """Return whether the directory holds a LabelMe file at any depth."""
        return any(map(_is_labelme_file, walk_files(directory, {".json"})))


def _is_labelme_file(path: Path) -> bool:
    return path.suffix.lower() == ".json" and SIGNATURE.search(read_file_prefix(path)) is not None


def _get_subset(path: Path, directory: Path) -> str:
    """Return the name of the split directory that holds a file, or `DEFAULT_SUBSET`."""
    prefix = find_split_prefix(path.relative_to(directory).parts[:-1])
    return prefix[-1] if prefix else DEFAULT_SUBSET
