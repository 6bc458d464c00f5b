"""A data set on the training device: all labels, and a cache of decoded images."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, Sample
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx

PADDING = -2
"""The class of the rows that pad a batch's labels to one length."""
_CPU_CACHE_BYTES = 2 << 30
_GPU_MEMORY_FRACTION = 0.5
_SHARD_IMAGES = {"cpu": 32, "cuda": 128}
_DRAWS_PER_DECODE = {"cpu": 8, "cuda": 32}  # Decoding an image costs more than a crop's update.
_BACKGROUND_FRACTION = 0.12
_MAX_BACKGROUND_WEIGHT = 8.0  # Relative to the mean labelled image, so that a few do not dominate.
_UNDECODABLE_MESSAGE = "none of the {} training images can be decoded"


class Labels(NamedTuple):
    """The objects and ignored regions of B images, padded to K rows."""

    boxes: Tensor
    """(B, K, 4) cxcywh, image pixels."""
    classes: Tensor
    """(B, K) class index, IGNORED or PADDING."""
    weights: Tensor
    """(B, K) sampling weight; 0 unless the row is an object."""


def compute_class_weights(dataset: Dataset) -> Array:
    """(classes,) sampling weight of one object: 1 for the most frequent class, more if rarer."""
    classes = np.concatenate([sample.classes for sample in dataset.samples])
    counts = np.bincount(classes, minlength=len(dataset.labels)).clip(1)
    return np.asarray(np.sqrt(counts.max() / counts))


def compute_image_weights(dataset: Dataset, exponent: float) -> Array:
    """(images,) the summed weight of each image's objects, raised to `exponent`.

    Images without objects get at most `_BACKGROUND_FRACTION` of the total weight.
    """
    class_weights = compute_class_weights(dataset)
    weights = np.array([class_weights[s.classes].sum() for s in dataset.samples]) ** exponent
    if (is_background := weights == 0).any():
        total = weights.sum() * _BACKGROUND_FRACTION / (1 - _BACKGROUND_FRACTION)
        limit = _MAX_BACKGROUND_WEIGHT * weights[~is_background].mean()
        weights[is_background] = min(total / is_background.sum(), limit)
    return weights


def read_sample_image(sample: Sample) -> Image | None:
    """None, after a warning, if decoding fails: the data set's reader parsed only the header."""
    try:
        image = read_image(sample.image)
        if image.shape[1::-1] != tuple(sample.size):
            raise HrldetError(f"{sample.image}: size {image.shape[1::-1]}, expected {sample.size}")
    except (HrldetError, OSError) as error:
        print(f"warning: skipped {error}", file=sys.stderr)
        return None
    return image


def iterate_images(samples: Sequence[Sample], seed: int) -> Iterator[tuple[Sample, Image]]:
    """Each decodable sample once, in random order. Raises if there is none."""
    is_empty = True
    for index in np.random.default_rng(seed).permutation(len(samples)).tolist():
        if (image := read_sample_image(samples[index])) is not None:
            is_empty = False
            yield samples[index], image
    if is_empty:
        raise HrldetError(_UNDECODABLE_MESSAGE.format(len(samples)))


def sample_indices(cumulative_weights: Tensor, count: int) -> Tensor:
    """(..., count) indices into the last axis, with replacement and no host synchronization."""
    totals = cumulative_weights[..., -1:]
    fractions = 1 - torch.rand(*totals.shape[:-1], count, device=totals.device)  # In (0, 1].
    return torch.searchsorted(cumulative_weights, fractions * totals)


def sample_boxes(boxes: Tensor, cumulative_weights: Tensor, count: int) -> Tensor:
    """(B, count, 4) rows of (B, K, 4) `boxes`. The first row, where all K weights are 0."""
    return boxes.take_along_dim(sample_indices(cumulative_weights, count)[..., None], 1)


class ImageStore:
    """Decoded images in one ring buffer, which background threads fill one shard at a time.

    A data set that fits in `capacity_bytes` is decoded once. In a larger one, each new shard
    evicts the oldest images. `refresh` updates the tensors in place, so a CUDA graph may read them.
    """

    def __init__(
        self, dataset: Dataset, image_weights: Array, device: torch.device, capacity_bytes: int = 0
    ) -> None:
        self.samples, self.device, self._weights = dataset.samples, device, image_weights
        sizes = np.array([sample.size for sample in self.samples], np.int64)
        self._byte_counts: Array = 3 * sizes.prod(1)
        capacity = max(capacity_bytes or _get_cache_bytes(device), int(self._byte_counts.max()))
        total_bytes = int(self._byte_counts.sum())
        self._fits = total_bytes <= capacity
        self.pixels = torch.empty(min(capacity, total_bytes), dtype=torch.uint8, device=device)
        """All cached images, each (height, width, 3) BGR."""
        self.sizes = torch.from_numpy(sizes).to(device)
        """(N, 2) width and height."""
        self.offsets = torch.zeros_like(self.sizes[:, 0])
        """(N,) into `pixels`. Valid for the images that `sample_images` can return."""
        self._cumulative_weights = torch.zeros_like(self.offsets, dtype=torch.float64)
        self._host_offsets, self._cursor, self._draw_count = np.full(len(sizes), -1), 0, 0
        self._is_unreadable = np.zeros(len(sizes), bool)
        self._store_labels(dataset)
        self._shards = self._generate_shards(np.random.default_rng(torch.initial_seed()))
        self._decoders = ThreadPoolExecutor(1 if device.type == "cpu" else os.cpu_count())
        self._pending: dict[int, Future[Image | None]] = {}
        self._request_shard()

    def refresh(self, draw_count: float) -> list[int]:
        """Call before drawing `draw_count` images. Returns the indices of newly cached images.

        A GPU takes each shard once it is decoded, and waits only for the first. A CPU shares its
        cores with the decoder, so it takes one for a fixed number of draws.
        """
        self._draw_count += int(draw_count)
        loaded: list[int] = []
        while not (self._host_offsets >= 0).any():
            if self._is_unreadable.all():
                raise HrldetError(_UNDECODABLE_MESSAGE.format(len(self.samples)))
            loaded = self._load_shard()
        is_due = self._draw_count >= _DRAWS_PER_DECODE[self.device.type] * len(self._pending)
        if self.pixels.is_cuda:
            is_due = (is_due or self._fits) and all(f.done() for f in self._pending.values())
        return self._load_shard() if self._pending and is_due and not loaded else loaded

    def sample_images(self, count: int) -> Tensor:
        """(count,) indices of cached images, drawn by weight."""
        return sample_indices(self._cumulative_weights, count)

    def gather_labels(self, image_indices: Tensor) -> Labels:
        """K is static on a GPU, and the batch's largest label count on a CPU."""
        starts, counts = (column[image_indices, None] for column in self._label_ranges)
        row_count = self.max_label_count if counts.is_cuda else max(1, int(counts.max()))
        rows = torch.arange(row_count, device=self.device)
        rows = torch.where(rows < counts, starts + rows, len(self._labels.boxes) - 1)
        return Labels(*(column[rows] for column in self._labels))

    def close(self) -> None:
        """Stop decoding and free the cache, so that the next stage can use its memory."""
        self._decoders.shutdown(cancel_futures=True)
        self.pixels, self._pending = self.pixels.new_empty(0), {}

    def _store_labels(self, dataset: Dataset) -> None:
        """One flat table for all images, ending with the padding row."""
        boxes = [part for s in self.samples for part in (s.boxes, s.ignored)]
        parts = [part for s in self.samples for part in (s.classes, [IGNORED] * len(s.ignored))]
        classes = np.concatenate([*parts, [PADDING]]).astype(np.int64)
        columns = (
            bx.to_cxcywh(np.concatenate([*boxes, [(0, 0, 1, 1)]], dtype=np.float32)),
            classes,
            (compute_class_weights(dataset)[classes.clip(0)] * (classes >= 0)).astype(np.float32),
        )
        self._labels = Labels(*(torch.from_numpy(column).to(self.device) for column in columns))
        counts = torch.tensor([len(s.boxes) + len(s.ignored) for s in self.samples])
        self.max_label_count = max(1, int(counts.max()))
        self._label_ranges = (counts.cumsum(0) - counts).to(self.device), counts.to(self.device)

    def _generate_shards(self, rng: np.random.Generator) -> Iterator[list[int]]:
        max_bytes = len(self.pixels) // (1 if self._fits else 4)
        max_images = _SHARD_IMAGES[self.device.type]
        for _ in range(1) if self._fits else itertools.count():
            shard, byte_count = list[int](), 0
            for index in rng.permutation(np.flatnonzero(~self._is_unreadable)).tolist():
                byte_count += self._byte_counts[index]
                if shard and (len(shard) == max_images or byte_count > max_bytes):
                    yield shard
                    shard, byte_count = [], self._byte_counts[index]
                shard.append(index)
            yield shard

    def _request_shard(self) -> None:
        self._pending = {
            index: self._decoders.submit(read_sample_image, self.samples[index])
            for index in next(self._shards, ())
        }

    def _load_shard(self) -> list[int]:
        images = {index: future.result() for index, future in self._pending.items()}
        self._is_unreadable[[index for index, image in images.items() if image is None]] = True
        self._request_shard()
        offsets = self._host_offsets
        for index, image in images.items():
            if image is not None:
                start = self._cursor if self._cursor + image.size <= len(self.pixels) else 0
                self._cursor = start + image.size
                offsets[(offsets < self._cursor) & (offsets + self._byte_counts > start)] = -1
                offsets[index] = start
                self.pixels[start : self._cursor].copy_(torch.from_numpy(image.reshape(-1)))
        self.offsets.copy_(torch.from_numpy(offsets))
        self._cumulative_weights.copy_(torch.from_numpy(np.cumsum(self._weights * (offsets >= 0))))
        self._draw_count = 0
        return [index for index in images if offsets[index] >= 0]


def _get_cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    return int(_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])
