"""The detections of one image or video frame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from mmsmile.apis.sources import Source, load_source
from mmsmile.apis.video.reader import read_frame
from mmsmile.utils.class_names import map_case_variants, normalize_class_name
from mmsmile.utils.errors import UserError, require_known_names
from mmsmile.visualization.drawing import draw_detections

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Prediction:
    """The M detections of one image, by descending score.

    Iterating yields (box, score, name). Indexing with a mask, indices or a slice selects
    detections, as in `prediction[prediction.boxes[:, 0] > 100]`.

    Attributes:
        boxes: (M, 4) x1, y1, x2, y2 in pixels, after the EXIF orientation is applied.
        scores: (M,) scores in [0, 1].
        names: The M class names.
        path: The image or video file, or None for an in-memory image.
        classes: All the model's class names, in label order. Defaults to the sorted `names`.
        frame_index: The index of a video frame, from 0, or None for an image.
        timestamp: The time of a video frame in seconds, or None for an image.
        load_pixels: Returns the (H, W, 3) uint8 BGR image for `plot`. If None, `path` is read.
    """

    boxes: np.ndarray
    scores: np.ndarray
    names: tuple[str, ...]
    path: Path | None
    classes: tuple[str, ...] = ()
    frame_index: int | None = None
    timestamp: float | None = None
    load_pixels: Callable[[], np.ndarray] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.classes:
            object.__setattr__(self, "classes", tuple(sorted(set(self.names))))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[tuple[list[float], float, str]]:
        return zip(self.boxes.tolist(), self.scores.tolist(), self.names, strict=True)

    def __getitem__(self, selection: Any) -> Self:
        indices = np.atleast_1d(np.arange(len(self))[selection])
        names = tuple(self.names[index] for index in indices)
        return replace(self, boxes=self.boxes[indices], scores=self.scores[indices], names=names)

    @property
    def labels(self) -> np.ndarray:
        """The (M,) class indices into `classes`."""
        return np.array([self.classes.index(name) for name in self.names], dtype=np.int64)

    def filter_by_score(self, threshold: float) -> Self:
        """Select detections by score.

        Args:
            threshold: Minimum score.

        Returns:
            The detections whose score is at least `threshold`.
        """
        return self[self.scores >= threshold]

    def filter_by_class(self, *names: str) -> Self:
        """Select detections by class.

        Args:
            *names: Class names, in any letter case.

        Returns:
            The detections of those classes.

        Raises:
            UserError: If a name is not in `classes`.
        """
        normalized_names = list(map(normalize_class_name, names))
        spellings = map_case_variants(normalized_names, self.classes)
        selected_names = [spellings.get(name, name) for name in normalized_names]
        require_known_names("class", selected_names, self.classes)
        return self[np.array([name in selected_names for name in self.names], dtype=bool)]

    def plot(self, image: "Source | None" = None) -> Image.Image:
        """Draw the detections.

        Args:
            image: The image to draw on, of any type that `Detector.predict` takes. Defaults to
                the prediction's input, which is read again.

        Returns:
            A new RGB image of the same size.

        Raises:
            UserError: If the image is unreadable, or is omitted and unknown.
        """
        if image is not None:
            pixels = load_source(Path(image) if isinstance(image, str) else image)
        elif self.load_pixels is not None:
            pixels = self.load_pixels()
        elif self.path is None:
            raise UserError("This prediction has no input image. Pass one as `plot(image)`.")
        elif self.frame_index is None:
            pixels = load_source(Path(self.path))
        else:
            pixels = read_frame(self.path, self.frame_index)
        labels = self.labels.tolist()
        return draw_detections(pixels, self.boxes, self.scores, labels, self.classes, 0)

    def to_dict(self) -> dict[str, Any]:
        """Convert the detections to JSON-serializable values.

        Returns:
            `path`, `boxes`, `scores`, `names` and `labels`, with `frame_index` and `timestamp` for
            a video frame.
        """
        position = {"frame_index": self.frame_index, "timestamp": self.timestamp}
        return {
            "path": None if self.path is None else str(self.path),
            **({} if self.frame_index is None else position),
            "boxes": self.boxes.tolist(),
            "scores": self.scores.tolist(),
            "names": list(self.names),
            "labels": self.labels.tolist(),
        }

    def to_supervision(self) -> "supervision.Detections":
        """Convert the detections for supervision's annotators, trackers and zones.

        Returns:
            A copy with `xyxy`, `confidence`, `class_id` and `data["class_name"]`.

        Raises:
            ModuleNotFoundError: If supervision is not installed.
        """
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.reshape(-1, 4).copy(),
            confidence=self.scores.copy(),
            class_id=self.labels,
            data={"class_name": np.array(self.names, dtype=str)},
        )
