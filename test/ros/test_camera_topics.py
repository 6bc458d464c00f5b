"""A camera that advertises both a raw and a compressed topic."""

from itertools import permutations
from types import SimpleNamespace

import pytest

pytest.importorskip("rclpy")
import cv2
from rclpy.qos import QoSProfile
from ros_harness import CAMERA_TOPIC, FakeCamera, assert_message_equal
from sensor_msgs.msg import CompressedImage, Image

from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_compressed_image_message, create_image_message
from hrldet_ros.ros import inputs

COMPRESSED_TOPIC = f"{CAMERA_TOPIC}/compressed"
MESSAGE_TYPES = {CAMERA_TOPIC: messages.IMAGE, COMPRESSED_TOPIC: messages.COMPRESSED_IMAGE}


class FakeNode:
    """The part of a node that `CameraSubscription` uses, with a simulated clock."""

    def __init__(self):
        self.callbacks, self.time, self.frame_index = {}, 0.0, 0
        self.delivered = []
        self.camera = inputs.CameraSubscription(self, CAMERA_TOPIC, self._record_frame)

    def resolve_topic_name(self, topic):
        return topic

    def get_publishers_info_by_topic(self, topic):
        return [SimpleNamespace(topic_type=MESSAGE_TYPES[topic], qos_profile=QoSProfile(depth=1))]

    def create_subscription(self, _message_class, topic, callback, _qos, raw):
        self.callbacks[topic] = callback
        return topic

    def destroy_subscription(self, topic):
        del self.callbacks[topic]

    def publish_frames(self, topics, frame_count, poll_count=1):
        """Publish each frame on `topics` in turn, after `poll_count` polls 0.1 s apart."""
        for _ in range(frame_count):
            for _ in range(poll_count):
                self.time += 0.1
                self.camera.update_subscriptions(True)
            self.frame_index += 1
            data = messages.serialize_message(messages.create_header(self.frame_index, ""))
            for topic in topics:
                self.callbacks.get(topic, lambda _: None)(data)

    def _record_frame(self, data, message_type):
        stamp = messages.deserialize_cdr(data, "std_msgs/msg/Header").stamp.nanosec
        self.delivered.append((stamp, message_type))


@pytest.fixture
def node(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(inputs, "time", clock)
    fake_node = FakeNode()
    clock.monotonic = lambda: fake_node.time
    return fake_node


@pytest.mark.parametrize("topics", [*permutations(MESSAGE_TYPES)])
@pytest.mark.parametrize("poll_count", [1, 30], ids=["10 Hz", "every 3 s"])
def test_active_raw_topic_delivers_every_frame_once(node, topics, poll_count):
    node.publish_frames(topics, 30, poll_count)
    assert node.delivered == [(index, messages.IMAGE) for index in range(1, 31)]
    assert (COMPRESSED_TOPIC in node.callbacks) == (poll_count == 30)


@pytest.mark.parametrize("topics", [*permutations(MESSAGE_TYPES)])
def test_subscription_switches_to_compressed_frames_and_back(node, topics):
    node.publish_frames([COMPRESSED_TOPIC], 20)
    node.delivered.clear()
    for _ in range(3):  # A network that drops most raw frames.
        node.publish_frames(topics, 1)
        node.publish_frames([COMPRESSED_TOPIC], 9)
    assert node.delivered == [(index, messages.COMPRESSED_IMAGE) for index in range(21, 51)]
    node.publish_frames(topics, 10)
    assert [index for index, _ in node.delivered] == list(range(21, 61))
    assert node.delivered[-1] == (60, messages.IMAGE)
    assert list(node.callbacks) == [CAMERA_TOPIC]


def test_single_compressed_frame_is_delivered(node):
    node.publish_frames([COMPRESSED_TOPIC], 1, poll_count=20)
    node.publish_frames([], 1, poll_count=20)
    assert node.delivered == [(1, messages.COMPRESSED_IMAGE)]


def test_node_detects_on_usb_cam_in_mjpeg_mode(harness, detector, aerial_image):
    jpeg = cv2.imencode(".jpg", aerial_image)[1]
    harness.start_node(track=False, follow=False)
    camera = FakeCamera(harness)
    harness.node.create_publisher(Image, CAMERA_TOPIC, 1)  # Advertised, but never published.
    camera.replace_publisher(CompressedImage, COMPRESSED_TOPIC, create_compressed_image_message)
    expected = detector(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    assert len(expected)
    assert_message_equal(camera.publish_and_wait(jpeg.tobytes()), expected)
    camera.replace_publisher(Image, CAMERA_TOPIC, create_image_message)
    assert camera.publish_and_wait(aerial_image).detections
