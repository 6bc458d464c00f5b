"""Telemetry messages, and a pinhole projection that shares no code with the product."""

from types import SimpleNamespace as Fields

import numpy as np
from scipy.spatial.transform import Rotation

from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.data import synthetic_flight
from hrldet_ros.geolocation.locator import Locator
from hrldet_ros.io import messages
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.messages import create_message

IMAGE_SIZE, FOCAL_LENGTH, PIXEL = (1000, 800), 900.0, (730.0, 310.0)
BOXES = np.array([[PIXEL[0] - 1, PIXEL[1] - 1, PIXEL[0] + 1, PIXEL[1] + 1]])
NOW, POSITION, NADIR = 100.0, np.array([10.0, 20.0, 80.0]), {"mount_rpy": (0, 90, 0)}
OPTICAL = Rotation.from_euler("xyz", (-90, 0, -90), degrees=True)  # As in REP 103.
TF, TF_STATIC = (Topic(name, "tf2_msgs/msg/TFMessage") for name in ("/tf", "/tf_static"))


def create_rotation(roll=0.0, pitch=0.0, yaw=0.0):
    return Rotation.from_euler("xyz", (roll, pitch, yaw), degrees=True)


def to_stamp(seconds):
    return round(seconds * 1e9)


def compute_ray(camera_rotation, pixel=PIXEL):
    right, down = np.subtract(pixel, np.divide(IMAGE_SIZE, 2)) / FOCAL_LENGTH
    return camera_rotation.apply((1, -right, -down))


def compute_ground_point(origin, camera_rotation):
    ray = compute_ray(camera_rotation)
    return origin - ray * origin[2] / ray[2]


def build_quaternion(rotation):
    return create_message("geometry_msgs/msg/Quaternion", *rotation.as_quat())


def build_pose(seconds, position, rotation, frame_id="map"):
    point = create_message("geometry_msgs/msg/Point", *position)
    pose = create_message("geometry_msgs/msg/Pose", point, build_quaternion(rotation))
    header = messages.create_header(to_stamp(seconds), frame_id)
    return create_message(synthetic_flight.POSE.message_type, header, pose)


def build_fix(seconds, latitude=47.0, longitude=8.0, altitude=500.0, status=0, variance=0.0):
    header, covariance = messages.create_header(to_stamp(seconds), ""), variance * np.eye(3).ravel()
    status = create_message("sensor_msgs/msg/NavSatStatus", status, 1)
    fields = header, status, latitude, longitude, altitude, covariance, 2
    return create_message(synthetic_flight.FIX.message_type, *fields)


def build_tf(seconds, *edges):
    """Each edge is a parent, a child, a translation and a rotation."""
    transforms = []
    for parent, child, translation, rotation in edges:
        vector = create_message("geometry_msgs/msg/Vector3", *map(float, translation))
        transform = create_message(
            "geometry_msgs/msg/Transform", vector, build_quaternion(rotation)
        )
        header = messages.create_header(to_stamp(seconds), parent)
        transforms.append(
            create_message("geometry_msgs/msg/TransformStamped", header, child, transform)
        )
    return create_message(TF.message_type, transforms)


def create_locator(frame_id="camera", **settings):
    (width, height), locator = IMAGE_SIZE, Locator(GroundSettings(**settings))
    k = [FOCAL_LENGTH, 0, (width - 1) / 2, 0, FOCAL_LENGTH, (height - 1) / 2, 0, 0, 1]
    info = Fields(header=messages.create_header(0, frame_id), width=width, height=height, k=k, d=())
    info.roi = Fields(x_offset=0, y_offset=0, width=0, height=0)
    info.binning_x, info.binning_y, info.distortion_model = 0, 0, ""
    locator.telemetry.add_message("camera_info", info)
    return locator


def locate_box(locator, seconds=NOW):
    return locator.locate_boxes(BOXES, IMAGE_SIZE, to_stamp(seconds))


def assert_position(ground, expected, tolerance=0.005):
    np.testing.assert_allclose(ground.positions[0], expected, atol=tolerance)


def convert_flight_to_tf(flight, keep_pose_topic=False):
    """The topics and messages of a synthetic `flight`, with its mount and its poses in tf."""
    mount = "base_link", "camera", (0, 0, 0), create_rotation(pitch=90) * OPTICAL
    content = [
        Message(TF_STATIC.name, flight[0].time, messages.serialize_message(build_tf(0, mount)))
    ]
    for message in flight:
        if message.topic == synthetic_flight.POSE.name and not keep_pose_topic:
            pose = messages.deserialize_cdr(message.data, synthetic_flight.POSE.message_type).pose
            position = pose.position.x, pose.position.y, pose.position.z
            edge = "map", "base_link", position, create_rotation(yaw=90)
            data = messages.serialize_message(build_tf(message.time / 1e9, edge))
            message = Message(TF.name, message.time, data)
        content.append(message)
    return [*synthetic_flight.TOPICS, TF, TF_STATIC], content
