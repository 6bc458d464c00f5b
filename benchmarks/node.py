"""Latency of `search_node` and of a `predict()` node on 1080p at 30 Hz, from the image's stamp.

python benchmarks/node.py FRAME_DIRECTORY

FRAME_DIRECTORY contains consecutive frames of a video. Their publisher shares the node's machine.
"""

import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import measurement
import numpy as np
import rclpy
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_compressed_image_message, create_image_message
from hrldet_ros.ros.context import open_plain_node
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

DURATION_SECONDS, FRAME_RATE, FRAME_SIZE = 10, 30, (1920, 1080)
STAMP_STRUCT = struct.Struct("<4xiI")  # After the 4 bytes of the CDR encapsulation header.
NODE_COMMANDS = {
    "`search_node`": measurement.create_node_command(),
    "… without follow": measurement.create_node_command("follow:=false"),
    "`predict()` node": [sys.executable, str(Path(__file__).with_name("predict_node.py"))],
}
COLUMNS = ("Frames processed", "Median ms", "p95", "Start to first detections, s", "Peak MB")


def measure_node(
    node: Node, command: list[str], message_type: type, topic: str, frames: Sequence[bytes]
) -> list[str]:
    """Start `command`, publish the serialized `frames` from `node`, and return the `COLUMNS`."""
    publisher, latencies = node.create_publisher(message_type, topic, 1), []

    def record_latency(data: bytes) -> None:
        seconds, nanoseconds = STAMP_STRUCT.unpack_from(data)
        latencies.append((time.time_ns() - seconds * NANOSECONDS_PER_SECOND - nanoseconds) / 1e6)

    def publish_until(is_done: Callable[[], object]) -> int:
        sent_count, start = 0, time.monotonic()
        while not is_done():
            if (delay := start + sent_count / FRAME_RATE - time.monotonic()) > 0:
                rclpy.spin_once(node, timeout_sec=delay)
            else:
                stamp = STAMP_STRUCT.pack(*divmod(time.time_ns(), NANOSECONDS_PER_SECOND))[4:]
                frame = memoryview(frames[sent_count % len(frames)])
                publisher.publish(b"".join([frame[:4], stamp, frame[STAMP_STRUCT.size :]]))
                sent_count += 1
        return sent_count

    output_topic = measurement.DETECTIONS_TOPIC
    node.create_subscription(Detection2DArray, output_topic, record_latency, 10, raw=True)
    start = time.monotonic()
    with measurement.start_process(command, subprocess.DEVNULL) as process:
        publish_until(lambda: latencies or process.poll() is not None)
        if not latencies:
            sys.exit(f"`{' '.join(command)}` exited with status {process.returncode}")
        startup_seconds = time.monotonic() - start
        publish_until(lambda: time.monotonic() > start + startup_seconds + 1)
        latencies.clear()
        deadline = time.monotonic() + DURATION_SECONDS
        sent_count = publish_until(lambda: time.monotonic() > deadline)
        peak_mb = measurement.read_memory_mb(process, "VmHWM")
    p50, p95 = np.percentile(latencies, (50, 95))
    processed = f"{len(latencies)} of {sent_count}"
    return [processed, f"{p50:.0f}", f"{p95:.0f}", f"{startup_seconds:.1f}", f"{peak_mb:.0f}"]


def main(frame_directory: Path) -> None:
    measurement.isolate_ros_domain()
    images = measurement.read_frame_loop(frame_directory, FRAME_SIZE)
    header = messages.create_header(0, "camera")
    raw_frames = [create_image_message(image, header) for image in images]
    jpegs = (cv2.imencode(".jpg", image)[1].tobytes() for image in images)
    jpeg_frames = [create_compressed_image_message(jpeg, header) for jpeg in jpegs]
    cameras = {
        "Raw": (Image, CAMERA_TOPIC, raw_frames),
        "JPEG": (CompressedImage, f"{CAMERA_TOPIC}/compressed", jpeg_frames),
    }
    measurement.print_row("", "", *COLUMNS)
    for encoding, camera in cameras.items():
        for title, command in NODE_COMMANDS.items():
            with open_plain_node("benchmark") as node:
                measurement.print_row(encoding, title, *measure_node(node, command, *camera))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
