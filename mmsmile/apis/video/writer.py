"""The outputs of `predict` for one video: an annotated copy and per-frame JSON."""

import json
from pathlib import Path

import cv2
import numpy as np

from mmsmile.apis.prediction import Prediction
from mmsmile.apis.video.reader import format_video_path
from mmsmile.utils.errors import UserError

# MPEG-4 Part 2. OpenCV's wheels have no H.264 encoder.
CODEC = "mp4v"


class VideoWriter:
    """Writer that streams frames to an MP4 file, and their detections to a JSON Lines file.

    Args:
        path: The MP4 file. The JSON Lines file has the same stem.
        frame_rate: The frames per second of the output.
    """

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path = path
        # MPEG-4 stores the rate as a fraction whose numerator is below 65,536.
        self._frame_rate = max(0.01, round(frame_rate, 2))
        self._encoder = cv2.VideoWriter()
        self._json_file = path.with_suffix(".jsonl").open("w", encoding="utf-8")

    def add_frame(self, prediction: Prediction) -> None:
        """Append one frame.

        Args:
            prediction: The detections to draw on the frame and to store.

        Raises:
            UserError: If the encoder rejects the frame size or the frame rate.
        """
        visualization = prediction.plot()
        # The encoder would crop an odd width or height.
        padding = ((0, visualization.height % 2), (0, visualization.width % 2), (0, 0))
        pixels = np.pad(np.asarray(visualization)[..., ::-1], padding, mode="edge")
        if not self._encoder.isOpened():
            height, width, _ = pixels.shape
            codec = cv2.VideoWriter.fourcc(*CODEC)
            size = (width, height)
            if not self._encoder.open(
                format_video_path(self._path), cv2.CAP_FFMPEG, codec, self._frame_rate, size
            ):
                raise UserError(
                    f"Cannot encode the {width}×{height} frames of {prediction.path} as MPEG-4 at "
                    f"{self._frame_rate:g} frames per second."
                )
        self._encoder.write(pixels)
        self._json_file.write(json.dumps(prediction.to_dict()) + "\n")

    def close(self) -> None:
        """Finish both files."""
        self._encoder.release()
        self._json_file.close()
