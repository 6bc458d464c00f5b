"""Refines the camera's motion at full resolution. A thumbnail's error is pixels in a 4K frame."""

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.detectors.search import templates
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.similarity import transform_boxes

_MIN_FRAME_SIDE = 1500  # In a smaller frame, the thumbnail's estimate is precise enough.
_GRID = np.dstack(np.meshgrid(np.linspace(0.05, 0.95, 14), np.linspace(0.05, 0.95, 9))).reshape(
    -1, 2
)
_PATCH_SIDE, _PATCH_COUNT = 24.0, 60
_MIN_INLIERS, _MAX_INLIER_ERROR = 12, 1.0


class MotionRefiner:
    """Aligns the patches of a grid that have the most contrast."""

    def __init__(self, image: Image) -> None:
        centers = _GRID[: len(_GRID) * (max(image.shape) >= _MIN_FRAME_SIDE)] * image.shape[1::-1]
        self._boxes = bx.from_centers_and_sizes(centers, np.full(2, _PATCH_SIDE)).astype(np.float32)
        self._templates = templates.create_templates(image, self._boxes)

    def refine_motion(self, image: Image, motion: Array) -> Array:
        """`motion` is the (2, 3) estimate from the previous frame, and is kept if nothing fits."""
        if not len(self._boxes):
            return motion
        previous, self._templates = self._templates, templates.create_templates(image, self._boxes)
        rows = np.argsort(-previous.std((1, 2)), kind="stable")[:_PATCH_COUNT]
        predicted = transform_boxes(self._boxes[rows], motion)
        aligned, similarities = templates.align_boxes(image, predicted, previous[rows])
        if (is_matched := similarities >= templates.MATCHED_SIMILARITY).sum() < _MIN_INLIERS:
            return motion
        points = (bx.get_centers(boxes[is_matched]) for boxes in (self._boxes[rows], aligned))
        refined, inliers = cv2.estimateAffinePartial2D(
            *points, ransacReprojThreshold=_MAX_INLIER_ERROR, maxIters=100
        )
        return motion if refined is None or inliers.sum() < _MIN_INLIERS else np.asarray(refined)
