"""Splits the tracks that the tracker continued on a neighboring object."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import KDTree

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.appearance import compute_color_costs
from hrldet_ros.geolocation.estimates import Estimator
from hrldet_ros.geolocation.sightings import Flight

_WINDOW_RADIUS = 3  # Steps.
_MAX_STEP_COST = 4.0
_CELL_SIZE = 2.0  # Metres.
_MIN_COINCIDENT_FRACTION = 0.7


def split_tracks(flight: Flight, positions: Array) -> Array:
    """(S,) new track indices, given the sightings' registered (S, 2) `positions`.

    A needless split costs little, because association joins the parts again.
    """
    tracks = flight.sightings["track"]
    order = np.argsort(tracks, kind="stable")
    is_continued = np.diff(tracks[order]) == 0
    for find_switches in (_find_occupied_starts, _find_jumps):
        if len(steps := np.flatnonzero(is_continued)):
            parts = np.cumsum(~is_continued)[steps]
            is_switch = find_switches(flight, positions, order[[steps, steps + 1]], parts)
            is_continued[steps[is_switch]] = False
    parts = np.empty(len(order), int)
    parts[order] = np.append(0, np.cumsum(~is_continued))
    return parts


def _find_occupied_starts(flight: Flight, positions: Array, steps: Array, parts: Array) -> Array:
    """Which of the (2, N) `steps` between sightings have another box at their start afterwards."""
    frames = flight.sightings["frame"]
    tree = KDTree(np.column_stack([positions, frames * 1e4]))
    distances, nearest = tree.query(np.column_stack([positions[steps[0]], frames[steps[1]] * 1e4]))
    lengths = np.linalg.norm(positions[steps[1]] - positions[steps[0]], axis=1)
    colors = flight.sightings["color"]
    color_costs = compute_color_costs(colors[steps[0]], colors[nearest])
    return np.asarray((distances < 0.4 * lengths) & (color_costs < 2))


def _find_jumps(flight: Flight, positions: Array, steps: Array, parts: Array) -> Array:
    """Which of the (2, N) `steps` differ from their neighbors in the same one of (N,) `parts`."""
    before, after = flight.sightings[steps]
    times = flight.frames["time"]
    seconds = (times[after["frame"]] - times[before["frame"]]).clip(1e-3)[:, None]
    displacements = positions[steps[1]] - positions[steps[0]]
    expected = _compute_neighbor_medians(displacements / seconds, parts) * seconds
    # A long gap multiplies the velocity's error, so zero velocity is tested too.
    errors = np.minimum(((displacements - expected) ** 2).sum(1), (displacements**2).sum(1))
    # The lesser axis: the center of a truncated box is off, but it moves smoothly.
    variances = sum(np.linalg.eigvalsh(rows["noise"])[:, 0] for rows in (before, after))
    variances += 0.2**2 * (expected**2).sum(1)
    costs = errors / (2 * variances) + compute_color_costs(before["color"], after["color"]) / 2
    return np.asarray(costs > _MAX_STEP_COST)


def find_chained_switches(estimator: Estimator, tracks: Array, is_moving: Array) -> Array:
    """(T,) which of the moving `tracks` (S,) only pass from one static object to the next.

    Along a row of identical cars, a switch in every frame resembles a constant velocity.
    """
    if is_moving.all() or not is_moving.any():
        return np.zeros(len(is_moving), bool)
    static_rows, rows = np.flatnonzero(~is_moving[tracks]), np.flatnonzero(is_moving[tracks])
    groups = np.unique(tracks[static_rows], return_inverse=True)[1]
    static = estimator.create_estimates(groups, static_rows)
    # One sighting per cell of the path, so that a stop counts no more than any other position.
    cells = np.column_stack([tracks[rows], estimator.registration.positions[rows] // _CELL_SIZE])
    rows = rows[np.unique(cells, axis=0, return_index=True)[1]]
    moving = estimator.create_estimates(np.arange(len(rows)), rows)
    nearest = KDTree(static["position"]).query(moving["position"])[1]
    distances = np.linalg.norm(moving["position"] - static["position"][nearest], axis=1)
    is_coincident = distances < np.exp(moving["log_size"]) / 3
    is_coincident &= estimator.compute_costs(moving, static[nearest]) < _MAX_STEP_COST
    counts = np.bincount(tracks[rows], minlength=len(is_moving))
    coincident_counts = np.bincount(tracks[rows], is_coincident, len(is_moving))
    return np.asarray(coincident_counts > _MIN_COINCIDENT_FRACTION * counts)


def _compute_neighbor_medians(values: Array, groups: Array) -> Array:
    """For each of (N, 2) `values`, the median of its neighbors in the same one of the sorted
    (N,) `groups`; 0 if it has none."""
    size = 2 * _WINDOW_RADIUS + 1
    windows = sliding_window_view(np.pad(values, ((_WINDOW_RADIUS,) * 2, (0, 0))), size, axis=0)
    group_windows = sliding_window_view(np.pad(groups, _WINDOW_RADIUS, constant_values=-1), size)
    is_neighbor = (group_windows == groups[:, None]) & (np.arange(size) != _WINDOW_RADIUS)
    windows = np.where(is_neighbor[:, None], windows, np.inf)
    windows.sort()
    rows, counts = np.arange(len(values)), is_neighbor.sum(1)
    medians = (windows[rows, :, (counts - 1) // 2] + windows[rows, :, counts // 2]) / 2
    return np.where(counts[:, None] > 0, medians, 0)
