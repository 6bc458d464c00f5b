"""The shipped router against its own daylight entries and the oracle: accuracy and mean time.

python benchmarks/router.py VISDRONE_VAL PLOT.svg

An oracle that is scored on the labels that it chose by also fits their noise. The cross-validated
oracle chooses by the objects in alternate stripes of a frame, and is scored on the other stripes.
Every row is therefore scored on both halves of each frame separately.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from measurement import print_row, time_call

import hrldet_ros
from hrldet_ros.common.arrays import Array
from hrldet_ros.config.library import Library
from hrldet_ros.config.selector_directory import read_selector_spec
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.routing.entries import map_label
from hrldet_ros.training.data.library_results import LibraryResults, collect_results

PRICES, STRIPE_WIDTH = (0.0, 0.05, 0.1, 0.15, 0.2, 0.4, 0.7), 96


def split_into_halves(results: LibraryResults) -> LibraryResults:
    """Each frame twice: first all frames with only their even stripes, then with the odd ones."""

    def select_boxes(boxes: Array, parity: int) -> Array:
        return boxes[:, ::2].mean(1) // STRIPE_WIDTH % 2 == parity

    samples, detections = [], []
    for parity in (0, 1):
        for sample, row in zip(results.ground_truths, results.detections, strict=True):
            mask = select_boxes(sample.boxes, parity)
            samples.append(replace(sample, boxes=sample.boxes[mask], classes=sample.classes[mask]))
            detections.append([result[select_boxes(result.boxes, parity)] for result in row])
    return LibraryResults(results.thumbnails, samples, detections, np.tile(results.ms, (2, 1)))


def score_choices(results: LibraryResults, choices: Array, extra_ms: float = 0.0) -> list[float]:
    """Mean milliseconds, AP and AP50, for an entry's index for each frame."""
    rows = np.arange(len(choices))
    pairs = [(results.detections[row][choices[row]], results.ground_truths[row]) for row in rows]
    metrics = compute_average_precision(pairs, pairs[0][0].labels)
    return [results.ms[rows, choices].mean() + extra_ms, metrics["ap"], metrics["ap50"]]


def main(dataset_path: Path, plot_path: Path) -> None:
    router, library = hrldet_ros.load_library(), Library.find("default")
    router.warm_up()
    dataset, mask = read_dataset(dataset_path, "val"), router.get_entry_mask("visible")
    labels = [map_label(label, router.classes) for label in dataset.labels]
    samples = dataset.map_labels(labels, router.labels).samples
    entries = [
        entry for entry, is_allowed in zip(router.detectors, mask, strict=True) if is_allowed
    ]

    def run_networks(image: Array) -> Array:
        router.compute_thermal_logit(image)
        return router.compute_q_values(image)[mask]

    outputs = [time_call(run_networks, read_image(sample.image)) for sample in samples]
    q_values, selector_ms = np.array([q for q, _ in outputs] * 2), np.mean([t for _, t in outputs])
    with tempfile.TemporaryDirectory() as empty_cache:
        views, identities = (
            ((read_image(s.image), s) for s in samples),
            library.compute_identities(),
        )
        results = collect_results(entries, identities, views, len(samples), Path(empty_cache))
    halves, spec = split_into_halves(results), read_selector_spec(library.path.parent)
    rewards, mean_ms = halves.compute_rewards(spec.training["reward"]), results.ms.mean(0)
    # The reward is linear in the price, so a new price shifts the Q-values without retraining.
    q_values += spec.training["price"] * np.array([spec.costs[entry.name] for entry in entries])
    predictions = {
        "Router": (q_values, [spec.costs[entry.name] for entry in entries], selector_ms),
        "Cross-validated oracle": (np.roll(rewards, len(samples), 0), mean_ms, 0.0),
        "Oracle": (np.tile(results.compute_rewards(spec.training["reward"]), (2, 1)), mean_ms, 0.0),
    }
    curves = {
        "Fixed": {
            entry.name: score_choices(halves, np.full(len(rewards), index))
            for index, entry in enumerate(entries)
        }
    }
    for name, (values, costs, extra_ms) in predictions.items():
        choices = {price: (values - price * np.array(costs)).argmax(1) for price in PRICES}
        curves[name] = {p: score_choices(halves, c, extra_ms) for p, c in choices.items()}
    print(f"The classifier and the selector take {selector_ms:.2f} ms")
    axes = Figure((5.5, 3.6), layout="constrained").subplots()
    for name, points in curves.items():
        for key, (ms, ap, ap50) in points.items():
            print_row(name, key, f"{ms:.1f}", f"{ap:.4f}", f"{ap50:.4f}")
        axes.plot(*np.array([*points.values()]).T[:2], "o-", label=name)
    axes.set(xlabel="Mean ms per frame", ylabel="AP, VisDrone val")
    axes.legend()
    axes.figure.savefig(plot_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
