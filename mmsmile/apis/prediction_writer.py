"""The output directory of `predict`: visualizations, `predictions.json` and annotated videos."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from mmsmile.apis.preannotation_writer import PreannotationWriter
from mmsmile.apis.prediction import Prediction
from mmsmile.apis.sources import InputImage
from mmsmile.apis.video.reader import Frame
from mmsmile.apis.video.writer import VideoWriter
from mmsmile.datasets.formats.base import AnnotationFormat
from mmsmile.datasets.formats.prediction_file import (
    PREDICTIONS_FILENAME,
    ModelSummary,
    write_predictions,
)
from mmsmile.datasets.validation import compute_image_digest
from mmsmile.structures.annotations import Record
from mmsmile.utils.filenames import read_coco_provenance
from mmsmile.utils.outputs.transaction import OutputStage, stage_outputs
from mmsmile.visualization.detections import (
    VISUALIZATION_DIRECTORY,
    draw_detections_to_file,
    get_visualization_path,
    list_unmarked_images,
)

logger = logging.getLogger(__name__)

ARRAY_DIRECTORY = "arrays"
VIDEO_DIRECTORY = "videos"


class PredictionWriter:
    """Writer that stages one visualization per image, and all predictions as COCO JSON.

    The frames of a video go to a `VideoWriter` instead, and are not kept in memory.

    Args:
        stage: The output transaction to write into.
        model: The model that makes the predictions.
        threshold: Minimum score of a visualized detection.

    Attributes:
        image_count: The number of images and video frames added so far.
    """

    def __init__(self, stage: OutputStage, model: ModelSummary, threshold: float) -> None:
        self.image_count = 0
        self._records: list[Record] = []
        self._stage = stage
        self._model = model
        self._threshold = threshold
        self._scores: list[np.ndarray] = []
        self._training_images: set[str] = set()
        self._video_writer: VideoWriter | None = None
        self._video_count = 0

    @cached_property
    def _visualization_directory(self) -> Path:
        return self._stage.create_image_directory(VISUALIZATION_DIRECTORY)

    @cached_property
    def _video_directory(self) -> Path:
        return self._stage.create_image_directory(VIDEO_DIRECTORY)

    @cached_property
    def _array_directory(self) -> Path:
        return self._stage.create_image_directory(ARRAY_DIRECTORY)

    def add_prediction(self, prediction: Prediction, image: InputImage) -> None:
        """Record one image's detections and save their visualization.

        Args:
            prediction: The unthresholded detections.
            image: The image or video frame.
        """
        if image.path and image.frame:
            self._add_frame(prediction, image.path, image.frame)
        else:
            self._add_image(prediction, image.pixels)
        self.image_count += 1

    def finish(self) -> None:
        """Complete the last video, and write the images' predictions to `predictions.json`."""
        self.close()
        if self._video_count and not self._records:
            return
        training_images = self._training_images.intersection(self._model.training_images)
        model = replace(self._model, training_images=training_images)
        path = self._stage.path / PREDICTIONS_FILENAME
        write_predictions(path, self._records, self._scores, model, self._threshold)

    def close(self) -> None:
        """Close the files of the current video, if there is one."""
        if self._video_writer is not None:
            self._video_writer.close()

    def _add_frame(self, prediction: Prediction, path: Path, frame: Frame) -> None:
        if self._video_writer is None or frame.number == 0:
            self.close()
            self._stage.retain_file(path)
            jpeg_path = get_visualization_path(self._video_directory, self._video_count, str(path))
            self._video_writer = VideoWriter(jpeg_path.with_suffix(".mp4"), frame.sampling_rate)
            self._video_count += 1
        self._video_writer.add_frame(prediction.filter_by_score(self._threshold))

    def _add_image(self, prediction: Prediction, image: np.ndarray) -> None:
        index = len(self._records)
        path = prediction.path
        if path is None:
            # An array is saved so that the JSON file can refer to it.
            staged_path = self._array_directory / f"array{index}.png"
            Image.fromarray(image[..., ::-1]).save(staged_path)
            path = self._stage.get_published_path(staged_path)
        else:
            self._stage.retain_file(path)
            if self._model.training_images:
                self._training_images.add(compute_image_digest(str(path)))
        classes = self._model.classes
        thresholded = prediction.filter_by_score(self._threshold)
        labels = thresholded.labels.tolist()
        visualization_path = get_visualization_path(self._visualization_directory, index, str(path))
        draw_detections_to_file(
            visualization_path, image, thresholded.boxes, thresholded.scores, labels, classes
        )
        height, width, _ = image.shape
        boxes = prediction.boxes.astype(np.float64)
        self._records.append(
            Record.from_boxes(index + 1, str(path), width, height, boxes, prediction.names)
        )
        self._scores.append(prediction.scores)


@contextmanager
def open_writer(
    output_directory: Path,
    model: ModelSummary,
    threshold: float,
    annotation_format: AnnotationFormat | None = None,
) -> Iterator[PredictionWriter | PreannotationWriter]:
    """Open a writer whose files replace those of the previous `predict` when the block exits.

    After an exception, the partial predictions are saved only if they replace no earlier ones.

    Args:
        output_directory: Where the files are published.
        model: The model that makes the predictions.
        threshold: Minimum score of a visualized detection or of a pre-annotation.
        annotation_format: Selects pre-annotations in this format, instead of visualizations.

    Yields:
        The writer.
    """
    # With its own manifest, a dataset that is being corrected survives a plain `predict`.
    command = "predict" if annotation_format is None else "predict-format"
    with stage_outputs(output_directory, command) as stage, ExitStack() as stack:
        writer: PredictionWriter | PreannotationWriter
        if annotation_format is None:
            _adopt_unmarked_outputs(stage)
            stage.require_replaceable([PREDICTIONS_FILENAME])
            writer = stack.enter_context(closing(PredictionWriter(stage, model, threshold)))
        else:
            # Beside the staged files, since the system's temporary directory may be in memory.
            directory = Path(stack.enter_context(TemporaryDirectory(dir=stage.path.parent)))
            writer = PreannotationWriter(
                stage, annotation_format, model.classes, threshold, directory
            )
        try:
            yield writer
        except BaseException:
            if writer.image_count and stage.has_previous_outputs:
                logger.warning(
                    "Prediction stopped early, so %s is unchanged.", stage.output_directory
                )
            elif writer.image_count:
                writer.finish()
                stage.publish()
            raise
        writer.finish()


def _adopt_unmarked_outputs(stage: OutputStage) -> None:
    """Recognize the files of releases up to 0.2.0, which wrote no manifest."""
    json_path = stage.output_directory / PREDICTIONS_FILENAME
    if not stage.has_manifest and "threshold" in read_coco_provenance(json_path):
        stage.adopt_files([json_path])
        for name in (VISUALIZATION_DIRECTORY, ARRAY_DIRECTORY):
            stage.adopt_files(list_unmarked_images(stage.output_directory / name))
