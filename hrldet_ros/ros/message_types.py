"""Lookup of installed ROS message classes."""

import importlib
from typing import Any

from hrldet_ros.common.errors import HrldetError


def get_message_class(message_type: str) -> Any:
    """`message_type` is a name such as `sensor_msgs/msg/Image`."""
    try:
        package, _, name = message_type.split("/")
        return getattr(importlib.import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise HrldetError(f"{message_type} is not installed") from error
