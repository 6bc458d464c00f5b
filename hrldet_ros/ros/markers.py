"""RViz markers for ground positions."""

import time

import numpy as np
from geometry_msgs.msg import Point
from visualization_msgs.msg import Marker, MarkerArray

from hrldet_ros.common.arrays import Array
from hrldet_ros.io.drawing import get_class_color
from hrldet_ros.structures.detections import Detections

_PERIOD_SECONDS = 0.25  # Updates are throttled, because each Marker takes 0.1 ms to construct.
_LIFETIME_SECONDS, _SIZE_METERS = 5, 1.2
_MAX_DETAILED_COUNT = 500  # Objects with lower scores share one list of spheres per class.
_SHAPES = {
    "uncertainty": Marker.CYLINDER,
    "objects": Marker.SPHERE,
    "labels": Marker.TEXT_VIEW_FACING,
}


class MarkerBuilder:
    """Markers are keyed by track id and only expire, so a missed detection does not flicker."""

    def __init__(self) -> None:
        self._last_update_time = -np.inf

    def __call__(self, detections: Detections) -> MarkerArray | None:
        """Return None without ground positions, or within `_PERIOD_SECONDS` of the last update."""
        ground = detections.ground
        if ground is None or time.monotonic() - self._last_update_time < _PERIOD_SECONDS:
            return None
        self._last_update_time = time.monotonic()
        markers, names = [], detections.names
        rows, other_rows = np.split(np.flatnonzero(ground.is_located), [_MAX_DETAILED_COUNT])
        for row in rows.tolist():
            track_id = row if detections.ids is None else int(detections.ids[row])
            object_markers = [Marker(ns=ns, id=track_id, type=_SHAPES[ns]) for ns in _SHAPES]
            ellipse, _, text = object_markers
            for marker in object_markers:
                _set_style(marker, ground.frame_id, detections.classes[row])
                position = marker.pose.position
                position.x, position.y, position.z = ground.positions[row].tolist()
            text.text = names[row] if detections.ids is None else f"{names[row]}_{track_id}"
            text.pose.position.z += 2.0
            _set_ellipse_shape(ellipse, ground.covariances[row, :2, :2])
            markers += object_markers
        for index in np.unique(other_classes := detections.classes[other_rows]).tolist():
            markers.append(spheres := Marker(ns="more_objects", id=index, type=Marker.SPHERE_LIST))
            _set_style(spheres, ground.frame_id, index)
            positions = ground.positions[other_rows[other_classes == index]].tolist()
            spheres.points = [Point(x=x, y=y, z=z) for x, y, z in positions]
        return MarkerArray(markers=markers)


def _set_style(marker: Marker, frame_id: str, class_index: int) -> None:
    marker.header.frame_id, marker.lifetime.sec = frame_id, _LIFETIME_SECONDS
    color, marker.scale.z = marker.color, _SIZE_METERS
    if marker.type != Marker.TEXT_VIEW_FACING:  # RViz warns about a text's width.
        marker.scale.x = marker.scale.y = _SIZE_METERS
    color.b, color.g, color.r = (value / 255 for value in get_class_color(class_index))
    color.a = 1.0


def _set_ellipse_shape(marker: Marker, covariance: Array) -> None:
    """Make `marker` the 1-sigma ellipse of `covariance`: (2, 2), square meters."""
    variances, axes = np.linalg.eigh(covariance)
    marker.scale.x, marker.scale.y = (2 * np.sqrt(variances.clip(1e-4))).tolist()
    marker.scale.z, marker.color.a = 0.05, 0.25
    half_angle = np.arctan2(axes[1, 0], axes[0, 0]) / 2
    orientation = marker.pose.orientation
    orientation.z, orientation.w = float(np.sin(half_angle)), float(np.cos(half_angle))
