"""Subscriptions that match their publishers' type and QoS, and describe missing input."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from hrldet_ros.io import messages
from hrldet_ros.ros.message_types import get_message_class

_TopicProfile = tuple[str, str, bool, bool]
"""Topic, type, and whether its publishers are all reliable and all latched."""
_RAW_TIMEOUT_SECONDS = 1.0
_HOLD_SECONDS = 0.5
_STAMP_BYTES = slice(4, 12)  # Of a serialized message that starts with a header.


def list_published_topics(node: Node) -> dict[str, str]:
    """Return the message type of each topic that has a publisher."""
    topics = node.get_topic_names_and_types()
    return {name: types[0] for name, types in topics if node.count_publishers(name)}


class AdaptiveSubscription:
    """One subscription, recreated whenever its publishers' type or QoS changes."""

    def __init__(self, node: Node, depth: int, raw: bool) -> None:
        self.publisher_profile: _TopicProfile | None = None
        self._node, self._depth, self._raw = node, depth, raw
        self._subscription: Any = None

    def match_publishers(
        self, profile: _TopicProfile | None, callback: Callable[[Any], None]
    ) -> None:
        if profile == self.publisher_profile:
            return
        self.close()
        if profile:
            topic, message_type, is_reliable, is_latched = profile
            qos = QoSProfile(depth=self._depth)
            qos.reliability = ReliabilityPolicy["RELIABLE" if is_reliable else "BEST_EFFORT"]
            qos.durability = DurabilityPolicy["TRANSIENT_LOCAL" if is_latched else "VOLATILE"]
            self._subscription = self._node.create_subscription(
                get_message_class(message_type), topic, callback, qos, raw=self._raw
            )
            self.publisher_profile = profile

    def close(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._subscription = self.publisher_profile = None


def find_publisher_profile(node: Node, topic: str, types: tuple[str, ...]) -> _TopicProfile | None:
    publishers = [p for p in node.get_publishers_info_by_topic(topic) if p.topic_type in types]
    if not publishers:
        return None
    policies = [publisher.qos_profile for publisher in publishers]
    is_reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in policies)
    is_latched = all(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in policies)
    return topic, publishers[0].topic_type, is_reliable, is_latched


class CameraSubscription:
    """Passes each image message to `on_frame` as serialized bytes, with its message type.

    It reads `topic`, and `topic/compressed` while only that carries frames. A publisher may be
    silent: usb_cam in MJPEG mode advertises both and never publishes a raw frame. The compressed
    topic is subscribed only after a timeout, since a subscriber makes image_transport encode JPEG.
    """

    def __init__(self, node: Node, topic: str, on_frame: Callable[[bytes, str], None]) -> None:
        self.topic = node.resolve_topic_name(topic)
        self._node, self._on_frame = node, on_frame
        self._raw, self._compressed = (AdaptiveSubscription(node, 1, raw=True) for _ in range(2))
        self._held_frame: tuple[str, bytes] | None
        self._reset_selection()

    def update_subscriptions(self, is_enabled: bool) -> None:
        """Unsubscribe unless `is_enabled`, because even an unused frame is copied on both sides."""
        if not is_enabled:
            self.close()
            return
        raw_profile, compressed_profile = self._find_publisher_profiles()
        if compressed_profile and not raw_profile:
            self._uses_compressed = True
        elif raw_profile and not (compressed_profile and self._raw.publisher_profile):
            self._reset_selection()
        # A subscription without a publisher is kept, because its last frame may be in transit.
        if raw_profile:
            self._raw.match_publishers(raw_profile, partial(self._receive_raw, raw_profile[1]))
        if not self._uses_compressed and time.monotonic() - self._raw_time < _RAW_TIMEOUT_SECONDS:
            self._compressed.close()
        elif compressed_profile:
            callback = partial(self._receive_compressed, compressed_profile[1])
            self._compressed.match_publishers(compressed_profile, callback)
        if self._held_frame and time.monotonic() - self._hold_time > _HOLD_SECONDS:
            frame, self._held_frame, self._uses_compressed = self._held_frame, None, True
            self._receive_compressed(*frame)

    def close(self) -> None:
        self._raw.close()
        self._compressed.close()
        self._reset_selection()

    def describe_missing_input(self) -> str:
        """Return why no frame can arrive, or an empty string if the camera has a publisher."""
        if any(self._find_publisher_profiles()):
            return ""
        topics = list_published_topics(self._node)
        all_images = [name for name in sorted(topics) if topics[name] in messages.IMAGE_TYPES]
        image_topics = [name for name in all_images if "/hrldet/" not in name]
        problem = f"nobody publishes {self.topic}"
        if self.topic in topics:
            problem = f"{self.topic} is {topics[self.topic]}, not an image"
        if image_topics:
            return f"{problem}; set `image` to one of {', '.join(image_topics)}"
        return f"{problem}, and there is no image topic: check the camera and ROS_DOMAIN_ID"

    def _find_publisher_profiles(self) -> list[_TopicProfile | None]:
        topics = (self.topic, f"{self.topic}/compressed")
        return [find_publisher_profile(self._node, topic, messages.IMAGE_TYPES) for topic in topics]

    def _reset_selection(self) -> None:
        self._raw_time = self._hold_time = time.monotonic()
        self._uses_compressed = False
        self._held_frame = None
        self._compressed_count = 0  # Since the last raw frame.
        self._compressed_stamp = b""

    def _receive_raw(self, message_type: str, data: bytes) -> None:
        if self._uses_compressed and self._compressed_count > 1:
            self._compressed_count = 0  # Keep using compressed: later raw frames may be lost too.
            return
        is_duplicate = data[_STAMP_BYTES] == self._compressed_stamp
        self._reset_selection()
        if not is_duplicate:
            self._on_frame(data, message_type)

    def _receive_compressed(self, message_type: str, data: bytes) -> None:
        if self._uses_compressed:
            self._compressed_count += 1
            self._compressed_stamp = data[_STAMP_BYTES]
            self._on_frame(data, message_type)
        elif time.monotonic() - self._raw_time >= _RAW_TIMEOUT_SECONDS:
            # Hold it, because a slow camera's raw copy of this frame may be about to arrive.
            if not self._held_frame:
                self._hold_time = time.monotonic()
            self._held_frame = message_type, data
