"""The detections of every library entry on every training view, and their rewards."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.files import write_atomically
from hrldet_ros.config.choices import RewardName
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.evaluation.matching import match_detections
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import create_thumbnail, to_grayscale
from hrldet_ros.structures.detections import Detections, Detector

SCORE_THRESHOLD = 0.25
_VIEW_SIZES = ((640, 512), (960, 540), (1280, 720), (1280, 1024), (1920, 1080))


@dataclass(frozen=True, eq=False)
class LibraryResults:
    thumbnails: Array
    """(V, 128, 128, 3)."""
    ground_truths: list[Sample]
    detections: list[list[Detections]]
    """By view, then by detector. Empty for a detector of the other modality."""
    ms: Array
    """(V, detectors). NaN for a detector of the other modality, and so are its rewards."""

    def compute_rewards(self, name: RewardName, price: float = 0.0) -> Array:
        """(V, detectors). `price` is subtracted for each millisecond of inference."""
        pairs = zip(self.detections, self.ground_truths, strict=True)
        table = [[compute_reward(name, d, sample) for d in row] for row, sample in pairs]
        mean_count = max(1, np.mean([len(sample.boxes) for sample in self.ground_truths]))
        divisor = mean_count if name == "trc-pooled" else 1
        return np.asarray(np.array(table) / divisor - price * self.ms)


def compute_reward(name: RewardName, detections: Detections, sample: Sample) -> float:
    """At most 100. `trc` is Eq. 6 with the fraction of misses, the other two with their count."""
    if name == "map":
        metrics = compute_average_precision([(detections, sample)], detections.labels)
        return 100 * (metrics["ap50"] or 0.0)
    if name == "confidence":
        scores = detections.scores[detections.scores >= SCORE_THRESHOLD]
        return 100 * float(scores.mean()) if len(scores) else 0.0
    matches = match_detections(detections, sample)
    return matches.compute_trc(SCORE_THRESHOLD, per_object=name == "trc")


def collect_results(
    detectors: Sequence[Detector],
    identities: Mapping[str, Any],
    views: Iterator[tuple[Image, Sample]],
    view_count: int,
    cache_directory: Path,
    select_detectors: Callable[[Image], Array] | None = None,
) -> LibraryResults:
    """Run each detector on each view, unless `cache_directory` already has that result.

    `select_detectors` returns a mask of those to run on a view.
    """
    skipped = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int), detectors[0].labels)
    keys = [json.dumps([identities[d.name], d.labels]).encode() for d in detectors]
    thumbnails, samples, detections, durations = [], [], [], []
    for image, sample in tqdm(views, "detectors", view_count, False, disable=None):
        digest = hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()
        names = (hashlib.sha256(key + digest).hexdigest()[:32] for key in keys)
        paths = (cache_directory / f"{name}.npz" for name in names)
        thumbnails.append(create_thumbnail(image))
        mask = select_detectors(image) if select_detectors else [True] * len(detectors)
        results = [
            _detect_cached(detector, image, path) if is_selected else (skipped, np.nan)
            for detector, path, is_selected in zip(detectors, paths, mask, strict=True)
        ]
        samples.append(sample)
        detections.append([result for result, _ in results])
        durations.append([ms for _, ms in results])
    return LibraryResults(np.stack(thumbnails), samples, detections, np.array(durations))


def generate_views(sample: Sample, count: int, seed: int) -> Iterator[tuple[Image, Sample]]:
    """The image, then resized crops of it: half in grayscale and, if it is thermal, most inverted.

    The selector then cannot identify a camera by color or resolution, and must use the content.
    """
    image, rng = read_image(sample.image), np.random.default_rng(seed)
    is_thermal = np.array_equal(image[::8, ::8], to_grayscale(image[::8, ::8].copy()))
    yield image, sample
    for _ in range(count - 1):
        size = (np.array(sample.size) * rng.uniform(0.55, 1.0)).astype(int).clip(1)
        left, top = rng.integers(0, sample.size - size + 1)
        crop = image[top : top + size[1], left : left + size[0]]
        view_size = _VIEW_SIZES[rng.integers(len(_VIEW_SIZES))]
        view = cv2.resize(crop, view_size, interpolation=cv2.INTER_AREA)
        if rng.random() < 0.5:
            view = to_grayscale(view)
        if is_thermal and rng.random() < 0.8:  # With the image itself, about half are black-hot.
            view = cv2.bitwise_not(view)
        window = np.array([left, top, left + size[0], top + size[1]], np.float32)
        yield view, crop_sample(sample, window, view_size)


def crop_sample(sample: Sample, window: Array, size: tuple[int, int]) -> Sample:
    """The labels of `window` of an image, resized to `size`."""
    boxes, ignored = (
        bx.to_window_units(b, window) * np.tile(size, 2) for b in (sample.boxes, sample.ignored)
    )
    clipped = bx.clip_boxes(boxes, *size)
    is_kept = bx.compute_areas(clipped) > 0.5 * bx.compute_areas(boxes)
    return replace(
        sample, size=size, boxes=clipped[is_kept], classes=sample.classes[is_kept], ignored=ignored
    )


def _detect_cached(detector: Detector, image: Image, cache_path: Path) -> tuple[Detections, float]:
    if not cache_path.exists():
        start = time.perf_counter()
        result = detector(image, 0.0)
        ms = 1000 * (time.perf_counter() - start)
        with write_atomically(cache_path) as path:
            np.savez(path, boxes=result.boxes, scores=result.scores, classes=result.classes, ms=ms)
    with np.load(cache_path) as saved:
        boxes, scores, classes, ms = (saved[name] for name in ("boxes", "scores", "classes", "ms"))
        return Detections(boxes, scores, classes, detector.labels, detector.name), float(ms)
