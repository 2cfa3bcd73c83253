"""Inference with an exported model on ONNX Runtime. Does not import torch.

An image has M detections.
"""

import os
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

from mmsmile.apis.deployment.metadata import decode_metadata
from mmsmile.utils.errors import UserError

# (M, 4) x1, y1, x2, y2 in pixels, (M,) descending scores, and (M,) labels.
DetectionArrays = tuple[np.ndarray, np.ndarray, np.ndarray]

INPUT_NAME = "image"
OUTPUT_NAMES = ("boxes", "scores", "labels")
THRESHOLD_INITIALIZER = "score_threshold"
# ONNX Runtime's FATAL. At lower levels, it also prints the errors that it raises.
LOG_SEVERITY = 4


def is_onnx_path(path: Path) -> bool:
    """Check whether a path names an ONNX file.

    Args:
        path: Any path, which need not exist.

    Returns:
        Whether it has the suffix `.onnx` in any letter case, and is not a directory.
    """
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def require_packages(purpose: str, *packages: str) -> None:
    """Check that optional dependencies are installed.

    Args:
        purpose: What needs them, as the subject of the error message.
        *packages: Their names.

    Raises:
        UserError: If a package is missing.
    """
    missing_packages = [package for package in packages if find_spec(package) is None]
    if missing_packages:
        raise UserError(
            f"{purpose} requires {' and '.join(missing_packages)}: "
            f"pip install {' '.join(missing_packages)}"
        )


def get_thread_count() -> int:
    """Read `OMP_NUM_THREADS`, which torch follows but ONNX Runtime ignores.

    Returns:
        The variable's first value, or 0 for ONNX Runtime's default of one thread per core.
    """
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(value) if value.isdecimal() else 0


class OnnxModel:
    """An exported detector on the CPU, with the graph's score threshold disabled.

    Args:
        path: The output of `mmsmile export`.
        content: The file's bytes, if it has not been written yet.

    Attributes:
        metadata: The model's properties.

    Raises:
        UserError: If onnxruntime is missing, or the file is not a valid export.
    """

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        require_packages(f"Running {path}", "onnxruntime")
        import onnxruntime

        self._path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = get_thread_count()
        options.log_severity_level = LOG_SEVERITY
        # Evaluation needs the detections below the threshold. The session does not own the value.
        self._threshold = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        options.add_initializer(THRESHOLD_INITIALIZER, self._threshold)
        if content is None and not path.is_file():
            raise UserError(f"The model {path} does not exist.")
        try:
            self._session = onnxruntime.InferenceSession(
                content or path, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        # ONNX Runtime's exceptions have no other common base class.
        except Exception as error:
            raise UserError(
                f"Cannot load {path}: it is damaged, or not an output of `mmsmile export`. "
                f"onnxruntime {onnxruntime.__version__} reports: {error}"
            ) from error
        self.metadata = decode_metadata(self._session.get_modelmeta().custom_metadata_map, path)

    def run_graph(self, image: np.ndarray) -> DetectionArrays:
        """Compute all the detections of the graph.

        Args:
            image: (H, W, 3) uint8 pixels in BGR order.

        Returns:
            The boxes, scores and labels, including any below `metadata.min_score`.

        Raises:
            UserError: If the graph fails, or returns a label that has no class name.
        """
        inputs = {INPUT_NAME: cv2.cvtColor(image, cv2.COLOR_BGR2RGB)}
        try:
            boxes, scores, labels = self._session.run(OUTPUT_NAMES, inputs)
        except Exception as error:
            raise UserError(
                f"{self._path} failed on an image of shape {image.shape}: {error}"
            ) from error
        class_count = len(self.metadata.classes)
        if (labels >= class_count).any():
            raise UserError(
                f"{self._path} returned the label {labels.max()}, but its metadata has "
                f"{class_count} classes. Export the checkpoint again."
            )
        return boxes, scores, labels

    def detect_objects(self, image: np.ndarray) -> DetectionArrays:
        """Compute the detections that the checkpoint gives.

        Args:
            image: (H, W, 3) uint8 pixels in BGR order.

        Returns:
            The boxes, scores and labels.
        """
        boxes, scores, labels = self.run_graph(image)
        mask = scores >= self.metadata.min_score
        return boxes[mask], scores[mask], labels[mask]
