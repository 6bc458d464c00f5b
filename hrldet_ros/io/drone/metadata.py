"""The camera pose and lens of one frame, in one convention for all manufacturers."""

import math
from dataclasses import dataclass, replace

FULL_FRAME_DIAGONAL = math.hypot(36, 24)
"""Millimeters. A 35 mm equivalent focal length refers to the sensor's diagonal."""


@dataclass(frozen=True)
class Lens:
    """Lengths are fractions of the stored image's width, so they hold for a resized copy."""

    focal_length: float
    relative_sigma: float = 0.02
    """Standard deviation of `focal_length`, as a fraction of it."""
    principal_offset: tuple[float, float] = (0.0, 0.0)
    """Of the principal point from the image's center: right and down."""
    distortion: tuple[float, ...] = ()
    """In OpenCV's order: k1, k2, p1, p2, k3."""

    @classmethod
    def from_equivalent(
        cls, millimeters: float, image_aspect: float, sensor_aspect: float = 4 / 3
    ) -> "Lens":
        """From a 35 mm equivalent focal length. The image is the sensor's largest centered crop
        with `image_aspect` (width over height); in portrait, the sensor is rotated."""
        sensor_aspect = sensor_aspect if image_aspect >= 1 else 1 / sensor_aspect
        sensor_height = FULL_FRAME_DIAGONAL / math.hypot(sensor_aspect, 1)
        return cls(millimeters / (sensor_height * min(sensor_aspect, image_aspect)))

    @classmethod
    def from_field_of_view(cls, degrees: float, image_aspect: float) -> "Lens":
        """`degrees` is measured along the image's longer side."""
        return cls(0.5 / math.tan(math.radians(degrees) / 2) / min(image_aspect, 1))


@dataclass(frozen=True)
class FrameMetadata:
    """A field is None if the file lacks it. Angles are in degrees and lengths in meters.

    The camera starts level and facing true north. It turns right by `heading`, up by `pitch`,
    clockwise about its optical axis by `roll`, and then towards the image's right edge by `pan`.
    """

    image_aspect: float = 1.0
    """Width over height of the stored pixels, before `orientation` is applied."""
    orientation: int = 1
    """EXIF orientation. The angles and `lens` describe the stored pixels."""
    coordinates: tuple[float, float] | None = None
    """WGS 84 latitude and longitude."""
    height: float | None = None
    """Above the take-off point."""
    altitude: float | None = None
    """Above a datum that the file does not reliably name."""
    heading: float | None = None
    pitch: float | None = None
    roll: float = 0.0
    pan: float = 0.0
    lens: Lens | None = None
    stamp: int | None = None
    """A still's capture time, in nanoseconds since 1970."""
    position_sigma: float = 0.0
    """Horizontal error from rounding and timing, in addition to that of GNSS."""
    heading_sigma: float = 0.0
    """In addition to the compass's error."""
    lens_problem: str = ""
    """Why `lens` is None although the file has a focal length."""
    problem: str = ""
    """Why the frame cannot be located, regardless of the options."""

    def normalize_roll(self) -> "FrameMetadata":
        """The same rotation with a roll near 0.

        A gimbal that passes the nadir reports a roll of 180 and the opposite heading. Angles can
        be interpolated or replaced one by one only without that jump.
        """
        if abs(self.roll) < 135 or self.heading is None or self.pitch is None:
            return self
        roll = self.roll - math.copysign(180, self.roll)
        return replace(self, heading=(self.heading + 180) % 360, pitch=-180 - self.pitch, roll=roll)


def validate_coordinates(
    latitude: float | None, longitude: float | None
) -> tuple[float, float] | None:
    """None unless they are a fix. Without one, drones write zeros or values out of range."""
    if latitude is None or longitude is None or not (latitude or longitude):
        return None
    is_in_range = abs(latitude) <= 90 and abs(longitude) <= 180
    return (float(latitude), float(longitude)) if is_in_range else None
