"""What the router adds to a video's frames, and what both nodes need together.

python benchmarks/router_cost.py FRAME_DIRECTORY

FRAME_DIRECTORY contains consecutive frames of a video, which are played as 1080p at 30 Hz. In
the Python comparison, the selector runs, but its Q-values are replaced to select `visdrone`.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import measurement
import numpy as np
import rclpy
from sensor_msgs.msg import Image as ImageMessage
from vision_msgs.msg import Detection2DArray

import hrldet_ros
from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_image_message
from hrldet_ros.ros.context import open_plain_node
from hrldet_ros.routing.router import Router

FRAME_COUNT, FRAME_RATE, FRAME_SIZE = 600, 30, (1920, 1080)
WARM_UP_SECONDS, DURATION_SECONDS = 10, 10
ROUTER_COMMAND = [sys.executable, "-m", "hrldet_ros.ros.router_node"]
NODE_SETS = {
    "`search_node`": {"search": measurement.create_node_command()},
    "`router_node`": {"router": ROUTER_COMMAND},
    "Both": {"search": measurement.create_node_command(), "router": ROUTER_COMMAND},
}


def select_default_entry() -> None:
    compute_q_values = Router.compute_q_values

    def replace_q_values(router: Router, image: Image) -> Array:
        is_default = np.array([entry.name == "visdrone" for entry in router.detectors])
        return compute_q_values(router, image) + 1000 * is_default

    Router.compute_q_values = replace_q_values


def measure_streams(frames: list[Image]) -> None:
    streams = [hrldet_ros.Stream(d) for d in (hrldet_ros.load(), hrldet_ros.load_library())]
    times = np.zeros((FRAME_COUNT, 2))
    for index in range(FRAME_COUNT):
        for column in (index % 2, 1 - index % 2):  # The second call finds the frame in the cache.
            arguments = frames[index % len(frames)], index * 10**9 // FRAME_RATE
            times[index, column] = measurement.time_call(streams[column], *arguments)[1]
    model_ms, router_ms = times[FRAME_RATE:].mean(0)
    print(f"Mean ms in Python: model {model_ms:.2f}, router with the same entry {router_ms:.2f}")


def read_cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_pss_mb(process: subprocess.Popen) -> float:
    """The proportional set size, which counts a shared library's pages once over all processes."""
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return int(text.split("Pss:")[1].split()[0]) / 1024


def measure_nodes(commands: dict[str, list[str]], frames: list[Image]) -> list[str]:
    with open_plain_node("benchmark") as node, ExitStack() as stack:
        publisher = node.create_publisher(ImageMessage, CAMERA_TOPIC, 1)
        results = {role: [] for role in commands}
        for role, received in results.items():
            topic = f"/hrldet/{role}/detections"
            node.create_subscription(Detection2DArray, topic, received.append, 10, raw=True)
        started = (measurement.start_process(c, subprocess.DEVNULL) for c in commands.values())
        processes = [*map(stack.enter_context, started)]

        def publish_frames(seconds: int) -> None:
            start = time.monotonic()
            for index in range(seconds * FRAME_RATE):
                header = messages.create_header(time.time_ns(), "camera")
                publisher.publish(create_image_message(frames[index % len(frames)], header))
                while (delay := start + (index + 1) / FRAME_RATE - time.monotonic()) > 0:
                    rclpy.spin_once(node, timeout_sec=delay)

        publish_frames(WARM_UP_SECONDS)
        for received in results.values():
            received.clear()
        cpu_seconds = -sum(map(read_cpu_seconds, processes))
        publish_frames(DURATION_SECONDS)
        cpu_seconds += sum(map(read_cpu_seconds, processes))
        return [
            ", ".join(str(len(received)) for received in results.values()),
            f"{cpu_seconds / DURATION_SECONDS:.2f}",
            f"{sum(map(read_pss_mb, processes)):.0f}",
        ]


def main(frame_directory: Path) -> None:
    measurement.isolate_ros_domain()
    frames = measurement.read_frame_loop(frame_directory, FRAME_SIZE)
    measurement.print_row("", f"Frames of {FRAME_RATE * DURATION_SECONDS}", "Cores", "PSS, MB")
    for title, commands in NODE_SETS.items():
        measurement.print_row(title, *measure_nodes(commands, frames))
    select_default_entry()
    measure_streams(frames)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
