"""Publishes a node's health reports on /diagnostics, and logs each change of status."""

from collections.abc import Mapping

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from hrldet_ros.ros.health import HealthReport


class DiagnosticsPublisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._last_logged: dict[str, tuple[bytes, str]] = {}

    def publish_reports(self, reports: Mapping[str, HealthReport]) -> None:
        """`reports` is keyed by camera name, which is empty on a node with one camera."""
        array = DiagnosticArray()
        array.header.stamp = self._node.get_clock().now().to_msg()
        for camera, (level, text, values) in reports.items():
            status = DiagnosticStatus(level=level, message=text, values=to_key_values(values))
            status.name = ": ".join(filter(None, (self._node.get_fully_qualified_name(), camera)))
            status.hardware_id = "hrldet"
            array.status.append(status)
            self._log_if_changed(camera, level, text)
        self._publisher.publish(array)

    def _log_if_changed(self, camera: str, level: bytes, text: str) -> None:
        signature = level, "".join(character for character in text if not character.isdigit())
        if signature == self._last_logged.get(camera):
            return
        self._last_logged[camera], line = signature, f"{camera}: {text}" if camera else text
        if level == DiagnosticStatus.OK:  # rclpy allows one severity per call site.
            self._node.get_logger().info(line)
        else:
            self._node.get_logger().warning(line)


def to_key_values(values: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=key, value=str(value)) for key, value in values.items()]
