"""Passes the search node's detections to the router node while both run the same search.

The hidden topic's name contains the stream's `result_key`, so a publisher and a subscriber match
only if their results are interchangeable. A checksum identifies the frame.
"""

import array
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.subscription import Subscription
from std_msgs.msg import Float32MultiArray, MultiArrayDimension

from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.processor import SharedResult

_QUEUE_DEPTH = 10
_RESULT_TIMEOUT_SECONDS = 0.5
_MAX_PENDING_BYTES, _MAX_PENDING_FRAMES = 80 << 20, 32


class ReceivedFrame(NamedTuple):
    camera_name: str
    data: bytes
    message_type: str
    monotonic_time: float
    receive_time: int
    """Nanoseconds on the node's clock."""
    number: int = 1
    """Counts the camera's received frames from 1, so a gap shows the dropped ones."""
    shared_result: SharedResult | None = None

    def compute_checksum(self) -> str:
        """Of the header, which has the stamp, and of a sample of the pixels."""
        return str(zlib.crc32(self.data[:256] + self.data[::4099]))


def _get_topic(camera_name: str, key: str) -> str:
    return f"hrldet/search/{camera_name}".rstrip("/") + f"/_shared_{key}"


class ResultPublisher:
    """The search node's side. Its subscriber does not count as a reason to detect."""

    def __init__(self, node: Node, camera_name: str) -> None:
        self._node, self._camera_name, self._key = node, camera_name, ""
        self._publisher: Publisher | None = None
        self._lock = threading.Lock()

    @property
    def is_sharing(self) -> bool:
        return bool(self._publisher and self._publisher.get_subscription_count())

    def set_key(self, key: str) -> None:
        """An empty `key` ends the sharing."""
        with self._lock:
            if key == self._key:
                return
            if self._publisher:
                self._node.destroy_publisher(self._publisher)
            self._key, self._publisher = key, None
            if key:
                topic = _get_topic(self._camera_name, key)
                self._publisher = self._node.create_publisher(
                    Float32MultiArray, topic, _QUEUE_DEPTH
                )

    def publish_result(self, stream: Stream, frame: ReceivedFrame, detections: Detections) -> None:
        """Called on the worker thread."""
        with self._lock:
            if not (self._publisher and self.is_sharing and stream.result_key == self._key):
                return
            rows = np.column_stack([detections.boxes, detections.scores, detections.classes])
            message = Float32MultiArray(data=array.array("f", rows.astype(np.float32).tobytes()))
            unsearched_count = detections.work.unsearched_regions if detections.work else 0
            label = f"{frame.compute_checksum()} {unsearched_count}"
            message.layout.dim = [MultiArrayDimension(label=label, size=len(rows))]
            self._publisher.publish(message)


class ResultSubscriber:
    """The router node's side. While results arrive, a frame is enqueued together with its result,
    and the frames that the search node dropped are dropped here too."""

    def __init__(
        self, node: Node, camera_name: str, enqueue_frame: Callable[[ReceivedFrame], None]
    ) -> None:
        self.is_sharing, self.dropped_count = False, 0
        self._node, self._camera_name, self._enqueue_frame = node, camera_name, enqueue_frame
        self._key, self._last_number, self._pending_since = "", 0, 0.0
        self._subscription: Subscription | None = None
        self._frames: deque[ReceivedFrame] = deque(maxlen=_MAX_PENDING_FRAMES)

    def set_key(self, key: str) -> None:
        """Call periodically: it also ends the sharing when a result is overdue."""
        is_overdue = time.monotonic() - self._pending_since > _RESULT_TIMEOUT_SECONDS
        if self._frames and (key != self._key or is_overdue):
            self._forward_frame(self._frames[-1])
            self._frames.clear()
            self.is_sharing = False
        if key == self._key:
            return
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._key, self._subscription, self.is_sharing = key, None, False
        if key:
            topic = _get_topic(self._camera_name, key)
            self._subscription = self._node.create_subscription(
                Float32MultiArray, topic, self._receive_result, _QUEUE_DEPTH
            )

    def receive_frame(self, frame: ReceivedFrame) -> None:
        if self._subscription and self._node.count_publishers(self._subscription.topic_name):
            if not self._frames:
                self._pending_since = frame.monotonic_time
            self._frames.append(frame)
            while len(self._frames) > max(1, _MAX_PENDING_BYTES // max(1, len(frame.data))):
                self._frames.popleft()
        else:
            self.is_sharing = False
        if not self.is_sharing:
            self._forward_frame(frame)

    def _receive_result(self, message: Float32MultiArray) -> None:
        checksum, unsearched_count = message.layout.dim[0].label.split()
        if not (frames := [f for f in self._frames if f.compute_checksum() == checksum]):
            return
        while self._frames and self._frames[0].number <= frames[0].number:
            self._frames.popleft()
        self.is_sharing, self._pending_since = True, time.monotonic()
        rows = np.array(message.data, np.float32).reshape(-1, 6)
        result = SharedResult(self._key, rows, int(unsearched_count))
        self._forward_frame(frames[0]._replace(shared_result=result))

    def _forward_frame(self, frame: ReceivedFrame) -> None:
        if frame.number > self._last_number:
            self.dropped_count += frame.number - self._last_number - 1
            self._last_number = frame.number
            self._enqueue_frame(frame)
