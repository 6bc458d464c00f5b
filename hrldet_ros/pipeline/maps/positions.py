"""Ground positions for a source's frames, and warnings about the frames that have none."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.drone_options import DroneOptions
from hrldet_ros.io.drone.subtitles import find_subtitle_file
from hrldet_ros.io.sources import Source
from hrldet_ros.pipeline.replay import ReplayResult
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

if TYPE_CHECKING:
    from hrldet_ros.geolocation.drone_locator import DroneLocator

_MAX_NAMED_FRAMES = 3
_MAX_REASONS = 5


class BagPositions:
    """`stream` locates the detections itself, from the bag's telemetry, if it can."""

    def __init__(self, source: Source, stream: Stream, is_required: bool) -> None:
        self._stream, self._is_required = stream, is_required
        self._fix_topic = stream.attach_source(source, is_required).get("fix")
        if is_required and not self._fix_topic:
            suggestion = "; ".join(["set `fix` if it has one", *source.notes])
            raise HrldetError(f"--map needs a bag with a global fix; {suggestion}")
        self._reasons = Counter[str]()
        self._no_fix_count = 0

    def locate_result(self, result: ReplayResult) -> ReplayResult:
        if self._stream.unlocated_reason:
            self._reasons[f"no positions, because {self._stream.unlocated_reason}"] += 1
        elif self._is_required and (reason := self._stream.no_geodetic_reason):
            self._reasons[f"no latitudes and longitudes, because {reason}"] += 1
        if self._is_required:
            self._no_fix_count += not self._stream.has_fix(result.frame.stamp or 0)
        return result

    @property
    def has_omissions(self) -> bool:
        return bool(self._no_fix_count)

    def list_warnings(self) -> tuple[list[str], list[str]]:
        """Return the notes, and the errors that make a map incomplete."""
        reasons = self._reasons.most_common(_MAX_REASONS)
        notes = [f"in {count} frames: {reason}" for reason, count in reasons]
        if count := self._no_fix_count:
            notes.append(f"in {count} frames: no valid global fix on {self._fix_topic}")
        return notes, []


class DronePositions:
    """Locates the detections of geotagged stills, or of a video with a flight log."""

    def __init__(self, locator: "DroneLocator", has_dem: bool) -> None:
        self._locator, self._has_dem = locator, has_dem
        self._counts = Counter[str]()
        self._frame_names: dict[str, list[str]] = {}
        self._unlocated_detection_count = 0
        self.has_omissions = False

    def locate_result(self, result: ReplayResult) -> ReplayResult:
        """A still's frame also gets its capture time as `received`."""
        frame, detections = result.frame, result.detections
        image_size = result.image.shape[1], result.image.shape[0]
        try:
            ground = self._locator.create_view(frame, image_size).locate_boxes(detections.boxes)
        except HrldetError as error:
            self._counts[reason := str(error)] += 1
            if self._counts[reason] <= _MAX_NAMED_FRAMES:
                seconds = (frame.stamp or 0) / NANOSECONDS_PER_SECOND
                name = frame.name if frame.file else f"{seconds:.2f} s"
                self._frame_names.setdefault(reason, []).append(str(name))
            # A video's first frames, before take-off, usually show nothing to map.
            self.has_omissions |= bool(frame.file or len(detections))
            return result
        self._unlocated_detection_count += int((~ground.is_located).sum())
        if frame.file:
            metadata = self._locator.flight.get_metadata(frame, image_size)
            frame = replace(frame, received=metadata.stamp)
        return replace(result, frame=frame, detections=replace(detections, ground=ground))

    def list_warnings(self) -> tuple[list[str], list[str]]:
        """Return the notes, and the errors that make a map incomplete."""
        notes, errors = list(self._locator.notes), list[str]()
        for reason, count in self._counts.most_common(_MAX_REASONS):
            names = ", ".join(self._frame_names[reason] + ["..."] * (count > _MAX_NAMED_FRAMES))
            message = f"no positions in {count} frame{'s' * (count > 1)} ({names}): {reason}"
            (errors if self.has_omissions else notes).append(message)
        if count := self._unlocated_detection_count:
            reason = "outside the DEM" if self._has_dem else "near or above the horizon"
            (errors if self._has_dem else notes).append(f"{count} detections are {reason}")
        return notes, errors


def open_drone_positions(
    source: Source, options: DroneOptions, settings: GroundSettings, is_required: bool
) -> DronePositions | None:
    """None for a bag or a camera. Unless `is_required`, also if the files lack a value."""
    if not source.files:
        if names := options.list_given():
            raise HrldetError(f"{names[0]} is for stills and video files, not for a bag or camera")
        if is_required and not source.bag:
            raise HrldetError("positions need geotagged stills, a video with its log, or a bag")
        return None
    from hrldet_ros.geolocation.drone_flight import open_flight
    from hrldet_ros.geolocation.drone_locator import DroneLocator

    flight = None
    try:
        flight = open_flight(source, options)
        return DronePositions(DroneLocator(flight, options, settings), bool(settings.dem))
    except (HrldetError, OSError) as error:
        if is_required:
            raise
        has_log = source.is_video_file and find_subtitle_file(source.files[0])
        if has_log or (flight and any(sample.coordinates for sample in flight.samples)):
            source.notes.append(f"no positions: {error}")
        return None
