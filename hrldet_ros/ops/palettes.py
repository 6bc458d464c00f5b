"""The false-color palettes of thermal cameras, and their inversion."""

from functools import cache

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.ops.image_transforms import to_grayscale

_OPENCV_PALETTES = (
    "inferno",
    "magma",
    "plasma",
    "hot",
    "viridis",
    "jet",
    "turbo",
    "rainbow",
    "hsv",
)
_CONTROL_POINTS = {
    "ironbow": "000000 23008c 96009b dc373c f88200 ffcd14 ffffff",
    "dark-rainbow": "000020 0030a0 0090d0 50c030 f0e010 ff7010 ff2050 ffffff",
    "high-contrast": "000000 d000d0 0000c0 00e0e0 007000 e0e000 d00000 ffffff",
    "spectrum": "8000ff 00b4ec 80ffb4 ffb462 ff0000",
    "arctic": "000090 0040ff 40f0ff 606060 e06000 ffc000 ffffa0",
}
"""Evenly spaced RGB colors, from cold to hot."""
_SAMPLE_SIDE, _LEVEL_STEP = 20, 4
_PALETTE_TOLERANCE = 4.0  # In pixel values. JPEG noise is about as large.


def interpolate_palette(colors: Array) -> Array:
    """(256, 3) uint8, from (N, 3) evenly spaced colors."""
    positions = np.linspace(0, 255, len(colors))
    channels = [np.interp(np.arange(256), positions, channel) for channel in colors.T]
    return np.stack(channels, 1).astype(np.uint8)


@cache
def create_palettes() -> dict[str, Array]:
    """Each is (256, 3) uint8 BGR."""
    levels, palettes = np.arange(256, dtype=np.uint8), {}
    for name in _OPENCV_PALETTES:
        colors = cv2.applyColorMap(levels, getattr(cv2, f"COLORMAP_{name.upper()}"))
        palettes[name] = colors.reshape(256, 3)
    for name, text in _CONTROL_POINTS.items():
        rgb = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, 3)
        palettes[name] = interpolate_palette(rgb[:, ::-1])
    return palettes


def remove_false_color(image: Image) -> Image:
    """The gray image that a palette was applied to, or `image` itself if it is gray.

    Cameras differ in their palettes. One that resembles no known palette is replaced by its luma,
    which in most palettes rises with the temperature.
    """
    sample = cv2.resize(image, (_SAMPLE_SIDE, _SAMPLE_SIDE), interpolation=cv2.INTER_NEAREST)
    if np.array_equal(sample, gray := to_grayscale(sample)):
        return image
    colors = sample.reshape(-1, 3)[gray[..., 0].argsort(None)].astype(np.float32)
    luma_error = np.linalg.norm(np.diff(colors, axis=0), axis=1).mean()
    errors = {
        name: _find_nearest(colors, palette[::_LEVEL_STEP])[0].mean()
        for name, palette in create_palettes().items()
    }
    name = min(errors, key=errors.__getitem__)
    if errors[name] > luma_error + _PALETTE_TOLERANCE:
        return to_grayscale(image)
    codes = cv2.cvtColor(image, cv2.COLOR_BGR2BGR565).view(np.uint16)[..., 0]
    return cv2.cvtColor(_create_inverse_table(name).take(codes), cv2.COLOR_GRAY2BGR)


@cache
def _create_inverse_table(name: str) -> Array:
    """(65536,) the level of the palette's nearest color, by BGR565 code."""
    codes = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 1, 2)
    colors = cv2.cvtColor(codes, cv2.COLOR_BGR5652BGR)[:, 0] + np.float32([3.5, 1.5, 3.5])
    return _find_nearest(colors, create_palettes()[name])[1].astype(np.uint8)


def _find_nearest(colors: Array, palette: Array) -> tuple[Array, Array]:
    """For each of the (N, 3) float32 `colors`, the distance and index of the nearest one."""
    distances, indices = cv2.batchDistance(colors, palette.astype(np.float32), cv2.CV_32F, K=1)
    return distances[:, 0], indices[:, 0]
