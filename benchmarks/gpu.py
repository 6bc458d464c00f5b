"""Run everything that needs a GPU: its tests, `hrldet doctor`, and a timing against YOLO11n.

pip install '.[dev]' tensorrt && python benchmarks/gpu.py [IMAGE_DIRECTORY]

It needs neither ROS nor a GPU build of ONNX Runtime. Without IMAGE_DIRECTORY it times synthetic
frames. The peer is untrained, so its NMS has no candidates, which favors it.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from measurement import HRLDET_COMMAND, time_call

import hrldet_ros
from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.runtime import gpu, selection
from hrldet_ros.runtime.samples import create_synthetic_frames
from hrldet_ros.structures.detections import Detector

FRAME_SIZE, WARM_UP_ROUNDS, ROUNDS = (1920, 1080), 20, 300


def measure_latencies(
    detectors: dict[str, Detector], device: str, frames: list[Image]
) -> dict[str, Array]:
    """Return the median and p95 ms from a decoded frame to boxes on the host, interleaved."""
    with import_ultralytics_offline() as ultralytics:
        peer = ultralytics.YOLO("yolo11n.yaml")
        options = {"imgsz": 1280, "quantize": 16, "device": device, "verbose": False}
        runners = {"YOLO11n": lambda frame: peer.predict(frame, **options)[0].boxes.data.cpu()}
        runners |= detectors
        latencies = {name: [] for name in runners}
        for index in range(ROUNDS):
            for name, runner in runners.items():
                latencies[name].append(time_call(runner, frames[index % len(frames)])[1])
    return {name: np.percentile(ms[WARM_UP_ROUNDS:], (50, 95)) for name, ms in latencies.items()}


def main(image_directory: Path | None = None) -> None:
    if problem := selection.describe_missing_requirement("cuda"):
        sys.exit(problem)
    test_path = Path(__file__).parents[1] / "test/detectors/test_gpu.py"
    test_status = subprocess.run([sys.executable, "-m", "pytest", test_path]).returncode
    detectors = {"cuda": hrldet_ros.load(runtime="cuda")}
    if not selection.describe_missing_requirement("tensorrt"):
        with tempfile.TemporaryDirectory() as directory:
            options = ["--out", directory, "--format", "tensorrt"]
            subprocess.run([*HRLDET_COMMAND, "export", "visdrone", *options])
        detectors["tensorrt"] = hrldet_ros.load(runtime="tensorrt")
    subprocess.run([*HRLDET_COMMAND, "doctor"])
    paths = list_files(image_directory)[:50] if image_directory else []
    frames = [cv2.resize(read_image(path), FRAME_SIZE) for path in paths]
    latencies = measure_latencies(
        detectors, "cuda", frames or create_synthetic_frames(FRAME_SIZE, 8)
    )
    print(gpu.get_device_name())
    for name, (median, p95) in latencies.items():
        runtime = detectors[name].runtime if name in detectors else "FP16 predict() at 1280"
        speedup = latencies["YOLO11n"][0] / median
        print(f"{name} ({runtime}): {median:.2f} ms, p95 {p95:.2f}; speed-up {speedup:.1f}")
    sys.exit(test_status)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
