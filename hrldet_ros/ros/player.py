"""Publishes a bag, a video or stills on live topics."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rosbags.interfaces import QosDurability

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.data.recording import create_bag_content
from hrldet_ros.geolocation.topics import select_topics
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.sources import Source, open_source
from hrldet_ros.ros.context import open_plain_node
from hrldet_ros.ros.message_types import get_message_class
from hrldet_ros.ros.startup import get_launched_nodes
from hrldet_ros.ros.subscribers import wait_for_subscribers
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_FIRST_FRAME_DELAY_SECONDS = 0.25


def select_playable(
    source: Source, settings: RunSettings, rate: float, all_topics: bool = False
) -> tuple[list[Topic], Iterator[Message]]:
    """Return the topics and messages of the images (first) and of the telemetry in `settings`.

    Other topics are included only with `all_topics`: a connected vehicle would obey setpoints.
    """
    if not (bag := source.bag):
        return create_bag_content(source, settings.image, rate, compress=False)
    topic_types = {name: topic.message_type for name, topic in bag.topics.items() if topic.count}
    telemetry_topics = select_topics(settings, source.topic, topic_types).topics.values()
    other_names = topic_types if all_topics else telemetry_topics
    names = list(dict.fromkeys([source.topic, *other_names]))
    return [bag.topics[name] for name in names], bag.read_messages(names)


class Player:
    def __init__(self, node: Node, topics: Sequence[Topic]) -> None:
        """The first of `topics` is the image topic."""
        self._image_topic, self._frame_count = topics[0].name, 0
        self.publishers: dict[str, Publisher] = {}
        self.warnings: list[str] = []
        for topic in topics:
            is_static_tf = topic.name.endswith("tf_static")  # A converted bag has no profiles.
            qos = QoSProfile(depth=100 if is_static_tf else 10)
            is_latched = any(q.durability == QosDurability.TRANSIENT_LOCAL for q in topic.qos)
            if is_static_tf or is_latched:
                qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
            try:
                message_class = get_message_class(topic.message_type)
            except HrldetError as error:
                self.warnings.append(f"{topic.name} is not played: {error}")
            else:
                name = "/" + topic.name.lstrip("/")
                self.publishers[topic.name] = node.create_publisher(message_class, name, qos)

    def publish_message(self, message: Message) -> None:
        if publisher := self.publishers.get(message.topic):
            publisher.publish(message.data)

    def play_messages(self, content: Iterable[Message], speed: float) -> None:
        clock_offset = None
        for message in content:
            is_frame = message.topic == self._image_topic
            self._frame_count += is_frame
            if is_frame and self._frame_count == 2:
                # A subscriber's queue holds one frame, and the first delivery is the slowest.
                self._wait_for_acknowledgements()
                time.sleep(_FIRST_FRAME_DELAY_SECONDS)
                clock_offset = None
            message_seconds = message.time / NANOSECONDS_PER_SECOND / speed
            if clock_offset is None:
                clock_offset = time.monotonic() - message_seconds
            time.sleep(max(0.0, clock_offset + message_seconds - time.monotonic()))
            self.publish_message(message)
        self._wait_for_acknowledgements()

    def _wait_for_acknowledgements(self) -> None:
        for publisher in self.publishers.values():
            publisher.wait_for_all_acked(Duration(seconds=2))


def play_source(
    path: Path,
    settings: RunSettings,
    speed: float,
    rate: float,
    loop: bool,
    wait: bool,
    all_topics: bool,
) -> list[str]:
    """Return a description of each part that could not be read or played."""
    player, errors = None, []
    with open_plain_node("hrldet_player") as node, suppress(KeyboardInterrupt):
        while not player or loop:
            with open_source(path, settings.named_image) as source:
                topics, content = select_playable(source, settings, rate, all_topics)
                if not player:
                    player = Player(node, topics)
                    if wait:
                        image_publisher = player.publishers[topics[0].name]
                        wait_for_subscribers(node, image_publisher, get_launched_nodes())
                player.play_messages(content, speed)
                errors = [*source.read_errors, *player.warnings]
    return errors
