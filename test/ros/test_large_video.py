"""The node on large frames: dropped frames, unsearched regions, and markers of many objects."""

from unittest.mock import MagicMock

import numpy as np
import pytest
from helpers import create_detections

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from ros_harness import FakeCamera

from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_image_message
from hrldet_ros.ros import channel
from hrldet_ros.ros.markers import MarkerBuilder
from hrldet_ros.structures.ground import GroundPositions


def test_the_stream_gets_the_count_of_dropped_frames(monkeypatch):
    monkeypatch.setattr(channel, "CameraSubscription", subscribe := MagicMock())
    stream, frames = MagicMock(locator=None), []
    subject = channel.CameraChannel(MagicMock(), "", "/camera", stream, MagicMock(), frames.append)
    data = create_image_message(np.zeros((8, 8, 3), np.uint8), messages.create_header(1, ""))
    for _ in range(6):
        subscribe.call_args.args[2](data, messages.IMAGE)
    for index in (0, 4, 5):
        subject.process_frame(frames[index])
    assert [call.args[2] for call in stream.call_args_list] == [0, 3, 0]


def test_unsearched_regions_are_a_diagnostic_value_and_a_warning(harness, aerial_image):
    harness.start_node(budget_ms=0.001)
    camera, image = FakeCamera(harness), np.hstack([aerial_image] * 2)
    values = harness.wait_for_diagnostic("were not searched", lambda: camera.publish_frame(image))
    assert values["level"] == DiagnosticStatus.WARN
    assert int(values["unsearched_regions"]) > 0


def test_every_object_has_a_marker_but_their_count_is_bounded():
    count = 5_000
    positions, covariances = (
        np.arange(3.0 * count).reshape(-1, 3),
        np.tile(np.eye(3), (count, 1, 1)),
    )
    ground = GroundPositions("map", positions, covariances, np.full((count, 2), np.nan))
    detections = create_detections(
        np.zeros((count, 4)), classes=np.arange(count) % 2, ground=ground
    )
    markers = MarkerBuilder()(detections).markers
    points = [marker.pose.position for marker in markers if marker.ns == "objects"]
    points += [point for marker in markers for point in marker.points]
    assert sorted(point.x for point in points) == positions[:, 0].tolist()
    assert len(markers) < 2_000
