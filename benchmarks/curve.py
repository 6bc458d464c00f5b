"""AP against latency for our detector and the peers, interleaved on the validation frames.

python benchmarks/curve.py VISDRONE PEER_DIRECTORY PLOT

The peers' exports are cached in PEER_DIRECTORY. YOLO11n and YOLO26n have no trained weights, so
they are only timed, without postprocessing and in every fourth round.

If PEER_DIRECTORY is the output of accuracy_peer.py, that peer is scored too, and its scores are
written to accuracy_peer.json. Otherwise they are read from that file, and it is timed untrained
and without postprocessing, which favors it.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
import torch
from matplotlib.figure import Figure
from measurement import print_row, time_call
from yolo_training import create_network

import hrldet_ros
from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_IOU
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.search.budget import list_search_levels
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image


class Variant(NamedTuple):
    detector_name: str
    setting: str
    runtime: str


INPUT_SIZES = ((640, 384), (960, 544), (1280, 736))
ACCURACY_PEER = "Accuracy peer"
NETWORK_ONLY = Variant("YOLO11n", "1280x736, network alone", "FP32")
SLICED = Variant("SAHI over the accuracy peer", "640x384 slices", "OpenVINO INT8")
SCORES_PATH = Path(__file__).with_name("accuracy_peer.json")
LEVEL_OFFSETS = (-14, -12, -11, -9, -8, -7, -4, 0, 4, 10)
"""Indices into `list_search_levels`, relative to the model's default settings."""
FRAMES_PER_ROUND = 5
"""With 1, our later settings would run with the weights and the frame in the CPU cache."""


def export_peers(
    dataset_path: Path, directory: Path
) -> Iterator[tuple[str, tuple[int, int], tuple[Path, Path]]]:
    """Yield each peer's name, its input size, and the paths of its FP32 and INT8 exports."""
    dataset, weights_path = read_dataset(dataset_path, "train"), directory / "peer.pt"
    images = [read_image(sample.image) for sample in dataset.samples[::16]]
    class_count = len(dataset.labels)
    for name in ("YOLO11n", "YOLO26n", ACCURACY_PEER):
        with import_ultralytics_offline():
            from ultralytics.nn.tasks import DetectionModel

            if name == ACCURACY_PEER:
                model = create_network(class_count, imagenet=True)
            else:
                model = DetectionModel(f"{name.lower()}.yaml", nc=class_count, verbose=False)
        if is_trained := name == ACCURACY_PEER and weights_path.exists():
            model.load_state_dict(torch.load(weights_path))
        calibration_images = images if is_trained else images[:2]
        for size in INPUT_SIZES:
            stem = directory / f"{name}-{size[0]}{'-trained' * is_trained}"
            yield name, size, peers.export_model(model, size, stem, calibration_images)


class Comparison:
    """Runs every variant on the same frames, and collects its latencies and its detections."""

    def __init__(self, dataset_path: Path, directory: Path, labels: tuple[str, ...]) -> None:
        self.latencies: dict[Variant, list[float]] = defaultdict(list)
        self.pairs: dict[Variant, dict[float, list]] = defaultdict(lambda: defaultdict(list))
        """(detections, sample) by variant and by NMS threshold."""
        self._is_peer_trained = (directory / "peer.pt").exists()
        self._peers: dict[Variant, peers.Peer] = {}
        exports = {
            (name, size): paths for name, size, paths in export_peers(dataset_path, directory)
        }
        for (name, size), paths in exports.items():
            for precision, path in zip(("float", "INT8"), paths, strict=True):
                peer = peers.Peer(path, size, labels)
                self._peers[Variant(name, "{}x{}".format(*size), f"{peer.runtime} {precision}")] = (
                    peer
                )
        smallest, _, largest = INPUT_SIZES
        self._fp32_peer = peers.Peer(exports["YOLO11n", largest][0], largest, labels)
        slice_peer = peers.Peer(exports[ACCURACY_PEER, smallest][1], smallest, labels)
        self._timed_sahi = peers.SlicedPeer(slice_peer, peers.ULTRALYTICS_CONF)
        self._scored_sahi = peers.SlicedPeer(slice_peer, 0.01)
        detector, fp32_detector = hrldet_ros.load(), hrldet_ros.load(runtime="onnx")
        levels = list_search_levels(detector.spec.search)
        default_index = levels.index(detector.spec.search)
        indices = (min(default_index + offset, len(levels) - 1) for offset in LEVEL_OFFSETS)
        self._search_runs = [(detector, levels[index]) for index in indices]
        self._search_runs.append((fp32_detector, fp32_detector.spec.search))

    def run_round(self, frames: list[tuple[Image, Sample]], time_all_peers: bool) -> None:
        for (detector, config), (image, sample) in product(self._search_runs, frames):
            setting = f"{config.survey_size}, {config.zooms}, {config.glimpses}"
            setting += " (default)" * (config == detector.spec.search)
            variant = Variant("hrldet", setting, detector.runtime)
            detections = self._record_call(variant, detector, image, 0, DEFAULT_IOU, config)
            self.pairs[variant][DEFAULT_IOU].append((detections, sample))
        for image, _ in frames:
            pixels = peers.letterbox_image(image, INPUT_SIZES[-1])[0]
            self._record_call(NETWORK_ONLY, self._fp32_peer.run_openvino, pixels)
        for (variant, peer), (image, sample) in product(self._peers.items(), frames):
            is_accuracy_peer = variant.detector_name == ACCURACY_PEER
            if is_accuracy_peer and self._is_peer_trained:
                output = self._record_call(variant, run_with_postprocessing, peer, image)
                for iou in (DEFAULT_IOU, peers.ULTRALYTICS_IOU):  # The higher AP is reported.
                    self.pairs[variant][iou].append(
                        (peer.decode_output(*output, 0.001, iou), sample)
                    )
            elif time_all_peers or is_accuracy_peer:
                self._record_call(variant, peer.run_network, image)
        for image, sample in frames:
            if self._is_peer_trained:
                self.pairs[SLICED][DEFAULT_IOU].append((self._scored_sahi(image), sample))
            if time_all_peers:
                self._record_call(SLICED, self._timed_sahi, image)

    def _record_call(self, variant: Variant, function: Callable, *arguments: Any) -> Any:
        time.sleep(0.005)  # Until the previous runtime's threads stop spinning.
        result, ms = time_call(function, *arguments)
        self.latencies[variant].append(ms)
        return result


def run_with_postprocessing(peer: peers.Peer, image: Image) -> tuple[Array, float]:
    """Postprocess at the default thresholds for the timing, and return the raw output to score."""
    output = peer.run_network(image)
    peer.decode_output(*output)
    return output


def plot_curves(rows: list[tuple[Variant, float, float | None]], plot_path: Path) -> None:
    """Each of `rows` is a variant, its median latency in ms, and its AP if it was scored."""
    figure = Figure((7, 4), layout="constrained")
    axes, curves = figure.add_subplot(), defaultdict(list)
    for (name, _, runtime), ms, ap in rows:
        curves[f"{name}, {'INT8' if 'int8' in runtime.lower() else 'float'}"].append((ms, ap))
    for index, (label, points) in enumerate(curves.items()):
        latencies, scores = zip(*points, strict=True)
        if None in scores:
            offsets = [0.004 * (index % 4 + 1)] * len(latencies)
            axes.plot(latencies, offsets, "|", markersize=8, label=f"{label} (timed only)")
        else:
            axes.plot(latencies, scores, "o-", label=label)
    axes.set(xscale="log", xlabel="Median ms, decoded frame to boxes", ylabel="AP", ylim=0)
    axes.set_xticks(ticks := [5, 10, 20, 50, 100, 200], ticks)
    figure.legend(loc="outside right center", fontsize=7)
    figure.savefig(plot_path, metadata={"Date": None})


def main(dataset_path: Path, peer_directory: Path, plot_path: Path) -> None:
    dataset, stored_scores = read_dataset(dataset_path, "val"), json.loads(SCORES_PATH.read_text())
    peer_directory.mkdir(parents=True, exist_ok=True)
    comparison, rows = Comparison(dataset_path, peer_directory, dataset.labels), []
    for index, start in enumerate(range(0, len(dataset.samples), FRAMES_PER_ROUND)):
        samples = dataset.samples[start : start + FRAMES_PER_ROUND]
        comparison.run_round([(read_image(s.image), s) for s in samples], index % 4 == 0)
    for variant, latencies in comparison.latencies.items():
        pair_lists = comparison.pairs[variant].values()
        scores = [compute_average_precision(pairs, dataset.labels) for pairs in pair_lists]
        key = f"{variant.detector_name}, {variant.setting}, {variant.runtime.split()[-1]}"
        best = max(scores, key=lambda metrics: metrics["ap"], default=stored_scores.get(key))
        if key in stored_scores:
            stored_scores[key] = {name: round(best[name], 3) for name in ("ap", "ap50")}
        accuracy = [f"{best[name]:.4f}" if best else "" for name in ("ap", "ap50")]
        print_row(*variant, *(f"{ms:.1f}" for ms in np.percentile(latencies, (50, 95))), *accuracy)
        if variant != NETWORK_ONLY:
            rows.append((variant, np.median(latencies), best and best["ap"]))
    plot_curves(rows, plot_path)
    SCORES_PATH.write_text(json.dumps(stored_scores, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
