"""Synthetic video from labeled stills: a virtual camera, and copies of real objects that move."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.similarity import transform_boxes
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

VIEW_FRACTION = 0.8  # Of the still's side.
ROTATION_RATE = 25  # Degrees per view width of pan.
ZOOM_RATE = 0.3  # Relative change of scale per view width of pan.
NOISE_SIGMA = 2  # Gray levels.
CAR_METERS = 4.5  # The longer side of every moving object counts as this length.
TILE_SIZE = (1360, 765)
SPRITE_MARGIN = 4  # Pixels around a moving object, over which it is blended.


class VideoFrame(NamedTuple):
    stamp: int
    """Nanoseconds."""
    image: Image
    ground_truth: Sample
    ids: Array
    """(N,) of the ground truth's boxes. Those of moving objects are negative."""


@dataclass(frozen=True)
class VirtualFlight:
    frame_rate: int = 30
    frame_count: int = 30
    pan_rate: float = 0.12
    """View widths per second."""
    moving_count: int = 0
    speeds: tuple[float, float] = (100, 100)
    """The range of the moving objects' speeds, in km/h."""
    view_size: tuple[int, int] = (1280, 720)

    def render_frames(self, still: Image, sample: Sample, seed: int) -> Iterator[VideoFrame]:
        rng, (width, height) = np.random.default_rng(seed), self.view_size
        noise = (NOISE_SIGMA * rng.standard_normal((height + 64, width, 3), "f4")).round()
        noise, direction = noise.astype(np.int8), _get_direction(rng.uniform(0, 7))
        sources, velocities = self._select_moving_objects(sample, rng)
        midpoints = rng.uniform(0, sample.size, (len(sources), 2))
        sizes = bx.get_sizes(sample.boxes[sources])
        ids = np.r_[np.arange(len(sample.boxes)), -1 - np.arange(len(sources))]
        classes = np.r_[sample.classes, sample.classes[sources]]
        for index in range(self.frame_count):
            seconds = (index - self.frame_count / 2) / self.frame_rate
            warp = self._compute_warp(sample.size, self.pan_rate * seconds, direction)
            moving = bx.from_centers_and_sizes(midpoints + velocities * seconds, sizes)
            scene = still.copy() if len(sources) else still
            for source, target in zip(sample.boxes[sources], moving, strict=True):
                _paste_object(scene, still, source, target)
            boxes = np.vstack([sample.boxes, moving])
            is_occluded = np.r_[bx.is_covered(sample.boxes, moving), np.zeros(len(moving), bool)]
            unclipped, ignored = (transform_boxes(b, warp) for b in (boxes, sample.ignored))
            boxes = bx.clip_boxes(unclipped, width, height)
            is_visible = bx.compute_areas(boxes) >= 0.5 * bx.compute_areas(unclipped)
            is_visible &= ~is_occluded
            ignored = bx.clip_boxes(np.vstack([ignored, boxes[~is_visible]]), width, height)
            ground_truth = replace(
                sample,
                size=self.view_size,
                boxes=boxes[is_visible],
                classes=classes[is_visible],
                ignored=ignored[bx.compute_areas(ignored) > 0],
            )
            warp[:, 2] += warp[:, :2].sum(1) / 2 - 0.5  # OpenCV's origin is a pixel's center.
            image, row = cv2.warpAffine(scene, warp, self.view_size), rng.integers(64)
            image = cv2.add(image, noise[row : row + height], dtype=cv2.CV_8U)
            stamp = index * NANOSECONDS_PER_SECOND // self.frame_rate
            yield VideoFrame(stamp, image, ground_truth, ids[is_visible])

    def _compute_warp(self, still_size: tuple[int, int], pan: float, direction: Array) -> Array:
        """(2, 3) from the still to the view, after a `pan` in view widths."""
        center, view_size = np.divide(still_size, 2), np.array(self.view_size)
        scale = max(view_size / still_size) / VIEW_FRACTION * (1 + ZOOM_RATE * pan)
        warp = cv2.getRotationMatrix2D(center, ROTATION_RATE * pan, scale)
        warp[:, 2] += view_size / 2 - center + pan * view_size * direction
        return warp

    def _select_moving_objects(
        self, sample: Sample, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Rows of isolated labels, and their (N, 2) velocities in pixels per second."""
        sizes = bx.get_sizes(sample.boxes)
        is_isolated = (bx.compute_iou(sample.boxes, sample.boxes) > 0.05).sum(1) == 1
        rows = np.flatnonzero(is_isolated & (sizes.max(1) >= 20) & (sizes.max(1) <= 120))
        rows = rng.choice(rows, self.moving_count) if len(rows) else rows
        speeds = rng.uniform(*self.speeds, len(rows)) / 3.6 / CAR_METERS * sizes[rows].max(1)
        return rows, speeds[:, None] * _get_direction(rng.uniform(0, 7, len(rows)))


LARGE_FLIGHT = VirtualFlight(frame_count=75, pan_rate=0.06, moving_count=60, view_size=(3840, 2160))


def create_large_scene(samples: Sequence[Sample], side: int = 4) -> tuple[Image, Sample]:
    """A mosaic of `side` x `side` stills of `TILE_SIZE`, from the last 160 of them."""
    samples = [sample for sample in samples if sample.size == TILE_SIZE][::-10][: side * side]
    size = np.array(TILE_SIZE)
    images = [read_image(sample.image) for sample in samples]
    image = np.vstack([np.hstack(images[row * side :][:side]) for row in range(side)])
    offsets = [np.tile(size * (index % side, index // side), 2) for index in range(side * side)]
    boxes, ignored = (
        np.vstack([getattr(s, name) + offset for s, offset in zip(samples, offsets, strict=True)])
        for name in ("boxes", "ignored")
    )
    classes = np.concatenate([sample.classes for sample in samples])
    size = image.shape[1::-1]
    return image, replace(samples[0], size=size, boxes=boxes, classes=classes, ignored=ignored)


def _get_direction(radians: Array | float) -> Array:
    return np.stack([np.cos(radians), np.sin(radians)], -1)


def _paste_object(scene: Image, still: Image, source: Array, target: Array) -> None:
    """Blend the `source` box of `still` into `scene` at the `target` box, to subpixel precision."""
    padded = target + SPRITE_MARGIN * np.array([-1, -1, 1, 1])
    left, top, right, bottom = bx.clip_boxes(padded, *scene.shape[1::-1]).astype(int)
    if right > left and bottom > top:
        center = np.array([left + right - 1, top + bottom - 1]) / 2 + source[:2] - target[:2]
        sprite = cv2.getRectSubPix(still, (right - left, bottom - top), center)
        x, y = np.arange(left, right) + 0.5, np.arange(top, bottom)[:, None] + 0.5
        distance = np.minimum(
            np.minimum(x - padded[0], padded[2] - x), np.minimum(y - padded[1], padded[3] - y)
        )
        alpha, region = (distance / SPRITE_MARGIN).clip(0, 1)[..., None], scene[top:bottom]
        region[:, left:right] = alpha * sprite + (1 - alpha) * region[:, left:right]
