"""Tone mapping of 16-bit and floating-point frames, such as radiometric thermal ones, to 8 bits.

The mapping is linear between two input levels. A thermal scene occupies a narrow band of the
sensor's range, so those levels must come from the scene, and not from a fire, a fill value,
telemetry rows or dead pixels.
"""

from typing import NamedTuple

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_SAMPLE_SIDE = 160
"""Levels are estimated on a subsample with about this many pixels on its longer side."""
_MARGIN_FRACTION = 0.04
"""The estimate excludes this fraction of each side, where cameras put telemetry rows."""
_MIN_SAMPLE_COUNT = 64
_MAX_MAGNITUDE = 1e30
"""GIS software marks missing data with the extremes of float32."""
_FENCE_IN_IQR, _FENCE_IN_NOISE = 5.0, 150.0
"""A value further from the quartiles than both of these distances is an outlier."""
_TAIL_FRACTION = 0.002
_HEADROOM = 0.15
"""How far the levels may extend past the tail quantiles, relative to the distance between them."""
_MIN_WIDTH_IN_NOISE = 24.0
"""The gain limit, which keeps the sensor noise of a uniform scene at a few gray levels."""
_BORDER_OUTLIER_FRACTION = 0.6
"""An outer row or column with more outliers than this is a fill border or telemetry."""
_MAX_TELEMETRY_ROWS = 4
_TIME_CONSTANT = NANOSECONDS_PER_SECOND
_MAX_WIDTH_RATIO = 3.0
"""A larger change of the range between two frames is a scene cut or a change of sensor gain."""
_KERNEL = np.ones((3, 3), np.uint8)


class Levels(NamedTuple):
    """The input values that map to 0 and 255, and the bounds outside which one is an outlier."""

    low: float
    high: float
    lower_fence: float = -_MAX_MAGNITUDE
    upper_fence: float = _MAX_MAGNITUDE
    median: float | None = None
    """Of the scene. None if outliers were not estimated, as in a color image."""


class ToneMapper:
    """Maps the frames of one camera, in order, with levels that are smoothed over time."""

    def __init__(self) -> None:
        self._previous: tuple[Levels, int] | None = None

    @property
    def has_history(self) -> bool:
        """True once the next result depends on the order of the calls."""
        return self._previous is not None

    def map_frame(self, image: Array, stamp: int | None = None, is_mosaic: bool = False) -> Image:
        """Return `image`, (H, W) or (H, W, C), as uint8 with the same channels.

        `stamp` is in nanoseconds; a frame without one is mapped independently of the others.
        `is_mosaic` marks a single channel as a Bayer pattern.
        """
        if image.dtype == np.uint8:
            return image
        side = max(image.shape)
        step = max(2, side // _SAMPLE_SIDE) if side >= _SAMPLE_SIDE else 1
        sample = np.atleast_3d(image[::step, ::step])[..., :3]
        if image.dtype == np.uint16:
            for factor in (257, 256):  # 8-bit data in a 16-bit container.
                if not (sample[0] % factor).any() and not (sample % factor).any():
                    return cv2.convertScaleAbs(image, alpha=1 / factor)
        if is_mosaic:  # An odd step visits all four color filters.
            sample = np.atleast_3d(image[:: step | 1, :: step | 1])
        sample = sample.astype(np.float32) if image.itemsize == 2 else _convert_to_float(sample)
        if is_mosaic or (sample.shape[2] > 1 and (np.abs(np.diff(sample)) > 0).any()):
            levels = _estimate_color_levels(sample)
        else:
            levels = _estimate_thermal_levels(sample[..., 0])
        if image.dtype == np.uint16 and levels.high - levels.low > 1 << 15:
            levels = Levels(0, 65535)  # A full-range image keeps its exposure.
        if stamp is not None:
            if self._previous:
                levels = _smooth_levels(self._previous[0], levels, stamp - self._previous[1])
            self._previous = levels, stamp
        return _apply_levels(image, levels)


def _convert_to_float(sample: Array) -> Array:
    """Return float32 values, with NaN for each one that marks missing data."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = sample.astype(np.float32)
        values[np.abs(values) > _MAX_MAGNITUDE] = np.nan
    return values


def _compute_extremes(values: Array) -> Levels:
    values = values[~np.isnan(values)]
    return Levels(float(values.min()), float(values.max())) if values.size else Levels(0, 0)


def _estimate_color_levels(sample: Array) -> Levels:
    """Span all values but dead pixels: a color image has no outliers, only highlights."""
    extremes = _compute_extremes(sample)
    levels = _compute_extremes(cv2.medianBlur(np.fmax(sample, np.float32(extremes.low)), 3))
    return levels if levels.low < levels.high else extremes


def _estimate_thermal_levels(sample: Array) -> Levels:
    """`sample`: (H, W) float32, NaN where data is missing."""
    height, width = sample.shape
    top, left = int(height * _MARGIN_FRACTION), int(width * _MARGIN_FRACTION)
    interior = np.fmax(sample[top : height - top, left : width - left], np.float32(-_MAX_MAGNITUDE))
    local_range = cv2.morphologyEx(interior, cv2.MORPH_GRADIENT, _KERNEL)
    filtered = cv2.medianBlur(interior, 3)
    # A sensor has noise, so an exactly constant region is a fill value or is saturated.
    is_constant = cv2.dilate((local_range == 0).view(np.uint8), _KERNEL, iterations=2)
    is_scene = (is_constant == 0) & (local_range < _MAX_MAGNITUDE / 2)
    values = np.sort(filtered[is_scene])
    if len(values) < _MIN_SAMPLE_COUNT or values[0] == values[-1]:
        return _estimate_color_levels(sample)
    noise = _get_quantile(np.sort(local_range[is_scene][::7]), 0.1)

    first_quartile, third_quartile = _get_quantile(values, 0.25), _get_quantile(values, 0.75)
    distance = max(_FENCE_IN_IQR * (third_quartile - first_quartile), _FENCE_IN_NOISE * noise)
    fences = first_quartile - distance, third_quartile + distance
    is_outlier = (filtered < fences[0]) | (filtered > fences[1])
    if is_outlier.any():  # Optics blur a fire into its surroundings.
        is_scene &= cv2.dilate(is_outlier.view(np.uint8), _KERNEL, iterations=3) == 0
        values = np.sort(filtered[is_scene]) if is_scene.any() else values

    low, high = _get_quantile(values, _TAIL_FRACTION), _get_quantile(values, 1 - _TAIL_FRACTION)
    headroom = _HEADROOM * (high - low)  # People are among the few warmest pixels.
    low, high = max(float(values[0]), low - headroom), min(float(values[-1]), high + headroom)
    padding = max(0.0, _MIN_WIDTH_IN_NOISE * noise - (high - low))
    return Levels(low - padding / 3, high + padding * 2 / 3, *fences, _get_quantile(values, 0.5))


def _get_quantile(sorted_values: Array, fraction: float) -> float:
    return float(sorted_values[round(fraction * (len(sorted_values) - 1))])


def _smooth_levels(previous: Levels, current: Levels, elapsed: int) -> Levels:
    """Low-pass filter the levels. `elapsed` is in nanoseconds."""
    widths = previous.high - previous.low, current.high - current.low
    if elapsed < 0 or max(widths) > _MAX_WIDTH_RATIO * min(widths):
        return current
    changes = np.array([current.low - previous.low, current.high - previous.high])
    # A flat-field correction offsets every pixel at once, so a shift of both levels is not delayed.
    offset = np.median([0, *changes])
    # Equal stamps come from a driver that does not set them.
    weight = 1 - np.exp(-(elapsed or NANOSECONDS_PER_SECOND // 10) / _TIME_CONSTANT)
    low, high = (previous[:2] + offset + weight * (changes - offset)).tolist()
    return current._replace(low=low, high=high)


def _apply_levels(image: Array, levels: Levels) -> Image:
    """Map linearly with clipping, and conceal the outliers that are not part of the scene."""
    gain = 255 / (levels.high - levels.low or 1)
    if image.dtype == np.uint16:  # One saturating pass.
        result = cv2.addWeighted(image, gain, image, 0, -gain * levels.low, dtype=cv2.CV_8U)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            image = image.astype(np.float32)
            values = (image - np.float32(levels.low)) * np.float32(gain)
            result = cv2.convertScaleAbs(np.fmin(np.fmax(values, 0, out=values), 255, out=values))
    if levels.median is None:
        return result
    image, fences = image.reshape(result.shape), np.array([levels.lower_fence, levels.upper_fence])
    if image.dtype == np.uint16:
        fences = fences.clip(0, 65535)
    lower_fence, upper_fence = fences.astype(image.dtype)
    is_missing = ~(image >= lower_fence)  # This includes NaN.
    if levels.low * gain > _HEADROOM * 255:  # Far below the scene, 0 is a fill value.
        is_missing |= image == 0
    if (is_outlier := is_missing | (image > upper_fence)).any():
        fill_level = min(255, max(0, round((levels.median - levels.low) * gain)))
        result[is_missing] = fill_level
        _conceal_outliers(result, is_outlier, fill_level)
    return result


def _conceal_outliers(image: Image, is_outlier: Array, fill_level: int) -> None:
    """Edit `image` in place: specks and artificial edges cost detections. A fire stays white."""
    cv2.copyTo(cv2.medianBlur(image, 3), is_outlier.view(np.uint8), image)  # Dead pixels.
    for quarter_turns in range(4):
        rows, outlier_rows = np.rot90(image, quarter_turns), np.rot90(is_outlier, quarter_turns)
        count = 0
        while count < len(rows) // 2 and outlier_rows[count].mean() > _BORDER_OUTLIER_FRACTION:
            count += 1
        if count <= _MAX_TELEMETRY_ROWS:
            rows[:count] = rows[count]
        else:
            rows[:count][outlier_rows[:count]] = fill_level
