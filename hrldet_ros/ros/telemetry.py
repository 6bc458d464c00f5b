"""Subscriptions to the telemetry that geolocation needs."""

import functools
from typing import TYPE_CHECKING, Any

from rclpy.node import Node

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.topics import get_configured_topics, select_topics
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.ros.inputs import (
    AdaptiveSubscription,
    find_publisher_profile,
    list_published_topics,
)

if TYPE_CHECKING:
    from hrldet_ros.geolocation.telemetry import Telemetry

_QUEUE_DEPTH = 100  # The same as in tf2's TransformListener.


class TelemetryInputs:
    """Feeds a stream's locator from its topics as they appear. tf alone enables the locator."""

    def __init__(self, node: Node, stream: Stream, image_topic: str) -> None:
        self.problems: list[str] = []
        """Missing or unusable topics, as of the last `update_subscriptions`."""
        self._node, self._stream, self._image_topic = node, stream, image_topic
        self._subscriptions: dict[str, AdaptiveSubscription] = {}
        self._telemetry: Telemetry | None = None
        self._message_error = ""
        topics = get_configured_topics(stream.settings)
        self._configured = {role: node.resolve_topic_name(name) for role, name in topics.items()}

    def update_subscriptions(self) -> None:
        stream, topic_types = self._stream, list_published_topics(self._node)
        selection = select_topics(stream.settings, self._image_topic, topic_types, self._configured)
        problems = list(selection.errors)
        if stream.locator or selection.has_tf:
            for role, topic in selection.topics.items():
                subscription = AdaptiveSubscription(self._node, _QUEUE_DEPTH, raw=False)
                try:
                    self._subscriptions.setdefault(role, subscription).match_publishers(
                        find_publisher_profile(self._node, topic, (topic_types[topic],)),
                        functools.partial(self._receive_message, role, topic),
                    )
                except HrldetError as error:
                    problems.append(f"{topic}: {error}")
            # After subscribing, so that messages are queued during the locator's slow imports.
            locator = stream.enable_locator()
            locator.use_image_topic(self._image_topic)
            locator.telemetry.selection, self._telemetry = selection, locator.telemetry
        self.problems, self._message_error = [*problems, *filter(None, [self._message_error])], ""

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.close()
        del self._stream  # The executor may keep the callbacks, which must not keep the model.

    def _receive_message(self, role: str, topic: str, message: Any) -> None:
        assert self._telemetry
        receive_time = self._node.get_clock().now().nanoseconds
        try:
            self._telemetry.add_message(role, message, receive_time)
        except HrldetError as error:
            self._message_error = f"{topic}: {error}"
