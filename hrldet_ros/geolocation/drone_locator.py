"""A `CameraView` for each geotagged still or logged video frame, in one east-north-up frame."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.course import compute_course
from hrldet_ros.geolocation.drone_camera import create_camera
from hrldet_ros.geolocation.drone_flight import Coordinates, DroneFlight
from hrldet_ros.geolocation.drone_options import (
    DroneOptions,
    MetadataCompleter,
    describe_missing_values,
)
from hrldet_ros.geolocation.drone_terrain import create_aligned_terrain
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.geolocation.terrain import create_terrain
from hrldet_ros.io.drone.metadata import FrameMetadata
from hrldet_ros.structures.frame import Frame

_MAX_RANGE = 30_000.0
"""Metres from the origin. A tangent plane displaces a position by 0.3 m at this range."""
_EARTH_RADIUS = 6_371_000.0
_RELATIVE_POSITION_SIGMA = 0.3
"""Metres between two consecutive fixes, which share most of their error."""


class DroneLocator:
    """Raises, naming the options to pass, if no frame of `flight` can be located."""

    def __init__(
        self, flight: DroneFlight, options: DroneOptions, settings: GroundSettings
    ) -> None:
        self.flight, self._options, self._settings = flight, options, settings
        samples = [s for s in flight.samples if s.coordinates and not s.problem]
        if not samples:
            problems = (sample.problem for sample in flight.samples if sample.problem)
            raise HrldetError(f"{flight.name}: {next(problems, 'no frame has a GNSS fix')}")
        self._completer = MetadataCompleter(options, samples)
        self.notes = list(self._completer.notes)
        requests = Counter(map(self._describe_missing_values, samples))
        if "" not in requests:
            raise HrldetError(f"{flight.name}: {requests.most_common(1)[0][0]}")
        # The median keeps a wrong first fix from becoming the origin.
        path = [sample.coordinates for sample in samples if sample.coordinates]
        median = sorted(path)[len(path) // 2]
        samples = [s for s in samples if _is_in_range(s.coordinates or median, median)]
        self._origin = samples[0].coordinates or median
        self._reference = GeodeticReference(*self._origin)
        if not settings.dem:
            self._terrain = create_terrain(settings, self._reference)
            return
        takeoff_altitude = options.takeoff_altitude
        if all(map(self._completer.is_height_from_option, samples)):
            takeoff_altitude = takeoff_altitude or 0.0  # No height counts from it.
        self._terrain, notes = create_aligned_terrain(
            settings, self._reference, samples, flight.home, takeoff_altitude
        )
        self.notes += notes

    def create_view(self, frame: Frame, image_size: tuple[int, int]) -> CameraView:
        """`image_size` is that of the upright image. Raises if `frame` cannot be located."""
        recorded = self.flight.get_metadata(frame, image_size)
        if recorded.problem or not recorded.coordinates:
            raise HrldetError(recorded.problem or "no GNSS fix")
        if request := self._describe_missing_values(recorded):
            raise HrldetError(request)
        if not _is_in_range(recorded.coordinates, self._origin):
            raise HrldetError(f"the fix is over {_MAX_RANGE / 1000:.0f} km from the other frames")
        metadata, settings = self._completer.complete_metadata(recorded), self._settings
        position = self._reference.to_local(np.array([recorded.coordinates]))
        if metadata.heading is None:
            metadata = self._add_course(metadata, frame)
        assert metadata.height is not None and metadata.lens is not None
        ground_z = float(self._terrain.compute_heights(position)[0])
        is_above_ground = self._completer.is_height_from_option(recorded)
        z = metadata.height + (ground_z if is_above_ground else 0)
        if math.isnan(z):
            raise HrldetError(f"the camera is outside {settings.dem}")
        if z <= ground_z:
            raise HrldetError(
                "the camera is not above the ground; if the ground lies below the take-off point, "
                f"{'check --takeoff-point' if settings.dem else 'pass --dem or --height'}"
            )
        intrinsics, rotation = create_camera(metadata, image_size)
        # Seen from above, an error of the focal length equals one of the height.
        scale_sigma = metadata.lens.relative_sigma * np.nan_to_num(z - ground_z)
        return CameraView(
            intrinsics,
            np.append(position[0], z),
            rotation,
            self._reference,
            self._terrain,
            position_sigma=math.hypot(settings.position_sigma, metadata.position_sigma),
            height_sigma=math.hypot(settings.height_sigma, scale_sigma),
            tilt_sigma=settings.tilt_sigma,
            heading_sigma=math.hypot(settings.heading_sigma, metadata.heading_sigma),
            frame_id=settings.map_frame,
        )

    def _describe_missing_values(self, recorded: FrameMetadata) -> str:
        metadata = self._completer.complete_metadata(recorded)
        has_heading = metadata.heading is not None or self._completer.needs_course(recorded)
        return describe_missing_values(metadata, has_heading)

    def _add_course(self, metadata: FrameMetadata, frame: Frame) -> FrameMetadata:
        previous, following = self.flight.find_neighbors(frame)
        path = [point or metadata.coordinates for point in (previous, None, following)]
        sigma = math.hypot(_RELATIVE_POSITION_SIGMA, metadata.position_sigma)
        if not (course := compute_course(self._reference.to_local(np.array(path)), sigma)):
            raise HrldetError("no course for --heading course in a hover or a sharp turn")
        return replace(metadata, heading=course[0], heading_sigma=course[1])


def _is_in_range(point: Coordinates, origin: Coordinates) -> bool:
    north, east = point[0] - origin[0], (point[1] - origin[1] + 180) % 360 - 180
    degrees = math.hypot(north, east * math.cos(math.radians(origin[0])))
    return math.radians(degrees) * _EARTH_RADIUS <= _MAX_RANGE
