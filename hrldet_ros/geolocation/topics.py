"""Selection of the telemetry topics, from the settings and the autopilots' default names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.io import messages

QUATERNION = "geometry_msgs/msg/QuaternionStamped"
_TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_MESSAGE_TYPES = {
    "camera_info": (messages.CAMERA_INFO,),
    "tf": _TF_TYPES,
    "tf_static": _TF_TYPES,
    "pose": (
        "geometry_msgs/msg/PoseStamped",
        "geometry_msgs/msg/PoseWithCovarianceStamped",
        "nav_msgs/msg/Odometry",
        "px4_msgs/msg/VehicleOdometry",
    ),
    "fix": (
        "sensor_msgs/msg/NavSatFix",
        "geographic_msgs/msg/GeoPoseStamped",
        "px4_msgs/msg/VehicleGlobalPosition",
    ),
    "gimbal": (
        QUATERNION,
        "mavros_msgs/msg/GimbalDeviceAttitudeStatus",
        "px4_msgs/msg/GimbalDeviceAttitudeStatus",
    ),
}
# In order of preference. The type alone is not enough: a PoseStamped may be a setpoint.
# PX4 appends a message version other than 0. ArduPilot can insert its system ID.
_DEFAULT_PATTERNS = {
    "pose": (
        r"(?:/mavros)?/local_position/pose",
        r"(?:/mavros)?/local_position/odom",
        r"/fmu/out/vehicle_odometry(?:_v\d+)?",
        r"/pose/filtered",
    ),
    "fix": (
        r"(?:/mavros)?/global_position/global",
        r"/fmu/out/vehicle_global_position(?:_v\d+)?",
        r"/navsat(?:/navsat0)?",
        r"/geopose/filtered",
    ),
}
_DEFAULT_NAMES = {
    "pose": "/mavros/local_position/pose, /fmu/out/vehicle_odometry or /ap/pose/filtered",
    "fix": "/mavros/global_position/global, /fmu/out/vehicle_global_position or /ap/navsat",
}
_ARDUPILOT_NAMESPACE = r"/ap(?:/v\d+)?"


class TopicSelection(NamedTuple):
    topics: dict[str, str]
    """By role: `camera_info`, `tf`, `tf_static`, `pose`, `fix` or `gimbal`."""
    missing: dict[str, str]
    """By role, the message for a user when that input is needed."""
    errors: list[str]
    """Why no frame can be located with these topics."""

    @property
    def has_tf(self) -> bool:
        return "tf" in self.topics or "tf_static" in self.topics


def get_configured_topics(settings: GroundSettings) -> dict[str, str]:
    """The topics that `settings` name, by role."""
    names = {role: getattr(settings, role) for role in ("camera_info", "pose", "fix", "gimbal")}
    if settings.tf:
        names |= {"tf": settings.tf, "tf_static": f"{settings.tf}_static"}
    return {role: name for role, name in names.items() if name}


def select_topics(
    settings: GroundSettings,
    image_topic: str,
    topic_types: Mapping[str, str],
    configured: Mapping[str, str] | None = None,
) -> TopicSelection:
    """`configured` is `get_configured_topics` after a node's name resolution."""
    configured = {
        "camera_info": messages.get_sibling_topic(image_topic, "camera_info"),
        **(configured or get_configured_topics(settings)),
    }
    topics: dict[str, str] = {}
    missing = {}
    for role, message_types in _MESSAGE_TYPES.items():
        candidates = sorted(name for name, type_ in topic_types.items() if type_ in message_types)
        if role in configured:
            matches = [c for c in candidates if c.lstrip("/") == configured[role].lstrip("/")]
        elif role in _DEFAULT_PATTERNS:
            matches = _match_default_topics(role, candidates, image_topic, topics.get("pose", ""))
        else:
            continue
        if matches:
            topics[role] = matches[0]
            continue
        missing[role] = f"no {role} on {configured.get(role) or _DEFAULT_NAMES[role]}"
        if candidates:
            missing[role] += f"; set `{role}` to one of {', '.join(candidates)}"
    if settings.has_mount and "pose" in topics:
        topics = {role: topic for role, topic in topics.items() if not role.startswith("tf")}
    required_roles = {"camera_info", *configured} - {"tf", "tf_static"}
    if "tf" not in topics and "tf_static" not in topics:
        required_roles.add("pose")
    errors = [missing[role] for role in missing if role in required_roles]
    selection = TopicSelection(topics, missing, errors)
    if not (settings.has_mount or selection.has_tf):
        errors.append(
            "the camera's mount is unknown; set `mount_rpy` or `gimbal` (--params), or provide "
            "the camera's frame on /tf or /tf_static"
        )
    if topic_types.get(topics.get("gimbal", "")) == QUATERNION and not settings.gimbal_frame:
        errors.append(
            f"{topics['gimbal']} is a QuaternionStamped; set `gimbal_frame` to its reference frame"
        )
    return selection


def is_ardupilot_topic(topic: str) -> bool:
    return bool(re.search(f"{_ARDUPILOT_NAMESPACE}/", topic))


def _match_default_topics(
    role: str, candidates: list[str], image_topic: str, pose_topic: str
) -> list[str]:
    """The default topics of the camera's own vehicle, the most specific namespace first."""
    matches = [
        (namespace, rank, topic)
        for topic in candidates
        for rank, pattern in enumerate(_DEFAULT_PATTERNS[role])
        if (namespace := _find_namespace(topic, pattern)) is not None
    ]
    pose_namespaces = {_find_namespace(pose_topic, p) for p in _DEFAULT_PATTERNS["pose"]} - {None}
    same_source = [match for match in matches if match[0] in pose_namespaces]
    if same_source:
        return [topic for *_, topic in sorted(same_source)]
    if any(pose_namespaces):  # A fix from outside the pose's namespace is another vehicle's.
        return []
    if len({match[0] for match in matches if is_ardupilot_topic(match[2])}) > 1:
        matches = [match for match in matches if "/ap/v" not in match[2]]
    ranked = [
        (-len(vehicle), rank, topic)
        for namespace, rank, topic in matches
        for vehicle in [re.sub(f"{_ARDUPILOT_NAMESPACE}$", "", namespace)]
        if f"/{image_topic.lstrip('/')}".startswith(f"{vehicle}/")
    ]
    return [topic for *_, topic in sorted(ranked)]


def _find_namespace(topic: str, pattern: str) -> str | None:
    match = re.fullmatch(f"(.*?){pattern}", topic)
    return match[1] if match else None
