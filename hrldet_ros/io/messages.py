"""CDR serialization of ROS 2 messages, for the nodes and for bags. It needs no ROS installation."""

import functools
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.definitions import PX4_MSGS, VISION_MSGS
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
IMAGE_TYPES = (IMAGE, COMPRESSED_IMAGE)
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
DETECTIONS = "vision_msgs/msg/Detection2DArray"
DETECTIONS_3D = "vision_msgs/msg/Detection3DArray"
LABEL_INFO = "vision_msgs/msg/LabelInfo"


@functools.cache
def get_default_typestore() -> Typestore:
    store = get_typestore(Stores.ROS2_JAZZY)
    for package, messages in (("vision_msgs", VISION_MSGS), ("px4_msgs", PX4_MSGS)):
        for name, fields in messages.items():
            store.register(get_types_from_msg(fields, f"{package}/msg/{name}"))
    return store


def create_message(message_type: str, *values: Any, **fields: Any) -> Any:
    """Create a message of `message_type`, such as `std_msgs/msg/Header`."""
    return get_default_typestore().types[message_type](*values, **fields)


def serialize_message(message: Any) -> bytes:
    return bytes(get_default_typestore().serialize_cdr(message, message.__msgtype__))


def serialize_fields(message_type: str, *values: Any) -> bytes:
    return serialize_message(create_message(message_type, *values))


def deserialize_cdr(data: bytes, message_type: str, store: Typestore | None = None) -> Any:
    """Return the message. Its arrays are views of `data`, not copies."""
    try:
        return (store or get_default_typestore()).deserialize_cdr(data, message_type)
    except Exception as error:  # The generated deserializer raises many exception types.
        raise HrldetError(f"{len(data)} bytes are not a whole {message_type} message") from error


def create_header(stamp: int, frame_id: str) -> Any:
    time = create_message("builtin_interfaces/msg/Time", *divmod(stamp, NANOSECONDS_PER_SECOND))
    return create_message("std_msgs/msg/Header", time, frame_id)


def get_stamp(message: Any) -> int:
    return int(message.header.stamp.sec * NANOSECONDS_PER_SECOND + message.header.stamp.nanosec)


def create_label_info(labels: tuple[str, ...], threshold: float, stamp: int) -> bytes:
    classes = [create_message("vision_msgs/msg/VisionClass", *entry) for entry in enumerate(labels)]
    return serialize_fields(LABEL_INFO, create_header(stamp, ""), classes, threshold)


def get_sibling_topic(image_topic: str, name: str) -> str:
    """Return the topic `name` of the camera that publishes `image_topic`."""
    return f"{image_topic.removesuffix('/compressed').rpartition('/')[0]}/{name}"
