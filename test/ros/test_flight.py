"""Bags played into a running node: the player, RViz's topics and the demo."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

pytest.importorskip("rclpy")
from geometry_msgs.msg import PoseStamped
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from ros_harness import SMALL_SEARCH
from sensor_msgs.msg import Image
from telemetry_helpers import convert_flight_to_tf
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from hrldet_ros import Stream
from hrldet_ros.data import synthetic_flight
from hrldet_ros.io import messages
from hrldet_ros.io.bags.records import Topic
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.detection_messages import read_detections
from hrldet_ros.io.images import write_image
from hrldet_ros.io.sources import open_source
from hrldet_ros.pipeline.replay import replay_source

RVIZ_CONFIG = yaml.safe_load((Path(__file__).parents[2] / "config/drone.rviz").read_text())
DISPLAY_MESSAGE_CLASSES = {
    "rviz_default_plugins/Image": Image,
    "rviz_default_plugins/MarkerArray": MarkerArray,
}
SETPOINT_TOPIC = Topic("/mavros/setpoint_position/local", synthetic_flight.POSE.message_type)
FRAME_COUNT = 20


@pytest.fixture(scope="module")
def bag_path(tmp_path_factory):
    content = list(synthetic_flight.generate_flight_messages(FRAME_COUNT))
    content.append(content[-4]._replace(topic=SETPOINT_TOPIC.name))
    path = tmp_path_factory.mktemp("flight") / "bag"
    write_bag(path, [*synthetic_flight.TOPICS, SETPOINT_TOPIC], content)
    return path


def test_node_results_equal_a_replay_of_the_same_frames(harness, detector, bag_path):
    harness.start_node(mount_rpy=[0, 90, 0])
    received = harness.subscribe_to(Detection2DArray, "/hrldet/search/detections")
    ground_arrays = harness.subscribe_to(Detection2DArray, "/hrldet/search/ground")
    setpoints = harness.subscribe_to(PoseStamped, SETPOINT_TOPIC.name)
    player = harness.start_player(bag_path)
    harness.wait_until(lambda: player.poll() is not None)
    harness.wait_for_diagnostic("nobody publishes")
    assert (player.returncode, setpoints) == (0, [])

    arrays_by_stamp = {messages.get_stamp(array): array for array in received}
    ground_by_stamp = {messages.get_stamp(array): array for array in ground_arrays}
    assert min(len(arrays_by_stamp), len(ground_by_stamp)) >= 3
    with open_source(bag_path) as source:
        stream = Stream(detector, mount_rpy=synthetic_flight.MOUNT_RPY)
        stream.attach_source(source)
        source.frames = (frame for frame in source.frames if frame.stamp in arrays_by_stamp)
        for result in replay_source(source, stream):
            expected, actual = result.detections, arrays_by_stamp.pop(result.frame.stamp)
            np.testing.assert_allclose(read_detections(actual, "").boxes, expected.boxes, atol=0.01)
            assert [int(detection.id) for detection in actual.detections] == expected.ids.tolist()
            if array := ground_by_stamp.get(result.frame.stamp):
                points = [entry.results[0].pose.pose.position for entry in array.detections]
                np.testing.assert_allclose(
                    [(p.x, p.y, p.z) for p in points], expected.ground.positions, atol=0.5
                )
    assert not arrays_by_stamp


def test_node_without_parameters_locates_by_tf_as_replay_does(harness, detector, tmp_path):
    content = list(synthetic_flight.generate_flight_messages(FRAME_COUNT))
    write_bag(tmp_path / "bag", *convert_flight_to_tf(content))
    harness.start_node()
    arrays = harness.subscribe_to(Detection3DArray, "/hrldet/search/detections_3d")
    player = harness.start_player(tmp_path / "bag", "--loop", "--speed", 0.5)
    array = harness.wait_until(lambda: next((array for array in arrays if array.detections), None))
    player.terminate()
    with open_source(tmp_path / "bag") as source:
        stream = Stream(detector)
        stream.attach_source(source)
        frame = next(frame for frame in source.frames if frame.stamp == messages.get_stamp(array))
        expected = stream(frame.decode(), frame.stamp).ground.positions
    assert array.header.frame_id == "map"
    points = [detection.bbox.center.position for detection in array.detections]
    distances = [np.linalg.norm(expected - (p.x, p.y, p.z), axis=1).min() for p in points]
    assert np.median(distances) < 0.5
    assert all(detection.id for detection in array.detections)


def test_node_names_the_missing_input_to_a_subscriber_of_positions(harness, bag_path):
    harness.start_node(**SMALL_SEARCH)
    harness.subscribe_to(Detection3DArray, "/hrldet/search/detections_3d")
    harness.start_player(bag_path, "--loop")
    harness.wait_for_diagnostic("no ground positions: the camera's mount is unknown")


def to_enum_name(text):
    return text.upper().replace(" ", "_")


def test_every_rviz_display_receives_messages(harness, bag_path):
    manager, received = RVIZ_CONFIG["Visualization Manager"], {}
    for display in manager["Displays"]:
        if topic := display.get("Topic"):
            qos = QoSProfile(depth=topic["Depth"])
            qos.reliability = ReliabilityPolicy[to_enum_name(topic["Reliability Policy"])]
            qos.durability = DurabilityPolicy[to_enum_name(topic["Durability Policy"])]
            message_class = DISPLAY_MESSAGE_CLASSES[display["Class"]]
            received[topic["Value"]] = harness.subscribe_to(message_class, topic["Value"], qos)
    harness.start_node(mount_rpy=[0, 90, 0])
    harness.start_player(bag_path, "--loop", "--speed", 0.5)
    harness.wait_until(lambda: min(map(len, received.values())) >= 3)

    updates = [array.markers for array in received["/hrldet/search/markers"]]
    for marker in (marker for markers in updates for marker in markers):
        assert marker.header.frame_id == manager["Global Options"]["Fixed Frame"]
        assert (marker.action, marker.lifetime.sec >= 2) == (Marker.ADD, True)
    first, second = ({(m.ns, m.id): m.pose.position for m in markers} for markers in updates[1:3])
    displacements = [abs(first[key].x - second[key].x) for key in first.keys() & second.keys()]
    assert np.median(displacements) < 0.5  # The vehicles are parked, and keep their marker ids.


def run_demo(source, output_directory, *arguments):
    """Return the summary of `search_node`, and the frame count of its video."""
    command = [sys.executable, "-m", "hrldet_ros.ros.demo", source, output_directory, *arguments]
    subprocess.run(list(map(str, command)), check=True, timeout=300)
    with open_source(output_directory / "annotated.mp4") as video:
        summary = json.loads((output_directory / "summary.json").read_text())
        assert summary["router"]["frames"] == summary["search"]["frames"]
        return summary["search"], sum(1 for _ in video.frames)


def test_demo_on_the_synthetic_flight(router, tmp_path):
    summary, frame_count = run_demo("", tmp_path, 10)
    assert summary["frames"] == frame_count == 10
    assert summary["detections"]["car"] > 30
    assert summary["tracks_with_ground_position"] > 5
    assert json.loads((tmp_path / "objects.geojson").read_text())["features"]


def test_demo_on_stills_of_several_sizes(router, aerial_image, tmp_path):
    (tmp_path / "stills").mkdir()
    for index, (width, height) in enumerate([(640, 360), (1280, 720), (333, 500)]):
        write_image(tmp_path / f"stills/{index}.jpg", aerial_image[:height, :width])
    summary, frame_count = run_demo(tmp_path / "stills", tmp_path / "output")
    assert summary["frames"] == frame_count == 3
    assert sum(summary["detections"].values()) > 5
