"""Assigns track IDs to detections, with camera motion compensation.

All tracks are rows of one array. With a hundred targets, a Python object and a Kalman filter per
track would take longer than the detector.
"""

import lap
import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.box_pairs import find_intersecting_pairs, select_mutual_best
from hrldet_ros.structures.detections import Detections

_TRACK = np.dtype(
    [
        ("box", float, 4),  # cxcywh.
        ("velocity", float, 2),  # Pixels per second, excluding the camera's motion.
        ("age", float),  # Seconds since the last detection.
        ("hit_count", int),
        ("label", int),
        ("id", int),
    ]
)
_TIMEOUT_SECONDS = 1.5  # A track with a greater age is deleted.
_BOX_SCALE = 2.0  # For matching: a small box can move by more than its size in one frame.
_MIN_IOU = 0.15
_CLASS_MISMATCH_FACTOR = 0.7  # Of the IoU. One object's label may alternate, as car and van do.
_VELOCITY_TIME_CONSTANT = 0.3  # Seconds.
_MAX_MATRIX_SIZE = 500_000  # Tracks times detections.


class Tracker:
    def __init__(self) -> None:
        self._tracks = np.zeros(0, _TRACK)
        self._next_id = 1

    def __call__(self, detections: Detections, motion: Array, seconds: float) -> Array:
        """Return (N,) IDs. `motion` is the (2, 3) image transform over the last `seconds`."""
        tracks = self._tracks[self._tracks["age"] <= _TIMEOUT_SECONDS]
        _predict_tracks(tracks, motion, seconds)
        boxes = bx.to_cxcywh(detections.boxes)
        rows, matches = _match_tracks(tracks, boxes, detections.classes)

        updated, previous = np.zeros(len(boxes), _TRACK), tracks[rows]
        updated["box"], updated["label"], updated["hit_count"] = boxes, detections.classes, 1
        ages, hit_counts = previous["age"], previous["hit_count"]
        innovation = (boxes[matches, :2] - previous["box"][:, :2]) / ages[:, None]
        gain = np.maximum(1 / (hit_counts + 1), ages / (ages + _VELOCITY_TIME_CONSTANT))
        updated["velocity"][matches] = previous["velocity"] + gain[:, None] * innovation
        updated["hit_count"][matches] += hit_counts
        updated["id"][matches] = previous["id"]
        new_rows = np.flatnonzero(updated["id"] == 0)
        updated["id"][new_rows] = self._next_id + np.arange(len(new_rows))
        self._next_id += len(new_rows)
        self._tracks = np.concatenate([updated, np.delete(tracks, rows)])
        return updated["id"].copy()


def _predict_tracks(tracks: Array, motion: Array, seconds: float) -> None:
    linear = motion[:, :2]
    centers = tracks["box"][:, :2] + tracks["velocity"] * seconds
    tracks["box"][:, :2] = centers @ linear.T + motion[:, 2]
    tracks["box"][:, 2:] *= np.hypot(*linear[0])
    tracks["velocity"] = tracks["velocity"] @ linear.T
    tracks["age"] += seconds


def _match_tracks(tracks: Array, boxes: Array, classes: Array) -> tuple[Array, Array]:
    """Return the indices of the matched `tracks`, and those of their (N, 4) cxcywh `boxes`."""
    scale = (1, 1, _BOX_SCALE, _BOX_SCALE)
    scaled_boxes = (bx.from_cxcywh(b * scale).astype("f4") for b in (tracks["box"], boxes))
    rows, columns, iou = find_intersecting_pairs(*scaled_boxes)
    iou[tracks["label"][rows] != classes[columns]] *= _CLASS_MISMATCH_FACTOR
    rows, columns, iou = (values[iou >= _MIN_IOU] for values in (rows, columns, iou))
    recency = 1 / (1 + tracks["age"][rows].astype("f4"))
    pairs = _solve_assignment(rows, columns, iou * iou * recency)
    return rows[pairs], columns[pairs]


def _solve_assignment(rows: Array, columns: Array, weights: Array) -> Array:
    """Indices of the pairs that form a matching with a high sum of `weights`.

    The sum is the maximum if the cost matrix fits `_MAX_MATRIX_SIZE`. Until it does, the pairs
    that are the best of both their row and their column are accepted.
    """
    accepted, pairs = [np.empty(0, int)], np.arange(len(weights))
    while len(pairs):  # `lapjv` writes out of bounds on an empty matrix.
        first, second = (np.unique(ids[pairs], return_inverse=True)[1] for ids in (rows, columns))
        shape = first.max() + 1, second.max() + 1
        if shape[0] * shape[1] <= _MAX_MATRIX_SIZE:
            costs = np.zeros(shape)
            costs[first, second] = -weights[pairs]
            # SciPy's solver gives the same result, but importing it would add to the startup time.
            accepted.append(pairs[lap.lapjv(costs, extend_cost=True)[1][first] == second])
            break
        best = select_mutual_best(first, second, weights[pairs])
        accepted.append(pairs[best])
        pairs = pairs[~(np.isin(first, first[best]) | np.isin(second, second[best]))]
    return np.concatenate(accepted)
