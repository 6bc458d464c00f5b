"""Simulations of other cameras and video links, applied to 8-bit frames."""

from collections.abc import Callable
from functools import partial

import cv2
import matplotlib
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.io.images import decode_image
from hrldet_ros.ops.image_transforms import to_grayscale
from hrldet_ros.ops.palettes import create_palettes

Transform = Callable[[Image], Image]
KNOWN_PALETTES = ("ironbow", "inferno", "hot", "jet", "rainbow")
UNKNOWN_PALETTES = ("gnuplot2", "gist_rainbow", "nipy_spectral")
"""Matplotlib's. Neither the inversion nor the classifier's training uses them."""


def get_palette(name: str) -> Array:
    if name in KNOWN_PALETTES:
        return create_palettes()[name]
    return matplotlib.colormaps[name](np.arange(256), bytes=True)[:, 2::-1].copy()


def apply_palette(name: str, image: Image) -> Image:
    return cv2.LUT(image, get_palette(name)[:, None])


def convert_through_16_bits(image: Image) -> Image:
    counts = 7000 + 8 * image[..., 0].astype(np.uint16)
    return decode_image(cv2.imencode(".tiff", counts)[1].tobytes(), "frame.tiff")


def compress_image(image: Image, quality: int) -> Image:
    data = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))[1]
    return cv2.imdecode(data, cv2.IMREAD_COLOR)


THERMAL_VARIANTS: dict[str, Transform] = {
    "white-hot": lambda image: image,
    "black-hot": cv2.bitwise_not,
    "16-bit": convert_through_16_bits,
    **{name: partial(apply_palette, name) for name in KNOWN_PALETTES + UNKNOWN_PALETTES},
}
VISIBLE_VARIANTS: dict[str, Transform] = {
    "color": lambda image: image,
    "monochrome": to_grayscale,
    "darkened": partial(cv2.convertScaleAbs, alpha=0.3),
    "darkened monochrome": lambda image: cv2.convertScaleAbs(to_grayscale(image), alpha=0.3),
}
