"""Latency and accuracy on stills for each `budget_ms`, on an idle machine and under CPU load.

python benchmarks/budget.py VISDRONE_VAL
"""

import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from measurement import print_row, start_process, time_call

import hrldet_ros
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.structures.detections import Detector

BUSY_LOOP_COMMAND = (sys.executable, "-c", "while True: pass")


def measure_budget(
    detector: Detector, dataset: Dataset, budget_ms: int, load_start: int | None = None
) -> None:
    """A busy-looping process competes for the CPU from frame `load_start` on."""
    stream, pairs, latencies = hrldet_ros.Stream(detector, conf=0, budget_ms=budget_ms), [], []
    with ExitStack() as stack:
        for index, sample in enumerate(dataset.samples):
            if index == load_start:
                stack.enter_context(start_process(BUSY_LOOP_COMMAND))
            detections, ms = time_call(stream, read_image(sample.image))
            pairs.append((detections, sample))
            latencies.append(ms)
    metrics = compute_average_precision(pairs, dataset.labels)
    p50, p95 = np.percentile(latencies, (50, 95))
    suffix = f", with a busy process from frame {load_start} on" if load_start else ""
    accuracy = f"{metrics['ap']:.3f}", f"{metrics['ap50']:.3f}"
    print_row(f"{budget_ms}{suffix}", f"{p50:.1f}", f"{p95:.1f}", *accuracy)


def main(dataset_path: Path) -> None:
    detector, dataset = hrldet_ros.load(), read_dataset(dataset_path, "val")
    print_row("Budget, ms", "Median", "p95", "AP", "AP50")
    for budget_ms in (15, 33, 100):
        measure_budget(detector, dataset, budget_ms)
    measure_budget(detector, dataset, 33, load_start=60)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
