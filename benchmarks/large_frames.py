"""Accuracy, time and memory on large frames that are composed from a validation set.

python benchmarks/large_frames.py recall|policy|peers VAL TERRAIN [--model M] [--images N]
python benchmarks/large_frames.py memory VAL TERRAIN

TERRAIN has real frames without objects. Dense frames are mosaics of images at their own pixel
size, sparse frames have one image in 20 megapixels of terrain, and upscaled ones are 4K.
"""

import argparse
import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from measurement import measure_process, print_row, time_call

import hrldet_ros
from hrldet_ros.common.arrays import Image
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.search import proposals as pr
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.detectors.search.zoom import ZoomGrid
from hrldet_ros.evaluation.matching import match_detections
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.structures.detections import MAX_DETECTIONS, Detections
from hrldet_ros.structures.profiling import FrameProfile, estimate_nominal_ms
from hrldet_ros.training.data.large_frames import Canvas

KINDS = ("dense 2x2", "dense 3x3", "dense 4x4", "sparse", "upscaled")
SPARSE_SIZE, UPSCALED_WIDTH = (5472, 3648), 3840
TILE_SIZE, TILE_OVERLAP = np.array([768, 512]), 32
CHEAP_SETTINGS = {"window_price": 1.0, "glimpses": 60}
POLICY_PRICES, RULE_PRICES = (0.3, 0.12, 0.04, 0.01), (0.3, 0.12, 0.04, 0.02, 0.01, 0.003)


class LargeFrame(NamedTuple):
    sample: Sample
    image: Image
    parts: list[tuple[Sample, Image]]


def generate_frames(
    kind: str, dataset: Dataset, terrain_paths: list[Path], image_count: int
) -> Iterator[LargeFrame]:
    """Frames that contain `image_count` images in all. Mosaics use the most common image size."""
    rng, sizes = np.random.default_rng(0), [tuple(sample.size) for sample in dataset.samples]
    size, side = max(set(sizes), key=sizes.count), int(kind[-1]) if "dense" in kind else 1
    samples = [s for s in dataset.samples if len(s.boxes) and (side == 1 or tuple(s.size) == size)]
    order = rng.permutation(len(samples))[:image_count]
    for index, group in enumerate(order[: len(order) // side**2 * side**2].reshape(-1, side**2)):
        parts = [(samples[i], read_image(samples[i].image)) for i in group]
        if kind == "sparse":
            terrain = read_image(terrain_paths[index % len(terrain_paths)])
            right, bottom = np.subtract(SPARSE_SIZE, terrain.shape[1::-1]).clip(0)
            terrain = cv2.copyMakeBorder(terrain, 0, bottom, 0, right, cv2.BORDER_REFLECT)
            canvas = Canvas(terrain[: SPARSE_SIZE[1], : SPARSE_SIZE[0]].copy())
            canvas.paste_image(*parts[0], rng.integers(np.subtract(SPARSE_SIZE, parts[0][0].size)))
        else:
            part_size = parts[0][0].size
            scale = UPSCALED_WIDTH / part_size[0] if kind == "upscaled" else 1.0
            width, height = (round(side * scale * length) for length in part_size)
            canvas = Canvas(np.zeros((height, width, 3), np.uint8))
            for part, cell in zip(parts, np.ndindex(side, side), strict=True):
                canvas.paste_image(*part, np.multiply(cell, part_size), scale)
        yield LargeFrame(canvas.create_sample(), canvas.image, parts)


class Results:
    """One variant's detections and times, by large frame."""

    def __init__(self) -> None:
        self.pairs, self.times, self.nominal_times = [], [], []

    def run_detector(self, detect: Callable, inputs: list[tuple[Sample, Image]]) -> None:
        results = [time_call(detect, image) for _, image in inputs]
        self.pairs += [(r[0], sample) for r, (sample, _) in zip(results, inputs, strict=True)]
        self.times.append(sum(ms for _, ms in results))
        profiles = [detections.work for detections, _ in results if detections.work]
        self.nominal_times.append(sum(estimate_nominal_ms(p.pixels, p.glimpses) for p in profiles))

    def format_cells(self, labels: tuple[str, ...]) -> list[str]:
        """Recall, precision, AP, AP50, mean ms, and mean nominal ms."""
        masks = (match_detections(d[d.scores >= DEFAULT_CONF], s) for d, s in self.pairs)
        masks = [matches.compute_error_masks(DEFAULT_CONF) for matches in masks]
        is_false, is_missed = map(np.concatenate, zip(*masks, strict=True))
        metrics = compute_average_precision(self.pairs, labels)
        scores = 1 - is_missed.mean(), 1 - is_false.mean(), metrics["ap"], metrics["ap50"]
        times = np.mean(self.times), np.mean(self.nominal_times)
        return [*(f"{score:.4f}" for score in scores), *(f"{ms:.1f}" for ms in times)]


def run_native_tiles(detector: SearchDetector, image: Image) -> Detections:
    """The survey network alone, on the whole frame and on every tile at native resolution."""
    pipeline, size, profile = detector.pipeline, np.array(image.shape[1::-1]), FrameProfile()
    config = detector.spec.search.with_changes("tiles", glimpses=0)
    counts = np.ceil((size - TILE_OVERLAP) / (TILE_SIZE - TILE_OVERLAP)).astype(int)
    lefts, tops = map(np.linspace, (0, 0), size - TILE_SIZE, counts)
    grid = ZoomGrid(lefts.round(), tops.round(), TILE_SIZE, size, 1.0)
    parts = [pr.run_survey(pipeline.survey, image, config.survey_size, profile, pipeline.ops)[0]]
    for x, y in itertools.product(grid.lefts.astype(int), grid.tops.astype(int)):
        outputs = pipeline.survey(image[None, y : y + TILE_SIZE[1], x : x + TILE_SIZE[0]].copy())
        parts.append(grid.to_proposals(np.float32([(x, y)]), *outputs[:3]))
        profile.pixels += TILE_SIZE.prod()
    candidates = pr.Proposals(*map(np.concatenate, zip(*parts, strict=True)))
    proposals = pr.suppress_proposals(candidates, max_count=MAX_DETECTIONS)
    predictions = pipeline.refine_proposals(image, proposals, config, profile)
    *columns, is_kept = pipeline.merge_predictions(image, predictions, 0.0, DEFAULT_IOU)
    return Detections(*(column[is_kept] for column in columns), detector.labels, work=profile)


def create_sahi(dataset: Dataset, directory: Path) -> Callable:
    """Untrained, so it has no boxes to merge, which favors it."""
    import peers

    from hrldet_ros.detectors.yolo import import_ultralytics_offline

    with import_ultralytics_offline():
        from ultralytics.nn.tasks import DetectionModel

        model = DetectionModel("yolo11n.yaml", nc=len(dataset.labels), verbose=False)
    images = [read_image(sample.image) for sample in dataset.samples[:2]]
    _, path = peers.export_model(model, (640, 640), directory / "yolo11n", images)
    return peers.SlicedPeer(peers.Peer(path, (640, 640), dataset.labels), peers.ULTRALYTICS_CONF)


def create_variants(mode: str, model: str, dataset: Dataset) -> dict[str, Callable]:
    detector = hrldet_ros.load(model)

    def configure(detector: SearchDetector, **values: float) -> Callable:
        search_config = detector.spec.search.with_changes("benchmark", **values)
        return partial(detector, conf=0.0, search_config=search_config)

    if mode == "recall":
        return {"default": configure(detector), "windows=0": configure(detector, windows=0)}
    if mode == "peers":
        with tempfile.TemporaryDirectory() as directory:
            sahi = create_sahi(dataset, Path(directory))
        tiles = partial(run_native_tiles, detector)
        variants = {"default": configure(detector), "cheap": configure(detector, **CHEAP_SETTINGS)}
        return variants | {"native tiles": tiles, "SAHI, timed only": sahi}
    with_rule = hrldet_ros.load(model)
    with_rule.pipeline = replace(with_rule.pipeline, region_policy=None)
    variants = {f"policy {p}": configure(detector, window_price=p) for p in POLICY_PRICES}
    return variants | {f"rule {p}": configure(with_rule, window_price=p) for p in RULE_PRICES}


def measure_memory(dataset: Dataset, model: str) -> None:
    """Peak memory on a dense 48-megapixel frame, above that of a process with a small frame."""
    canvas = Canvas(np.zeros((6000, 8000, 3), np.uint8))
    canvas.fill_with_tiles(((s, read_image(s.image)) for s in itertools.cycle(dataset.samples)), 1)
    code = "import sys, numpy, hrldet_ros; hrldet_ros.load(sys.argv[1])(numpy.load(sys.argv[2]))"
    with tempfile.TemporaryDirectory() as directory:
        peaks = []
        for image in (canvas.image[:64, :64], canvas.image):
            np.save(path := Path(directory, "frame.npy"), image)
            peaks.append(measure_process(sys.executable, "-c", code, model, path)[1])
    ratio = (peaks[1] - peaks[0]) / (canvas.image.nbytes / 2**20)
    print(f"idle {peaks[0]:.0f} MB, peak {peaks[1]:.0f} MB: {ratio:.2f} frames, the frame included")


def compare_variants(
    mode: str, dataset: Dataset, terrain_paths: list[Path], model: str, image_count: int
) -> None:
    variants, one_by_one = create_variants(mode, model, dataset), hrldet_ros.load(model)
    print_row("Frames", "Variant", "Recall", "Precision", "AP", "AP50", "ms", "Nominal ms")
    mixed = defaultdict[str, Results](Results)
    for kind in KINDS[: -1 if mode == "peers" else None]:
        results = mixed if mode == "policy" else defaultdict(Results)
        count = image_count // (3 if kind == "sparse" or mode == "policy" else 1)
        for frame in generate_frames(kind, dataset, terrain_paths, max(count, 16)):
            if mode == "recall":
                results["one by one"].run_detector(partial(one_by_one, conf=0.0), frame.parts)
            for name, detect in variants.items():
                results[name].run_detector(detect, [frame[:2]])
        if mode != "policy" or kind == KINDS[-1]:
            for name, result in results.items():
                title = "all" if mode == "policy" else kind
                print_row(
                    f"{title} ({len(result.times)})", name, *result.format_cells(dataset.labels)
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("recall", "policy", "peers", "memory"))
    parser.add_argument("dataset", type=Path)
    parser.add_argument("terrain", type=Path)
    parser.add_argument("--model", default="visdrone")
    parser.add_argument("--images", type=int, default=144, help="Images in each kind of frame.")
    options = parser.parse_args()
    dataset = read_dataset(options.dataset, "val")
    if options.mode == "memory":
        measure_memory(dataset, options.model)
    else:
        terrain_paths = list_files(options.terrain)
        compare_variants(options.mode, dataset, terrain_paths, options.model, options.images)


if __name__ == "__main__":
    main()
