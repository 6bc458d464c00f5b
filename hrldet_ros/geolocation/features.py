"""Image features on the ground plane, and matches between two frames' features."""

from dataclasses import dataclass

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.geolocation.projection import CameraView

_RECTIFIED_AREA = 640 * 400  # Pixels.
_GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 9)] * 2), -1).reshape(-1, 2)
_MIN_DEPRESSION = np.radians(10)
_FEATURE_COUNT = 700
_CELL_SIZE = 48  # Pixels. Every cell gets features, or most would lie on tree crowns.
_BORDER = 16  # Pixels.
_MAX_DISTANCE_RATIO = 0.85
_MAX_HAMMING_DISTANCE = 64


@dataclass(frozen=True, eq=False)
class GroundFeatures:
    offsets: Array
    """(N, 3) from the camera to each feature's position on the terrain, metres."""
    descriptors: Array
    """(N, 32) ORB."""
    pixel_size: float = 0.0
    """Metres per pixel of the rectified image."""


_NO_FEATURES = GroundFeatures(np.zeros((0, 3), np.float32), np.zeros((0, 32), np.uint8))


def extract_features(image: Image, view: CameraView, boxes: Array) -> GroundFeatures:
    """ORB features of `image` rectified to a top view.

    Those inside the (N, 4) `boxes` are excluded: objects may move, and may look identical.
    """
    if not (rectification := _compute_rectification(view)):
        return _NO_FEATURES
    homography, size = rectification
    step = max(1, int((image.shape[0] * image.shape[1] / _RECTIFIED_AREA) ** 0.5))
    height, width = (max(1, side // step) for side in image.shape[:2])
    gray = cv2.cvtColor(image[: height * step, : width * step], cv2.COLOR_BGR2GRAY)
    gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
    # OpenCV measures from the center of the first pixel.
    to_pixels = np.array([[step, 0, step / 2], [0, step, step / 2], [0, 0, 1]])
    homography = homography @ to_pixels
    rectified = cv2.warpPerspective(gray, homography, size, borderMode=cv2.BORDER_REPLICATE)

    orb = cv2.ORB_create(6 * _FEATURE_COUNT, 1.25, 4, _BORDER, 0, 2, cv2.ORB_FAST_SCORE, 31, 8)
    if not (keypoints := orb.detect(rectified)):
        return _NO_FEATURES
    points = cv2.KeyPoint_convert(keypoints)
    sources = cv2.perspectiveTransform(points[None], np.linalg.inv(homography))[0]
    is_background = np.zeros((height, width), bool)
    is_background[3:-3, 3:-3] = True
    for left, top, right, bottom in np.maximum(boxes / step + (-2, -2, 3, 3), 0).astype(int):
        is_background[top:bottom, left:right] = False
    columns, rows = sources.clip(0, (width - 1, height - 1)).astype(int).T
    candidates = np.flatnonzero(is_background[rows, columns])
    responses = np.array([keypoint.response for keypoint in keypoints])
    selected = candidates[_select_by_cell(points[candidates], responses[candidates])]
    keypoints, descriptors = orb.compute(rectified, [keypoints[index] for index in selected])
    if not keypoints:
        return _NO_FEATURES

    points = cv2.KeyPoint_convert(keypoints)
    pixels = cv2.perspectiveTransform(points[None], to_pixels @ np.linalg.inv(homography))[0]
    offsets = view.project_to_ground(pixels.astype(float)) - view.position
    is_located = np.isfinite(offsets[:, 0])
    if is_located.sum() < 3:
        return _NO_FEATURES
    offsets, points = offsets[is_located], points[is_located]
    pixel_size = float(np.sqrt(offsets[:, :2].var(0).sum() / max(points.var(0).sum(), 1)))
    return GroundFeatures(offsets.astype(np.float32), descriptors[is_located], pixel_size)


def match_features(first: GroundFeatures, second: GroundFeatures) -> Array:
    """(M, 2) indices into `first` and `second` that pass the ratio test. Some are false."""
    if min(len(first.offsets), len(second.offsets)) < 2:
        return np.zeros((0, 2), np.int16)
    distances, indices = cv2.batchDistance(
        first.descriptors, second.descriptors, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2
    )
    limits = np.minimum(_MAX_DISTANCE_RATIO * distances[:, 1], _MAX_HAMMING_DISTANCE)
    rows = np.flatnonzero(distances[:, 0] < limits)
    rows = rows[np.argsort(distances[rows, 0], kind="stable")]
    rows = rows[np.unique(indices[rows, 0], return_index=True)[1]]
    return np.column_stack([rows, indices[rows, 0]]).astype(np.int16)


def sample_ground_rays(view: CameraView) -> tuple[Array, Array]:
    """Pixels (N, 2) of a grid over the image, and their unit rays (N, 3) in east-north-up axes.

    Rays near the horizon are omitted, because they cover much ground at a low resolution.
    """
    pixels = _GRID * view.intrinsics.image_size
    rays = view.compute_directions(pixels)
    depressions = np.arcsin(np.nan_to_num(-rays[:, 2]).clip(-1, 1))
    is_steep = depressions > max(0.4 * depressions.max(), _MIN_DEPRESSION)
    return pixels[is_steep], rays[is_steep]


def _compute_rectification(view: CameraView) -> tuple[Array, tuple[int, int]] | None:
    """The homography from image pixels to a top view, and that view's width and height."""
    pixels, rays = sample_ground_rays(view)
    if len(pixels) < 18:
        return None
    # Aligned with the image, so that a nadir image fills the top view.
    azimuth = np.arctan2(-view.rotation[1, 1], -view.rotation[0, 1])
    cosine, sine = np.cos(azimuth), np.sin(azimuth)
    points = rays[:, :2] / -rays[:, 2:] @ np.array([[cosine, sine], [sine, -cosine]])
    points -= points.min(0)
    points *= np.sqrt(_RECTIFIED_AREA / points.max(0).prod())
    homography = cv2.findHomography(pixels, points)[0]
    width, height = np.ceil(points.max(0)).astype(int).tolist()
    return None if homography is None else (homography, (width, height))


def _select_by_cell(points: Array, responses: Array) -> Array:
    """Indices of the strongest point of each cell, then the second strongest, and so on."""
    cells = (points // _CELL_SIZE).astype(int) @ (1, 1 << 16)
    order = np.lexsort((-responses, cells))
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    best_rows = np.argsort(ranks, kind="stable")[:_FEATURE_COUNT]
    return np.asarray(order[best_rows])
