"""The tracker's accuracy on VisDrone-MOT, by TrackEval and ignoring classes, and its scaling.

python benchmarks/tracking.py VISDRONE_MOT
"""

import sys
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from measurement import print_row
from trackeval.metrics import CLEAR, Identity

import hrldet_ros
from hrldet_ros.io.detection_messages import serialize_detections
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.tracking.tracker import Tracker

FRAME_RATE = 25
OBJECT_SPACING = 25  # Mean pixels between the objects of the scaling test.

TrackedFrame = tuple[np.ndarray, np.ndarray, Detections]
"""The ground truth's IDs and boxes, and the detections."""


def score_sequences(sequences: Sequence[Sequence[TrackedFrame]]) -> dict[str, Any]:
    """TrackEval's Identity and CLEAR metrics, over all `sequences`."""
    inputs, scores = [convert_sequence(frames) for frames in sequences], {}
    for metric in (Identity({"PRINT_CONFIG": False}), CLEAR({"PRINT_CONFIG": False})):
        scores |= metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, inputs))))
    return scores


def convert_sequence(frames: Sequence[TrackedFrame]) -> dict[str, Any]:
    data = {"num_timesteps": len(frames)}
    for side, ids in (("gt", [f[0] for f in frames]), ("tracker", [f[2].ids for f in frames])):
        unique_ids = np.unique(np.concatenate(ids))
        data[f"{side}_ids"] = [unique_ids.searchsorted(frame_ids) for frame_ids in ids]
        data[f"num_{side}_ids"], data[f"num_{side}_dets"] = len(unique_ids), sum(map(len, ids))
    data["similarity_scores"] = [bx.compute_iou(boxes, d.boxes) for _, boxes, d in frames]
    return data


def measure_scaling(count: int) -> None:
    """Print the CPU time and the peak memory of one frame with `count` moving objects."""
    rng, tracker, identity = np.random.default_rng(0), Tracker(), np.eye(2, 3)
    centers = rng.uniform(0, OBJECT_SPACING * count**0.5, (count, 2))
    sizes, velocities = rng.uniform(6, 24, (count, 2)), rng.normal(0, 1.5, (count, 2))
    times = []
    for index in range(6):
        boxes = bx.from_centers_and_sizes(centers + index * velocities, sizes).astype(np.float32)
        detections = Detections(boxes, np.ones(count), np.zeros(count, int), ("car",))
        start = time.process_time()
        detections = replace(detections, ids=tracker(detections, identity, 1 / FRAME_RATE))
        tracked = time.process_time()
        serialize_detections(detections, 0, "camera")
        times.append((tracked - start, time.process_time() - tracked))
    tracemalloc.start()
    tracker(detections, identity, 1 / FRAME_RATE)
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print_row(count, *(1000 * np.median(times[1:], 0)).round(1), f"{peak_mb:.0f}")


def main(dataset_path: Path) -> None:
    detector = hrldet_ros.load()
    for sequence in sorted((dataset_path / "sequences").iterdir()):
        annotations = np.loadtxt(dataset_path / f"annotations/{sequence.name}.txt", delimiter=",")
        stream, frames = hrldet_ros.Stream(detector), []
        for path in list_files(sequence):
            frame_number = int(path.stem)
            rows = annotations[annotations[:, 0] == frame_number]
            boxes, categories = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]), rows[:, 7]
            ignored = boxes[categories == 0]
            is_scored = (categories >= 1) & (categories <= 10) & ~bx.is_covered(boxes, ignored)
            detections = stream(
                read_image(path), frame_number * NANOSECONDS_PER_SECOND // FRAME_RATE
            )
            detections = detections[~bx.is_covered(detections.boxes, ignored)]
            frames.append((rows[is_scored, 1], boxes[is_scored], detections))
        scores = score_sequences([frames])
        print(sequence.name, *(f"{name} {scores[name]:.3g}" for name in ("IDF1", "IDSW", "MOTA")))
    print_row("Objects", "Tracker, CPU ms", "Message, CPU ms", "Tracker, peak MB")
    for count in (500, 5_000, 50_000):
        measure_scaling(count)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
