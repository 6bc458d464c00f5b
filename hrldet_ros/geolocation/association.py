"""Groups the tracks of static objects."""

from collections import defaultdict
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.estimates import MAX_COST, Estimator, merge_estimates, split_groups

_FIRST_PASS_MAX_COST = 4.0
_CANDIDATE_COUNT = 8
_CHUNK_SIZE = 1024
_CELL_SIZE_LIMITS = (20.0, 500.0)  # Metres.


def associate_tracks(estimator: Estimator, estimates: Array, frames: list[list[int]]) -> Array:
    """(T,) object index for each of the tracks' (T,) `estimates`.

    `frames` lists the frames of each track in ascending order. Tracks that share a frame never get
    the same index.

    While the map is incomplete, a new object could be taken for its undetected neighbor. So a first
    pass with a narrow gate finds the objects, and a second pass assigns every track to them.
    """
    first_frames = np.array([track_frames[0] for track_frames in frames], int)
    known = estimates[:0]
    for max_cost, tracks in (
        (_FIRST_PASS_MAX_COST, np.flatnonzero(estimates["truncation"] < 0.5)),
        (MAX_COST, np.arange(len(estimates))),
    ):
        objects = _Objects(estimator, known, estimates, max_cost)
        for rows in split_groups(first_frames[tracks]):
            objects.assign_tracks(tracks[rows], [frames[track] for track in tracks[rows]])
        while objects.merge_duplicates():
            pass
        known = objects.get_estimates()
    return objects.get_indices()


class _Objects:
    """An object has the row of a `known` object, or else that of its first track."""

    def __init__(self, estimator: Estimator, known: Array, tracks: Array, max_cost: float) -> None:
        self._estimator, self._max_cost = estimator, max_cost
        self._estimates, self._track_count = np.concatenate([tracks, known]), len(tracks)
        self._parents = np.arange(len(self._estimates))
        self._frames: dict[int, set[int]] = {}
        sigmas = tracks["errors"].std(axis=(1, 2))
        search_radius = 5 * np.percentile(sigmas, 95) if len(sigmas) else 0
        self._cell_size = np.clip(search_radius, *_CELL_SIZE_LIMITS)
        self._grid: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, cell in enumerate(self._get_cells(known["position"]), len(tracks)):
            self._grid[cell].append(index)

    def assign_tracks(self, tracks: Array, frames: list[list[int]]) -> None:
        """Assign `tracks`, which start in one frame, to different objects or to new ones."""
        estimates = self._estimates
        cells = self._get_cells(estimates["position"][tracks])
        nearby_cells = {
            (column + east, row + north)
            for column, row in set(cells)
            for east, north in product((-1, 0, 1), repeat=2)
        }
        nearby = np.array([i for cell in nearby_cells for i in self._grid.get(cell, ())], int)
        if len(nearby):
            rows, targets, costs = self._find_candidates(tracks, nearby)
            is_allowed = [
                target not in self._frames or self._frames[target].isdisjoint(frames[row])
                for row, target in zip(rows.tolist(), targets.tolist(), strict=True)
            ]
            # An established object is preferred to a single false positive beside it.
            gains = self._max_cost - costs + np.log(estimates["count"][targets]) / 2
            targets, columns = np.unique(targets, return_inverse=True)
            matrix = np.zeros((len(tracks), len(targets)))
            matrix[rows, columns] = gains * is_allowed
            rows, columns = linear_sum_assignment(matrix, maximize=True)
            is_matched = matrix[rows, columns] > 0
            self._merge_objects(targets[columns[is_matched]], tracks[rows[is_matched]])
        for track, track_frames, cell in zip(tracks.tolist(), frames, cells, strict=True):
            parent = int(self._parents[track])
            self._frames.setdefault(parent, set()).update(track_frames)
            if parent == track:
                self._grid[cell].append(track)

    def merge_duplicates(self) -> bool:
        """Merge pairs of objects that their later sightings brought together, if there are any."""
        indices = np.array(list(self._frames), int)
        if len(indices) < 2:
            return False
        rows, targets, costs = self._find_candidates(indices, indices)
        merged: set[int] = set()
        for first, second in np.column_stack([indices[rows], targets])[np.argsort(costs)].tolist():
            is_free = merged.isdisjoint((first, second))
            if is_free and self._frames[first].isdisjoint(self._frames[second]):
                self._merge_objects(np.array([first]), np.array([second]))
                self._frames[first] |= self._frames.pop(second)
                merged.update((first, second))
        return bool(merged)

    def get_estimates(self) -> Array:
        """Of the objects that have a track."""
        return self._estimates[list(self._frames)]

    def get_indices(self) -> Array:
        parents = self._parents
        while (parents[parents] != parents).any():
            parents = parents[parents]
        return np.asarray(np.unique(parents[: self._track_count], return_inverse=True)[1])

    def _get_cells(self, positions: Array) -> list[tuple[int, int]]:
        return list(map(tuple, (positions // self._cell_size).astype(int).tolist()))

    def _find_candidates(self, sources: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The pairs within the gate: indices into `sources`, values of `targets`, and costs."""
        estimates, positions = self._estimates, self._estimates["position"]
        ranks = range(1, min(_CANDIDATE_COUNT, len(targets)) + 1)
        neighbors = targets[KDTree(positions[targets]).query(positions[sources], ranks)[1]]
        costs = np.empty(neighbors.shape)
        for start in range(0, len(sources), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            first, second = estimates[sources[chunk], None], estimates[neighbors[chunk]]
            costs[chunk] = self._estimator.compute_costs(first, second)
        rows, columns = np.nonzero(costs < self._max_cost)
        return rows, neighbors[rows, columns], costs[rows, columns]

    def _merge_objects(self, targets: Array, sources: Array) -> None:
        if len(targets):
            estimates = self._estimates
            estimates[targets] = merge_estimates(estimates[targets], estimates[sources])
            self._parents[sources] = targets
