"""`make demo`: play a source through both nodes in lockstep, and write videos and a summary."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import rclpy
import yaml
from rclpy.node import Node
from tqdm import tqdm

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_json
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.data import synthetic_flight
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.detection_messages import read_detections
from hrldet_ros.io.image_messages import to_bgr
from hrldet_ros.io.messages import DETECTIONS, IMAGE, deserialize_cdr
from hrldet_ros.io.sources import Source, open_source
from hrldet_ros.pipeline.annotated_frames import open_video
from hrldet_ros.pipeline.outputs.guard import OutputGuard
from hrldet_ros.pipeline.outputs.inputs import Inputs
from hrldet_ros.pipeline.outputs.writers import OutputFile
from hrldet_ros.pipeline.replay import ReplaySummary
from hrldet_ros.ros.context import open_plain_node
from hrldet_ros.ros.message_types import get_message_class
from hrldet_ros.ros.player import Player, select_playable

_START_TIMEOUT_SECONDS, _FRAME_TIMEOUT_SECONDS = 300, 10
_STILLS_PER_SECOND = 2
_VIDEO_NAMES = {"search": "annotated.mp4", "router": "routed.mp4"}
_OUTPUT_TYPES = {"detections": DETECTIONS, "ground": DETECTIONS, "image": IMAGE}
_WriteFrame = Callable[[Image, int], None]


def run_demo(source: str, output_directory: Path, frame_count: int = 100) -> dict[str, Any]:
    """If `source` is empty, play a synthetic flight of `frame_count` frames. Return the summary."""
    # A separate DDS domain isolates the demo from a real robot's topics.
    os.environ["ROS_DOMAIN_ID"] = str(50 + os.getpid() % 50)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    output_directory.mkdir(parents=True, exist_ok=True)
    settings = RunSettings()
    if not source:
        settings = RunSettings(mount_rpy=synthetic_flight.MOUNT_RPY)
        source = str(output_directory / f"drawn_flight_{frame_count}")
        if not Path(source).exists():
            flight_messages = synthetic_flight.generate_flight_messages(frame_count)
            write_bag(Path(source), synthetic_flight.TOPICS, flight_messages)
    outputs = _reserve_outputs(source, output_directory)
    with open_source(source) as reader, ExitStack() as stack:
        settings = settings.with_changes("demo", image=reader.topic, track=not reader.is_stills)
        section = {"ros__parameters": settings.model_dump(mode="json", exclude_unset=True)}
        with outputs["params.yaml"].stage_write() as path:
            path.write_text(yaml.safe_dump({"/**": section}), encoding="utf-8")
        node, monitors = stack.enter_context(open_plain_node("hrldet_demo")), []
        for role, video_name in _VIDEO_NAMES.items():
            write_frame = stack.enter_context(open_video(outputs[video_name]))
            monitor = NodeMonitor(node, role, output_directory / "params.yaml", write_frame)
            monitors.append(stack.enter_context(closing(monitor)))
        _play_frames(node, monitors, reader, settings)
    summary: dict[str, Any] = {"source": source, "unreadable": reader.read_errors}
    summary |= {monitor.role: monitor.compute_metrics() for monitor in monitors}
    with outputs["summary.json"].stage_write() as path:
        path.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return summary


def _reserve_outputs(source: str, output_directory: Path) -> dict[str, OutputFile]:
    """Return the demo's files by name. Raises if one would replace an input or a user's file."""
    has_earlier_run = False  # The files of release 0.3.0 have no provenance record.
    with suppress(HrldetError, OSError, TypeError):
        summary_keys = set(read_json(output_directory / "summary.json"))
        has_earlier_run = {"unreadable", *_VIDEO_NAMES} <= summary_keys
    guard = OutputGuard("demo", Inputs(sources=[source]))
    return {
        name: guard.reserve_file("demo output", output_directory / name, lambda _: has_earlier_run)
        for name in ("params.yaml", "summary.json", *_VIDEO_NAMES.values())
    }


class NodeMonitor:
    """Runs one detector node as a subprocess, and collects its outputs."""

    def __init__(self, node: Node, role: str, params_path: Path, write_frame: _WriteFrame) -> None:
        self.role = role
        self._received: dict[str, tuple[Any, float]] = {}
        self._summary, self._write_frame = ReplaySummary(), write_frame
        self._track_ids, self._located_ids = set[str](), set[str]()
        for name, message_type in _OUTPUT_TYPES.items():
            topic, callback = f"/hrldet/{role}/{name}", functools.partial(self._store_message, name)
            node.create_subscription(get_message_class(message_type), topic, callback, 1, raw=True)
        command = [sys.executable, "-m", f"hrldet_ros.ros.{role}_node", "--ros-args"]
        self.process = subprocess.Popen([*command, "--params-file", str(params_path)])

    @property
    def has_result(self) -> bool:
        return {"detections", "image"} <= set(self._received)

    def record_result(self, send_time: float, stamp: int) -> None:
        received, self._received = self._received, {}
        array, receive_time = received["detections"]
        latency_ms = 1000 * (receive_time - send_time)
        self._summary.add_frame(read_detections(array, self.role), latency_ms)
        self._track_ids.update(detection.id for detection in array.detections)
        if "ground" in received:
            self._located_ids.update(detection.id for detection in received["ground"][0].detections)
        self._write_frame(to_bgr(received["image"][0]), stamp)

    def compute_metrics(self) -> dict[str, Any]:
        return {
            "result": str(self._summary),
            "frames": len(self._summary.times),
            "detections": dict(self._summary.labels.most_common()),
            "tracks": len(self._track_ids - {""}),
            "tracks_with_ground_position": len(self._located_ids),
        }

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def _store_message(self, name: str, data: bytes) -> None:
        self._received[name] = deserialize_cdr(data, _OUTPUT_TYPES[name]), time.monotonic()


def _play_frames(
    node: Node, monitors: list[NodeMonitor], source: Source, settings: RunSettings
) -> None:
    """Publish each frame after the results of the previous one, so that none is dropped."""

    def spin_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while not condition() and time.monotonic() < deadline:
            for monitor in monitors:
                if (status := monitor.process.poll()) is not None:
                    raise HrldetError(f"{monitor.role}_node exited with status {status}")
            rclpy.spin_once(node, timeout_sec=0.05)
        return condition()

    topics, content = select_playable(source, settings, _STILLS_PER_SECOND)
    player = Player(node, topics)
    required_publishers = list(player.publishers.values())[
        : None if settings.requests_positions else 1
    ]
    if not spin_until(
        lambda: all(p.get_subscription_count() == len(monitors) for p in required_publishers),
        _START_TIMEOUT_SECONDS,
    ):
        raise HrldetError(f"the nodes did not subscribe within {_START_TIMEOUT_SECONDS} s")
    spin_until(lambda: False, 0.5)  # The subscribers may not have discovered the publishers yet.

    with tqdm(total=source.frame_count, disable=None) as progress_bar:
        for message in content:
            send_time = time.monotonic()
            player.publish_message(message)
            if message.topic == topics[0].name:
                spin_until(lambda: all(m.has_result for m in monitors), _FRAME_TIMEOUT_SECONDS)
                for monitor in monitors:
                    if monitor.has_result:
                        monitor.record_result(send_time, message.time)
                    else:
                        source.read_errors.append(f"{monitor.role}_node timed out on a frame")
                progress_bar.update()


def main() -> None:
    source, directory = sys.argv[1], Path(sys.argv[2])
    try:
        summary = run_demo(source, directory, *map(int, sys.argv[3:]))
    except (HrldetError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # SIGINT or SIGTERM.
        sys.exit(f"error: interrupted; the videos in {directory} end at the last processed frame")
    for role, video_name in _VIDEO_NAMES.items():
        print(f"{role}_node: {summary[role]['result']}. See {directory / video_name}")
    print(*summary["unreadable"], f"See {directory / 'summary.json'}", sep="\n")
    if not source:
        map_path = directory / "objects.geojson"
        arguments = ["detect", summary["source"], "--params", directory / "params.yaml"]
        arguments += ["--map", map_path, "--map", map_path.with_suffix(".csv")]
        subprocess.run([sys.executable, "-m", "hrldet_ros.cli.main", *arguments], check=True)
        print(f"See {map_path}. The scene is synthetic, so the results do not indicate accuracy.")


if __name__ == "__main__":
    main()
