"""The camera's pose at any time of a video, from its DJI subtitle log."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.drone.dji_cue import CueValues, GpsOrder, parse_cue
from hrldet_ros.io.drone.metadata import FrameMetadata, Lens, validate_coordinates
from hrldet_ros.io.drone.subtitles import Cue

_MAX_SAMPLE_AGE = 1.1
"""Seconds. The slowest logs have one cue a second."""
_MAX_FIX_PERIOD = 0.35
"""Seconds. A log with one cue a frame repeats each GNSS fix until the next."""
_SMOOTHING_HALF_WINDOW = 2.1
"""Seconds, for coordinates that are rounded to several meters."""
_METERS_PER_DEGREE = 111_320.0
_VIDEO_FOCAL_SIGMA = 0.05
"""Relative. Video modes crop the sensor by amounts that the log omits."""
_WIDE_EQUIVALENT = 24.0


class _Series:
    """One column of the log. NaN samples are dropped. `period` is 360 for angles."""

    def __init__(self, times: Array, values: Array, period: float | None = None) -> None:
        is_valid = np.isfinite(values)
        self._times, self._values = times[is_valid], values[is_valid]
        if period:
            self._values = np.unwrap(self._values, period=period)

    def smooth_values(self, half_window: float) -> None:
        """Average over a window in seconds that stays centered, so that a line is unchanged."""
        times, indices = self._times, np.arange(len(self._times))
        before = indices - np.searchsorted(times, times - half_window)
        after = np.searchsorted(times, times + half_window, "right") - 1 - indices
        radii = np.minimum(before, after)
        sums = np.append(0, np.cumsum(self._values - self._values[0]))
        means = (sums[indices + radii + 1] - sums[indices - radii]) / (2 * radii + 1)
        self._values = self._values[0] + means

    def interpolate_value(self, time: float) -> float | None:
        """None if no sample is near `time`. Beyond either end, the last slope continues."""
        index = int(np.searchsorted(self._times, time))
        neighbors = self._times[max(index - 1, 0) : index + 1]
        if not len(neighbors) or np.abs(neighbors - time).min() > _MAX_SAMPLE_AGE:
            return None
        nearest_time = min(max(time, self._times[0]), self._times[-1])
        value = self._interpolate_clamped(nearest_time)
        if overshoot := time - nearest_time:
            value += overshoot * self.compute_rate(nearest_time)
        return value

    def compute_rate(self, time: float) -> float:
        """The mean change per second within one second of `time`."""
        if len(self._times) < 2:
            return 0.0
        start, end = max(time - 1, self._times[0]), min(time + 1, self._times[-1])
        change = self._interpolate_clamped(end) - self._interpolate_clamped(start)
        return change / float(end - start) if end > start else 0.0

    def _interpolate_clamped(self, time: float) -> float:
        index = int(np.searchsorted(self._times, time))
        window = slice(max(index - 1, 0), index + 1)
        return float(np.interp(time, self._times[window], self._values[window]))


class FlightLog:
    """`name` is used in messages."""

    def __init__(self, cues: Iterable[Cue], name: str, gps_order: GpsOrder | None = None) -> None:
        self.times, columns = _parse_cues(cues, name, gps_order)
        """Of the cues, in seconds."""
        if not np.isfinite(columns["latitude"]).any():
            raise HrldetError(
                f"{name} has no GNSS fix in its {len(self.times)} cues; expected a DJI log with "
                "[latitude: ...] [longitude: ...] or GPS(...)"
            )
        first_home = int(np.isfinite(columns["home_latitude"]).argmax())
        self.home = validate_coordinates(
            columns["home_latitude"][first_home], columns["home_longitude"][first_home]
        )
        """Latitude and longitude of the home point, if the log has one."""
        self.rounding_sigma = _estimate_rounding_sigma(columns["latitude"], columns["longitude"])
        """Meters, from the number of decimals in the coordinates."""
        # A value was sampled at an unknown moment of its cue.
        cue_period = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0
        self._timing_sigma = max(cue_period, 0.1) / math.sqrt(12)
        if self.rounding_sigma <= 1:
            _drop_repeated_fixes(self.times, columns["latitude"], columns["longitude"])
        if not np.nan_to_num([columns["heading"], columns["pitch"]]).any():  # No gimbal data.
            columns["heading"][:] = columns["pitch"][:] = np.nan
        if np.isnan(columns["heading"]).all():
            columns["heading"] = columns["aircraft_heading"]
        columns["focal_length"] = _apply_zoom(columns["focal_length"], columns["zoom_ratio"])
        self._series = {
            key: _Series(self.times, columns[key], 360 if key in ("longitude", "heading") else None)
            for key in (*CueValues._fields[:7], "focal_length")
        }
        if self.rounding_sigma > 1:
            for key in ("latitude", "longitude"):
                self._series[key].smooth_values(_SMOOTHING_HALF_WINDOW)

    def interpolate_metadata(self, time: float, image_aspect: float = 16 / 9) -> FrameMetadata:
        """`time` is in seconds on the log's clock. `image_aspect` is width over height."""
        values = {key: series.interpolate_value(time) for key, series in self._series.items()}
        latitude, longitude = values["latitude"], values["longitude"]
        metadata = FrameMetadata(image_aspect)
        if latitude is None or longitude is None:
            if time > self.times[-1]:
                return replace(metadata, problem="the log ends before the video")
            return metadata
        lens = None
        if (focal_length := values["focal_length"]) and focal_length > 0:
            lens = Lens.from_equivalent(focal_length, image_aspect)
            lens = replace(lens, relative_sigma=_VIDEO_FOCAL_SIGMA)
        north_rate, east_rate, turn_rate = (
            self._series[key].compute_rate(time) for key in ("latitude", "longitude", "heading")
        )
        east_rate *= math.cos(math.radians(latitude))
        speed = _METERS_PER_DEGREE * math.hypot(north_rate, east_rate)
        return replace(
            metadata,
            coordinates=(latitude, (longitude + 180) % 360 - 180),
            height=values["height"],
            altitude=values["altitude"],
            heading=values["heading"],
            pitch=values["pitch"],
            roll=values["roll"] or 0.0,
            lens=lens,
            position_sigma=math.hypot(self.rounding_sigma, speed * self._timing_sigma),
            heading_sigma=abs(turn_rate) * self._timing_sigma,
        )


def _parse_cues(
    cues: Iterable[Cue], name: str, gps_order: GpsOrder | None
) -> tuple[Array, dict[str, Array]]:
    """The increasing times, and the columns of `CueValues`."""
    times, values = array("d"), array("d")
    for cue in cues:
        if times and cue.start <= times[-1]:
            if cue.start > times[-1] - _MAX_SAMPLE_AGE:
                continue
            raise HrldetError(
                f"{name}: the time goes back from {times[-1]:.3f} s to {cue.start:.3f} s; "
                "expected the log of one video"
            )
        try:
            values.extend(parse_cue(cue.text, gps_order))
        except HrldetError as error:
            raise HrldetError(f"{name}: {error}") from error
        times.append(cue.start)
    table = np.array(values).reshape(-1, len(CueValues._fields))
    return np.array(times), dict(zip(CueValues._fields, table.T, strict=True))


def _estimate_rounding_sigma(latitudes: Array, longitudes: Array) -> float:
    """Meters. Older models write four decimals, which is a grid of 11 m."""
    degrees = np.nan_to_num([latitudes, longitudes])
    for step in (1e-4, math.degrees(1e-6), 1e-5):
        if np.abs(degrees / step - (degrees / step).round()).max() < 1e-6:
            return _METERS_PER_DEGREE * step / math.sqrt(12)
    return 0.0


def _drop_repeated_fixes(times: Array, latitudes: Array, longitudes: Array) -> None:
    """Set them to NaN in place, so that positions advance smoothly from one fix to the next."""
    is_new = np.append(True, (np.diff(latitudes) != 0) | (np.diff(longitudes) != 0))
    fix_times = np.maximum.accumulate(np.where(is_new, times, -np.inf))
    is_repeated = ~is_new & (times - fix_times < _MAX_FIX_PERIOD)
    latitudes[is_repeated] = longitudes[is_repeated] = np.nan


def _apply_zoom(focal_lengths: Array, zoom_ratios: Array) -> Array:
    """Multiply by the digital zoom, unless the logged focal length is a multiple of it already."""
    unzoomed = np.append(focal_lengths[zoom_ratios == 1][:1], _WIDE_EQUIVALENT)
    is_zoomed = zoom_ratios > 1.05
    ratios = (focal_lengths / zoom_ratios)[is_zoomed, None] / unzoomed
    includes_zoom = (np.abs(ratios - 1) < 0.02).any(1).all()
    return focal_lengths if includes_zoom else focal_lengths * zoom_ratios
