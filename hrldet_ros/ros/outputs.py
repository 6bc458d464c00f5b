"""A detector node's publishers. Optional messages are built only for topics with a subscriber."""

from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image as ImageMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo, VisionInfo
from visualization_msgs.msg import MarkerArray

from hrldet_ros.common.arrays import Image
from hrldet_ros.io import messages
from hrldet_ros.io.detection_messages import (
    serialize_detections,
    serialize_detections_3d,
    serialize_ground_detections,
)
from hrldet_ros.io.drawing import draw_detections, draw_search
from hrldet_ros.io.image_messages import create_image_message
from hrldet_ros.ros.diagnostics import to_key_values
from hrldet_ros.ros.markers import MarkerBuilder
from hrldet_ros.structures.detections import Detections, Detector
from hrldet_ros.structures.route import Route

_LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_FRAME_TOPICS = {
    "detections": (Detection2DArray, 10),
    "ground": (Detection2DArray, 10),
    "detections_3d": (Detection3DArray, 10),
    "route": (DiagnosticArray, 10),
    "markers": (MarkerArray, 10),
    "image": (ImageMessage, 1),
    "search_image": (ImageMessage, 1),
}
"""Message class and queue depth. All are reliable, which also matches best-effort subscribers."""


class NodePublishers:
    def __init__(self, node: Node, role: str, camera_name: str) -> None:
        self.role, self._node, self._build_markers = role, node, MarkerBuilder()
        roles = (role, "search" if role == "router" else "router")
        prefix, other_prefix = (f"hrldet/{name}/{camera_name}".rstrip("/") for name in roles)
        self._other_topics = [node.resolve_topic_name(f"{other_prefix}/{t}") for t in _FRAME_TOPICS]
        self._publishers: dict[str, Publisher] = {
            name: node.create_publisher(message_class, f"{prefix}/{name}", depth)
            for name, (message_class, depth) in _FRAME_TOPICS.items()
            if name != "route" or role == "router"
        }
        self._label_info = node.create_publisher(LabelInfo, f"{prefix}/label_info", _LATCHED_QOS)
        self._vision_info = node.create_publisher(VisionInfo, f"{prefix}/vision_info", _LATCHED_QOS)

    @property
    def has_subscribers(self) -> bool:
        return any(map(self._is_subscribed, self._publishers))

    @property
    def has_position_subscriber(self) -> bool:
        return self._is_subscribed("ground") or self._is_subscribed("detections_3d")

    @property
    def needs_trace(self) -> bool:
        return self._is_subscribed("search_image")

    @property
    def is_other_node_in_use(self) -> bool:
        node, topics = self._node, self._other_topics
        return any(node.count_subscribers(t) and node.count_publishers(t) for t in topics)

    def publish_info(self, detector: Detector, conf: float) -> None:
        now = self._node.get_clock().now()
        self._label_info.publish(messages.create_label_info(detector.labels, conf, now.nanoseconds))
        info = VisionInfo(method=f"{detector.name} on {detector.runtime}")
        info.header.stamp, info.database_location = now.to_msg(), self._label_info.topic_name
        self._vision_info.publish(info)

    def publish_detections(self, detections: Detections, image_message: Any) -> None:
        stamp, header = messages.get_stamp(image_message), image_message.header
        publishers = self._publishers
        publishers["detections"].publish(serialize_detections(detections, stamp, header.frame_id))
        if detections.ground and self._is_subscribed("ground"):
            publishers["ground"].publish(serialize_ground_detections(detections, stamp))
        if detections.ground and self._is_subscribed("detections_3d"):
            publishers["detections_3d"].publish(serialize_detections_3d(detections, stamp))
        if (route := detections.route) and self._is_subscribed("route"):
            publishers["route"].publish(_create_route_message(detections.detector, route, header))

    def publish_visualizations(self, detections: Detections, header: Any, image: Image) -> None:
        if self._is_subscribed("markers") and (markers := self._build_markers(detections)):
            self._publishers["markers"].publish(markers)
        if self._is_subscribed("image"):
            annotated_image = draw_detections(image, detections)
            self._publishers["image"].publish(create_image_message(annotated_image, header))
        if self._is_subscribed("search_image"):
            search_image = draw_search(image, detections.trace)
            self._publishers["search_image"].publish(create_image_message(search_image, header))

    def close(self) -> None:
        for publisher in (*self._publishers.values(), self._label_info, self._vision_info):
            self._node.destroy_publisher(publisher)

    def _is_subscribed(self, name: str) -> bool:
        return bool(self._publishers[name].get_subscription_count())


def _create_route_message(detector_name: str, route: Route, header: Any) -> DiagnosticArray:
    values: dict[str, object] = {f"q/{name}": q for name, q in route.q_values.items()}
    values["selector_ms"] = round(route.selector_ms, 2)
    values["detector_ms"] = round(route.detector_ms, 2)
    values |= {f"failed/{name}": error for name, error in route.failures.items()}
    level = DiagnosticStatus.WARN if route.failures else DiagnosticStatus.OK
    status = DiagnosticStatus(level=level, name=detector_name, message=route.reason)
    status.values = to_key_values(values)
    message = DiagnosticArray(status=[status])
    message.header.frame_id, stamp = header.frame_id, message.header.stamp
    stamp.sec, stamp.nanosec = header.stamp.sec, header.stamp.nanosec
    return message
