"""The topics, messages and records that all storage formats share."""

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rosbags.interfaces import Qos
from rosbags.rosbag2.metadata import parse_qos

CDR, ROS1 = "cdr", "ros1"
"""The message encodings that can be decoded. Channels with any other are only listed and copied."""
QOS_KEY = "offered_qos_profiles"
# ROS 1 and Foxglove write `package/Type`, IDL `package::msg::Type`, DDS `…::msg::dds_::Type_`.
_TYPE_NAME = re.compile(r"(\w+)/(?:msg/)?(?:dds_/(\w+)_|(\w+))")


@dataclass(frozen=True)
class Topic:
    name: str
    message_type: str
    """Such as `sensor_msgs/msg/Image`. Other encodings than ROS's have a suffix: `Log (json)`."""
    count: int = 0
    definition: str = ""
    """The type's schema, where the bag stores it. A binary one is decoded with surrogateescape."""
    qos: tuple[Qos, ...] = ()
    encoding: str = CDR
    schema_name: str = ""
    """The type's name as the bag spells it."""
    schema_encoding: str = "ros2msg"
    recorded_name: str = ""
    """The topic's name in the bag. `name` differs where several types share that name."""


class Message(NamedTuple):
    topic: str
    time: int
    """The receive time, in nanoseconds."""
    data: bytes


Record = tuple[int, int, bytes]
"""A message in one storage file: channel ID, receive time in nanoseconds, serialized data."""


class Storage(Protocol):
    """One file of a bag."""

    channels: dict[int, Topic]
    """By channel ID. Several channels can have the same topic name."""

    @property
    def is_damaged(self) -> bool:
        """Set on opening or on reading, when a part of the file is found missing or unreadable."""

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]: ...


def create_topic(
    name: str,
    encoding: str,
    schema_name: str,
    schema_encoding: str,
    schema: bytes,
    qos_yaml: str = "",
    count: int = 0,
) -> Topic:
    """Describe a channel of a storage file. It accepts any value of each argument."""
    encoding = encoding or CDR
    if encoding not in (CDR, ROS1) or not schema_name:
        message_type = f"{schema_name or 'no schema'} ({encoding})"
    elif match := _TYPE_NAME.fullmatch(schema_name.replace("::", "/")):
        message_type = f"{match[1]}/msg/{match[2] or match[3]}"
    else:
        message_type = schema_name
    definition, qos = schema.decode(errors="surrogateescape"), _parse_qos(qos_yaml)
    return Topic(
        name, message_type, count, definition, qos, encoding, schema_name, schema_encoding, name
    )


@functools.lru_cache(256)
def _parse_qos(qos_yaml: str) -> tuple[Qos, ...]:
    try:
        return tuple(parse_qos(qos_yaml))
    except Exception:  # Any YAML may be stored here. Replay does not depend on the profiles.
        return ()
