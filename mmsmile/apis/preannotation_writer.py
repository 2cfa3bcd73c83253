"""The output directory of `predict --format`: a dataset that an annotation tool imports."""

from pathlib import Path

import numpy as np
from PIL import Image

from mmsmile.apis.prediction import Prediction
from mmsmile.apis.sources import InputImage
from mmsmile.datasets.conversion import (
    hide_from_parent,
    require_dataset_directory,
    require_outside_directory,
)
from mmsmile.datasets.formats.base import AnnotationFormat
from mmsmile.structures.annotations import Annotations, Record
from mmsmile.utils.outputs.transaction import OutputStage, list_generated_files

FRAME_JPEG_QUALITY = 95


class PreannotationWriter:
    """Writer that stages the thresholded detections and copies of their images as a dataset.

    Args:
        stage: The output transaction to write into.
        annotation_format: The format of the dataset.
        classes: The model's class names.
        threshold: Minimum score of a written detection.
        temporary_directory: Holds video frames and in-memory images until `finish` copies them.

    Attributes:
        image_count: The number of images added so far.
    """

    def __init__(
        self,
        stage: OutputStage,
        annotation_format: AnnotationFormat,
        classes: tuple[str, ...],
        threshold: float,
        temporary_directory: Path,
    ) -> None:
        # The files of `predict` without `--format` are never read as part of a dataset.
        require_dataset_directory(
            stage, set(list_generated_files(stage.output_directory, "predict"))
        )
        self.image_count = 0
        self._stage = stage
        self._format = annotation_format
        self._classes = classes
        self._threshold = threshold
        self._temporary_directory = temporary_directory
        self._records: list[Record] = []
        self._scores: list[np.ndarray] = []
        self._input_paths: set[str] = set()

    def add_prediction(self, prediction: Prediction, image: InputImage) -> None:
        """Record one image's detections.

        Args:
            prediction: The unthresholded detections.
            image: The image or video frame.
        """
        if image.path is not None:
            require_outside_directory([str(image.path)], self._stage.output_directory)
            self._input_paths.add(str(image.path))
        path = image.path if image.path and image.frame is None else self._save_pixels(image)
        height, width, _ = image.pixels.shape
        thresholded = prediction.filter_by_score(self._threshold)
        boxes = thresholded.boxes.astype(np.float64).round(2)
        self.image_count += 1
        self._records.append(
            Record.from_boxes(self.image_count, str(path), width, height, boxes, thresholded.names)
        )
        self._scores.append(thresholded.scores)

    def finish(self) -> None:
        """Write the dataset to the staging directory."""
        annotations = Annotations(self._records, self._classes, "the predictions", "coco")
        self._format.write_predictions(annotations, self._scores, self._stage.path)
        hide_from_parent(self._stage, list(self._input_paths))

    def _save_pixels(self, image: InputImage) -> Path:
        # One directory each, because two videos may have the same stem.
        directory = self._temporary_directory / str(self.image_count)
        directory.mkdir()
        pillow_image = Image.fromarray(image.pixels[..., ::-1])
        if image.path and image.frame:
            path = directory / f"{image.path.stem}_{image.frame.number:06d}.jpg"
            pillow_image.save(path, quality=FRAME_JPEG_QUALITY)
        else:
            path = directory / f"array{self.image_count}.png"
            pillow_image.save(path)
        return path
