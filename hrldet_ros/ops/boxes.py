"""Arithmetic on (N, 4) xyxy boxes. What takes an `ArrayOrTensor` also runs on a GPU."""

import itertools

import numpy as np

from hrldet_ros.common.arrays import Array, ArrayOrTensor, get_array_module

_MAX_UNBANDED_BOXES, _BAND_SPARSITY = 3000, 6


def get_sizes(boxes: ArrayOrTensor) -> ArrayOrTensor:
    """(N, 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def get_centers(boxes: ArrayOrTensor) -> ArrayOrTensor:
    """(N, 2) x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: ArrayOrTensor) -> ArrayOrTensor:
    return get_sizes(boxes).prod(-1)


def from_centers_and_sizes(centers: ArrayOrTensor, size: ArrayOrTensor) -> ArrayOrTensor:
    return get_array_module(size).concatenate([centers - size / 2, centers + size / 2], -1)


def to_xywh(boxes: Array) -> Array:
    """(N, 4) left, top, width, height."""
    return np.concatenate([boxes[..., :2], get_sizes(boxes)], -1)


def clip_boxes(boxes: Array, width: float, height: float) -> Array:
    return np.clip(boxes, 0, np.array([width, height, width, height], boxes.dtype))


def compute_intersections(a: ArrayOrTensor, b: ArrayOrTensor) -> ArrayOrTensor:
    """(len(a), len(b)) shared areas."""
    xp = get_array_module(a)
    width = xp.minimum(a[:, None, 2], b[:, 2]) - xp.maximum(a[:, None, 0], b[:, 0])
    height = xp.minimum(a[:, None, 3], b[:, 3]) - xp.maximum(a[:, None, 1], b[:, 1])
    return width.clip(0) * height.clip(0)


def compute_iou(a: ArrayOrTensor, b: ArrayOrTensor) -> ArrayOrTensor:
    """(len(a), len(b)) intersection over union; 0 between empty boxes."""
    shared = compute_intersections(a, b)
    return shared / (compute_areas(a)[:, None] + compute_areas(b) - shared).clip(1e-9)


def is_covered(boxes: Array, regions: Array) -> Array:
    """(N,) whether one of `regions` covers at least half of each box."""
    half_areas = 0.5 * compute_areas(boxes)[:, None]
    return np.asarray((compute_intersections(boxes, regions) >= half_areas).any(1))


def find_best_matches(boxes: Array, labels: Array) -> tuple[Array, Array]:
    """For each box, the index of the label it overlaps most and that IoU. With no labels: 0, 0."""
    if not len(labels):
        return np.zeros(len(boxes), np.int64), np.zeros(len(boxes), np.float32)
    ious = compute_iou(boxes, labels)
    return ious.argmax(1), ious.max(1)


def to_window_units(boxes: ArrayOrTensor, windows: ArrayOrTensor) -> ArrayOrTensor:
    """`boxes` in units where their window runs from 0 to 1. A mirrored window mirrors them."""
    size, offsets = get_sizes(windows), get_centers(boxes) - windows[..., :2]
    return from_centers_and_sizes(offsets / size, get_sizes(boxes) / abs(size))


def from_window_units(relative: ArrayOrTensor, windows: ArrayOrTensor) -> ArrayOrTensor:
    """The inverse of `to_window_units`, for windows that are not mirrored."""
    tile = get_array_module(windows).tile
    return relative * tile(get_sizes(windows), (2,)) + tile(windows[..., :2], (2,))


def to_cxcywh(boxes: ArrayOrTensor) -> ArrayOrTensor:
    """(N, 4) center x, center y, width, height: the format that the networks use."""
    return get_array_module(boxes).concatenate([get_centers(boxes), get_sizes(boxes)], -1)


def from_cxcywh(boxes: ArrayOrTensor) -> ArrayOrTensor:
    return from_centers_and_sizes(boxes[..., :2], boxes[..., 2:])


def run_nms(boxes: Array, scores: Array, iou: float, classes: Array | None = None) -> Array:
    """Greedy non-maximum suppression, within each class if given: the rows to keep, best first.

    Only neighbors along x are compared. On a thousand small boxes OpenCV's takes far longer.
    """
    by_score = np.argsort(-scores, kind="stable")
    if classes is not None:  # Offset each class along x, so that classes never overlap.
        boxes = boxes + np.outer(classes, (2, 0, 2, 0)) * np.abs(boxes).max(initial=0)
    find_pairs = (
        _find_pairs_by_band if len(boxes) > _MAX_UNBANDED_BOXES else _find_overlapping_pairs
    )
    first, second = find_pairs(boxes[by_score], iou)
    better, worse = np.minimum(first, second), np.maximum(first, second)
    is_kept, previous = np.ones(len(boxes), bool), None
    while previous is None or (is_kept != previous).any():  # Resolves one link of each chain.
        previous, is_kept = is_kept, np.ones(len(boxes), bool)
        is_kept[worse[previous[better]]] = False
    return by_score[is_kept]


def _find_pairs_by_band(boxes: Array, iou: float) -> tuple[Array, Array]:
    """As `_find_overlapping_pairs`, within horizontal bands, which bounds a box's neighbors in a
    large frame. A pair that crosses bands is repeated."""
    band_count = int(np.sqrt(len(boxes)) / _BAND_SPARSITY)
    edges, pairs = np.quantile(boxes[:, 1], np.linspace(0, 1, band_count + 1)), []
    for top, bottom in itertools.pairwise(edges):
        rows = np.flatnonzero((boxes[:, 1] <= bottom) & (boxes[:, 3] >= top))
        pairs.append(rows[np.stack(_find_overlapping_pairs(boxes[rows], iou))])
    first, second = np.hstack(pairs)
    return first, second


def _find_overlapping_pairs(boxes: Array, iou: float) -> tuple[Array, Array]:
    """The pairs of rows whose IoU is above `iou`."""
    order, indices = np.argsort(boxes[:, 0]), np.arange(len(boxes))
    left, top, right, bottom = np.ascontiguousarray(boxes[order].T)
    # Such a pair shares more than the fraction `iou` of each box's width.
    counts = (np.searchsorted(left, right - iou * (right - left)) - indices - 1).clip(0)
    a = indices.repeat(counts)
    b = np.arange(len(a)) + (indices + 1 + counts - counts.cumsum()).repeat(counts)
    height = np.minimum(bottom.repeat(counts), bottom[b]) - np.maximum(top.repeat(counts), top[b])
    near = np.flatnonzero(height > 0)
    a, b, area = a[near], b[near], (right - left) * (bottom - top)
    shared = (np.minimum(right[a], right[b]) - left[b]) * height[near]
    is_overlapping = shared > iou * (area[a] + area[b] - shared)
    return order[a[is_overlapping]], order[b[is_overlapping]]
