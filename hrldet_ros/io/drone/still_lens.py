"""A still's focal length in pixels, from the most precise of its tags."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.drone.metadata import FULL_FRAME_DIAGONAL, Lens
from hrldet_ros.io.drone.tags import Tags

LensKey = tuple[str, float | None]
"""The camera's model and its physical focal length."""

_MODELS_WITH_3_2_SENSORS = ("FC6310", "FC6510", "FC6540", "FC3411", "L1D-20", "ZENMUSEP1", "XT705")
_MILLIMETERS_BY_RESOLUTION_UNIT = {2.0: 25.4, 3.0: 10.0, 4.0: 1.0, 5.0: 0.001}
_MIN_SENSOR_DIAGONAL, _MIN_EQUIVALENT = 7.0, 19.5
"""Millimeters: below those of any drone's zooming camera."""
_MAX_FISHEYE_EQUIVALENT = 10.0
_CALIBRATED_SIGMA = 0.005


def get_lens_key(tags: Tags) -> LensKey:
    return tags.get_text("Model"), tags.get_number("FocalLength")


def get_zoom_ratio(tags: Tags) -> float:
    """Cameras write 0 or 0/0 for no digital zoom."""
    return max(1.0, tags.get_number("DigitalZoomRatio") or 1.0)


def get_equivalent(tags: Tags) -> float:
    """The 35 mm equivalent focal length, or 0."""
    return max(0.0, tags.get_number("FocalLengthIn35mmFilm") or 0.0)


def get_original_size(tags: Tags) -> tuple[float, float]:
    """Return the size at capture, unless an editor has updated the tags."""
    width, height = tags.get_number("ExifImageWidth"), tags.get_number("ExifImageHeight")
    return (width, height) if width and height and min(width, height) > 0 else tags.size


def is_fisheye(tags: Tags) -> bool:
    is_declared = tags.get_text("Camera:ModelType").lower() == "fisheye"
    return is_declared or 0 < get_equivalent(tags) < _MAX_FISHEYE_EQUIVALENT


def read_lens(tags: Tags, unzoomed_equivalents: Mapping[LensKey, float]) -> Lens | None:
    """`unzoomed_equivalents` come from the other stills. Raises if the tags are ambiguous."""
    _check_uncropped(tags)
    zoom_ratio, nominal = get_zoom_ratio(tags), None
    if equivalent := get_equivalent(tags):
        if zoom_ratio > 1.01:
            equivalent = unzoomed_equivalents.get(get_lens_key(tags)) or _remove_zoom(tags)
        aspect = tags.size[0] / tags.size[1]
        nominal = Lens.from_equivalent(equivalent, aspect, _get_sensor_aspect(tags))
    # A calibration may belong to another camera of the same gimbal, and the focal plane
    # resolution to the size before resizing, so each must agree with the nominal value.
    candidates = (_read_pixel_calibration(tags), 0.2), (_read_focal_plane(tags), 0.1), (nominal, 1)
    for lens, tolerance in candidates:
        if lens and abs(lens.focal_length / (nominal or lens).focal_length - 1) < tolerance:
            right, down = (offset * zoom_ratio for offset in lens.principal_offset)
            focal_length = lens.focal_length * zoom_ratio
            return replace(lens, focal_length=focal_length, principal_offset=(right, down))
    return None


def _check_uncropped(tags: Tags) -> None:
    (width, height), (original_width, original_height) = tags.size, get_original_size(tags)
    has_same_aspect = math.isclose(width / height, original_width / original_height, rel_tol=0.02)
    is_widescreen_crop = width == original_width and abs(height - width * 9 / 16) < 8
    has_crop_tag = tags.get_text("crs:HasCrop").lower() == "true"
    if has_crop_tag or not (has_same_aspect or is_widescreen_crop):
        raise HrldetError("cropped after capture")


def _remove_zoom(tags: Tags) -> float:
    """Some cameras include digital zoom in the equivalent focal length, and others do not."""
    equivalent, zoom_ratio = get_equivalent(tags), get_zoom_ratio(tags)
    sensor_diagonal = FULL_FRAME_DIAGONAL * (tags.get_number("FocalLength") or 1e3) / equivalent
    if equivalent / zoom_ratio < _MIN_EQUIVALENT:
        return equivalent
    if sensor_diagonal < _MIN_SENSOR_DIAGONAL:
        return equivalent / zoom_ratio
    raise HrldetError(f"{equivalent:g} mm may or may not include the {zoom_ratio:g}x digital zoom")


def _get_sensor_aspect(tags: Tags) -> float:
    if tags.get_text("Model").upper().startswith(_MODELS_WITH_3_2_SENSORS):
        return 3 / 2
    aspect = max(tags.size) / min(tags.size)
    return aspect if 1.2 < aspect < 1.55 else 4 / 3


def _read_pixel_calibration(tags: Tags) -> Lens | None:
    """DJI's or Skydio's factory calibration, which is in pixels of the full-size image."""
    names = "drone-dji:CalibratedOpticalCenterX", "drone-skydio:CalibratedOpticalCenter/X"
    center_x = tags.get_number(*names)
    is_thermal = tags.get_text("drone-skydio:CameraSource") == "INFRARED"  # Has the RGB values.
    width = get_original_size(tags)[0]
    if center_x and not math.isclose(2 * center_x, width, rel_tol=0.05):
        width = 2 * center_x
    if center_y := tags.get_number("drone-dji:CalibratedOpticalCenterY"):
        cropped_width = 2 * center_y * tags.size[0] / tags.size[1]  # Such as 4:3 of a 3:2 sensor.
        width = cropped_width if cropped_width < 0.95 * width else width
    dewarp_data = tags.get_numbers("drone-dji:DewarpData")
    if len(dewarp_data) == 9 and dewarp_data[0] > 0 and not tags.get_number("drone-dji:DewarpFlag"):
        fx, fy, right, down = (value / width for value in dewarp_data[:4])
        lens = Lens((fx + fy) / 2, _CALIBRATED_SIGMA, (right, down), tuple(dewarp_data[4:]))
    else:
        names = "drone-dji:CalibratedFocalLength", "drone-skydio:CalibratedFocalLength/X"
        lens = Lens((tags.get_number(*names) or 0) / width)
    return lens if lens.focal_length > 0.1 and not is_thermal else None


def _read_focal_plane(tags: Tags) -> Lens | None:
    """From the sensor's pixel pitch, with the calibration of Pix4D's schema if there is one."""
    unit = _MILLIMETERS_BY_RESOLUTION_UNIT.get(tags.get_number("FocalPlaneResolutionUnit") or 2.0)
    resolution = tags.get_number("FocalPlaneXResolution")
    focal_length = tags.get_number("Camera:PerspectiveFocalLength", "FocalLength")
    if not (unit and resolution and focal_length):
        return None
    width, height = (side * unit / resolution for side in get_original_size(tags))
    if tags.get_text("Camera:PerspectiveFocalLengthUnits") == "px":
        focal_length *= unit / resolution
    if not (2 < width < 60 and focal_length > 0):  # Some cameras write 72 dpi here.
        return None
    point = tags.get_numbers("Camera:PrincipalPoint")
    coefficients = tags.get_numbers("Camera:PerspectiveDistortion")
    if len(point) != 2 or len(coefficients) != 5:
        return Lens(focal_length / width)
    k1, k2, k3, p1, p2 = coefficients
    right, down = point[0] / width - 0.5, (point[1] - height / 2) / width
    # An in-camera crop keeps the whole sensor's principal point.
    offset = (right, down) if math.hypot(right, down) < 0.03 else (0.0, 0.0)
    return Lens(focal_length / width, _CALIBRATED_SIGMA, offset, (k1, k2, p1, p2, k3))
