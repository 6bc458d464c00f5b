"""Large training frames composed from a data set's images, for the region policy.

Terrain is composed of tiles as a mosaic is, so a seam does not indicate objects.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, Sample
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.ops import boxes as bx
from hrldet_ros.training.data.image_store import iterate_images

LabeledImage = tuple[Sample, Image]
_SIDE_RANGE, _STRIP_SIDE_RANGE = (MAX_SINGLE_LEVEL_SIDE + 1, 6000), (6000, 11_000)
_STRIP_PROBABILITY, _STRIP_ASPECT = 0.15, 6.0  # A strip has a huge frame's levels, at less cost.
_KIND_PROBABILITIES = {"single": 0.3, "mosaic": 0.25, "terrain": 0.45}
_MOSAIC_SCALE_RANGE, _TERRAIN_SCALE_RANGE = (0.7, 1.7), (0.7, 2.5)
_MAX_INSERTED_IMAGES, _MAX_ISOLATED_OBJECTS = 2, 12
_PATCH_MARGIN = 0.3  # Around an isolated object, as a fraction of its side. It fades out.


class Canvas:
    """An image and its labels. What is pasted later replaces the labels below it."""

    def __init__(self, image: Image) -> None:
        self.image, self.size = image, (image.shape[1], image.shape[0])
        self._rows = np.empty((0, 5))  # Class, then xyxy.

    def paste_image(self, sample: Sample, image: Image, origin: Array, scale: float = 1.0) -> None:
        """Paste `image`, resized by `scale`, with its top-left corner at `origin`."""
        size = np.minimum(np.multiply(sample.size, scale).round(), self.size - origin).astype(int)
        width, height = np.ceil(size / scale).astype(int)
        image = cv2.resize(image[:height, :width], None, fx=scale, fy=scale)[: size[1], : size[0]]
        self.image[origin[1] :, origin[0] :][: image.shape[0], : image.shape[1]] = image
        classes = np.r_[sample.classes, np.full(len(sample.ignored), IGNORED)]
        boxes = scale * np.vstack([sample.boxes, sample.ignored])
        clipped = bx.clip_boxes(boxes, *size)
        rows = np.column_stack([classes, clipped + np.tile(origin, 2)])
        is_visible = (bx.compute_areas(clipped) > 0.5 * bx.compute_areas(boxes)) | (classes < 0)
        is_hidden = bx.is_covered(self._rows[:, 1:], np.r_[origin, origin + size][None])
        self._rows = np.vstack([self._rows[~is_hidden], rows[is_visible]])

    def paste_object(self, sample: Sample, image: Image, rng: np.random.Generator) -> None:
        """Blend one object of `image` in at a random position."""
        box = sample.boxes[index := rng.integers(len(sample.boxes))]
        margin = max(2, round(_PATCH_MARGIN * bx.get_sizes(box).mean()))
        x1, y1, x2, y2 = bx.clip_boxes(box + margin * np.r_[-1, -1, 1, 1], *sample.size).astype(int)
        patch, free_size = image[y1:y2, x1:x2], np.subtract(self.size, (x2 - x1, y2 - y1))
        if free_size.min() > 0:
            x, y = rng.integers(free_size)
            ramps = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 0.5 for n in patch.shape[:2])
            alpha = np.outer(*((ramp / margin).clip(0, 1) for ramp in ramps))[..., None]
            target = self.image[y : y + y2 - y1, x : x + x2 - x1]
            target[:] = alpha * patch + (1 - alpha) * target
            row = sample.classes[index], *(box + np.tile((x - x1, y - y1), 2))
            self._rows = np.vstack([self._rows, row])

    def fill_with_tiles(self, tiles: Iterator[LabeledImage], scale: float) -> None:
        top = 0
        while top < self.size[1]:
            left, heights = 0, []
            while left < self.size[0]:
                sample, image = next(tiles)
                self.paste_image(sample, image, np.array([left, top]), scale)
                left += max(1, int(scale * sample.size[0]))
                heights.append(max(1, int(scale * sample.size[1])))
            top += min(heights)

    def create_sample(self) -> Sample:
        return Sample.from_rows(Path(), self.size, self._rows.tolist(), "")


def generate_large_frames(dataset: Dataset, seed: int) -> Iterator[LabeledImage]:
    """An endless mix of enlarged single images, mosaics and, if `dataset` has images without
    objects, terrain with a few inserted images and isolated objects."""
    rng = np.random.default_rng(seed)
    empty_samples = [sample for sample in dataset.samples if not len(sample.boxes)]
    images = _cycle_images([sample for sample in dataset.samples if len(sample.boxes)], seed)
    terrain = _cycle_images(empty_samples, seed)
    while True:
        kind = rng.choice(list(_KIND_PROBABILITIES), p=list(_KIND_PROBABILITIES.values()))
        width = round(sample_log_uniform(_SIDE_RANGE, rng))
        if kind == "single":
            sample, image = next(images)
            scale = max(width / max(sample.size), 1)
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
            sample = replace(sample, boxes=scale * sample.boxes, ignored=scale * sample.ignored)
            yield replace(sample, size=(image.shape[1], image.shape[0])), image
            continue
        aspect = rng.uniform(4 / 3, 16 / 9)
        if rng.random() < _STRIP_PROBABILITY:
            width, aspect = round(sample_log_uniform(_STRIP_SIDE_RANGE, rng)), _STRIP_ASPECT
        canvas = Canvas(np.zeros((round(width / aspect), width, 3), np.uint8))
        scale = sample_log_uniform(_MOSAIC_SCALE_RANGE, rng)
        if kind == "mosaic" or not empty_samples:
            canvas.fill_with_tiles(images, scale)
        else:
            canvas.fill_with_tiles(terrain, sample_log_uniform(_TERRAIN_SCALE_RANGE, rng))
            for _ in range(rng.integers(_MAX_INSERTED_IMAGES + 1)):
                sample, image = next(images)
                free_size = np.subtract(canvas.size, np.multiply(sample.size, scale)).clip(1)
                canvas.paste_image(sample, image, rng.integers(free_size.astype(int)), scale)
            source = next(images)
            for _ in range(rng.integers(_MAX_ISOLATED_OBJECTS + 1)):
                canvas.paste_object(*source, rng)
        yield canvas.create_sample(), canvas.image


def _cycle_images(samples: Sequence[Sample], seed: int) -> Iterator[LabeledImage]:
    for epoch in itertools.count():
        yield from iterate_images(samples, seed + epoch)


def sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))
