"""A synthetic 4K flight at 30 Hz, as JPEG frames, through a replay and through `search_node`.

python benchmarks/large_video.py VISDRONE_VAL

The detector runs on one thread. The replay's CPU time includes decoding and writing the results.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import measurement
import node as node_benchmark
import numpy as np
from sensor_msgs.msg import CompressedImage
from virtual_flight import LARGE_FLIGHT, create_large_scene

import hrldet_ros
from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.recording import create_bag_content
from hrldet_ros.io import messages
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.image_messages import create_compressed_image_message
from hrldet_ros.io.sources import create_stills_source, open_source
from hrldet_ros.pipeline.replay import replay_source
from hrldet_ros.ros.context import open_plain_node


def measure_replay(bag_path: Path) -> None:
    stream, windows, times = hrldet_ros.Stream(hrldet_ros.load(threads=1)), [], []
    with open_source(bag_path) as source, Path(os.devnull).open("w") as sink:
        start = time.process_time()
        for result in replay_source(source, stream):
            print(result.to_json(), file=sink)
            windows.append(result.detections.work.windows)
            times.append(result.ms)
        cpu_ms = 1000 * (time.process_time() - start) / len(times)
    print(f"Replay: {cpu_ms:.0f} CPU ms per frame, and a median of {np.median(times):.0f} ms")
    print(f"Windows: {windows[0]} in the first frame, then at most {max(windows[1:])}")


def measure_node(jpegs: list[bytes]) -> None:
    header = messages.create_header(0, "camera")
    frames = [create_compressed_image_message(jpeg, header) for jpeg in jpegs + jpegs[-2:0:-1]]
    measurement.print_row("Follow", *node_benchmark.COLUMNS)
    for follow in ("true", "false"):
        command = measurement.create_node_command("threads:=1", f"follow:={follow}")
        camera = CompressedImage, f"{CAMERA_TOPIC}/compressed", frames
        with open_plain_node("benchmark") as node:
            measurement.print_row(follow, *node_benchmark.measure_node(node, command, *camera))


def main(stills_path: Path) -> None:
    measurement.isolate_ros_domain()
    cv2.setNumThreads(1)
    frames = LARGE_FLIGHT.render_frames(
        *create_large_scene(read_dataset(stills_path, "val").samples), 0
    )
    jpegs = [cv2.imencode(".jpg", frame.image)[1].tobytes() for frame in frames]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index:03}.jpg") for index in range(len(jpegs))]
        for path, jpeg in zip(paths, jpegs, strict=True):
            path.write_bytes(jpeg)
        source, bag_path = create_stills_source(paths), Path(directory, "bag")
        rate = LARGE_FLIGHT.frame_rate
        write_bag(bag_path, *create_bag_content(source, CAMERA_TOPIC, rate, compress=True))
        measure_replay(bag_path)
    measure_node(jpegs)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
