"""Waiting until every detector node that will read an image topic has subscribed to it."""

import time
from collections.abc import Iterable

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher

_DETECTOR_NODES = ("search_node", "router_node")
_SETTLE_SECONDS = 1.2  # A node reports once a second, and subscribes to telemetry twice a second.
_NODE_TIMEOUT_SECONDS = 120.0


def wait_for_subscribers(node: Node, publisher: Publisher, launched_nodes: Iterable[str]) -> None:
    """Wait for a first subscriber, then for detector nodes that are loading or about to subscribe.

    `launched_nodes` are names without a namespace, of nodes that may not be discoverable yet.
    """
    logger, tracker = node.get_logger(), _NodeTracker(node, publisher.topic_name, launched_nodes)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    logger.info(f"waiting for a subscriber to {publisher.topic_name}")
    while not publisher.get_subscription_count():
        executor.spin_once(0.05)
    start_time = last_pending_time = time.monotonic()
    logged_nodes: list[str] = []
    while (now := time.monotonic()) - last_pending_time < _SETTLE_SECONDS:
        if pending_nodes := tracker.find_pending_nodes():
            last_pending_time = now
            if now - start_time > _NODE_TIMEOUT_SECONDS:
                logger.warning(f"playing without {', '.join(pending_nodes)}, after a timeout")
                break
            if pending_nodes != logged_nodes:
                logger.info(f"waiting for {', '.join(logged_nodes := pending_nodes)}")
        executor.spin_once(0.05)
    executor.remove_node(node)
    tracker.close()
    logger.info("playing")


class _NodeTracker:
    """Reads from /diagnostics which nodes have loaded, and which image topics they need."""

    def __init__(self, node: Node, topic: str, launched_nodes: Iterable[str]) -> None:
        self._node, self._topic, self._launched_nodes = node, topic, set(launched_nodes)
        self._needs_topic: dict[str, bool] = {}
        """By the full name of each node that has reported."""
        self._subscription = node.create_subscription(
            DiagnosticArray, "/diagnostics", self._receive_report, 50
        )

    def find_pending_nodes(self) -> list[str]:
        discovered = [
            (name, _join_name(namespace, name))
            for name, namespace in self._node.get_node_names_and_namespaces()
            if name in _DETECTOR_NODES
        ]
        subscribers = {
            _join_name(info.node_namespace, info.node_name)
            for info in self._node.get_subscriptions_info_by_topic(self._topic)
        }
        undiscovered = self._launched_nodes - {name for name, _ in discovered}
        unsubscribed = {full_name for _, full_name in discovered} - subscribers
        pending = {name for name in unsubscribed if self._needs_topic.get(name, True)}
        return sorted(undiscovered | pending)

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)

    def _receive_report(self, report: DiagnosticArray) -> None:
        statuses = [status for status in report.status if status.hardware_id == "hrldet"]
        cameras = [{entry.key: entry.value for entry in status.values} for status in statuses]
        if statuses:
            topics = (self._topic, self._topic.removesuffix("/compressed"))
            self._needs_topic[statuses[0].name.partition(":")[0]] = any(
                camera.get("image") in topics and camera.get("idle") == "False"
                for camera in cameras
            )


def _join_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('/')}/{name}"
