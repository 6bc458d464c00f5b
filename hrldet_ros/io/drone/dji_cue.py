"""The values in one cue of a DJI subtitle log, in any of its layouts."""

import math
import re
from typing import Literal, NamedTuple

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.drone.metadata import FrameMetadata, validate_coordinates

GpsOrder = Literal["lat,lon", "lon,lat"]

_NUMBER = r"[+-]?\d{1,9}(?:\.\d{1,20})?"
# The lookahead rejects a number that is truncated by the end of the file, or has a decimal comma.
_FIELD = re.compile(rf"\b([a-z_]{{1,20}}) {{0,3}}: {{0,3}}({_NUMBER})(?=m|ft|[\s\]<]|,\D)")
_GROUP = re.compile(r"\[ ?(drone|gimbal) ?:([^\[\]]{1,200}\])")
_TUPLE = re.compile(r"\b(gps|rtk|home|[fg]\.pry) ?\(([^()]{1,100})\)")
_TUPLE_ITEM = re.compile(rf"\s*(?:([nsew]): ?)?({_NUMBER})[^\d,]*")
_HEIGHT = re.compile(rf"(?:\bh[ =]|\b(?:barometer|hb) ?[:(] ?)({_NUMBER})(?: ?(ft)|[m\s),])")
_DOTTED_DATE_AFTER_HOME = re.compile(r"home ?\([^()]{1,100}\) \d{4}\.")
_METERS_PER_FOOT = 0.3048


class CueValues(NamedTuple):
    """A field is NaN if the cue lacks it. Units are those of `FrameMetadata`."""

    latitude: float
    longitude: float
    height: float
    altitude: float
    heading: float
    pitch: float
    roll: float
    aircraft_heading: float
    focal_length: float
    """35 mm equivalent, millimeters."""
    zoom_ratio: float
    home_latitude: float
    home_longitude: float


def parse_cue(text: str, gps_order: GpsOrder | None = None) -> CueValues:
    """`gps_order` is that of `GPS(a, b, c)`. None takes it from the layout."""
    text = text.lower()
    fields = dict(_FIELD.findall(text))
    for group, content in _GROUP.findall(text):  # [Drone: Yaw:147.9, Pitch:4.5, Roll:-0.1]
        fields.update((f"{group}_{name}", value) for name, value in _FIELD.findall(content))
    tuples = {name: content.split(",") for name, content in _TUPLE.findall(text)}

    def get_field(*names: str) -> float:
        return next((float(fields[name]) for name in names if name in fields), math.nan)

    coordinates = validate_coordinates(get_field("latitude"), get_field("longitude", "longtitude"))
    if coordinates and "longtitude" in fields and _are_radians(*coordinates):
        coordinates = math.degrees(coordinates[0]), math.degrees(coordinates[1])
    home = None
    if items := tuples.get("rtk") or tuples.get("gps"):
        coordinates = _parse_coordinates(items, gps_order or _detect_order(items, text))
        if coordinates and "home" in tuples:
            home = _parse_coordinates(tuples["home"], gps_order or _detect_order(items, text))
    height = get_field("rel_alt")
    if math.isnan(height) and (match := _HEIGHT.search(text)):
        height = float(match[1]) * (_METERS_PER_FOOT if match[2] else 1)
    pitch, roll, yaw = (get_field(f"gb_{x}", f"gimbal_{x}") for x in ("pitch", "roll", "yaw"))
    if len(tuples.get("g.pry", ())) == 3:
        pitch, roll, yaw = map(_parse_item, tuples["g.pry"])
    if abs(roll) > 90:
        angles = FrameMetadata(heading=yaw, pitch=pitch, roll=roll).normalize_roll()
        pitch, roll, yaw = angles.pitch or 0, angles.roll, angles.heading or 0
    aircraft_yaw = _parse_item(tuples["f.pry"][-1]) if "f.pry" in tuples else get_field("drone_yaw")
    focal_length, zoom_ratio = get_field("focal_len"), get_field("dzoom_ratio", "dzoom")
    if focal_length >= 100 and "." not in fields["focal_len"]:  # Tenths of a millimeter.
        focal_length /= 10
    return CueValues(
        *(coordinates or (math.nan, math.nan)),
        height,
        get_field("abs_alt", "altitude"),
        yaw,
        pitch,
        roll,
        aircraft_yaw,
        focal_length if focal_length > 0 else math.nan,
        zoom_ratio / 10_000 if zoom_ratio >= 1000 else zoom_ratio if zoom_ratio > 1 else 1.0,
        *(home or (math.nan, math.nan)),
    )


def _are_radians(latitude: float, longitude: float) -> bool:
    """Some Mavic 2 firmware writes radians. In degrees, this range is open sea."""
    return abs(latitude) <= math.pi / 2 and abs(longitude) <= math.pi


def _parse_item(item: str) -> float:
    if not (match := _TUPLE_ITEM.fullmatch(item)):
        return math.nan
    return -abs(float(match[2])) if match[1] in ("s", "w") else float(match[2])


def _parse_coordinates(items: list[str], order: GpsOrder) -> tuple[float, float] | None:
    if len(items) not in (2, 3):
        return None
    first, second = map(_parse_item, items[:2])
    return validate_coordinates(*((first, second) if order == "lat,lon" else (second, first)))


def _detect_order(items: list[str], text: str) -> GpsOrder:
    first, second, third = (item.strip() for item in [*items, "", ""][:3])
    magnitudes = abs(_parse_item(first)), abs(_parse_item(second))
    if magnitudes[0] > 90 or first.startswith(("e:", "w:")) or not sum(magnitudes) > 0:
        return "lon,lat"
    if magnitudes[1] > 90 or first.startswith(("n:", "s:")):
        return "lat,lon"
    # Mavic Pro, Mini and Phantom logs end the tuple with a satellite count.
    if third.isdecimal() or "h.s" in text or _DOTTED_DATE_AFTER_HOME.search(text):
        return "lon,lat"
    if third.endswith("m"):  # Matrice 300.
        return "lat,lon"
    raise HrldetError(
        f"GPS({','.join(items)}) may begin with the latitude or the longitude; "
        "pass --gps-order lat,lon or --gps-order lon,lat"
    )
