"""Choosing the field layout of a topic's messages: the bag's own definition or a built-in one."""

import functools
import re
from contextlib import suppress
from typing import Any

from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.bags.records import CDR, ROS1, Topic
from hrldet_ros.io.definitions import TELEMETRY_LAYOUTS
from hrldet_ros.io.messages import deserialize_cdr, get_default_typestore

_STABLE_PACKAGES = ("sensor_msgs/", "geometry_msgs/", "nav_msgs/")
"""The types that we read from these have one layout in ROS 1 and in every ROS 2 distribution."""
_TIME_TYPES = ("builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration")


def find_typestore(topic: Topic) -> Typestore | None:
    """Return the bag's definition of the topic's type if it parses, otherwise the built-in one."""
    if topic.encoding not in (CDR, ROS1):
        return None
    if topic.definition and (store := _parse_definition(topic.message_type, topic.definition)):
        return store
    store = get_default_typestore()
    return store if topic.message_type in store.types else None


def has_known_layout(topic: Topic) -> bool:
    """Whether decoding needs no trial of `TELEMETRY_LAYOUTS`."""
    return _is_stable(topic.message_type) or bool(find_typestore(topic))


def deserialize_message(data: bytes, topic: Topic) -> Any:
    """`data` is CDR, also for a ROS 1 topic."""
    message_type = topic.message_type
    if store := get_default_typestore() if _is_stable(message_type) else find_typestore(topic):
        return deserialize_cdr(data, message_type, store)
    for layout in TELEMETRY_LAYOUTS.get(message_type, ()):
        with suppress(HrldetError):
            return deserialize_cdr(data, message_type, _parse_definition(message_type, layout))
    raise HrldetError(
        f"the bag has no usable definition of {message_type}, and its {len(data)}-byte messages "
        "match no built-in one; record with `--storage mcap`, which stores definitions"
    )


@functools.cache
def _is_stable(type_name: str) -> bool:
    return type_name.startswith(_STABLE_PACKAGES) and type_name in get_default_typestore().types


@functools.lru_cache(256)
def _parse_definition(message_type: str, definition: str) -> Typestore | None:
    """Parse ros1msg, ros2msg, ros2idl or omgidl text, with ROS 2's Header. None if invalid."""
    builtin_types = get_default_typestore().fielddefs
    try:
        if re.search(r"^\s*module\s+\w+\s*\{", definition, re.MULTILINE):
            types: dict[str, Any] = {}
            for idl in filter(str.strip, re.split(r"(?m)^=+\r?\nIDL: .*$", definition)):
                types |= get_types_from_idl(idl)
        else:
            types = get_types_from_msg(definition, message_type)
        types |= {name: builtin_types[name] for name in ("std_msgs/msg/Header", *_TIME_TYPES)}
        # Some writers omit the definitions of standard types that the fields refer to.
        unresolved = list(types)
        while unresolved:
            for name in re.findall(r"\w+/msg/\w+", repr(types[unresolved.pop()][1])):
                if name not in types:
                    types[name] = builtin_types[name]
                    unresolved.append(name)
        store = get_typestore(Stores.EMPTY)
        store.register(types)
        store.get_msgdef(message_type)
    except Exception:  # The parsers and the code generator raise many exception types.
        return None
    return store
