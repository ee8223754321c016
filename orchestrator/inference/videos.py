"""Reading and writing videos, one frame at a time."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ghostgraft.errors import InputError

_DEFAULT_FRAME_RATE = 25.0  # for a stream that does not state one
_OUTPUT_CODEC = "mp4v"  # MPEG-4 Part 2: OpenCV's wheels have no H.264 encoder


class VideoReader:
    """The upright RGB frames of a video file. Close it after use.

    Attributes:
        frame_rate: In frames per second.
        declared_frame_count: What the file's header states or implies, which may be inexact; 0 if unknown.

    Raises:
        InputError: `path` is not a readable video.
    """

    def __init__(self, path: Path) -> None:
        self._capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
        if not self._capture.grab():
            self.close()
            raise InputError(f"{path}: not a readable video: corrupt, or an unknown codec.")
        frame_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = frame_rate if frame_rate > 0 else _DEFAULT_FRAME_RATE
        self.declared_frame_count = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        is_decoded, frame = self._capture.retrieve()
        while is_decoded:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            is_decoded, frame = self._capture.read()

    def close(self) -> None:
        self._capture.release()


class VideoWriter:
    """Writes RGB frames of one size to the MP4 file `path`, at `frame_rate` frames per second. Close it after use."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path = path
        self._frame_rate = frame_rate
        self._writer = cv2.VideoWriter()

    def write_frame(self, pixels: np.ndarray) -> None:
        """Append a frame. The first one creates the file, and raises OSError if that fails."""
        if not self._writer.isOpened():
            height, width = pixels.shape[:2]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            codec = cv2.VideoWriter.fourcc(*_OUTPUT_CODEC)
            if not self._writer.open(str(self._path), cv2.CAP_FFMPEG, codec, self._frame_rate, (width, height)):
                raise OSError(f"Cannot encode {self._path} at {width=}, {height=}, fps={self._frame_rate:g}.")
        self._writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
