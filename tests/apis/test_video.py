"""Prediction on video files."""

import json
import weakref

import cv2
import numpy as np
import pytest

from mmsmile import Detector
from mmsmile.apis.video.reader import format_video_path, iterate_frames
from mmsmile.cli import main
from mmsmile.datasets.formats.dispatch import read_annotations
from mmsmile.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(fitted_model):
    return Detector(fitted_model, "cpu")


@pytest.fixture(scope="module")
def frames(scenes):
    paths = sorted((scenes / "train").glob("*.jpg"))[:5]
    return [cv2.resize(cv2.imread(str(path)), (160, 120)) for path in paths]


@pytest.fixture
def video(frames, tmp_path):
    """A lossless video at 10 frames per second."""
    path = tmp_path / "clip é.avi"
    encoder = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 10, (160, 120))
    for frame in frames:
        encoder.write(frame)
    encoder.release()
    return path


def test_the_command_writes_a_video_and_the_detections_of_each_frame(
    fitted_model, detector, frames, video, tmp_path, capsys
):
    arguments = ["predict", str(fitted_model), str(tmp_path), "--out", str(tmp_path), "--json"]
    assert main([*arguments, "--frame-stride", "2"]) == 0
    text = (tmp_path / "videos/0000_clip é.jsonl").read_text()
    assert text == capsys.readouterr().out
    rows = [json.loads(line) for line in text.splitlines()]
    assert [(row["frame_index"], row["timestamp"]) for row in rows] == [(0, 0), (2, 0.2), (4, 0.4)]
    expected = detector.predict([frame[..., ::-1] for frame in frames[::2]])
    assert any(expected)
    assert [row["boxes"] for row in rows] == [item.boxes.tolist() for item in expected]
    written = list(iterate_frames(tmp_path / "videos/0000_clip é.mp4"))
    assert [frame.sampling_rate for frame, _ in written] == [5, 5, 5]
    # The encoding is lossy, so a frame is only closer to its visualization than to its input.
    pixels = written[0][1].astype(float)
    plot = np.asarray(expected[0].plot())[..., ::-1]
    assert np.square(pixels - plot).mean() < np.square(pixels - frames[0]).mean() / 2


def test_frames_are_not_kept_in_memory_but_can_be_plotted(detector, frames, video, tmp_path):
    stream = detector.stream(video, out=tmp_path / "output")
    first_frame = weakref.ref(next(stream).load_pixels.__self__)
    next(stream)
    assert first_frame() is None
    stream.close()
    assert len(list(iterate_frames(tmp_path / "output/videos/0000_clip é.mp4"))) == 2
    last = detector.predict(video, frame_stride=3)[-1]
    assert last.load_pixels is None
    assert np.array_equal(last[:0].plot(), frames[3][..., ::-1])


def test_frames_become_the_images_of_preannotations(detector, video, tmp_path):
    detector.predict(video, out=tmp_path / "output", format="cvat", frame_stride=4)
    records = read_annotations(tmp_path / "output", "train").records
    assert [record.image_id for record in records] == ["clip é_000000", "clip é_000004"]


def test_damaged_videos_are_reported(detector, video, tmp_path, caplog):
    (tmp_path / "text.mp4").write_text("no video")
    with pytest.raises(UserError, match=r"(?s)text\.mp4 is damaged.*missing\.mov"):
        detector.predict([tmp_path / "text.mp4", tmp_path / "missing.mov"], out=tmp_path / "output")
    assert not (tmp_path / "output").exists()
    with pytest.raises(UserError, match="not UTF-8"):
        format_video_path(tmp_path / "\udce9.mp4")
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert 0 < len(list(iterate_frames(video))) < 5
    assert "may be truncated" in caplog.text
