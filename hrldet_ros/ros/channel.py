"""One camera of an active node: its subscriptions, stream, publishers and health."""

import time
from collections.abc import Callable

from rclpy.node import Node

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import to_bgr
from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.ros.health import CameraHealth, HealthReport
from hrldet_ros.ros.inputs import CameraSubscription
from hrldet_ros.ros.outputs import NodePublishers
from hrldet_ros.ros.sharing import ReceivedFrame, ResultPublisher, ResultSubscriber
from hrldet_ros.ros.telemetry import TelemetryInputs


class CameraChannel:
    """`process_frame` runs on the worker thread, and every other method on the executor's."""

    def __init__(
        self,
        node: Node,
        name: str,
        topic: str,
        stream: Stream,
        publishers: NodePublishers,
        enqueue_frame: Callable[[ReceivedFrame], None],
    ) -> None:
        self.stream, self.publishers, self.health = stream, publishers, CameraHealth()
        self._result_publisher = ResultPublisher(node, name)
        self._result_subscriber = ResultSubscriber(node, name, enqueue_frame)

        def receive_frame(data: bytes, message_type: str) -> None:
            self.health.record_received()
            receive_time = node.get_clock().now().nanoseconds
            details = time.monotonic(), receive_time, self.health.received_count
            self._result_subscriber.receive_frame(ReceivedFrame(name, data, message_type, *details))

        self._camera = CameraSubscription(node, topic, receive_frame)
        self._tone_mapper, self._last_frame_number = ToneMapper(), 0
        self._telemetry = TelemetryInputs(node, stream, self._camera.topic)
        self._logger, self._logged_clock_note = node.get_logger(), ""

    @property
    def competes_with_other_node(self) -> bool:
        """Whether both nodes run a search on this camera's frames."""
        return self.publishers.is_other_node_in_use and not self._result_publisher.is_sharing

    def update_subscriptions(self, include_telemetry: bool) -> None:
        if not (has_subscribers := self.publishers.has_subscribers):
            self.health.reset_timeout()
        self._camera.update_subscriptions(has_subscribers)
        key = self.stream.result_key if has_subscribers else ""
        if self.publishers.role == "search":
            self._result_publisher.set_key(key)
        else:  # A shared result has no trace to draw.
            self._result_subscriber.set_key("" if self.publishers.needs_trace else key)
        if include_telemetry:
            is_requested = (
                self.stream.settings.requests_positions or self.publishers.has_position_subscriber
            )
            self.stream.requires_positions = is_requested
            self._telemetry.update_subscriptions()

    def process_frame(self, frame: ReceivedFrame) -> Exception | None:
        """Detect and publish. An exception is recorded and returned, so that later frames run."""
        try:
            message = messages.deserialize_cdr(frame.data, frame.message_type)
            image = to_bgr(message, self._camera.topic, self._tone_mapper)
            stamp = messages.get_stamp(message)
            if locator := self.stream.locator:
                locator.add_image_header(stamp, message.header.frame_id, frame.receive_time)
            start_time = time.monotonic()
            dropped_count = max(frame.number - self._last_frame_number - 1, 0)
            self._last_frame_number = frame.number
            detections = self.stream(image, stamp, dropped_count, frame.shared_result)
            detect_seconds = time.monotonic() - start_time
            self.publishers.publish_detections(detections, message)
            self._result_publisher.publish_result(self.stream, frame, detections)
            self.health.record_success(frame.monotonic_time, stamp, detect_seconds, detections)
            self.publishers.publish_visualizations(detections, message.header, image)
        except Exception as error:
            reason = str(error) if isinstance(error, HrldetError) else repr(error)
            self.health.record_failure(reason)
            return error
        return None

    def create_report(self, dropped_count: int) -> HealthReport:
        stream, topic = self.stream, self._camera.topic
        problems = self._telemetry.problems if stream.requires_positions else []
        unlocated_reason = "; ".join(problems) or stream.unlocated_reason
        clock_note = stream.locator.pose_estimator.clock_note if stream.locator else ""
        if clock_note != self._logged_clock_note:
            self._logged_clock_note = clock_note
            self._logger.warning(clock_note)
        warnings = [unlocated_reason and f"no ground positions: {unlocated_reason}"]
        warnings.append(stream.suggestion and f"detecting, but {stream.suggestion}")
        is_idle, reason = not self.publishers.has_subscribers, self._camera.describe_missing_input()
        level, text = self.health.get_status(topic, reason, is_idle, warnings)
        values = self.health.get_values(dropped_count + self._result_subscriber.dropped_count)
        is_sharing = self._result_publisher.is_sharing or self._result_subscriber.is_sharing
        values |= {"image": topic, "idle": is_idle, "sharing": is_sharing}
        values |= {"model": stream.detector.name, "runtime": stream.runtime}
        return HealthReport(level, text, values)

    def close(self) -> None:
        self._camera.close()
        self._telemetry.close()
        self._result_publisher.set_key("")
        self._result_subscriber.set_key("")
        del self.stream  # The executor may keep the callbacks, which must not keep the model.
