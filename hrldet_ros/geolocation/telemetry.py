"""The recent messages of one camera's telemetry topics."""

from typing import Any

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation import conventions
from hrldet_ros.geolocation.clocks import ClockLog
from hrldet_ros.geolocation.history import History, Pose
from hrldet_ros.geolocation.topics import TopicSelection, is_ardupilot_topic
from hrldet_ros.geolocation.transform_tree import TransformTree


class Telemetry:
    def __init__(self, settings: GroundSettings) -> None:
        self.poses: History[Pose] = History()
        self.gimbal: History[Pose] = History()
        """By the gimbal's own stamps. The epoch is a `GimbalReference`."""
        self.calibrations: History[Any] = History()
        self.fixes: History[conventions.Fix] = History()
        self.transforms = TransformTree()
        self.vehicle_clock, self.gimbal_clock = ClockLog(), ClockLog()
        self.pose_frame = settings.map_frame
        self.selection = TopicSelection({}, {}, [])
        self._rejections: dict[str, str] = {}
        """By role, why the latest message was not used."""
        self._settings = settings

    def add_message(self, role: str, message: Any, receive_time: int | None = None) -> None:
        """`role` is one of `TopicSelection`'s. Raises if the topic's content is unsupported.

        `receive_time` is in nanoseconds on the receiver's clock, and reveals clock offsets.
        """
        try:
            if role.startswith("tf"):
                self._add_transforms(message, role == "tf_static", receive_time)
            else:
                self._add_sample(role, message, conventions.read_stamp(message), receive_time)
            self._rejections.pop(role, None)
        except HrldetError as error:
            self._rejections[role] = str(error)
            if not isinstance(error, conventions.InvalidSampleError):
                raise

    def describe_input(self, role: str) -> str:
        topic = self.selection.topics.get(role)
        return f"the {role} on {topic}" if topic else f"the {role}"

    def describe_rejection(self, role: str) -> str:
        """Empty unless the latest message of `role` was invalid."""
        reason = self._rejections.get(role)
        return f"{self.describe_input(role)} is invalid: {reason}" if reason else ""

    def describe_absence(self, role: str) -> str:
        """Why `role` has no sample."""
        return (
            self.describe_rejection(role)
            or self.selection.missing.get(role)
            or f"{self.describe_input(role)} has sent no message yet"
        )

    def _add_sample(self, role: str, message: Any, stamp: int, receive_time: int | None) -> None:
        if role == "camera_info":
            self.calibrations.add(stamp, message)
        elif role == "fix":
            is_ardupilot = is_ardupilot_topic(self.selection.topics.get(role, ""))
            self.fixes.add(stamp, conventions.read_fix(message, is_ardupilot))
        elif role == "gimbal":
            self.gimbal.add(stamp, conventions.read_gimbal(message, self._settings.gimbal_frame))
            self.gimbal_clock.add_stamp(stamp, receive_time)
        else:
            self.poses.add(stamp, conventions.read_pose(message))
            self.vehicle_clock.add_stamp(stamp, receive_time)
            frame = message.header.frame_id if hasattr(message, "header") else ""
            # ArduPilot's header names the vehicle's frame, not the one that the pose is in.
            if frame not in ("", "base_link", self._settings.body_frame):
                self.pose_frame = frame

    def _add_transforms(self, message: Any, is_static: bool, receive_time: int | None) -> None:
        for transform in message.transforms:
            self.transforms.add_transform(transform, is_static)
            is_body = transform.child_frame_id.lstrip("/") == self._settings.body_frame
            if is_body and not is_static and not self.poses:
                self.vehicle_clock.add_stamp(conventions.read_stamp(transform), receive_time)
