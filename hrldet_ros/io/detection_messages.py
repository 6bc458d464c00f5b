"""Conversion between `Detections` and vision_msgs' Detection2DArray and Detection3DArray."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.structures.ground import GroundPositions

_LITTLE_ENDIAN_CDR = b"\0\1\0\0"
# A Detection2D's contiguous doubles: score, position, quaternion, covariance, center, angle, size.
_DOUBLE_COUNT = 49
_POSITION, _QUATERNION_W, _COVARIANCE = slice(1, 4), 7, [8, 9, 10, 14, 15, 16, 20, 21, 22]
_BOX = [44, 45, 47, 48]
# A Detection3D has the same hypothesis, followed by the box's position, quaternion and size.
_HYPOTHESIS_DOUBLES, _ANGLE_VARIANCES = 44, [29, 36, 43]
_UNKNOWN_ANGLE_VARIANCE = np.pi**2 / 3  # Of a uniform distribution.


def serialize_detections(detections: Detections, stamp: int, frame_id: str) -> bytes:
    """Write a Detection2DArray directly as CDR, 20 times faster than through message objects."""
    return _pack_array(detections, stamp, frame_id, _create_doubles(detections))


def serialize_ground_detections(detections: Detections, stamp: int) -> bytes:
    """Serialize the located detections as a Detection2DArray with poses in the world frame."""
    detections, ground, doubles = _select_located(detections)
    return _pack_array(detections, stamp, ground.frame_id, doubles)


def serialize_detections_3d(detections: Detections, stamp: int) -> bytes:
    """Serialize the located detections as a Detection3DArray in the world frame.

    A box is aligned with that frame's axes and encloses the 2D box's footprint. Its height is 0.
    """
    detections, ground, doubles = _select_located(detections)
    doubles[:, _ANGLE_VARIANCES] = _UNKNOWN_ANGLE_VARIANCE
    boxes = np.zeros((len(detections), 10), "<f8")
    boxes[:, :3], boxes[:, 6] = ground.positions, 1.0
    if ground.view:
        boxes[:, 7:9] = ground.view.measure_footprints(detections.boxes, ground.positions)
    doubles = np.hstack([doubles[:, :_HYPOTHESIS_DOUBLES], boxes])
    return _pack_array(detections, stamp, ground.frame_id, doubles)


def read_detections(
    message: Any, source: str, class_names: Mapping[int, str] | None = None
) -> Detections:
    """Read a Detection2DArray of any vision_msgs version, with each box's best hypothesis.

    `class_names` is the publisher's `LabelInfo.class_map`, which resolves numeric class IDs.
    """
    if not all(detection.results for detection in message.detections):
        raise HrldetError(f"{source}: a detection has no hypothesis, so no class")
    # Before version 3, a result has `id` and `score` itself, and a center has `x` and `y`.
    hypotheses = [
        max((getattr(r, "hypothesis", r) for r in detection.results), key=lambda h: h.score)
        for detection in message.detections
    ]
    bboxes = [detection.bbox for detection in message.detections]
    centers = (getattr(bbox.center, "position", bbox.center) for bbox in bboxes)
    cxcywh = [(c.x, c.y, b.size_x, b.size_y) for c, b in zip(centers, bboxes, strict=True)]
    boxes = bx.from_cxcywh(np.reshape(cxcywh, (-1, 4))).astype(np.float32)
    scores = np.array([hypothesis.score for hypothesis in hypotheses], np.float32)
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise HrldetError(f"{source}: a box or a score is not a finite number")
    names = [str(h.class_id if hasattr(h, "class_id") else h.id) for h in hypotheses]
    if class_names:
        resolved = {name: _resolve_class_id(name, class_names, source) for name in set(names)}
        names = [resolved[name] for name in names]
    labels, classes = np.unique(names, return_inverse=True)
    detections = Detections(boxes, scores, classes, tuple(labels.tolist()), source)
    return detections[np.argsort(-scores, kind="stable")]


def _resolve_class_id(class_id: str, class_names: Mapping[int, str], source: str) -> str:
    """Look up a numeric `class_id`, unless `class_names` lists that number as a name."""
    if not class_id.isdecimal() or class_id in class_names.values():
        return class_id
    if int(class_id) not in class_names:
        raise HrldetError(
            f"{source}: class_id {class_id} is not in its LabelInfo, "
            f"whose IDs range from {min(class_names)} to {max(class_names)}"
        )
    return class_names[int(class_id)]


def _select_located(detections: Detections) -> tuple[Detections, GroundPositions, np.ndarray]:
    """Return the rows that have a position, and their Detection2D doubles with the pose set."""
    assert detections.ground is not None
    detections = detections[detections.ground.is_located]
    assert detections.ground is not None
    doubles = _create_doubles(detections)
    doubles[:, _POSITION] = detections.ground.positions
    doubles[:, _COVARIANCE] = detections.ground.covariances.reshape(-1, 9)
    return detections, detections.ground, doubles


def _create_doubles(detections: Detections) -> np.ndarray:
    doubles = np.zeros((len(detections), _DOUBLE_COUNT), "<f8")
    doubles[:, 0], doubles[:, _QUATERNION_W] = detections.scores, 1.0
    doubles[:, _BOX] = bx.to_cxcywh(detections.boxes.astype(float))
    return doubles


def _pack_array(detections: Detections, stamp: int, frame_id: str, doubles: np.ndarray) -> bytes:
    header = struct.pack("<iI", *divmod(stamp, NANOSECONDS_PER_SECOND)) + _pack_string(frame_id)
    prefixes = [header + struct.pack("<I", 1) + _pack_string(label) for label in detections.labels]
    ids = [""] * len(doubles) if detections.ids is None else map(str, detections.ids.tolist())
    body = bytearray(header + struct.pack("<I", len(doubles)))
    for class_index, row, track_id in zip(detections.classes.tolist(), doubles, ids, strict=True):
        body += prefixes[class_index]
        body += bytes(len(body) % 8)  # CDR aligns doubles to 8 bytes, and the other fields to 4.
        body += row.data
        body += _pack_string(track_id)
    return _LITTLE_ENDIAN_CDR + body


@functools.lru_cache(4096)
def _pack_string(text: str) -> bytes:
    """Return a CDR string: length-prefixed, and padded to a multiple of 4 bytes."""
    data = text.encode() + b"\0"
    return struct.pack("<I", len(data)) + data + bytes(-len(data) % 4)
