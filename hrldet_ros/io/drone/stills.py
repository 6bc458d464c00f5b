"""Camera poses from the EXIF and XMP tags of geotagged stills."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.drone import still_lens
from hrldet_ros.io.drone.metadata import FrameMetadata, validate_coordinates
from hrldet_ros.io.drone.tags import Tags, read_tags
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_ANGLE_NAMES = ("Yaw", "Pitch", "Roll")
_GIMBAL_TAG_PATTERNS = (
    "drone-dji:Gimbal{}Degree",
    "drone-parrot:Camera{}Degree",
    "drone-skydio:CameraOrientationNED/{}",
)
"""Each holds Yaw, Pitch and Roll in the north-east-down convention of `FrameMetadata`."""
_MODELS_WITHOUT_GIMBAL_YAW = ("FC7203", "FC7303", "FC3682", "FC3411")
"""Mavic Mini, Mini 2, Mini 3 and Air 2S. Their gimbal does not pan, and may report a yaw of 0."""


def read_still_metadata(files: Iterable[Path]) -> dict[Path, FrameMetadata]:
    """The result omits files that are not readable images."""
    tags_by_file = {}
    for file in files:
        with suppress(HrldetError, OSError):  # Decoding the file reports it.
            tags_by_file[file] = read_tags(file)
    unzoomed_equivalents = {
        still_lens.get_lens_key(tags): still_lens.get_equivalent(tags)
        for tags in tags_by_file.values()
        if still_lens.get_zoom_ratio(tags) == 1
    }
    return {file: _parse_tags(tags, unzoomed_equivalents) for file, tags in tags_by_file.items()}


def _parse_tags(
    tags: Tags, unzoomed_equivalents: Mapping[still_lens.LensKey, float]
) -> FrameMetadata:
    orientation = tags.get_number("Orientation")
    metadata = replace(
        _read_angles(tags),
        image_aspect=tags.size[0] / tags.size[1],
        orientation=int(orientation) if orientation and 1 <= orientation <= 8 else 1,
        coordinates=_read_coordinates(tags),
        height=_read_height(tags),
        altitude=_read_altitude(tags),
        stamp=_read_stamp(tags),
    )
    original_width, original_height = still_lens.get_original_size(tags)
    if metadata.image_aspect < 1:
        if abs(abs(metadata.roll) - 90) < 20:  # Stored upright by a camera in portrait mode.
            metadata = replace(metadata, roll=metadata.roll % 180 - 90)
        elif abs(metadata.image_aspect * original_width / original_height - 1) < 0.02:
            problem = "the pixels were rotated after capture, in an unknown direction"
            return replace(metadata, problem=f"{problem}; use the original file")
    if still_lens.is_fisheye(tags):
        return replace(metadata, problem="fisheye stills are not supported")
    if tags.get_text("GPano:ProjectionType"):
        return replace(metadata, problem="panoramas are not supported")
    try:
        return replace(metadata, lens=still_lens.read_lens(tags, unzoomed_equivalents))
    except HrldetError as error:
        return replace(metadata, lens_problem=str(error))


def _read_angles(tags: Tags) -> FrameMetadata:
    model = tags.get_text("Model")
    aircraft_yaw = tags.get_number("drone-dji:FlightYawDegree")
    image_direction = None
    if tags.get_text("GPSImgDirectionRef") == "T":  # M is magnetic north.
        image_direction = tags.get_number("GPSImgDirection")
    yaw = pitch = roll = pan = None
    for pattern in _GIMBAL_TAG_PATTERNS:
        yaw, pitch, roll = (tags.get_number(pattern.format(name)) for name in _ANGLE_NAMES)
        if yaw == pitch == 0 and not roll:  # Written by cameras that get no gimbal data.
            yaw = pitch = None
        elif yaw == 0 and model in _MODELS_WITHOUT_GIMBAL_YAW:
            yaw = None
        if (yaw, pitch) != (None, None):
            break
    else:
        yaw, pitch, roll, pan = _read_pix4d_angles(tags)
    if yaw is None:
        # The aircraft's yaw is that of the upright image, so a roll of 180 does not apply to it.
        yaw = image_direction if aircraft_yaw is None else aircraft_yaw
        if roll and abs(roll) > 135:
            roll, pitch = roll % 360 - 180, None if pitch is None else -180 - pitch
    return FrameMetadata(heading=yaw, pitch=pitch, roll=roll or 0, pan=pan or 0).normalize_roll()


def _read_pix4d_angles(tags: Tags) -> tuple[float | None, ...]:
    """Heading, pitch, roll and pan. In Pix4D's schema a pitch of 0 looks straight down, and the
    roll is about the axis that points to the top of the image."""
    yaw, pitch, roll = (tags.get_number(f"Camera:{name}") for name in _ANGLE_NAMES)
    make = tags.get_text("Make").lower()
    if tags.get_text("Model") == "XL715":  # This Autel camera writes DJI's convention.
        return yaw, pitch, roll, 0
    if pitch is None or (make.startswith("autel") and pitch < -10):  # Could be either convention.
        return yaw, None, 0, 0
    return yaw, pitch - 90, 0, (roll or 0) * (1 if make == "sensefly" else -1)


def _read_coordinates(tags: Tags) -> tuple[float, float] | None:
    if tags.get_text("GPSStatus") == "V" or tags.get_text("drone-dji:GpsStatus") == "Invalid":
        return None
    exif = _read_degrees(tags, "GPSLatitude", "NS"), _read_degrees(tags, "GPSLongitude", "EW")
    prefixes = "drone-dji:Gps", "drone-dji:", "drone-skydio:"
    latitude = tags.get_number(*(f"{prefix}Latitude" for prefix in prefixes))
    names = [f"{prefix}Longitude" for prefix in prefixes]
    longitude = tags.get_number(names[0], "drone-dji:GpsLongtitude", *names[1:])
    return validate_coordinates(*exif) or validate_coordinates(latitude, longitude)


def _read_degrees(tags: Tags, name: str, hemispheres: str) -> float | None:
    """`hemispheres` has the positive and the negative letter. Without one the sign is unknown."""
    parts, hemisphere = tags.get_numbers(name), tags.get_text(f"{name}Ref")[:1].upper()
    if not parts and (text := tags.get_text(f"exif:{name}")):  # XMP's form: 48,21.1367N.
        parts, hemisphere = Tags({name: text[:-1]}, tags.size).get_numbers(name), text[-1]
    if not (parts and hemisphere and hemisphere in hemispheres):
        return None
    degrees = sum(abs(part) / 60**index for index, part in enumerate(parts[:3]))
    return degrees if hemisphere == hemispheres[0] else -degrees


def _read_height(tags: Tags) -> float | None:
    names = "drone-dji:RelativeAltitude", "drone-skydio:CameraPositionFLU/Z"
    return tags.get_number(*names, "Camera:AboveGroundAltitude")


def _read_altitude(tags: Tags) -> float | None:
    if (altitude := tags.get_number("GPSAltitude")) is None:
        return tags.get_number("drone-dji:AbsoluteAltitude", "drone-skydio:AbsoluteAltitude")
    return -abs(altitude) if tags.get_number("GPSAltitudeRef") == 1 else altitude


def _read_stamp(tags: Tags) -> int | None:
    """A time without a zone, which is what most drones write, is read as UTC."""
    offset, fraction = tags.get_text("OffsetTimeOriginal"), tags.get_text("SubsecTimeOriginal")
    offset = offset if re.fullmatch(r"[+-]\d\d:\d\d", offset) else "+00:00"
    try:
        time = datetime.strptime(tags.get_text("DateTimeOriginal") + offset, "%Y:%m:%d %H:%M:%S%z")
    except ValueError:
        return None
    nanoseconds = int(fraction.ljust(9, "0")[:9]) if fraction.isdecimal() else 0
    return int(time.timestamp()) * NANOSECONDS_PER_SECOND + nanoseconds
