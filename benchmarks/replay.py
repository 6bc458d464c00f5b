"""The time of a replay relative to decoding plus detection, and its memory on a 10x longer bag.

python benchmarks/replay.py FRAME_DIRECTORY

FRAME_DIRECTORY contains consecutive frames of a video, as JPEG files.
"""

import os
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from measurement import HRLDET_COMMAND, measure_process, time_call

import hrldet_ros
from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.data.recording import create_bag_content
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.images import decode_image, list_files
from hrldet_ros.io.sources import create_stills_source, open_source
from hrldet_ros.pipeline.replay import replay_source
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

FRAME_RATE, FRAME_COUNTS = 25, (120, 1200)


def compare_with_direct_loop(bag_path: Path, frame_paths: list[Path], track: bool) -> None:
    """The two are not interleaved, since a replay would prefetch during the other's time."""
    detector, jpegs = hrldet_ros.load(), [path.read_bytes() for path in frame_paths]

    def run_direct_loop() -> None:
        stream = hrldet_ros.Stream(detector, track=False)
        for index, jpeg in enumerate(jpegs):
            stream(decode_image(jpeg, "frame"), index * NANOSECONDS_PER_SECOND // FRAME_RATE)

    def run_replay() -> None:
        with open_source(bag_path) as source, Path(os.devnull).open("w") as sink:
            for result in replay_source(source, hrldet_ros.Stream(detector, track=track)):
                print(result.to_json(), file=sink, flush=True)

    direct_ms, replay_ms = (time_call(run)[1] / len(jpegs) for run in (run_direct_loop, run_replay))
    print(f"track={track}: {replay_ms:.1f} ms / {direct_ms:.1f} ms = {replay_ms / direct_ms:.3f}")


def main(frame_directory: Path) -> None:
    paths = list_files(frame_directory)
    with tempfile.TemporaryDirectory() as directory:
        for frame_count in FRAME_COUNTS:
            frame_paths = list(islice(cycle(paths + paths[::-1]), frame_count))
            source, bag_path = create_stills_source(frame_paths), Path(directory, str(frame_count))
            write_bag(
                bag_path, *create_bag_content(source, CAMERA_TOPIC, FRAME_RATE, compress=True)
            )
            if frame_count == FRAME_COUNTS[0]:
                for track in (True, False):
                    compare_with_direct_loop(bag_path, frame_paths, track)
            command = *HRLDET_COMMAND, "detect", bag_path, "--out", f"{bag_path}.jsonl"
            print(f"Peak memory on {frame_count} frames: {measure_process(*command)[1]:.0f} MB")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
