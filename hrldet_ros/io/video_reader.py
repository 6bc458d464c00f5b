"""Reading a video file or a network stream by its timestamps, with PyAV."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import MAX_PIXELS, check_size
from hrldet_ros.io.images import apply_orientation, convert_to_bgr
from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_DEFAULT_RATE = 10.0
_NETWORK_TIMEOUT_SECONDS = 30.0
_MIN_SHORTFALL_SECONDS, _MIN_SHORTFALL_FRAMES = 0.1, 2.5
"""Containers round their durations, so a file is truncated only if it lacks more than both."""
_MAX_MATROSKA_OVERHEAD = 256
"""Bytes of block and cluster headers between two consecutive packets."""
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation for the 2x2 part of a display matrix."""
# Cameras write tags that are not UTF-8. Before version 19, PyAV raises on them by default.
_OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


class VideoReader:
    """Decodes the main video stream. `read_errors` is complete once `read_frames` ends."""

    def __init__(self, url: str, name: str, is_live: bool = False) -> None:
        """`name` is used in messages, and so must hold no credentials."""
        self._name, self._is_live = name, is_live
        self.read_errors: list[str] = []
        try:
            self._container: Any = av.open(
                url,
                options={"rtsp_flags": "prefer_tcp", "max_pixels": str(MAX_PIXELS)},
                timeout=_NETWORK_TIMEOUT_SECONDS if is_live else None,
                **_OPEN_ARGUMENTS,
            )
        except av.FFmpegError as error:  # Its text includes the URL.
            reason = error.strerror
            if url.lower().endswith((".mp4", ".mov")) and isinstance(error, av.InvalidDataError):
                reason = f"{reason}; an interrupted recording or copy lacks its index (moov atom)"
            message = f"cannot open {name} as a video, camera or stream: {reason}"
            raise HrldetError(message) from None
        try:
            self._stream = self._select_stream()
        except HrldetError:
            self.close()
            raise
        # Frame threading delays the output by one frame per thread.
        self._stream.codec_context.thread_type = "SLICE" if is_live else "AUTO"
        self._rate = float(self._stream.guessed_rate or self._stream.average_rate or _DEFAULT_RATE)
        self._damaged_count = 0

    @property
    def frame_count(self) -> int:
        """The container's count, or an estimate from its duration, or 0."""
        return int(self._stream.frames or round(self.duration * self._rate))

    @property
    def duration(self) -> float:
        """In seconds, or 0 if the container does not store it."""
        return float((self._container.duration or 0) / av.time_base)

    def close(self) -> None:
        self._container.close()

    def read_frames(self) -> Iterator[tuple[Image, int]]:
        """Yield each upright BGR frame with its time in nanoseconds since the first frame."""
        reformatter, tone_mapper = VideoReformatter(), ToneMapper()
        orientation, frame_count = 1, 0
        for frame, stamp in self._assign_stamps(self._decode_frames()):
            if not frame_count:
                orientation = _get_orientation(frame)
            if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
                pixel_format = "grayf32le" if "f" in frame.format.name else "gray16le"
                pixels = reformatter.reformat(frame, format=pixel_format).to_ndarray()
                image = convert_to_bgr(tone_mapper.map_frame(pixels, stamp))
            else:
                image = reformatter.reformat(frame, format="bgr24").to_ndarray()
            yield np.ascontiguousarray(apply_orientation(image, orientation)), stamp
            frame_count += 1
        if self._damaged_count and not self.read_errors:
            self.read_errors.append(
                f"{self._name} is damaged or truncated: {self._damaged_count} of its packets or "
                "frames could not be read completely"
            )
        if not frame_count:
            self.read_errors.append(f"{self._name} has no decodable frame")

    def _select_stream(self) -> Any:
        stream = self._container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise HrldetError(f"{self._name} has no video stream")
        if stream.codec_context is None:
            raise HrldetError(f"{self._name} has an unsupported video codec; convert it to H.264")
        check_size(stream.codec_context.width, stream.codec_context.height, self._name)
        return stream

    def _decode_frames(self) -> Iterator[Any]:
        has_keyframe = False  # A recording of a stream may begin between two keyframes.
        for packet in self._read_packets():
            has_keyframe = has_keyframe or (packet is not None and packet.is_keyframe)
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._damaged_count += has_keyframe
                continue
            self._damaged_count += sum(frame.is_corrupt for frame in frames)
            yield from frames

    def _read_packets(self) -> Iterator[Any]:
        """Yield the video packets, then None to flush the decoder."""
        end_times: dict[int, float] = {}
        is_matroska, block_start, block_end = "matroska" in self._container.format.name, 0, 0
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                index, has_time_gap = packet.stream.index, False
                if (pts := packet.dts if packet.pts is None else packet.pts) is not None:
                    time = pts * float(packet.time_base)
                    end_time = time + (packet.duration or 0) * float(packet.time_base)
                    has_time_gap = time - end_times.get(index, time) > 0.5 / self._rate
                    end_times[index] = max(end_time, end_times.get(index, end_time))
                if is_matroska and packet.pos is not None:
                    # This demuxer skips a damaged cluster without returning an error.
                    skipped_bytes = packet.pos - block_end
                    self._damaged_count += has_time_gap and skipped_bytes > _MAX_MATROSKA_OVERHEAD
                    if packet.pos != block_start:  # Laced packets share one block.
                        block_start = block_end = packet.pos
                    block_end += packet.size
                if index == self._stream.index:
                    self._damaged_count += packet.is_corrupt
                    yield packet
        except av.FFmpegError as error:
            self.read_errors.append(f"cannot read {self._name} to its end: {error.strerror}")
        else:
            self._check_duration(end_times)
        yield None

    def _check_duration(self, end_times: dict[int, float]) -> None:
        """Report a file whose packets end before the duration in its header.

        `end_times` holds the end of each stream's last packet in seconds, by stream index.
        """
        stream, container = self._stream, self._container
        if self._is_live or stream.index not in end_times:
            return
        actual, time_base = end_times[stream.index], float(stream.time_base)
        if container.format.name == "avi":  # FFmpeg scales its duration by the file's size.
            expected = stream.frames * time_base
        elif stream.duration and "mp4" in container.format.name:
            expected = stream.duration * time_base
            actual -= (stream.start_time or 0) * time_base
        else:  # The duration is that of the longest stream, which may be audio.
            actual, expected = max(end_times.values()), self.duration
        if expected - actual > max(_MIN_SHORTFALL_SECONDS, _MIN_SHORTFALL_FRAMES / self._rate):
            self.read_errors.append(
                f"{self._name} is truncated: it ends after {actual:.2f} s of {expected:.2f} s"
            )

    def _assign_stamps(self, frames: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        """Stamps increase strictly, also where timestamps are missing or restart."""
        time_base, period = self._stream.time_base, round(NANOSECONDS_PER_SECOND / self._rate)
        # AVI stores decoding order only, so FFmpeg's pts of reordered frames is a guess.
        use_dts = self._container.format.name == "avi"
        stamp, offset = -period, None
        for frame in frames:
            previous, stamp = stamp, stamp + period
            if (ticks := frame.dts if use_dts else frame.pts) is not None:
                time = ticks * time_base.numerator * NANOSECONDS_PER_SECOND // time_base.denominator
                if offset is None or time + offset < previous - NANOSECONDS_PER_SECOND // 2:
                    offset = stamp - time
                if time + offset > previous:
                    stamp = time + offset
            yield frame, stamp


def read_subtitle_packets(path: Path) -> Iterator[tuple[float, bytes]]:
    """Yield the time in seconds and the text of each packet of the first subtitle stream."""
    # `VideoReader` reports a damaged file.
    with suppress(av.FFmpegError), av.open(f"file:{path}", **_OPEN_ARGUMENTS) as container:
        for stream in container.streams.subtitles[:1]:
            for other in container.streams:
                if other.index != stream.index:
                    other.discard = av.stream.Discard.all
            header_length = 2 if "mp4" in container.format.name else 0  # The text's length.
            for packet in container.demux(stream):
                if packet.pts is not None and packet.size > header_length:
                    yield float(packet.pts * packet.time_base), bytes(packet)[header_length:]


def _get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that equals the display matrix of `frame`."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
    a, b, c, d = np.round(matrix / (np.abs(matrix).max() or 1)).astype(int).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)
