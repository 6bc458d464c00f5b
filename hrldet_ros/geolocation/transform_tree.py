"""The transforms of /tf and /tf_static, with bounded memory."""

import functools
import re
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pytransform3d.transform_manager import TransformManager
from pytransform3d.transformations import transform_from
from scipy.spatial.transform import Rotation

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.conventions import InvalidSampleError, create_pose
from hrldet_ros.geolocation.history import (
    CAPACITY,
    VEHICLE_ACCELERATION,
    History,
    Motion,
    Pose,
    create_lever_jacobian,
    describe_staleness,
    interpolate_motion,
)
from hrldet_ros.io import messages

MAX_DYNAMIC_FRAMES, MAX_STATIC_FRAMES = 256, 4096
"""Above these counts, the frame that was least recently updated or used is dropped."""
_UNUSED_CAPACITY = 1024  # Samples of a transform that no lookup has needed.


class _Edge(NamedTuple):
    parent: str
    poses: History[Pose] | Motion


class TransformTree:
    """One thread may add while another reads. As in tf2, a frame has one parent."""

    def __init__(self) -> None:
        self._static: dict[str, _Edge] = {}
        self._dynamic: dict[str, _Edge] = {}
        self._lock = threading.Lock()
        # One manager for each path, because a manager searches its graph for every new edge.
        self._get_manager = functools.lru_cache(8)(lambda _: TransformManager(check=False))

    def add_transform(self, transform: Any, is_static: bool) -> None:
        """`transform` is a TransformStamped. An invalid one is ignored, as in tf2."""
        parent, child = transform.header.frame_id.lstrip("/"), transform.child_frame_id.lstrip("/")
        with suppress(InvalidSampleError), self._lock:
            pose = create_pose(transform.transform.translation, transform.transform.rotation)
            if not parent or child in ("", parent):
                return
            self._static.pop(child, None)
            edge = self._dynamic.pop(child, None)
            if is_static:
                motion = Motion.from_constant(pose.position, Rotation.from_quat(pose.quaternion))
                edges, limit, edge = self._static, MAX_STATIC_FRAMES, _Edge(parent, motion)
            else:
                if not edge or edge.parent != parent:
                    edge = _Edge(parent, History(_UNUSED_CAPACITY))
                assert isinstance(edge.poses, History)
                edge.poses.add(messages.get_stamp(transform), pose)
                edges, limit = self._dynamic, MAX_DYNAMIC_FRAMES
            edges[child] = edge
            if len(edges) > limit:
                del edges[next(iter(edges))]

    def has_frame(self, frame: str) -> bool:
        with self._lock:
            is_child = frame in self._static or frame in self._dynamic
        return is_child or bool(self.list_children(frame))

    def list_children(self, frame: str) -> list[str]:
        with self._lock:
            edges = self._static | self._dynamic
        return [child for child, edge in edges.items() if edge.parent == frame]

    def find_root(self, frame: str) -> str:
        return next((edge.parent for edge in reversed(self._find_ancestry(frame).values())), frame)

    def are_connected(self, first_frame: str, second_frame: str) -> bool:
        return self.find_root(first_frame) == self.find_root(second_frame)

    def look_up_motion(self, frame: str, parent: str, stamp: int, max_age: float) -> Motion:
        """The motion of `frame` in `parent` at `stamp`."""
        ascending, descending = self._find_ancestry(frame), self._find_ancestry(parent)
        for ancestry in (ascending, descending):
            if ancestry and (root := list(ancestry.values())[-1].parent) in ancestry:
                raise HrldetError(f"tf has a cycle through the frame {root}")
        path = {
            child: edge
            for child, edge in (ascending | descending).items()
            if (child in ascending) != (child in descending)
        }
        if not path and frame == parent:
            return Motion.from_constant(np.zeros(3), Rotation.identity())
        manager = self._get_manager(tuple((child, edge.parent) for child, edge in path.items()))
        motions = {}
        for child, edge in path.items():
            motions[child] = motion = _sample_edge(child, edge, stamp, max_age)
            matrix = transform_from(motion.rotation.as_matrix(), motion.position)
            manager.add_transform(child, edge.parent, matrix)
        try:
            result = manager.get_transform(frame, parent)
        except (KeyError, ValueError):
            raise HrldetError(f"tf does not connect {frame} to {parent}") from None
        twist, covariance = np.zeros(6), np.zeros((6, 6))
        for child, edge in path.items():
            if isinstance(edge.poses, History):
                to_parent, motion = manager.get_transform(edge.parent, parent), motions[child]
                offset = result[:3, 3] - to_parent[:3] @ (*motion.position, 1)
                jacobian = create_lever_jacobian(offset) @ np.kron(np.eye(2), to_parent[:3, :3])
                twist += jacobian @ motion.twist * (1 if child in ascending else -1)
                covariance += jacobian @ motion.covariance @ jacobian.T
        return Motion(result[:3, 3].copy(), Rotation.from_matrix(result[:3, :3]), twist, covariance)

    def _find_ancestry(self, frame: str) -> dict[str, _Edge]:
        """The edges from `frame` to its root, by child. They are marked as recently used."""
        ancestry: dict[str, _Edge] = {}
        with self._lock:
            while frame in (edges := self._static if frame in self._static else self._dynamic):
                if frame in ancestry:  # A cycle, which `look_up_motion` reports.
                    break
                ancestry[frame] = edges[frame] = edges.pop(frame)
                frame = ancestry[frame].parent
        return ancestry


def _sample_edge(child: str, edge: _Edge, stamp: int, max_age: float) -> Motion:
    if isinstance(edge.poses, Motion):
        return edge.poses
    if edge.parent.endswith("_frd") and re.fullmatch(r"gimbal_\d+", child):
        raise HrldetError(
            f"MAVROS' transform from {edge.parent} to {child} ignores the gimbal's flags and "
            "counts the vehicle's tilt twice; set `gimbal` to its attitude_status topic"
        )
    edge.poses.capacity = CAPACITY
    # By REP 105, the transform from map to odom is a drift correction and not a vehicle's motion.
    acceleration_sigmas = np.zeros(6) if child.endswith("odom") else VEHICLE_ACCELERATION
    if motion := interpolate_motion(edge.poses, stamp, max_age, acceleration_sigmas):
        return motion
    name = f"the transform from {edge.parent} to {child}"
    raise HrldetError(describe_staleness(name, edge.poses, stamp))
