"""Camera intrinsics: conversion between pixels and rays."""

from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError

_TERMINATION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-3)
_PINHOLE_MODELS = ("plumb_bob", "rational_polynomial", "")
_FISHEYE_MODELS = ("equidistant", "fisheye")
OPTICAL_TO_CAMERA = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
"""From optical axes (right, down, forward) to camera axes (forward, left, up)."""


@dataclass(frozen=True, eq=False)
class Intrinsics:
    """Pixel coordinates start at the image's top-left corner, as box coordinates do."""

    image_size: tuple[int, int]
    """Width and height in pixels."""
    matrix: Array
    """(3, 3) camera matrix. An ideal camera's principal point is `image_size / 2`."""
    distortion: tuple[float, ...] = ()
    """Coefficients in OpenCV's order: k1, k2, p1, p2, k3, ..., or k1 to k4 for a fisheye."""
    is_fisheye: bool = False
    rectification: Array = field(default_factory=lambda: np.eye(3))
    """(3, 3) rotation from the optical frame to that of a rectified stereo image."""

    @classmethod
    def from_focal_length(cls, image_size: tuple[int, int], focal_length: float) -> "Intrinsics":
        """An ideal pinhole camera. `focal_length` is in pixels."""
        matrix = np.diag([focal_length, focal_length, 1.0])
        matrix[:2, 2] = np.divide(image_size, 2)
        return cls(image_size, matrix)

    @classmethod
    def from_camera_info(
        cls, info: Any, image_size: tuple[int, int], is_rectified: bool
    ) -> "Intrinsics":
        """The image may be a binned or resized copy of the calibrated region of interest."""
        matrix = np.reshape(info.p, (3, 4))[:, :3] if is_rectified else np.reshape(info.k, (3, 3))
        if not (matrix[0, 0] > 0 and matrix[1, 1] > 0):
            raise HrldetError("the CameraInfo has no focal length; calibrate the camera")
        roi, (width, height) = info.roi, image_size
        sensor_size = roi.width or info.width or width, roi.height or info.height or height
        scale = np.divide(sensor_size, image_size)
        binning_ratio = max(info.binning_x, 1) / max(info.binning_y, 1)
        if abs(scale[0] / scale[1] / binning_ratio - 1) > 0.02:
            raise HrldetError(
                f"a {width}x{height} image does not fit the {info.width}x{info.height} CameraInfo"
            )
        matrix = matrix.astype(float)
        # A calibration measures from the center of the first pixel.
        matrix[:2, 2] += 0.5 - np.array([roi.x_offset, roi.y_offset])
        matrix /= np.append(scale, 1)[:, None]
        if is_rectified:
            rectification = np.reshape(info.r, (3, 3)) if np.any(info.r) else np.eye(3)
            return cls(image_size, matrix, rectification=rectification)
        distortion, model = tuple(map(float, info.d)), info.distortion_model
        if model in _FISHEYE_MODELS and len(distortion) >= 4:
            return cls(image_size, matrix, distortion[:4], is_fisheye=True)
        if not any(distortion):
            return cls(image_size, matrix)
        if model not in _PINHOLE_MODELS or len(distortion) not in (4, 5, 8, 12, 14):
            raise HrldetError(f"unknown lens model {model!r} with {len(distortion)} coefficients")
        return cls(image_size, matrix, distortion)

    def compute_rays(self, pixels: Array) -> Array:
        """(N, 3) unit vectors (forward, left, up) through (N, 2) `pixels`.

        A row is NaN where the lens model cannot be inverted.
        """
        optical = np.column_stack([self._undistort_pixels(pixels), np.ones(len(pixels))])
        optical /= np.linalg.norm(optical, axis=1, keepdims=True)
        return np.asarray(optical @ self.rectification @ OPTICAL_TO_CAMERA.T)

    def project_rays(self, rays: Array) -> Array:
        """(N, 2) pixels of (N, 3) `rays` (forward, left, up), which may lie outside the image.

        A row is NaN behind the camera and outside the lens model's invertible range.
        """
        optical = rays @ OPTICAL_TO_CAMERA @ self.rectification.T
        normalized = optical[:, :2] / np.where(optical[:, 2:] > 0, optical[:, 2:], np.nan)
        pixels = self._distort_points(normalized)
        # A distortion polynomial maps some rays far outside the field of view into the image.
        pixels[~(np.abs(self._undistort_pixels(pixels) - normalized).max(1) < 1e-3)] = np.nan
        return pixels

    def _distort_points(self, normalized: Array) -> Array:
        """From (N, 2) normalized image coordinates to pixels."""
        distortion = np.array(self.distortion)
        if self.is_fisheye and len(normalized):
            pixels = cv2.fisheye.distortPoints(normalized[:, None], self.matrix, distortion)
        elif distortion.any() and len(normalized):
            points, zero = np.column_stack([normalized, np.ones(len(normalized))]), np.zeros(3)
            pixels = cv2.projectPoints(points, zero, zero, self.matrix, distortion)[0]
        else:
            pixels = normalized * self.matrix.diagonal()[:2] + self.matrix[:2, 2]
        return np.asarray(pixels).reshape(-1, 2)

    def _undistort_pixels(self, pixels: Array) -> Array:
        """From (N, 2) pixels to normalized image coordinates."""
        focal_lengths, principal_point = self.matrix.diagonal()[:2], self.matrix[:2, 2]
        distortion, points = np.array(self.distortion), np.array(pixels, float)[:, None]
        if not len(pixels) or not (self.is_fisheye or distortion.any()):
            return np.asarray((pixels - principal_point) / focal_lengths)
        if self.is_fisheye:
            normalized = cv2.fisheye.undistortPoints(points, self.matrix, distortion).reshape(-1, 2)
        else:
            ideal = cv2.undistortImagePoints(points, self.matrix, distortion, None, _TERMINATION)
            normalized = (ideal.reshape(-1, 2) - principal_point) / focal_lengths
        normalized[np.abs(self._distort_points(normalized) - pixels).max(1) > 0.5] = np.nan
        return np.asarray(normalized)
