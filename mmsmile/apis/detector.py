"""Inference and evaluation with a trained detector."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsmile.apis.deployment.backends import load_backend
from mmsmile.apis.evaluation import Evaluation, evaluate_model
from mmsmile.apis.prediction import Prediction
from mmsmile.apis.prediction_writer import open_writer
from mmsmile.apis.sources import InputImage, Sources, iterate_images
from mmsmile.datasets.formats.dispatch import get_format
from mmsmile.datasets.validation import require_readable_images
from mmsmile.evaluation.functional.details import get_score_threshold
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import require_score_threshold
from mmsmile.utils.errors import UserError, require_integer
from mmsmile.utils.filenames import FINAL_CHECKPOINT_FILE
from mmsmile.utils.image_io import read_image


def get_checkpoint_path(model: str | Path) -> Path:
    """Get the checkpoint that a `model` argument refers to.

    Args:
        model: A checkpoint, or the output directory of `fit` or `train`.

    Returns:
        The directory's `final.pth`, or else `model` itself.
    """
    path = Path(model)
    return path / FINAL_CHECKPOINT_FILE if path.is_dir() else path


class Detector:
    """A trained detector, built from its checkpoint or its ONNX file alone.

    An ONNX file runs on ONNX Runtime, and torch is not imported.

    Args:
        model: A checkpoint, the output directory of `fit` or `train`, or an exported `.onnx` file.
        device: "cpu" or "cuda". Defaults to a GPU if one is available. An ONNX file needs "cpu".
        preset: An inference preset for a checkpoint. "fast" trades some accuracy for speed.

    Attributes:
        path: The checkpoint or the ONNX file.
        classes: Class names, in label order.
        meta: The file's metadata.
        summary: The model properties that evaluation needs, also saved with predictions.
    """

    def __init__(
        self, model: str | Path, device: str | None = None, preset: str | None = None
    ) -> None:
        self.path = get_checkpoint_path(model)
        self._backend = load_backend(self.path, device, preset)
        self.summary = self._backend.summary
        self.classes = self.summary.classes
        self.meta: Any = self._backend.meta
        self._intensity_scale = self.meta.get("intensity_scale")

    def predict(
        self,
        images: Sources,
        threshold: float | None = None,
        out: str | Path | None = None,
        *,
        format: str | None = None,
        frame_stride: int = 1,
    ) -> list[Prediction]:
        """Detect objects in images and videos.

        Args:
            images: An image or video file, a directory, encoded bytes, an RGB array or tensor, a
                Pillow image, or an iterable of these.
            threshold: Minimum score of a returned detection, in [0, 1]. Defaults to the model's.
            out: Output directory for `predictions.json`, visualizations and annotated videos.
            format: An annotation format, such as "cvat". `out` then receives pre-annotations in
                that format, with copies of the images.
            frame_stride: Every `frame_stride`-th frame of a video is processed.

        Returns:
            One prediction per image or processed frame, in input order.

        Raises:
            UserError: If images are unreadable, after all other images have been processed.
        """
        predictions = self.stream(images, threshold, out, format=format, frame_stride=frame_stride)
        # The list must not hold every frame of a video.
        return [
            prediction if prediction.frame_index is None else replace(prediction, load_pixels=None)
            for prediction in predictions
        ]

    __call__ = predict

    def stream(
        self,
        images: Sources,
        threshold: float | None = None,
        out: str | Path | None = None,
        *,
        format: str | None = None,
        frame_stride: int = 1,
    ) -> Iterator[Prediction]:
        """Detect objects lazily, one image or video frame at a time.

        Args:
            images: As for `predict`.
            threshold: Minimum score of a yielded detection, in [0, 1]. Defaults to the model's.
            out: Output directory, written once the iterator is exhausted. If the iterator is
                closed earlier, the partial results are saved only if they replace no others.
            format: As for `predict`.
            frame_stride: As for `predict`.

        Yields:
            One prediction per image or processed frame, in input order.

        Raises:
            UserError: If images are unreadable, after all other images have been processed.
        """
        if threshold is None:
            threshold = get_score_threshold(self.meta)
        require_score_threshold(threshold)
        require_integer("frame_stride", frame_stride, 1)
        annotation_format = None if format is None else get_format(format)
        if annotation_format and out is None:
            raise UserError(f"format={format!r} needs an output directory. Pass `out` (--out).")
        errors: list[str] = []
        inputs = iterate_images(images, errors.append, self._intensity_scale, frame_stride)
        with ExitStack() as stack:
            writer = None
            if out is not None:
                writer = stack.enter_context(
                    open_writer(Path(out), self.summary, threshold, annotation_format)
                )
            for image in inputs:
                prediction = self._predict_input(image)
                if writer:
                    writer.add_prediction(prediction, image)
                yield prediction.filter_by_score(threshold)
            # Raised inside the block, so that an empty result replaces no earlier output.
            if errors and writer and not writer.image_count:
                raise UserError("\n".join(errors))
        if errors:
            raise UserError("\n".join(errors))

    def evaluate(
        self, annotations: Annotations, metric: str | None = None, novel_classes: Sequence[str] = ()
    ) -> Evaluation:
        """Evaluate the model on the annotated images that it was not trained on.

        Args:
            annotations: The ground truth.
            metric: "coco", "voc07" or "voc12". Defaults to the annotation format's usual metric.
            novel_classes: Classes reported as novel. Defaults to those added to a base model.

        Returns:
            The evaluated images, their detections and the metrics.
        """
        return evaluate_model(
            self.summary, self._predict_dataset, annotations, metric, novel_classes
        )

    def _predict_dataset(self, annotations: Annotations) -> Iterator[Prediction]:
        """Validate all image files, then yield each image's unthresholded detections."""
        sizes = {record.path: (record.width, record.height) for record in annotations.records}
        require_readable_images(sizes, self._intensity_scale)
        for record in annotations.records:
            image = read_image(record.path, (record.width, record.height), self._intensity_scale)
            yield self._predict_image(image)

    def _predict_input(self, image: InputImage) -> Prediction:
        return replace(
            self._predict_image(image.pixels),
            path=image.path,
            frame_index=None if image.frame is None else image.frame.number,
            timestamp=None if image.frame is None else image.frame.timestamp,
            load_pixels=image.load_pixels,
        )

    def _predict_image(self, image: np.ndarray) -> Prediction:
        boxes, scores, labels = self._backend.detect_objects(image)
        names = tuple(self.classes[label] for label in labels.tolist())
        return Prediction(boxes, scores, names, None, self.classes)
