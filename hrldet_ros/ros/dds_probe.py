"""Start a DDS participant with this environment, and print the buffers that it got, as JSON.

`hrldet doctor` runs this, because only the middleware knows which configuration it accepts.
"""

import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import rclpy
from rclpy.utilities import get_rmw_implementation_identifier

from hrldet_ros.io import dds


def measure_buffers() -> dict[str, int]:
    """Return this process's largest shared-memory segment and UDP receive buffer, in bytes."""
    segment_sizes, receive_buffer_sizes = [0], [0]
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            target = str(descriptor.readlink())
            # Fast DDS holds this lock file open for each segment that it owns.
            if lock := re.fullmatch(r"(/dev/shm/fast(?:rtps|dds)_[0-9a-f]+)_el", target):
                segment_sizes.append(Path(lock[1]).stat().st_size)
            elif target.startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as duplicate:
                    if duplicate.type == socket.SOCK_DGRAM:
                        size = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
                        receive_buffer_sizes.append(size)
    return {"segment_bytes": max(segment_sizes), "receive_buffer_bytes": max(receive_buffer_sizes)}


def main() -> None:
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "OFF"
    os.environ.pop("ROS_STATIC_PEERS", None)
    rclpy.init(args=["--ros-args", "--disable-external-lib-logs"])
    node = rclpy.create_node("_hrldet_doctor")
    result = {
        "middleware": get_rmw_implementation_identifier(),
        "fast_dds_version": dds.get_loaded_fast_dds_version(),
        **measure_buffers(),
    }
    node.destroy_node()
    rclpy.shutdown()
    print(f"\n{json.dumps(result)}", flush=True)  # The middleware logs to standard output too.


if __name__ == "__main__":
    main()
