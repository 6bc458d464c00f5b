"""A flight's per-frame metadata, from stills or from a video's log, behind one interface."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.drone_options import DroneOptions
from hrldet_ros.io.drone import subtitles
from hrldet_ros.io.drone.dji_log import FlightLog
from hrldet_ros.io.drone.metadata import FrameMetadata
from hrldet_ros.io.drone.stills import read_still_metadata
from hrldet_ros.io.sources import Source
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND, Frame

Coordinates = tuple[float, float]
_MAX_LOG_SURPLUS = 3.0
"""Seconds by which an untrimmed video's log may outlast it."""
_MAX_SAMPLE_COUNT = 2000


class DroneFlight(Protocol):
    name: str
    """For messages."""
    home: Coordinates | None
    samples: Sequence[FrameMetadata]
    """All stills, or a video's poses about once a second."""

    def get_metadata(self, frame: Frame, image_size: tuple[int, int]) -> FrameMetadata: ...

    def find_neighbors(self, frame: Frame) -> list[Coordinates | None]:
        """The positions before and after `frame` from which its course follows."""


class StillFlight:
    def __init__(self, files: list[Path]) -> None:
        self.name = str(files[0] if len(files) == 1 else files[0].parent)
        self.home: Coordinates | None = None
        self._metadata = read_still_metadata(files)
        self.samples: Sequence[FrameMetadata] = list(self._metadata.values())
        geotagged = [file for file, metadata in self._metadata.items() if metadata.coordinates]
        if all(self._metadata[file].stamp for file in geotagged):  # File numbers wrap around.
            geotagged.sort(key=lambda file: self._metadata[file].stamp or 0)
        path = [None, *(self._metadata[file].coordinates for file in geotagged), None]
        self._neighbors = {file: path[i : i + 3 : 2] for i, file in enumerate(geotagged)}

    def get_metadata(self, frame: Frame, image_size: tuple[int, int]) -> FrameMetadata:
        return self._metadata.get(frame.file or Path(), FrameMetadata())

    def find_neighbors(self, frame: Frame) -> list[Coordinates | None]:
        return self._neighbors[frame.file or Path()]


class VideoFlight:
    def __init__(self, source: Source, options: DroneOptions) -> None:
        (video_path,) = source.files
        log_path = Path(options.srt) if options.srt else subtitles.find_subtitle_file(video_path)
        if log_path:
            self.name, cues = str(log_path), subtitles.read_subtitle_file(log_path)
        elif track := list(subtitles.read_subtitle_track(video_path)):
            self.name, cues = f"the subtitle track of {video_path}", iter(track)
        else:
            raise HrldetError(
                f"{video_path} has no flight log: expected {video_path.stem}.SRT beside it; "
                "turn on video subtitles in the camera settings, or name the log with --srt FILE"
            )
        self._log = log = FlightLog(cues, self.name, options.gps_order)
        self.home = log.home
        if options.srt_offset is None and 0 < source.duration < log.times[-1] - _MAX_LOG_SURPLUS:
            raise HrldetError(
                f"{self.name} lasts {log.times[-1]:.0f} s and the video {source.duration:.0f} s; "
                "pass --srt-offset SECONDS, the log's time at the video's first frame"
            )
        self._offset = options.srt_offset or 0.0
        duration = source.duration or log.times[-1]
        sample_count = min(math.ceil(duration) + 1, _MAX_SAMPLE_COUNT)
        times = self._offset + np.linspace(0, duration, sample_count)
        self.samples: Sequence[FrameMetadata] = [
            log.interpolate_metadata(time) for time in times.tolist()
        ]

    def get_metadata(self, frame: Frame, image_size: tuple[int, int]) -> FrameMetadata:
        return self._log.interpolate_metadata(self._get_time(frame), image_size[0] / image_size[1])

    def find_neighbors(self, frame: Frame) -> list[Coordinates | None]:
        interval = max(1.0, self._log.rounding_sigma)  # Seconds; longer on a coarse grid.
        times = self._get_time(frame) + np.array([-interval, interval])
        times = times.clip(self._log.times[0], self._log.times[-1])
        return [self._log.interpolate_metadata(time).coordinates for time in times.tolist()]

    def _get_time(self, frame: Frame) -> float:
        return (frame.stamp or 0) / NANOSECONDS_PER_SECOND + self._offset


def open_flight(source: Source, options: DroneOptions) -> DroneFlight:
    """`source` is stills or a video file."""
    return StillFlight(source.files) if source.is_stills else VideoFlight(source, options)
