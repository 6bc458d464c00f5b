"""An object's appearance: its crop, its color, and the groups of confusable labels."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_IOU
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections

_MAX_CROP_SIZE = 128  # Pixels.
_MIN_CROP_MARGIN = 12  # Pixels.
_COLOR_GRID = np.stack(np.meshgrid(*[np.linspace(-0.27, 0.27, 7)] * 2), -1).reshape(-1, 2)
_BGR_TO_YCBCR = np.array([[0.114, 0.587, 0.299], [0.5, -0.331, -0.169], [-0.081, -0.419, 0.5]])
_LABEL_GROUPS = (
    {"car", "van", "truck", "bus", "vehicle", "othervehicle"},
    {"pedestrian", "people", "person"},
    {"bicycle", "motor", "motorcycle", "tricycle", "awning-tricycle"},
)
_SAME_GROUP_LIKELIHOOD, _UNKNOWN_LABEL_LIKELIHOOD = 0.5, 0.03


def encode_crop(image: Image, box: Array) -> bytes:
    """The xyxy `box` with its surroundings, as a JPEG."""
    half_size = max(box[2] - box[0], box[3] - box[1]) / 2
    half_size += max(0.5 * half_size, _MIN_CROP_MARGIN)
    center = bx.get_centers(box).clip(0, np.array(image.shape[1::-1]) - 1)
    left, top = np.maximum(center - half_size, 0).astype(int)
    right, bottom = (center + half_size).astype(int)
    crop = image[top:bottom, left:right]
    if (scale := _MAX_CROP_SIZE / max(crop.shape[:2])) < 1:
        size = [max(1, round(side * scale)) for side in crop.shape[1::-1]]
        crop = cv2.resize(crop, size, interpolation=cv2.INTER_AREA)
    return bytes(cv2.imencode(".jpg", crop, (cv2.IMWRITE_JPEG_QUALITY, 85))[1])


def compute_colors(image: Image, boxes: Array) -> Array:
    """(N, 3) luma and chroma of the middle of (N, 4) `boxes`, whatever the camera's heading."""
    points = bx.get_centers(boxes)[:, None] + bx.get_sizes(boxes)[:, None] * _COLOR_GRID
    columns, rows = points.clip(0, np.array(image.shape[1::-1]) - 1).astype(int).T
    return np.asarray(image[rows, columns].mean(0) @ _BGR_TO_YCBCR.T)


def compute_color_costs(first: Array, second: Array) -> Array:
    """Negative log-likelihoods that (..., 3) colors are one object's, whatever the exposure."""
    difference = first - second
    luma, chroma = np.abs(difference[..., 0]), np.linalg.norm(difference[..., 1:], axis=-1)
    return np.asarray(np.maximum(luma - 20, 0) / 18 + np.maximum(chroma - 6, 0) / 6)


def compute_label_likelihoods(labels: Sequence[str]) -> Array:
    """(L, L) relative likelihood that one object gets both labels in different frames."""
    groups = _get_label_groups(tuple(labels))
    likelihoods = np.where(groups[:, None] == groups, _SAME_GROUP_LIKELIHOOD, 0.0)
    likelihoods[groups < 0] = likelihoods[:, groups < 0] = _UNKNOWN_LABEL_LIKELIHOOD
    np.fill_diagonal(likelihoods, 1)
    return likelihoods


def find_relabeled_boxes(detections: Detections) -> Array:
    """(N,) which boxes duplicate a higher-scoring one with a label of the same group (car, van).

    Non-maximum suppression works per label, so it keeps both of them.
    """
    groups, scores = _get_label_groups(detections.labels)[detections.classes], detections.scores
    is_confusable = (groups[:, None] == groups) & (
        detections.classes[:, None] != detections.classes
    )
    is_confusable &= groups >= 0
    if not is_confusable.any():
        return np.zeros(len(scores), bool)
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    is_overlapping = bx.compute_iou(detections.boxes, detections.boxes) > DEFAULT_IOU
    return np.asarray((is_confusable & is_overlapping & (ranks[:, None] > ranks)).any(1))


@cache
def _get_label_groups(labels: tuple[str, ...]) -> Array:
    """(L,) each label's index in `_LABEL_GROUPS`, or -1."""
    indices = {label: index for index, group in enumerate(_LABEL_GROUPS) for label in group}
    return np.array([indices.get(label.casefold(), -1) for label in labels], int)
