"""A flight over the synthetic scene as bag messages: images, calibration and MAVROS telemetry."""

from collections.abc import Iterator

import cv2
import numpy as np
import pymap3d

from hrldet_ros.common.arrays import Array
from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.data.synthetic_scene import PIXELS_PER_METER, VIEW_SIZE, SyntheticScene
from hrldet_ros.io import messages
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.image_messages import create_compressed_image_message
from hrldet_ros.io.messages import create_header, create_message, serialize_fields
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

TOPICS = IMAGE, INFO, POSE, FIX = (
    Topic(f"{CAMERA_TOPIC}/compressed", messages.COMPRESSED_IMAGE),
    Topic("/camera/camera_info", messages.CAMERA_INFO),
    Topic("/mavros/local_position/pose", "geometry_msgs/msg/PoseStamped"),
    Topic("/mavros/global_position/global", "sensor_msgs/msg/NavSatFix"),
)
MOUNT_RPY = (0.0, 90.0, 0.0)
ORIGIN = (47.3977, 8.5456)
"""Latitude and longitude of the scene's top-left corner. Its top is north."""
_HEIGHT = 80.0  # Meters.
_RATE = 10  # Hz.


def generate_flight_messages(frame_count: int) -> Iterator[Message]:
    """Yield a level flight, heading north, with a nadir camera."""
    for index, view in enumerate(SyntheticScene().render_flight(frame_count)):
        stamp = NANOSECONDS_PER_SECOND + index * NANOSECONDS_PER_SECOND // _RATE
        camera, world = create_header(stamp, "camera"), create_header(stamp, "map")
        east, north = view.center * (1, -1) / PIXELS_PER_METER
        yield Message(POSE.name, stamp, _serialize_pose(world, east, north))
        yield Message(FIX.name, stamp, _serialize_fix(world, east, north))
        yield Message(INFO.name, stamp, _serialize_camera_info(camera))
        jpeg = cv2.imencode(".jpg", view.image)[1].tobytes()
        yield Message(IMAGE.name, stamp, create_compressed_image_message(jpeg, camera))


def _serialize_pose(header: object, east: float, north: float) -> bytes:
    position = create_message("geometry_msgs/msg/Point", east, north, _HEIGHT)
    facing_north = create_message("geometry_msgs/msg/Quaternion", 0.0, 0.0, 0.5**0.5, 0.5**0.5)
    pose = create_message("geometry_msgs/msg/Pose", position, facing_north)
    return serialize_fields(POSE.message_type, header, pose)


def _serialize_fix(header: object, east: float, north: float) -> bytes:
    coordinates = pymap3d.enu2geodetic(east, north, _HEIGHT, *ORIGIN, 0.0)
    status = create_message("sensor_msgs/msg/NavSatStatus", 0, 1)
    return serialize_fields(FIX.message_type, header, status, *coordinates, np.zeros(9), 0)


def _serialize_camera_info(header: object) -> bytes:
    (width, height), focal = VIEW_SIZE, _HEIGHT * PIXELS_PER_METER
    k: Array = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
    matrices = (k.ravel(), np.eye(3).ravel(), (k @ np.eye(3, 4)).ravel())
    roi = create_message("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
    fields = (header, height, width, "plumb_bob", np.zeros(5), *matrices, 0, 0, roi)
    return serialize_fields(INFO.message_type, *fields)
