"""Decoding of video files."""

import logging
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmsmile.utils.errors import UserError

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp", ".ogv"),
}
# For a file that states no frame rate, in frames per second.
DEFAULT_FRAME_RATE = 25.0
# A greater value is a container's time base, as in a browser's recordings.
MAX_FRAME_RATE = 600.0
# Some containers only estimate their frame count.
MIN_DECODED_FRACTION = 0.9


class Frame(NamedTuple):
    """The position of a frame in its video.

    Attributes:
        number: The frame's index among all frames, from 0.
        timestamp: Its presentation time in seconds.
        sampling_rate: The average number of sampled frames per second of video.
    """

    number: int
    timestamp: float
    sampling_rate: float


def is_video_file(source: object) -> bool:
    """Determine from its suffix whether an inference input is a video.

    Args:
        source: Any input.

    Returns:
        Whether it is a path with one of `VIDEO_SUFFIXES`.
    """
    return isinstance(source, Path) and source.suffix.lower() in VIDEO_SUFFIXES


def format_video_path(path: Path) -> str:
    """Convert a path to the file name that OpenCV takes.

    Args:
        path: A video file to read or to write.

    Returns:
        The absolute path. FFmpeg would take a relative one's start, up to a colon, for a protocol.

    Raises:
        UserError: If the path is not valid UTF-8, on which OpenCV crashes.
    """
    try:
        return str(path.absolute()).encode().decode()
    except UnicodeEncodeError as error:
        raise UserError(f"The video path {str(path)!a} is not UTF-8. Rename it.") from error


def iterate_frames(path: Path, stride: int = 1) -> Iterator[tuple[Frame, np.ndarray]]:
    """Decode a video, applying its rotation metadata.

    Args:
        path: The video file.
        stride: Every `stride`-th frame is yielded, starting with the first.

    Yields:
        Each sampled frame's position, and its (H, W, 3) uint8 pixels in BGR order.

    Raises:
        UserError: If the file is missing, or has no decodable frame.
    """
    if not path.is_file():
        raise UserError(f"Cannot read {path}: No such file or directory.")
    capture = cv2.VideoCapture(format_video_path(path), cv2.CAP_FFMPEG)
    try:
        frame_rate = capture.get(cv2.CAP_PROP_FPS)
        if not 0 < frame_rate <= MAX_FRAME_RATE:
            frame_rate = DEFAULT_FRAME_RATE
        stated_count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        for index in count():
            if not capture.grab():
                break
            if index % stride == 0:
                is_decoded, pixels = capture.retrieve()
                if not is_decoded:
                    raise UserError(f"{path} is damaged at frame {index}.")
                timestamp = round(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 6)
                yield Frame(index, timestamp, frame_rate / stride), pixels
    finally:
        capture.release()
    if index == 0:
        raise UserError(f"{path} is damaged, or is not a video that OpenCV can decode.")
    if index < MIN_DECODED_FRACTION * stated_count:
        logger.warning(
            "%s states %d frames, but only %d could be decoded. It may be truncated.",
            path,
            stated_count,
            index,
        )


def read_frame(path: Path, frame_index: int) -> np.ndarray:
    """Decode one frame. The video is decoded from its start, because seeking is inexact.

    Args:
        path: The video file.
        frame_index: The frame's index, from 0.

    Returns:
        (H, W, 3) uint8 in BGR order.

    Raises:
        UserError: If the video has no such frame.
    """
    for frame, pixels in iterate_frames(path, max(1, frame_index)):
        if frame.number == frame_index:
            return pixels
    raise UserError(f"{path} has no frame {frame_index}.")
