"""Sparse matching, and the tracker on frames with many detections."""

import tracemalloc

import numpy as np
import pytest
from helpers import create_detections

from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.box_pairs import find_intersecting_pairs
from hrldet_ros.tracking import tracker
from hrldet_ros.tracking.tracker import Tracker


def create_grid(count, rng):
    """Boxes so close that the matching candidates form one connected graph."""
    centers = 14.0 * np.stack(np.divmod(np.arange(count), round(count**0.5)), 1)
    return bx.from_centers_and_sizes(centers + rng.normal(0, 1, (count, 2)), np.full(2, 12.0))


@pytest.mark.parametrize("counts", [(0, 3), (3, 0), (1, 1), (200, 300)])
def test_sparse_pairs_equal_the_dense_iou(counts):
    rng = np.random.default_rng(0)
    a, b = (
        bx.from_centers_and_sizes(rng.uniform(-200, 200, (n, 2)), rng.lognormal(2, 1.5, (n, 2)))
        for n in counts
    )
    first, second, iou = find_intersecting_pairs(a, b)
    actual = np.zeros(counts)
    np.add.at(actual, (first, second), iou)  # A repeated pair would double its value.
    np.testing.assert_allclose(actual, bx.compute_iou(a, b), atol=1e-12)


@pytest.mark.parametrize("count", [5_000, 50_000])
def test_ids_persist_with_linear_memory(count):
    rng, subject = np.random.default_rng(0), Tracker()
    expected = subject(create_detections(create_grid(count, rng)), np.eye(2, 3), 0.04)
    order = rng.permutation(count)
    detections = create_detections(create_grid(count, rng)[order])
    tracemalloc.start()
    actual = subject(detections, np.eye(2, 3), 0.04)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(actual, expected[order])
    assert peak_bytes < 5_000 * count


def test_a_small_assignment_is_optimal_and_a_large_one_greedy(monkeypatch):
    pairs = np.array([0, 0, 1]), np.array([0, 1, 0]), np.array([1.0, 0.9, 0.9])
    assert tracker._solve_assignment(*pairs).tolist() == [1, 2]
    monkeypatch.setattr(tracker, "_MAX_MATRIX_SIZE", 1)
    assert tracker._solve_assignment(*pairs).tolist() == [0]
