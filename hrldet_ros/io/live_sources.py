"""Cameras, GStreamer pipelines and network streams."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

import cv2

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.latest_value_queue import LatestValueQueue
from hrldet_ros.io.images import convert_to_bgr
from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.structures.frame import Frame

_DEVICE_PREFIXES = ("/dev/video", "/dev/v4l/")
_GRAY16_FOURCC = int.from_bytes(b"Y16 ", "little")
_URL = re.compile(r"\w+://")
_APPSINK = re.compile(r"!(?=\s*appsink\b)")
_JOIN_TIMEOUT_SECONDS = 2.0


class _Reader(Protocol):
    read_errors: list[str]

    def read_frames(self) -> Iterator[tuple[Image, int]]: ...

    def close(self) -> None: ...


def is_live(name: str) -> bool:
    """Whether `name` is a camera index, a V4L2 device, a GStreamer pipeline or a URL."""
    if name.startswith(_DEVICE_PREFIXES) or _URL.match(name):
        return True
    # Before Python 3.14, Path.exists raises for a name as long as a pipeline.
    return (name.isdecimal() or _is_pipeline(name)) and not os.path.exists(name)  # noqa: PTH110


@contextmanager
def open_live_source(name: str) -> Iterator[tuple[Iterator[Frame], list[str]]]:
    """Yield the frames and the read errors. Stale frames are dropped, which bounds the latency."""
    reader = _create_reader(name)
    queue: LatestValueQueue[Frame] = LatestValueQueue()

    def read_continuously() -> None:
        with closing(queue), closing(reader):
            try:
                for index, (image, _) in enumerate(reader.read_frames()):
                    if queue.is_closed:
                        break
                    queue.put(Frame.from_image(index, image, time.time_ns()))
            except Exception as error:  # It would otherwise look like the end of the stream.
                reader.read_errors.append(f"reading stopped with {error!r:.200}")

    thread = threading.Thread(target=read_continuously, daemon=True)
    thread.start()
    try:
        yield iter(queue), reader.read_errors
    finally:
        queue.close()
        thread.join(_JOIN_TIMEOUT_SECONDS)  # A read from a stalled source cannot be interrupted.


def _is_pipeline(name: str) -> bool:
    return bool(_APPSINK.search(name))


def _insert_converter(pipeline: str) -> str:
    """OpenCV would return NV12 and other YUV formats unconverted, as if they were gray images."""
    pixel_format = "GRAY16_LE" if "GRAY16" in pipeline else "BGR"
    return _APPSINK.sub(f"! videoconvert ! video/x-raw,format={pixel_format} !", pipeline)


def _create_reader(name: str) -> _Reader:
    if not _URL.match(name):
        return _CameraReader(name)
    from hrldet_ros.io.video_reader import VideoReader

    name_without_credentials = re.sub(r"(?<=://)[^/]*@|\?.*", "", name)
    return VideoReader(name, name_without_credentials, is_live=True)


class _CameraReader:
    """Captures with OpenCV, whose Jetson build has GStreamer. PyAV's wheels have none."""

    def __init__(self, name: str) -> None:
        self.read_errors: list[str] = []
        self._is_pipeline = _is_pipeline(name)
        if self._is_pipeline:
            # The properties of its elements may hold credentials.
            self._name = f"the GStreamer pipeline from {name.split()[0]}"
            if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
                raise HrldetError(
                    f"cannot open {self._name}: OpenCV {cv2.__version__} was built without "
                    "GStreamer; use JetPack's or your distribution's OpenCV"
                )
            self._capture = cv2.VideoCapture(_insert_converter(name), cv2.CAP_GSTREAMER)
        else:
            self._name = name
            self._capture = cv2.VideoCapture(int(name) if name.isdecimal() else name)
        if not self._capture.isOpened():
            raise HrldetError(f"cannot open {self._name} as a video, camera or stream")
        if not self._is_pipeline and self._capture.get(cv2.CAP_PROP_FOURCC) == _GRAY16_FOURCC:
            self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # It would keep the high byte only.

    def read_frames(self) -> Iterator[tuple[Image, int]]:
        tone_mapper, frame_count = ToneMapper(), 0
        while (pixels := self._capture.read()[1]) is not None:
            stamp = time.monotonic_ns()
            yield convert_to_bgr(tone_mapper.map_frame(pixels, stamp)), stamp
            frame_count += 1
        if not (self._is_pipeline and frame_count):  # Only a pipeline has a regular end.
            self.read_errors.append(f"{self._name} stopped after {frame_count} frames")

    def close(self) -> None:
        self._capture.release()
