"""The camera's pose at an exposure, from the pose topic, the gimbal, the mount and tf."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.camera import OPTICAL_TO_CAMERA
from hrldet_ros.geolocation.conventions import GimbalReference
from hrldet_ros.geolocation.history import (
    GIMBAL_ACCELERATION,
    VEHICLE_ACCELERATION,
    History,
    Motion,
    Pose,
    describe_staleness,
    interpolate_motion,
)
from hrldet_ros.geolocation.telemetry import Telemetry
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_CAMERA_IN_OPTICAL = Motion.from_constant(np.zeros(3), Rotation.from_matrix(OPTICAL_TO_CAMERA.T))
_FALLBACK_WORLD_FRAMES = ("world", "odom")
_MAX_LATENCY_DIFFERENCE = 0.5  # Seconds. A larger offset between two topics is a clock offset.
_LATENCY_SIGMA = 0.03  # Seconds. What remains unknown after alignment by receive times.
_YAW_ONLY = np.diag([1.0, 1, 1, 0, 0, 1])


class PoseSource(NamedTuple):
    world_frame: str
    vehicle_frame: str
    """The tf frame that moves with the vehicle. Empty if the pose topic gives its pose."""
    camera_frame: str
    """Empty if the settings give the mount."""


class CameraPoseEstimator:
    def __init__(self, settings: GroundSettings, telemetry: Telemetry) -> None:
        self.clock_note = ""
        """Describes the correction of the gimbal's stamps, if there is one."""
        self._settings, self._telemetry = settings, telemetry
        rotation = Rotation.from_euler("xyz", settings.mount_rpy or (0, 0, 0), degrees=True)
        self._mount_rotation = Motion.from_constant(np.zeros(3), rotation)
        self._mount_offset = Motion.from_constant(np.array(settings.mount_xyz), Rotation.identity())

    def find_camera_frame(self, header_frames: list[str]) -> str:
        """The configured frame, or the first of `header_frames`, if tf has it; otherwise empty."""
        frames = [self._settings.camera_frame] if self._settings.camera_frame else header_frames
        names = (frame.lstrip("/") for frame in frames)
        return next(filter(self._telemetry.transforms.has_frame, names), "")

    def select_source(self, header_frames: list[str]) -> PoseSource:
        """`header_frames` are the `frame_id` of the image and of its CameraInfo."""
        settings, telemetry, tree = self._settings, self._telemetry, self._telemetry.transforms
        camera_frame, vehicle_frame = "", settings.body_frame
        if not settings.has_mount:
            if not (camera_frame := self.find_camera_frame(header_frames)):
                name = settings.camera_frame or next(filter(None, header_frames), "")
                raise HrldetError(
                    f"tf lacks the camera's frame {name!r}; publish it, or set `camera_frame`, "
                    "`mount_rpy` or `gimbal`"
                )
            if not tree.are_connected(camera_frame, vehicle_frame):
                vehicle_frame = camera_frame
        has_pose_topic = bool(telemetry.poses or "pose" in telemetry.selection.topics)
        world_frames = [] if settings.pose else [settings.map_frame]
        world_frames += [] if has_pose_topic else _FALLBACK_WORLD_FRAMES
        if camera_frame or not has_pose_topic:
            for world_frame in world_frames:
                if tree.are_connected(vehicle_frame, world_frame):
                    return PoseSource(world_frame, vehicle_frame, camera_frame)
        if vehicle_frame != settings.body_frame:
            raise HrldetError(
                f"tf connects {camera_frame} to {tree.find_root(camera_frame)}, but not to "
                f"{settings.map_frame} (`map_frame`) or {settings.body_frame} (`body_frame`)"
            )
        if not has_pose_topic and telemetry.selection.has_tf:
            raise HrldetError(
                f"tf does not connect {vehicle_frame} (`body_frame`) to {settings.map_frame} "
                f"(`map_frame`), and there is {telemetry.describe_absence('pose')}"
            )
        return PoseSource(telemetry.pose_frame, "", camera_frame)

    def estimate_vehicle_motion(self, source: PoseSource, stamp: int) -> Motion:
        if source.vehicle_frame:
            return self._look_up_motion(source.vehicle_frame, source.world_frame, stamp)
        return self._interpolate_topic("pose", self._telemetry.poses, stamp)

    def estimate_camera_motion(
        self, source: PoseSource, stamp: int, receive_time: int | None
    ) -> Motion:
        """With the camera's axes forward, left and up."""
        if source.camera_frame:
            frame, is_optical = self._resolve_camera_axes(source.camera_frame)
            if source.vehicle_frame:
                camera = self._look_up_motion(frame, source.world_frame, stamp)
            else:
                mount = self._look_up_motion(frame, self._settings.body_frame, stamp)
                camera = self.estimate_vehicle_motion(source, stamp).compose(mount)
            return camera.compose(_CAMERA_IN_OPTICAL) if is_optical else camera
        camera = self.estimate_vehicle_motion(source, stamp).compose(self._mount_offset)
        if self._settings.gimbal:
            camera = _apply_gimbal(camera, self._estimate_gimbal_motion(stamp, receive_time))
        return camera.compose(self._mount_rotation)

    def _resolve_camera_axes(self, frame: str) -> tuple[str, bool]:
        """The frame to look up, and whether it has optical axes."""
        if axes := self._settings.camera_axes:
            return frame, axes == "optical"
        if "optical" in frame:
            return frame, True
        children = self._telemetry.transforms.list_children(frame)
        if len(optical_children := [child for child in children if "optical" in child]) == 1:
            return optical_children[0], True
        if frame.endswith("_link"):
            raise HrldetError(
                f"the camera's frame {frame} may look along x or z; set `camera_axes` to `body` "
                "or `optical`, or `camera_frame` to the optical frame"
            )
        return frame, True

    def _estimate_gimbal_motion(self, stamp: int, receive_time: int | None) -> Motion:
        """MAVROS adds the autopilot's clock offset to a gimbal's own time since boot."""
        telemetry, offset, timing_sigma = self._telemetry, 0.0, 0.0
        if receive_time is not None:
            name, reference_clock = telemetry.describe_input("gimbal"), telemetry.vehicle_clock
            offset, jitter = telemetry.gimbal_clock.measure_offset(reference_clock, receive_time)
            if jitter > _MAX_LATENCY_DIFFERENCE / 2:
                raise HrldetError(f"the stamps of {name} do not advance with the vehicle's clock")
            if abs(offset) > _MAX_LATENCY_DIFFERENCE:
                timing_sigma = np.hypot(_LATENCY_SIGMA, jitter)
                self.clock_note = self.clock_note or (
                    f"{name} has its own clock, {offset:+.1f} s from the vehicle's; "
                    "its stamps are corrected by their receive times"
                )
            else:  # Latency and a clock offset are indistinguishable, so this is an uncertainty.
                offset, timing_sigma = 0.0, abs(offset) / 2
        stamp += round(offset * NANOSECONDS_PER_SECOND)
        motion = self._interpolate_topic("gimbal", telemetry.gimbal, stamp)
        return replace(motion, covariance=motion.compute_total_covariance(timing_sigma))

    def _look_up_motion(self, frame: str, parent: str, stamp: int) -> Motion:
        max_age = self._settings.max_pose_age
        return self._telemetry.transforms.look_up_motion(frame, parent, stamp, max_age)

    def _interpolate_topic(self, role: str, poses: History[Pose], stamp: int) -> Motion:
        telemetry = self._telemetry
        if not poses:
            raise HrldetError(telemetry.describe_absence(role))
        sigmas = GIMBAL_ACCELERATION if role == "gimbal" else VEHICLE_ACCELERATION
        if motion := interpolate_motion(poses, stamp, self._settings.max_pose_age, sigmas):
            return motion
        raise HrldetError(
            telemetry.describe_rejection(role)
            or describe_staleness(telemetry.describe_input(role), poses, stamp)
        )


def _apply_gimbal(body: Motion, gimbal: Motion) -> Motion:
    """The motion of a gimbal at the position of `body`."""
    if gimbal.epoch == GimbalReference.BODY:
        return body.compose(gimbal)
    if gimbal.epoch == GimbalReference.EARTH:
        rotation, projection = Rotation.identity(), np.diag([1.0, 1, 1, 0, 0, 0])
    else:  # The gimbal's roll and pitch are relative to the horizon.
        east, north, _ = body.rotation.apply((1, 0, 0))
        rotation, projection = Rotation.from_rotvec((0, 0, np.arctan2(north, east))), _YAW_ONLY
    covariance = projection @ body.covariance @ projection
    if gimbal.epoch == GimbalReference.HEADING_OR_BODY:
        tilt = (body.rotation * rotation.inv()).as_rotvec()
        covariance[3:, 3:] += np.outer(tilt, tilt) / 2
    level = replace(body, rotation=rotation, twist=projection @ body.twist, covariance=covariance)
    return level.compose(gimbal)
