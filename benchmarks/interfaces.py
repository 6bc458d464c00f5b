"""Time and peak memory for small and large inputs, through Python and the command line.

python benchmarks/interfaces.py VISDRONE_VAL FRAME_DIRECTORY

FRAME_DIRECTORY contains consecutive frames of a video.
"""

import os
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from measurement import HRLDET_COMMAND, measure_process, print_row, read_frame_loop, time_call

import hrldet_ros
from hrldet_ros.common.arrays import Image
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io.images import read_image, write_image
from hrldet_ros.io.video import VideoWriter
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

FIRST_DETECTION_CODE = "import sys, cv2, hrldet_ros; hrldet_ros.load()(cv2.imread(sys.argv[1]))"
ROUNDS, SMALL_IMAGE_COUNT, VIDEO_FRAME_COUNT = 24, 10_000, 300
FULL_HD = (1920, 1080)


def create_image_sets(dataset: Dataset) -> dict[str, list[Image]]:
    images = [cv2.resize(read_image(sample.image), FULL_HD) for sample in dataset.samples[::30]]
    densest = max(dataset.samples, key=lambda sample: len(sample.boxes))
    return {
        "Empty 1080p": [np.full_like(images[0], 90)],
        "1080p": images,
        "Upscaled to 4K": [cv2.resize(image, (3840, 2160)) for image in images],
        "Upscaled to 8K": [cv2.resize(image, (7680, 4320)) for image in images],
        f"{4 * len(densest.boxes)} objects": [np.tile(read_image(densest.image), (2, 2, 1))],
    }


def measure_python_api(image_sets: dict[str, list[Image]]) -> None:
    detectors = hrldet_ros.load(), hrldet_ros.load_library()
    latencies = {name: [] for name in image_sets}
    for index in range(ROUNDS):
        for name, images in image_sets.items():
            image = images[index % len(images)]
            latencies[name].append([time_call(detector, image)[1] for detector in detectors])
    print_row("Median ms", "`visdrone`", "`default` library")
    for name, rounds in latencies.items():
        print_row(name, *(f"{ms:.1f}" for ms in np.median(rounds, 0)))


def write_video(frame_directory: Path, video_path: Path) -> None:
    frames, writer = read_frame_loop(frame_directory, FULL_HD), VideoWriter(video_path)
    for index in range(VIDEO_FRAME_COUNT):
        writer.write(frames[index % len(frames)], index * NANOSECONDS_PER_SECOND // 30)
    writer.close()


def measure_commands(
    image_sets: dict[str, list[Image]], dataset_path: Path, frame_directory: Path, directory: Path
) -> None:
    """The commands' inputs and outputs are written to `directory`."""
    write_image(image := directory / "1080p.jpg", image_sets["1080p"][0])
    write_image(large_image := directory / "8k.jpg", image_sets["Upscaled to 8K"][0])
    write_image(small_image := directory / "small/0.jpg", image_sets["1080p"][0][500:564, 900:964])
    for index in range(1, SMALL_IMAGE_COUNT):
        os.link(small_image, small_image.with_name(f"{index}.jpg"))
    write_video(frame_directory, video := directory / "flight.mp4")
    detect, bag = [*HRLDET_COMMAND, "detect", "--out", directory / "out.jsonl"], directory / "bag"
    commands = {
        "`hrldet --help`": [*HRLDET_COMMAND, "--help"],
        "Python, to the first detections": [sys.executable, "-c", FIRST_DETECTION_CODE, image],
        "`detect`, one 1080p image": [*detect, image],
        "… with `--library default`": [*detect, image, "--library", "default"],
        "`detect`, one 8K image": [*detect, large_image],
        f"`detect`, {SMALL_IMAGE_COUNT:,} images of 64x64": [*detect, small_image.parent],
        f"`detect`, a 1080p video of {VIDEO_FRAME_COUNT} frames": [*detect, video],
        "`bag pack` of that video": [*HRLDET_COMMAND, "bag", "pack", video, "--out", bag],
        "`detect`, that bag": [*detect, bag],
        "`eval VAL`": [*HRLDET_COMMAND, "eval", dataset_path],
    }
    print_row("", "Seconds", "Peak MB")
    for title, command in commands.items():
        seconds, megabytes = measure_process(*command)
        print_row(title, f"{seconds:.2f}", f"{megabytes:.0f}")


def main(dataset_path: Path, frame_directory: Path) -> None:
    image_sets = create_image_sets(read_dataset(dataset_path, "val"))
    measure_python_api(image_sets)
    with tempfile.TemporaryDirectory() as directory:
        measure_commands(image_sets, dataset_path, frame_directory, Path(directory))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
