"""MAVROS', PX4's and ArduPilot's messages in ROS's conventions: east-north-up, forward-left-up.

A message may be rclpy's or a bag's; they have the same fields. PX4's have no header.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.history import Pose
from hrldet_ros.geolocation.reference import VerticalDatum
from hrldet_ros.io import messages

_FRD_TO_FLU = Rotation.from_euler("x", np.pi)
_NED_TO_ENU = Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
_PX4_POSE_FRAME_NED = 1
_PLACEHOLDER_VARIANCE = 1e4  # Publishers fill an unknown covariance with 99999 or more.
# MAVLink's GIMBAL_DEVICE_FLAGS and GIMBAL_DEVICE_ERROR_FLAGS.
_ROLL_AND_PITCH_LOCK, _YAW_LOCK, _YAW_IN_VEHICLE_FRAME, _YAW_IN_EARTH_FRAME = 12, 16, 32, 64
_GIMBAL_FAILURES = {8: "an encoder error", 256: "a running calibration"}


class InvalidSampleError(HrldetError):
    """A well-formed message whose sender has no valid value at present."""


class GimbalReference(IntEnum):
    """The frame that a gimbal's orientation is relative to."""

    BODY = 0
    HEADING = 1
    EARTH = 2
    HEADING_OR_BODY = 3
    """MAVLink specifies the heading, but PX4 reports an unstabilized servo mount's body angles."""


class Fix(NamedTuple):
    latitude: float
    longitude: float
    altitude: float
    """Metres above `altitude_datum`, or NaN."""
    altitude_datum: VerticalDatum
    position_sigma: float
    """Along each horizontal axis, metres; 0 if not reported."""
    altitude_sigma: float


def read_stamp(message: Any) -> int:
    if hasattr(message, "header"):
        return messages.get_stamp(message)
    return 1000 * int(getattr(message, "timestamp_sample", 0) or message.timestamp)


def read_pose(message: Any) -> Pose:
    if hasattr(message, "header"):
        if message.header.frame_id.endswith("_ned"):
            raise HrldetError(
                f"its frame_id is {message.header.frame_id}; expected an east-north-up pose"
            )
        pose = getattr(message.pose, "pose", message.pose)
        point = pose.position
        if message.header.frame_id == "base_link" and not (point.x or point.y or point.z):
            # ArduPilot publishes the attitude alone until its estimator has a position.
            raise InvalidSampleError("its position is zero (no position estimate or GNSS fix)")
        variance = max(message.pose.covariance[0:8:7]) if pose is not message.pose else 0
        sigma = _compute_sigma(variance if variance < _PLACEHOLDER_VARIANCE else 0)
        return create_pose(point, pose.orientation)._replace(position_sigma=sigma)
    if getattr(message, "pose_frame", None) != _PX4_POSE_FRAME_NED:
        raise HrldetError("VehicleOdometry must be PX4 1.14's or later, in the NED frame")
    rotation = _NED_TO_ENU * Rotation.from_quat(_check_quaternion(np.roll(message.q, -1)))
    north, east, down = _check_position(np.array(message.position, float))
    sigma = _compute_sigma(max(getattr(message, "position_variance", (0, 0))[:2]))
    quaternion = (rotation * _FRD_TO_FLU).as_quat()
    return Pose(np.array([east, north, -down]), quaternion, message.reset_counter, sigma)


def create_pose(point: Any, quaternion: Any) -> Pose:
    """From geometry_msgs' Point or Vector3, and Quaternion."""
    position = _check_position(np.array([point.x, point.y, point.z], float))
    return Pose(position, _read_quaternion(quaternion))


def read_gimbal(message: Any, gimbal_frame: str) -> Pose:
    """The orientation, with its `GimbalReference` as the epoch."""
    if hasattr(message, "quaternion"):
        quaternion = _read_quaternion(message.quaternion)
        reference = _parse_gimbal_frame(gimbal_frame)
        is_frd = gimbal_frame.endswith(("frd", "ned"))
    else:  # MAVROS copies MAVLink's quaternion and flags without conversion.
        for flag, failure in _GIMBAL_FAILURES.items():
            if message.failure_flags & flag:
                raise InvalidSampleError(f"it reports {failure}")
        if hasattr(message, "header"):
            quaternion, flags = _read_quaternion(message.q), message.flags
        else:
            quaternion, flags = _check_quaternion(np.roll(message.q, -1)), message.device_flags
        reference, is_frd = _parse_gimbal_flags(flags, gimbal_frame), True
    if is_frd:
        parent = _NED_TO_ENU if reference == GimbalReference.EARTH else _FRD_TO_FLU
        quaternion = (parent * Rotation.from_quat(quaternion) * _FRD_TO_FLU).as_quat()
    return Pose(np.zeros(3), quaternion, reference)


def read_fix(message: Any, is_ardupilot: bool) -> Fix:
    """ArduPilot's DDS altitudes are above the geoid, although the types specify the ellipsoid."""
    datum: VerticalDatum = "geoid" if is_ardupilot else "ellipsoid"
    if hasattr(message, "status"):
        if message.status.status < 0:
            raise InvalidSampleError(f"its status is {message.status.status} (no GNSS fix)")
        variances = getattr(message, "position_covariance", np.zeros(9))
        sigmas = _compute_sigma(max(variances[0], variances[4])), _compute_sigma(variances[8])
        fix = Fix(message.latitude, message.longitude, message.altitude, datum, *sigmas)
    elif hasattr(message, "header"):
        point = message.pose.position
        fix = Fix(point.latitude, point.longitude, point.altitude, datum, 0.0, 0.0)
    elif not getattr(message, "lat_lon_valid", True):
        raise InvalidSampleError("lat_lon_valid is false (no GNSS fix)")
    else:
        altitude = message.alt if getattr(message, "alt_valid", True) else np.nan
        # PX4's eph is the root of the sum of the two horizontal variances.
        eph, epv = (getattr(message, name, 0.0) for name in ("eph", "epv"))
        sigmas = _compute_sigma(eph**2 / 2), _compute_sigma(epv**2)
        fix = Fix(message.lat, message.lon, altitude, "geoid", *sigmas)
    if not (any(fix[:2]) and abs(fix.latitude) <= 90 and abs(fix.longitude) <= 180):
        raise InvalidSampleError("its coordinates are zero or invalid (no GNSS fix)")
    return fix


def _parse_gimbal_frame(gimbal_frame: str) -> GimbalReference:
    if not gimbal_frame:
        raise HrldetError("a QuaternionStamped needs `gimbal_frame`, its reference frame")
    if gimbal_frame in ("enu", "ned"):
        return GimbalReference.EARTH
    return GimbalReference.BODY if gimbal_frame.startswith("body") else GimbalReference.HEADING


def _parse_gimbal_flags(flags: int, gimbal_frame: str) -> GimbalReference:
    """As GIMBAL_DEVICE_ATTITUDE_STATUS specifies. `gimbal_frame` decides only what flags omit."""
    if flags & _YAW_IN_EARTH_FRAME and flags & _YAW_IN_VEHICLE_FRAME:
        raise InvalidSampleError("its flags put the yaw in both the vehicle and the earth frame")
    if flags & _YAW_IN_EARTH_FRAME or (flags & _YAW_LOCK and not flags & _YAW_IN_VEHICLE_FRAME):
        return GimbalReference.EARTH
    if flags & _ROLL_AND_PITCH_LOCK:
        return GimbalReference.HEADING
    if gimbal_frame and not (flags & _YAW_IN_VEHICLE_FRAME and gimbal_frame in ("enu", "ned")):
        return _parse_gimbal_frame(gimbal_frame)
    return GimbalReference.HEADING_OR_BODY


def _compute_sigma(variance: float) -> float:
    return float(np.sqrt(variance)) if 0 < variance < np.inf else 0.0


def _read_quaternion(quaternion: Any) -> Array:
    return _check_quaternion(np.array([quaternion.x, quaternion.y, quaternion.z, quaternion.w]))


def _check_quaternion(quaternion: Array) -> Array:
    if not 0.5 < np.dot(quaternion, quaternion) < 2:
        raise InvalidSampleError("its orientation is zero or NaN")
    return quaternion.astype(float)


def _check_position(position: Array) -> Array:
    if not np.abs(position).max() < 1e8:
        raise InvalidSampleError("its position is NaN or out of range (no position estimate)")
    return position
