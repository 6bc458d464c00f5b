"""Estimates the global image motion between consecutive frames."""

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image

_THUMBNAIL_SIDE = 256
_GRID = np.dstack(np.meshgrid(np.linspace(0.08, 0.92, 8), np.linspace(0.1, 0.9, 5))).reshape(-1, 2)
_MIN_INLIERS, _MIN_CONTINUITY_INLIERS = 8, 16
_MAX_PATCH_ERROR = 10.0  # Mean absolute difference around a point, in gray levels.
_TERMINATION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.02)


class CameraMotion:
    """Tracks a grid of points in a thumbnail by optical flow, and fits a similarity transform."""

    def __init__(self) -> None:
        self._previous: Image | None = None
        self._shape: tuple[int, ...] = ()
        self.is_continuous = False
        """Whether enough inliers show that the last two frames are of the same scene."""

    def __call__(self, image: Image) -> Array:
        """Return the (2, 3) transform from the previous frame to `image`; identity if unknown."""
        scale = _THUMBNAIL_SIDE / max(image.shape[:2])
        size = [2 * max(8, round(side * scale)) for side in image.shape[1::-1]]
        sampled = cv2.resize(image, size, interpolation=cv2.INTER_NEAREST)
        thumbnail = cv2.pyrDown(cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY))
        previous, self._previous = self._previous, thumbnail
        previous_shape, self._shape, self.is_continuous = self._shape, image.shape, False
        if previous is not None and previous_shape == image.shape:
            points = (_GRID * thumbnail.shape[::-1]).astype(np.float32)
            next_points, status, patch_errors = cv2.calcOpticalFlowPyrLK(
                previous, thumbnail, points, None, winSize=(15, 15), criteria=_TERMINATION
            )
            if np.count_nonzero(is_tracked := status[:, 0] > 0) >= _MIN_INLIERS:
                upscale = np.divide(image.shape[1::-1], thumbnail.shape[::-1])
                sources, targets = points[is_tracked] * upscale, next_points[is_tracked] * upscale
                motion, inliers = cv2.estimateAffinePartial2D(
                    sources, targets, ransacReprojThreshold=1 / scale, maxIters=200
                )
                if motion is not None and inliers.sum() >= _MIN_INLIERS:
                    is_similar = inliers & (patch_errors[is_tracked] < _MAX_PATCH_ERROR)
                    self.is_continuous = int(is_similar.sum()) >= _MIN_CONTINUITY_INLIERS
                    return np.asarray(motion)
        return np.eye(2, 3)
