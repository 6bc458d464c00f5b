"""A soak test of `search_node` at 30 Hz, with an injected fault every 20 seconds.

python benchmarks/soak.py FRAME_DIRECTORY [MINUTES] [NAME:=VALUE ...]

FRAME_DIRECTORY contains consecutive frames of a video. The test fails if the node exits or stops
publishing, if a result has another frame's header, if memory grows by more than 5% after the
warm-up, or if the median latency ends more than 10% higher.
"""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import measurement
import numpy as np
import rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_compressed_image_message, create_image_message
from hrldet_ros.ros.context import open_plain_node

FRAME_RATE, FLOOD_RATE, FRAME_SIZE = 30, 200, (1280, 720)
CYCLE_SECONDS, FAULT_SECONDS, RECOVERY_SECONDS = 20, 2, 1
FAULTS = ("truncated", "empty", "size", "stamps", "flood", "silence", "restart", "jpeg", "freeze")
SEGMENT_COUNT = 6  # The run is summarized in equal segments, of which the first is the warm-up.


class FaultInjector:
    """Publishes frames to the node in `process`, and checks its results.

    Each frame's `frame_id` is its stamp and its fault, so a result identifies its own input.
    """

    def __init__(self, node: Node, frames: list[np.ndarray], process: subprocess.Popen) -> None:
        self._node, self._frames, self.process = node, itertools.cycle(frames), process
        self._publisher = node.create_publisher(Image, CAMERA_TOPIC, 1)
        self.latencies: list[float] = []
        self.mismatch_count = 0
        topic = measurement.DETECTIONS_TOPIC
        node.create_subscription(Detection2DArray, topic, self._check_result, 10, raw=True)

    def publish_for(self, seconds: float, fault: str = "clean") -> None:
        period = 1 / (FLOOD_RATE if fault == "flood" else FRAME_RATE)
        deadline, next_time = time.monotonic() + seconds, time.monotonic()
        while (now := time.monotonic()) < deadline:
            if now >= next_time:
                next_time = max(next_time + period, now - period)
                self._publish_frame(fault)
            rclpy.spin_once(self._node, timeout_sec=max(0.0, next_time - time.monotonic()))

    def inject_fault(self, fault: str) -> None:
        if fault == "freeze":
            self.process.send_signal(signal.SIGSTOP)
        elif fault == "restart":
            self._replace_publisher(Image, CAMERA_TOPIC, qos_profile_sensor_data)
        elif fault == "jpeg":
            self._replace_publisher(CompressedImage, f"{CAMERA_TOPIC}/compressed", 1)
        self.publish_for(FAULT_SECONDS, fault)
        self.process.send_signal(signal.SIGCONT)
        if fault in ("restart", "jpeg"):
            self._replace_publisher(Image, CAMERA_TOPIC, 1)
        self.publish_for(RECOVERY_SECONDS, "recovering")

    def _check_result(self, data: bytes) -> None:
        now, result = time.time_ns(), messages.deserialize_cdr(data, messages.DETECTIONS)
        frame_id, stamp = result.header.frame_id, messages.get_stamp(result)
        self.mismatch_count += frame_id.partition(" ")[0] != str(stamp)
        self.mismatch_count += frame_id.endswith("blank") and bool(result.detections)
        if frame_id.endswith("clean"):
            self.latencies.append((now - stamp) / 1e6)

    def _publish_frame(self, fault: str) -> None:
        stamp, image = time.time_ns(), next(self._frames)
        if fault == "stamps":
            stamp = stamp % 3
        elif fault == "size" and stamp // 10**8 % 2:  # The two sizes alternate every 0.1 s.
            image = image[:301, :777]
        elif fault == "size":
            image, fault = image[:99, :99] * 0, "blank"
        header = messages.create_header(stamp, f"{stamp} {fault}")
        if fault == "jpeg":
            jpeg = cv2.imencode(".jpg", image)[1].tobytes()
            self._publisher.publish(create_compressed_image_message(jpeg, header))
        elif fault != "silence":
            data = create_image_message(image, header)
            self._publisher.publish({"truncated": data[:5000], "empty": Image()}.get(fault, data))

    def _replace_publisher(self, message_type: type, topic: str, qos: QoSProfile | int) -> None:
        self._node.destroy_publisher(self._publisher)
        self._publisher = self._node.create_publisher(message_type, topic, qos)


def run_soak_test(injector: FaultInjector, minutes: float) -> None:
    process, cycles = injector.process, []
    while not injector.latencies:
        assert process.poll() is None, f"the node exited at start with status {process.returncode}"
        injector.publish_for(1)
    clean_seconds = CYCLE_SECONDS - FAULT_SECONDS - RECOVERY_SECONDS
    cycle_count = max(SEGMENT_COUNT, round(minutes * 60 / CYCLE_SECONDS))
    for fault in itertools.islice(itertools.cycle(FAULTS), cycle_count):
        injector.inject_fault(fault)
        injector.latencies.clear()
        injector.publish_for(clean_seconds)
        assert process.poll() is None, f"the node exited after the fault {fault!r}"
        assert injector.latencies, f"no result for {clean_seconds} s after the fault {fault!r}"
        # RssAnon excludes DDS's shared-memory segments, which depend on the publisher.
        megabytes = measurement.read_memory_mb(process, "RssAnon")
        result_rate = len(injector.latencies) / clean_seconds
        cycles.append((megabytes, *np.percentile(injector.latencies, (50, 95)), result_rate))
        print(f"after {fault}: {np.round(cycles[-1], 1)}", file=sys.stderr, flush=True)
    segments = np.array([np.median(part, 0) for part in np.array_split(cycles, SEGMENT_COUNT)])
    print("MB, median ms, p95 ms and results per second, in each segment of the run:")
    print(segments.round(1))
    memory, latency = segments[1:, :2].T
    assert not injector.mismatch_count, f"{injector.mismatch_count} results had a wrong header"
    assert memory.max() <= 1.05 * memory[0], f"memory grew by over 5%: {memory.round()} MB"
    assert latency[-1] <= 1.1 * latency[0], f"latency grew by over 10%: {latency.round()} ms"


def main(frame_directory: str, minutes: str = "30", *parameters: str) -> None:
    measurement.isolate_ros_domain()
    frames = measurement.read_frame_loop(Path(frame_directory), FRAME_SIZE)
    command = measurement.create_node_command(*parameters)
    with measurement.start_process(command) as process, open_plain_node("soak") as node:
        run_soak_test(FaultInjector(node, frames, process), float(minutes))


if __name__ == "__main__":
    main(*sys.argv[1:])
