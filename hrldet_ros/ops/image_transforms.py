"""Network inputs: the resized frame, zoom windows, and glimpses around proposals."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, ArrayOrTensor, Image
from hrldet_ros.config.selector_directory import THUMBNAIL_SIDE
from hrldet_ros.ops import boxes as bx

PADDING_VALUE = 114
"""The pixel value outside the frame."""
PIXEL_SCALE = 58.0
"""The networks see (pixel - PADDING_VALUE) / PIXEL_SCALE."""
ZOOM_WINDOW_SIZE = (384, 256)
"""Width and height of a zoom window, in network input pixels."""
_ZOOM, _MIN_ZOOM = 1.75, 1.25
_SIZE_MULTIPLE = 32  # The survey's coarsest stride.
_MAX_ENLARGEMENT = 2.0
_MARGIN = 0.6  # Of a box's width plus height: a square box's window is 2.2 times its size.


def compute_survey_scale(width: int, height: int, survey_size: int) -> float:
    """The factor that brings the frame's longer side to `survey_size`."""
    return min(survey_size / max(width, height), _MAX_ENLARGEMENT)


def compute_survey_sizes(width: int, height: int, survey_size: int) -> list[tuple[int, int]]:
    """The sizes that a frame is resized to in turn. The sides are rounded, not padded."""
    scale = compute_survey_scale(width, height, survey_size)
    columns, rows = (max(1, round(side * scale / _SIZE_MULTIPLE)) for side in (width, height))
    return compute_resize_steps((columns * _SIZE_MULTIPLE, rows * _SIZE_MULTIPLE), scale)


def compute_resize_steps(size: tuple[int, int], scale: float) -> list[tuple[int, int]]:
    """The steps to `size`. One bilinear step would skip pixels; area averaging reads them all."""
    return [(2 * size[0], 2 * size[1]), size] if scale < 0.45 else [size]


def resize_image(image: Image, sizes: Sequence[tuple[int, int]]) -> Image:
    return functools.reduce(cv2.resize, sizes, image)


def resize_for_survey(image: Image, survey_size: int) -> Image:
    """The survey's input."""
    height, width = image.shape[:2]
    return resize_image(image, compute_survey_sizes(width, height, survey_size))


def compute_zoom_scale(width: int, height: int, survey_size: int) -> float:
    """The scale of a frame's zoomed windows, or 0 if they would not fit or add no resolution."""
    scale = compute_survey_scale(width, height, round(_ZOOM * survey_size))
    fits = scale * width >= ZOOM_WINDOW_SIZE[0] and scale * height >= ZOOM_WINDOW_SIZE[1]
    min_scale = _MIN_ZOOM * compute_survey_scale(width, height, survey_size)
    return scale if fits and scale >= min_scale else 0.0


def crop_zoom_windows(image: Image, corners: Array, scale: float) -> Array:
    """(N, height, width, 3): the windows with these top-left corners, padded to their size."""
    width, height = (round(side / scale) for side in ZOOM_WINDOW_SIZE)
    parts = (image[y : y + height, x : x + width] for x, y in corners.astype(int))
    sizes = compute_resize_steps(ZOOM_WINDOW_SIZE, scale)
    if any(margins := (max(height - image.shape[0], 0), max(width - image.shape[1], 0))):
        padding = 0, margins[0], 0, margins[1], cv2.BORDER_CONSTANT, None, [PADDING_VALUE] * 3
        parts = (cv2.copyMakeBorder(part, *padding) for part in parts)
    return np.stack([resize_image(part, sizes) for part in parts])


def create_thumbnail(image: Image) -> Image:
    """The selector's input. Sampled, not averaged, which would read every pixel."""
    return cv2.resize(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))


def to_grayscale(image: Image) -> Image:
    """With three equal channels."""
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def compute_glimpse_windows(boxes: ArrayOrTensor) -> ArrayOrTensor:
    """(N, 4) xyxy: the part of the frame that the glimpse of each of `boxes` shows."""
    size = bx.get_sizes(boxes)
    return bx.from_centers_and_sizes(bx.get_centers(boxes), size + _MARGIN * size.sum(1)[:, None])


def create_search_inputs(image: Image, boxes: Array, side: int) -> list[Array]:
    """The glimpses of (N, 4) xyxy `boxes`, and `boxes` as cxcywh in their unit squares."""
    windows = compute_glimpse_windows(boxes)
    return [crop_glimpses(image, windows, side), bx.to_cxcywh(bx.to_window_units(boxes, windows))]


def crop_glimpses(image: Image, windows: Array, side: int) -> Array:
    """(N, side, side, 3): each window resampled, padded where it leaves the frame.

    A window whose x2 is left of its x1 comes out mirrored.
    """
    crops = np.empty((len(windows), side, side, 3), np.uint8)
    scale = bx.get_sizes(windows) / side
    transforms = np.zeros((len(windows), 2, 3))
    transforms[:, [0, 1], [0, 1]] = scale
    transforms[:, :, 2] = windows[:, :2] + scale / 2 - 0.5  # OpenCV counts from pixel centers.
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border = cv2.BORDER_CONSTANT, [PADDING_VALUE] * 3
    for crop, transform in zip(crops, transforms, strict=True):
        cv2.warpAffine(image, transform, (side, side), crop, flags, *border)
    return crops
