"""Parses YOLO annotation files.

A row is a class index and normalized values: a box, a box and keypoints, or a polygon, which
includes an oriented box. An integer track ID may follow.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mmsmile.datasets.formats.box_forms import CENTER_AND_SIZE, require_box_form
from mmsmile.datasets.formats.yolo.layout import YoloFiles
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import MAX_SMALL_FILE_BYTES, read_text
from mmsmile.utils.image_files import read_upright_size

# Tools round their values, and let a box overhang a little. Pixel values lie far beyond this.
MAX_OVERHANG = 0.5
VISIBILITY_FLAGS = {0, 1, 2}


def read_yolo(files: YoloFiles) -> Annotations:
    """Read the annotation files of one split, and scale the boxes by the image sizes.

    Args:
        files: The result of `find_yolo_files`.

    Returns:
        One record per image. Its ID is the image's stem if all stems are distinct, else its path.

    Raises:
        UserError: If a row or an image header is invalid. The message names the file and line.
    """
    stems = [image.stem for image in files.annotation_paths]
    image_ids = stems if len(set(stems)) == len(stems) else list(map(str, files.annotation_paths))
    parser = _RowParser(files)
    records = []
    for image_id, (image, annotation_path) in zip(
        image_ids, files.annotation_paths.items(), strict=True
    ):
        names, corners = parser.parse_file(annotation_path)
        width, height = read_upright_size(image)
        # Six decimals of a normalized value leave noise in the thousandths of a pixel.
        # Adding 0.0 turns -0.0 into 0.0.
        boxes = (corners * [width, height, width, height]).round(2) + 0.0
        records.append(Record.from_boxes(image_id, str(image), width, height, boxes, names))
    box_values = np.array(parser.box_values).reshape(-1, 4)
    require_box_form(box_values, np.ones(2), CENTER_AND_SIZE, files.source)
    classes = tuple(dict.fromkeys(files.names.values()))
    return Annotations(
        records, classes, files.source, "coco", {}, files.excluded_files, files.split
    )


class _RowParser:
    """Parses the rows of one split.

    Attributes:
        box_values: The four values of each row so far that is not a polygon.
    """

    def __init__(self, files: YoloFiles) -> None:
        self._files = files
        self.box_values: list[list[float]] = []

    def parse_file(self, path: Path | None) -> tuple[list[str], np.ndarray]:
        """Return the N class names and the (N, 4) normalized corners in an annotation file."""
        names = []
        corners = []
        for line_number, fields in _read_rows(path):
            try:
                class_index, *values = _parse_numbers(fields)
                if class_index not in self._files.names:
                    indices = format_items(self._files.names) or "none"
                    raise ValueError(f"class {fields[0]} has no name. Valid indices: {indices}")
                names.append(self._files.names[int(class_index)])
                corners.append(
                    self._convert_to_corners(self._select_coordinates(values, fields[-1]))
                )
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}.") from error
        return names, np.array(corners, dtype=np.float64).reshape(-1, 4)

    def _select_coordinates(self, values: list[float], last_field: str) -> list[float]:
        """Drop the keypoints and the track ID, which leaves a box or a polygon."""
        may_have_track_id = last_field.isdecimal()
        keypoint_value_count = self._files.keypoint_value_count
        for count in (4, 4 + (keypoint_value_count or 0)):
            if len(values) == count or (len(values) == count + 1 and may_have_track_id):
                return values[:4]
        if keypoint_value_count is not None:
            raise ValueError(
                f"it has {len(values) + 1} fields, but `kpt_shape` implies "
                f"{5 + keypoint_value_count}"
            )
        if _has_visibility_flags(values) and self._has_undeclared_keypoints:
            return values[:4]
        if len(values) >= 6 and (len(values) % 2 == 0 or may_have_track_id):
            return values[: len(values) // 2 * 2]
        raise ValueError(
            f"it has {len(values) + 1} fields. Expected a class, then x, y, width and height or a "
            "polygon's points, and at most an integer track ID. A confidence is not accepted"
        )

    @cached_property
    def _has_undeclared_keypoints(self) -> bool:
        """Whether the rows hold keypoints without a `kpt_shape`, as Label Studio's do.

        One polygon that touches the image border can resemble such a row, so all must agree.
        """
        is_unambiguous = False
        for path in self._files.annotation_paths.values():
            for _, fields in _read_rows(path):
                try:
                    values = _parse_numbers(fields)[1:] if len(fields) > 6 else []
                except ValueError:
                    continue  # `parse_file` reports it with its line number.
                if values and not _has_visibility_flags(values):
                    return False
                # No coordinate is 2, but the last of an odd number of values may be a track ID.
                is_unambiguous |= 2 in values[6 : len(values) // 2 * 2 : 3]
        if not is_unambiguous:
            raise ValueError(
                "it may be a polygon or keypoints. For keypoints, set `kpt_shape` in data.yaml"
            )
        return True

    def _convert_to_corners(self, values: list[float]) -> list[float]:
        if not all(-MAX_OVERHANG <= value <= 1 + MAX_OVERHANG for value in values):
            raise ValueError("coordinates must be normalized by the image size, from 0 to 1")
        if len(values) > 4:
            xs, ys = values[::2], values[1::2]
            return [min(xs), min(ys), max(xs), max(ys)]
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ValueError("its width or height is negative")
        self.box_values.append(values)
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _read_rows(path: Path | None) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each line that is not blank."""
    if path is None:
        return
    lines = read_text(path, MAX_SMALL_FILE_BYTES).splitlines()
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            yield line_number, line.split()


def _parse_numbers(fields: Sequence[str]) -> list[float]:
    try:
        return list(map(float, fields))
    except ValueError:
        raise ValueError(f"expected numbers such as 0.25, not {format_items(fields, 5)}") from None


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether a box is followed by triples whose third values are visibility flags."""
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= VISIBILITY_FLAGS
