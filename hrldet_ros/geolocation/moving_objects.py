"""Recognizes the tracks that move, and joins the fragments of one moving object."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, combinations, pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.estimates import (
    MAX_COST,
    Estimator,
    compute_position_costs,
    compute_relative_covariances,
    split_groups,
)
from hrldet_ros.geolocation.visibility import compute_registered_resolutions

_SEGMENT_COUNT = 5
_MIN_MOTION_COST, _MIN_STEP_COST = 10.0, 1.0
_MAX_SPEED = 40.0  # Metres per second.
_ACCELERATION_SIGMA = 1.5  # Metres per square second.
_MAX_GAP, _VELOCITY_WINDOW = 6.0, 1.5  # Seconds.
_CANDIDATE_COUNT = 8
_MAX_FRAME_GAP = 2
_MAX_SPEED_CHANGE, _MAX_TURN = 0.35, 0.2  # Between two steps: a fraction, and radians.
_MAX_CHAIN_APPEARANCE_COST, _MAX_PAIR_APPEARANCE_COST = 2.5, 0.5
_MIN_PAIR_SCORE = 0.5


def find_moving_tracks(estimator: Estimator, tracks: Array) -> tuple[Array, Array]:
    """(T,) whether each track moves, and (S,) whether each sighting is of an object at rest.

    The segments of a track are compared with each other. A moving track is at rest in its last two
    segments, or else in its first two, if those coincide.
    """
    counts = np.bincount(tracks)
    ranks = np.empty(len(tracks), int)
    ranks[np.argsort(tracks, kind="stable")] = np.arange(len(tracks))
    ranks -= (np.cumsum(counts) - counts)[tracks]
    segment_counts = np.minimum(counts, _SEGMENT_COUNT)
    segments = ranks * segment_counts[tracks] // counts[tracks]

    rows = np.flatnonzero(counts[tracks] > 1)
    keys = tracks[rows].astype(int) * _SEGMENT_COUNT + segments[rows]
    keys, groups = np.unique(keys, return_inverse=True)
    estimates = estimator.create_estimates(groups, rows)
    costs = np.zeros((len(counts), _SEGMENT_COUNT, _SEGMENT_COUNT))
    for first, second in combinations(range(_SEGMENT_COUNT), 2):
        indices = np.flatnonzero(keys % _SEGMENT_COUNT == second)
        a, b = estimates[indices - (second - first)], estimates[indices]
        costs[keys[indices] // _SEGMENT_COUNT, first, second] = compute_position_costs(
            a["position"] - b["position"], compute_relative_covariances(a, b)
        )
    is_moving = costs.max(axis=(1, 2)) > _MIN_MOTION_COST

    is_long = counts >= 4 * _SEGMENT_COUNT
    max_rest_costs = np.minimum(1, costs.max(axis=(1, 2)) / 100)
    stops = is_long & (costs[:, -2, -1] < max_rest_costs)
    starts = is_long & ~stops & (costs[:, 0, 1] < max_rest_costs)
    is_at_rest = stops[tracks] & (segments >= _SEGMENT_COUNT - 2) | starts[tracks] & (segments < 2)
    return is_moving, ~is_moving[tracks] | is_at_rest


def join_fragments(estimator: Estimator, objects: Array, is_moving: Array) -> list[tuple[int, int]]:
    """Pairs of objects of which the second continues the first, after a gap in a video.

    `objects` (S,) numbers the sightings. `is_moving` (N,) is true for one of each pair.
    """
    flight, times = estimator.flight, estimator.times
    frames = flight.sightings["frame"]
    if not is_moving.any():
        return []
    groups = split_groups(objects)
    first_rows, last_rows = np.array([(rows[0], rows[-1]) for rows in groups]).T
    starts, start_velocities, start_variances = _estimate_ends(estimator, objects, first_rows)
    ends, end_velocities, end_variances = _estimate_ends(estimator, objects, last_rows)

    # Each moving end searches along its own extrapolation, in position and time.
    pairs: set[tuple[int, int]] = set()
    for endpoints, velocities, others, direction in (
        (ends, end_velocities, starts, 1),
        (starts, start_velocities, ends, -1),
    ):
        tree = KDTree(np.column_stack([others["position"], 5 * others["time"]]))
        indices = np.flatnonzero(is_moving)
        ranks = range(1, min(_CANDIDATE_COUNT, len(groups)) + 1)
        for seconds in direction * np.arange(0.5, _MAX_GAP + _VELOCITY_WINDOW):
            positions = endpoints["position"][indices] + seconds * velocities[indices]
            queries = np.column_stack([positions, 5 * (endpoints["time"][indices] + seconds)])
            neighbors = tree.query(queries, ranks)[1].ravel().tolist()
            sources = np.repeat(indices, len(ranks)).tolist()
            pairs.update(zip(*(sources, neighbors)[::direction], strict=True))
    a, b = np.array(sorted(pairs)).T
    gaps = times[first_rows[b]] - times[last_rows[a]]
    before, after = frames[last_rows[a]], frames[first_rows[b]]
    is_valid = (after > before) & (gaps <= _MAX_GAP)
    is_valid &= flight.frames["run"][before] == flight.frames["run"][after]
    a, b = a[is_valid], b[is_valid]

    # A constant velocity with a random acceleration.
    durations = starts["time"][b] - ends["time"][a]
    variances = end_variances[a] + start_variances[b]
    velocity_changes = start_velocities[b] - end_velocities[a]
    velocities = end_velocities[a] + velocity_changes * (end_variances[a] / variances)[:, None]
    acceleration_variances = (_ACCELERATION_SIGMA * durations) ** 2
    costs = (velocity_changes**2).sum(1) / (2 * (variances + acceleration_variances))
    velocity_variances = end_variances[a] * start_variances[b] / variances
    drift_variances = durations**2 * (velocity_variances + acceleration_variances / 12)
    covariances = compute_relative_covariances(ends[a], starts[b])
    covariances += drift_variances[:, None, None] * np.eye(2)
    differences = starts["position"][b] - ends["position"][a] - velocities * durations[:, None]
    costs += compute_position_costs(differences, covariances) + np.log1p(drift_variances) / 2
    costs += estimator.compute_appearance_costs(ends[a], starts[b])
    chains = _Chains()
    for index in np.argsort(costs)[: np.count_nonzero(costs < MAX_COST)]:
        chains.add_path([int(a[index]), int(b[index])])
    return list(chains.successors.items())


def join_untracked_sightings(estimator: Estimator, rows: Array) -> list[tuple[int, int]]:
    """Pairs of the sightings `rows` that show one moving object.

    An object that moves more than its size between frames has no track. It shows as similar boxes
    in successive frames, each where another of those frames has none.
    """
    flight = estimator.flight
    estimates = estimator.create_estimates(np.arange(len(rows)), rows)
    frames = flight.sightings["frame"][rows]
    indices_by_frame = {int(frames[indices[0]]): indices for indices in split_groups(frames)}
    steps: dict[int, list[_Step]] = defaultdict(list)
    for frame, first in indices_by_frame.items():
        for later in range(frame + 1, frame + _MAX_FRAME_GAP + 1):
            if later in indices_by_frame:
                indices = first, indices_by_frame[later]
                for step in _find_steps(estimator, estimates, indices, (frame, later)):
                    steps[step.start].append(step)

    triples = []
    for step in chain.from_iterable(steps.values()):
        for following in steps.get(step.end, ()):
            ratio = following.velocity / step.velocity
            noise = math.hypot(step.velocity_sigma, following.velocity_sigma) / abs(step.velocity)
            # Intervals between stills vary, so the speed is less certain than the direction.
            error = math.hypot(
                (ratio.real - 1) / math.hypot(_MAX_SPEED_CHANGE, noise),
                ratio.imag / math.hypot(_MAX_TURN, noise),
            )
            if error < 1:
                path = step.start, step.end, following.end
                skipped_count = frames[following.end] - frames[step.start] - 2
                triples.append((error + (step.cost + following.cost) / 4 + skipped_count, path))
    chains = _Chains()
    for _, path in sorted(triples):
        chains.add_path(path)

    # Two sightings have no velocity to confirm, so all other evidence must be unambiguous.
    is_free = flight.sightings["score"][rows] >= _MIN_PAIR_SCORE
    is_free[[*chains.successors, *chains.predecessors]] = False
    pairs = [
        (step.start, step.end)
        for step in chain.from_iterable(steps.values())
        if is_free[step.start] and is_free[step.end] and step.is_conclusive
    ]
    degrees = np.bincount(np.array(pairs, int).ravel())
    for a, b in pairs:
        if degrees[a] == degrees[b] == 1 and frames[b] == frames[a] + 1:
            chains.add_path([a, b])
    return [(int(rows[a]), int(rows[b])) for a, b in chains.successors.items()]


class _Step(NamedTuple):
    """A possible move from one sighting to another."""

    start: int
    end: int
    velocity: complex
    velocity_sigma: float
    cost: float
    """Of the appearance."""
    is_conclusive: bool
    """They look the same, lie far apart, and each frame covers the other's position."""


class _Chains:
    """Paths in which each node has at most one successor and one predecessor."""

    def __init__(self) -> None:
        self.successors: dict[int, int] = {}
        self.predecessors: dict[int, int] = {}

    def add_path(self, path: Sequence[int]) -> None:
        """Add `path`, unless it contradicts an earlier one."""
        edges, successors, predecessors = list(pairwise(path)), self.successors, self.predecessors
        if all(successors.get(a, b) == b and predecessors.get(b, a) == a for a, b in edges):
            successors.update(edges)
            predecessors.update((b, a) for a, b in edges)


def _estimate_ends(estimator: Estimator, objects: Array, end_rows: Array) -> tuple[Array, ...]:
    """Around the sightings `end_rows`: (N,) estimates, (N, 2) velocities and their variances."""
    flight, times = estimator.flight, estimator.times
    runs = flight.frames["run"][flight.sightings["frame"]]
    is_near = np.abs(times - times[end_rows][objects]) <= _VELOCITY_WINDOW
    rows = np.flatnonzero(is_near & (runs == runs[end_rows][objects]))
    groups, weights = objects[rows], estimator.weights[rows]
    estimates = estimator.create_estimates(groups, rows)
    seconds = times[rows] - estimates["time"][groups]
    offsets = estimator.registration.positions[rows] - estimates["position"][groups]
    noise = np.trace(estimates["noise"], axis1=1, axis2=2)
    # Errors of successive boxes are correlated, so at most 4 count as independent.
    weights = weights * (np.minimum(estimates["count"], 4) / estimates["weight"] / noise)[groups]
    variances = 1 / (np.bincount(groups, weights * seconds**2) + (2 / _MAX_SPEED) ** 2)
    moments = [np.bincount(groups, weights * seconds * column) for column in offsets.T]
    return estimates, np.column_stack(moments) * variances[:, None], variances


def _find_steps(
    estimator: Estimator, estimates: Array, indices: tuple[Array, Array], frames: tuple[int, int]
) -> list[_Step]:
    """Plausible moves from the sightings `indices[0]` in `frames[0]` to those in `frames[1]`."""
    flight = estimator.flight
    earlier, later = flight.frames[list(frames)]
    seconds = later["time"] - earlier["time"]
    if earlier["run"] != later["run"] or not 0 < seconds <= _MAX_GAP:
        return []
    first, second = (estimates[rows] for rows in indices)
    costs = estimator.compute_appearance_costs(first[:, None], second)
    offsets = first["position"][:, None] - second["position"]
    distances = np.linalg.norm(offsets, axis=2)
    is_valid = (costs < _MAX_CHAIN_APPEARANCE_COST) & (distances < _MAX_SPEED * seconds)
    if not is_valid.any():
        return []
    first_is_covered, second_is_covered = (
        compute_registered_resolutions(
            flight, estimator.registration, frame["keyframe"], e["position"], np.exp(e["log_size"])
        )
        > 0
        for e, frame in ((first, later), (second, earlier))
    )
    covered_counts = first_is_covered[:, None].astype(int) + second_is_covered
    ranking = np.where(is_valid & (covered_counts > 0), costs + distances / seconds / 10, np.inf)
    columns = np.argsort(ranking, axis=1)[:, :_CANDIDATE_COUNT]
    rows, ranks = np.nonzero(np.isfinite(np.take_along_axis(ranking, columns, 1)))
    columns = columns[rows, ranks]
    a, b = first[rows], second[columns]
    differences, covariances = b["position"] - a["position"], compute_relative_covariances(a, b)
    costs, motion_costs = costs[rows, columns], compute_position_costs(differences, covariances)
    is_conclusive = (covered_counts[rows, columns] == 2) & (costs < _MAX_PAIR_APPEARANCE_COST)
    table = (
        indices[0][rows],
        indices[1][columns],
        differences @ (1, 1j) / seconds,
        np.sqrt(np.trace(covariances, axis1=1, axis2=2)) / seconds,
        costs,
        is_conclusive & (motion_costs > MAX_COST),
    )
    return list(map(_Step, *(column[motion_costs > _MIN_STEP_COST].tolist() for column in table)))
