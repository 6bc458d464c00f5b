"""Sparse matching between two sets of (N, 4) xyxy boxes, in about linear time and memory."""

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.ops import boxes as bx


def find_intersecting_pairs(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The rows of `a` and of `b` of every pair that intersects, and its IoU.

    Only boxes that share a cell of a uniform grid are compared.
    """
    if not (len(a) and len(b)):
        return np.empty(0, int), np.empty(0, int), np.empty(0, a.dtype)
    # With the root mean square of the sides, a box covers a few cells on average.
    cell_size = max(float(np.sqrt(np.square(bx.get_sizes(np.vstack([a, b]))).mean())), 1)
    (a_rows, a_keys, a_flags), (b_rows, b_keys, b_flags) = (
        _list_cells(boxes, cell_size) for boxes in (a, b)
    )
    starts = b_keys.searchsorted(a_keys)
    first, offsets = _expand_counts(b_keys.searchsorted(a_keys, "right") - starts)
    second = starts[first] + offsets
    is_first_shared_cell = (a_flags[first] | b_flags[second]) == 3
    first, second = a_rows[first[is_first_shared_cell]], b_rows[second[is_first_shared_cell]]
    iou = compute_paired_iou(a[first], b[second])
    return first[iou > 0], second[iou > 0], iou[iou > 0]


def compute_paired_iou(a: Array, b: Array) -> Array:
    """(N,) the IoU of each row of `a` with the same row of `b`."""
    shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(1)
    return np.asarray(shared / (bx.compute_areas(a) + bx.compute_areas(b) - shared).clip(1e-9))


def select_mutual_best(first: Array, second: Array, weights: Array) -> Array:
    """Indices of the pairs that have the highest weight of both their rows.

    Equal weights are ordered pseudo-randomly, so that a constant fraction of a chain is selected.
    """
    order = np.random.default_rng(0).permutation(len(weights))
    order = order[np.argsort(-weights[order], kind="stable")]
    first_ranks, second_ranks = (
        np.unique(rows[order], return_index=True)[1] for rows in (first, second)
    )
    return order[np.intersect1d(first_ranks, second_ranks, assume_unique=True)]


def _list_cells(boxes: Array, cell_size: float) -> tuple[Array, Array, Array]:
    """Row, key and flags of each cell of each box, by key. Flag 1 marks a box's first column of
    cells, and flag 2 its first row."""
    corners = np.floor(boxes / cell_size).astype(np.int64)
    counts = (bx.get_sizes(corners) + 1).clip(0)
    rows, offsets = _expand_counts(counts.prod(1))
    y, x = np.divmod(offsets, counts[rows, 0])
    keys = (corners[rows, 1] + y) * 2**32 + corners[rows, 0] + x
    order = np.argsort(keys, kind="stable")
    return rows[order], keys[order], ((x == 0) + 2 * (y == 0)).astype(np.uint8)[order]


def _expand_counts(counts: Array) -> tuple[Array, Array]:
    """Each index repeated `counts[index]` times, and the position within that run."""
    indices = np.arange(len(counts)).repeat(counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
