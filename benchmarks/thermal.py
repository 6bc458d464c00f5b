"""Detections that remain when artifacts are added to 16-bit thermal frames.

python benchmarks/thermal.py HIT_UAV [STRIDE]

Every STRIDE-th validation image is converted to raw counts, as `7000 + 2 * gray`.
"""

import sys
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

import hrldet_ros
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io.images import decode_image
from hrldet_ros.ops.boxes import compute_iou

BORDER_WIDTH = 32


def create_variants(gray: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    clean = 7000 + 2 * gray.astype(np.uint16)
    fire, telemetry, dead = clean.copy(), clean.copy(), clean.copy()
    fire[20:32, 20:32] = 16383
    telemetry[-2:] = rng.integers(0, 65536, telemetry[-2:].shape)
    uniform = rng.random(gray.shape)
    dead[uniform < 0.001], dead[uniform > 0.999] = 0, 65535
    y, x = np.indices(gray.shape)
    blurred_fire = 9000 * np.exp(-((x - 90) ** 2 + (y - 90) ** 2) / 200)
    return {
        "8-bit original": gray,
        "clean": clean,
        "12-pixel fire": fire,
        "blurred fire": clean + blurred_fire.astype(np.uint16),
        "fill border": np.pad(clean, BORDER_WIDTH),
        "telemetry rows": telemetry,
        "dead pixels": dead,
        "float32 with NaN": np.where(uniform < 0.005, np.nan, clean / 20 - 330).astype(np.float32),
    }


def main(dataset_path: str, stride: str = "1") -> None:
    samples = read_dataset(Path(dataset_path), "val").samples[:: int(stride)]
    detector, rng = hrldet_ros.load("hit-uav"), np.random.default_rng(0)
    detection_counts, matched_counts = Counter(), Counter()
    for sample in samples:
        gray = cv2.imread(str(sample.image), cv2.IMREAD_GRAYSCALE)
        for name, pixels in create_variants(gray, rng).items():
            try:
                image = decode_image(cv2.imencode(".tiff", pixels)[1].tobytes(), "frame.tiff")
            except hrldet_ros.HrldetError:
                continue
            boxes = detector(image).boxes - BORDER_WIDTH * (name == "fill border")
            detection_counts[name] += len(boxes)
            matched_counts[name] += int((compute_iou(sample.boxes, boxes) >= 0.5).any(axis=1).sum())
    print(f"{len(samples)} frames, {sum(len(sample.boxes) for sample in samples)} labels")
    for name, count in detection_counts.items():
        print(
            f"{name:18} {count:5} detections ({count / detection_counts['clean']:4.0%}), "
            f"{matched_counts[name]:5} labels matched "
            f"({matched_counts[name] / matched_counts['clean']:4.0%})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
