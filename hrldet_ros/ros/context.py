"""rclpy initialization for processes that exchange large images."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rclpy
from rclpy.logging import get_logging_directory
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from rclpy.utilities import get_rmw_implementation_identifier

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io import dds
from hrldet_ros.ros.signals import interrupt_on_signals


@contextmanager
def open_ros_context(arguments: list[str] | None = None) -> Iterator[None]:
    """Initialize rclpy with the package's Fast DDS profile, unless the user has configured one."""
    interrupt_on_signals()
    get_rmw_implementation_identifier()  # This loads the middleware's libraries.
    if dds.has_shared_memory_capacity() and (version := dds.get_loaded_fast_dds_version()):
        dds.select_node_profile(version)
    arguments = sys.argv if arguments is None else arguments
    if not _is_log_directory_writable():
        arguments = [*arguments, "--ros-args", "--disable-external-lib-logs"]
    try:
        # rclpy's own handlers would shut down the context while another thread is still publishing.
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:  # Such as a parameter file that is missing or malformed.
        raise HrldetError(str(error)) from error
    try:
        yield
    finally:
        rclpy.try_shutdown()


@contextmanager
def open_plain_node(name: str) -> Iterator[Node]:
    with open_ros_context([]):
        node = Node(name)
        try:
            yield node
        finally:
            node.destroy_node()


def _is_log_directory_writable() -> bool:
    """`rclpy.init` fails if it cannot create its log file, for example on a read-only disk."""
    try:
        (directory := Path(get_logging_directory())).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True
