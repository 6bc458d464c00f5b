"""Writing a video by the timestamps of its frames."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

CODECS = {".mp4": "mpeg4", ".mov": "mpeg4", ".mkv": "mpeg4", ".avi": "mjpeg", ".webm": "libvpx"}
_ENCODER_OPTIONS = {
    "mpeg4": {"qmin": "3", "qmax": "3"},
    "mjpeg": {"qmin": "3", "qmax": "3", "huffman": "default"},
    "libvpx": {"crf": "10", "qmax": "24", "b": "100M", "deadline": "realtime", "cpu-used": "-6"},
}
_MAX_SIDES = {"mpeg4": 8191, "mjpeg": 65500, "libvpx": 16383}
# A fragmented MP4 is playable at any time. `hybrid_fragmented` makes it a plain one on closing.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+frag_every_frame"}
_MATROSKA_OPTIONS = {"cluster_time_limit": "400"}
_MUXER_OPTIONS = {
    ".mp4": _MP4_OPTIONS,
    ".mov": _MP4_OPTIONS,
    ".mkv": _MATROSKA_OPTIONS,
    ".webm": _MATROSKA_OPTIONS,
}
_KEYFRAME_INTERVAL = 12
_MIN_THREADED_PIXELS = 1280 * 720
_TIME_BASE = Fraction(1, 60_000)
"""MPEG-4 Part 2 allows a denominator of at most 65535."""
_PROBE_FRAME_COUNT = 8
_DEFAULT_RATE, _MAX_RATE = Fraction(10), 240
_NTSC_RATES = [Fraction(1000 * rate, 1001) for rate in (24, 30, 60, 120)]
_MILLISECOND = NANOSECONDS_PER_SECOND // 1000
_MAX_GAP = 3600 * NANOSECONDS_PER_SECOND
"""A longer interval between two stamps is treated as a clock adjustment."""
_MAX_AVI_GAP_FRAMES = 50_000
"""AVI stores a gap as empty frames, and FFmpeg refuses more than 60000 in a row."""


class VideoWriter:
    """Writes each frame at its stamp, in the size of the first frame.

    The file is playable up to its last complete fragment even if `close` is never called.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: list[tuple[Image, int | None]] = []
        self._encoder: _Encoder | None = None

    def write(self, image: Image, stamp: int | None = None) -> None:
        """`stamp` is in nanoseconds. Without one, or if time went back, one frame period passes."""
        if self._encoder:
            with self._translate_errors():
                self._encoder.encode_frame(image, stamp)
            return
        self._pending.append((image.copy(), stamp))
        # The header holds a nominal frame rate, which takes several stamps to estimate.
        if stamp is None or len(self._pending) == _PROBE_FRAME_COUNT:
            self._write_pending()

    def close(self) -> None:
        """Complete the file. Raises `HrldetError` if any of it could not be written."""
        if self._pending:
            self._write_pending()
        if self._encoder:
            with self._translate_errors():
                self._encoder.close()
            self._encoder = None

    def _write_pending(self) -> None:
        pending, self._pending = self._pending, []
        rate = _estimate_rate([stamp for _, stamp in pending if stamp is not None])
        height, width = pending[0][0].shape[:2]
        with self._translate_errors():
            self._encoder = _Encoder(self._path, width, height, rate)
            for image, stamp in pending:
                self._encoder.encode_frame(image, stamp)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            if self._encoder:
                with suppress(av.FFmpegError):
                    self._encoder.container.close()
                self._encoder.error = error
            raise HrldetError(f"cannot write {self._path}: {error.strerror}") from error


class _Encoder:
    """An open output container with one video stream."""

    def __init__(self, path: Path, width: int, height: int, rate: Fraction) -> None:
        import av

        suffix = path.suffix.lower()
        codec = CODECS[suffix]
        if max(width, height) > _MAX_SIDES[codec]:
            raise HrldetError(
                f"cannot write {path}: {width}x{height} is over the limit of {_MAX_SIDES[codec]} "
                f"pixels a side for {suffix}; use .avi or a directory of images"
            )
        options = {"flush_packets": "1", **_MUXER_OPTIONS.get(suffix, {})}
        self.container = av.open(f"file:{path}", "w", container_options=options)
        self.error: Exception | None = None
        self._stream: Any = self.container.add_stream(codec, rate, _ENCODER_OPTIONS[codec])
        self._period = round(NANOSECONDS_PER_SECOND / rate)
        self._time_base, self._max_gap = _TIME_BASE, _MAX_GAP
        if suffix == ".avi":  # AVI has no timestamps, only a constant frame rate.
            self._time_base = 1 / rate
            self._max_gap = min(_MAX_GAP, _MAX_AVI_GAP_FRAMES * self._period)
        context: Any = self._stream.codec_context
        context.width, context.height, context.gop_size = width, height, _KEYFRAME_INTERVAL
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        # Threads cost more than they save on small frames, and those of libvpx busy-wait.
        if codec == "libvpx" or width * height < _MIN_THREADED_PIXELS:
            context.thread_count = 1
        context.colorspace = 5  # BT.601; a player would assume BT.709 for an untagged HD video.
        context.time_base = self._stream.time_base = self._time_base
        self._ticks_per_nanosecond = float(1 / self._time_base / NANOSECONDS_PER_SECOND)
        # Matroska rounds to milliseconds, and two frames must not share a timestamp.
        self._min_pts_step = max(1, round(_MILLISECOND * self._ticks_per_nanosecond))
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._previous_stamp: int | None = None
        self._elapsed, self._pts = -self._period, -self._min_pts_step

    def encode_frame(self, image: Image, stamp: int | None) -> None:
        import av

        if self.error:
            raise self.error
        context = self._stream.codec_context
        image = _fit_image(image, context.width, context.height)
        if context.pix_fmt == "yuv420p" and context.width % 2 == context.height % 2 == 0:
            planes = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)  # Faster than libswscale.
            frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        else:
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "bgr24")
            frame = self._reformatter.reformat(frame, format=context.pix_fmt)
        frame.pts, frame.time_base = self._compute_pts(stamp), self._time_base
        self._mux_packets(self._stream.encode(frame))

    def close(self) -> None:
        if not self.error:  # It was reported when it occurred.
            self._mux_packets(self._stream.encode(None))
            self.container.close()

    def _compute_pts(self, stamp: int | None) -> int:
        previous, self._previous_stamp = self._previous_stamp, stamp
        interval = 0 if stamp is None or previous is None else stamp - previous
        self._elapsed += interval if 0 < interval <= self._max_gap else self._period
        pts = round(self._elapsed * self._ticks_per_nanosecond)
        self._pts = max(pts, self._pts + self._min_pts_step)
        return self._pts

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = round(self._period * self._ticks_per_nanosecond)
            self.container.mux(packet)


def _estimate_rate(stamps: list[int]) -> Fraction:
    """Return the frame rate of `stamps`, which may have gaps and be rounded to milliseconds.

    For a variable frame rate this is the highest one.
    """
    intervals = np.diff(stamps)
    min_interval = NANOSECONDS_PER_SECOND // _MAX_RATE - _MILLISECOND
    intervals = intervals[(intervals >= min_interval) & (intervals <= _MAX_GAP)]
    if not len(intervals):
        return _DEFAULT_RATE
    times = np.cumsum(intervals)
    frame_indices = np.cumsum(np.round(intervals / intervals.min()))
    mean_rate = NANOSECONDS_PER_SECOND * frame_indices[-1] / times[-1]
    tolerance = _MILLISECOND * 0.7 if not (intervals % _MILLISECOND).any() else _MILLISECOND / 20
    for rate in (Fraction(max(1, round(mean_rate))), *_NTSC_RATES, Fraction(mean_rate)):
        if np.abs(frame_indices * NANOSECONDS_PER_SECOND / float(rate) - times).max() <= tolerance:
            return rate.limit_denominator(3600)
    return Fraction(NANOSECONDS_PER_SECOND, int(intervals.min())).limit_denominator(3600)


def _fit_image(image: Image, width: int, height: int) -> Image:
    """Scale `image` to fit, keeping its aspect ratio, and pad it on the right and bottom."""
    if image.shape[:2] == (height, width):
        return image
    scale = min(width / image.shape[1], height / image.shape[0])
    return cv2.warpAffine(image, np.eye(2, 3) * scale, (width, height))
