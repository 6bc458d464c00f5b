"""From the sightings of a flight to objects, in the order that the stages run."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.association import associate_tracks
from hrldet_ros.geolocation.estimates import Estimator, find_group_maxima, split_groups
from hrldet_ros.geolocation.moving_objects import (
    find_moving_tracks,
    join_fragments,
    join_untracked_sightings,
)
from hrldet_ros.geolocation.registration import register_flight
from hrldet_ros.geolocation.sightings import Flight
from hrldet_ros.geolocation.track_switches import find_chained_switches, split_tracks
from hrldet_ros.geolocation.visibility import count_views

_EXPECTED_DETECTION_RATE = 2 / 3
_CONCLUSIVE_KEYFRAME_COUNT = 9
_MAX_TRANSIENT_COUNT, _MAX_TRANSIENT_RATE = 4, 0.5


@dataclass(frozen=True, eq=False)
class MergedObjects:
    """One row per object, in the order of their first sightings."""

    sighting_rows: list[Array]
    best_rows: Array
    """(N,) the most precise sighting."""
    positions: Array
    """(N, 2) in the map's frame."""
    covariances: Array
    """(N, 2, 2)."""
    is_moving: Array
    support: Array
    """(N,) from 0 to 1: low if most frames that cover the position have no detection there."""


def merge_sightings(flight: Flight) -> MergedObjects:
    """`flight` must have a sighting, and is modified."""
    estimator = Estimator(flight, register_flight(flight))
    objects, is_moving = _group_sightings(estimator)
    sightings, registration = flight.sightings, estimator.registration
    estimates = estimator.create_estimates(objects)
    best_rows = find_group_maxima(objects, estimator.weights)
    # A mean would lie anywhere along a moving object's path.
    best_positions = registration.positions[best_rows]
    positions = np.where(is_moving[:, None], best_positions, estimates["position"])
    # The errors of all sightings may be one bias, so their number reduces nothing.
    covariances = sightings["covariance"][best_rows].astype(float)
    covariances += registration.adjustment.excess_variance * np.eye(2)
    hit_counts, rates = _measure_detections(estimator, objects)
    # An object that was there for a part of the flight is confirmed by its own sightings.
    persistence = (hit_counts - 1) / (_CONCLUSIVE_KEYFRAME_COUNT - 1)
    support = np.maximum(rates / _EXPECTED_DETECTION_RATE, persistence).clip(is_moving, 1)
    sighting_rows = split_groups(objects)
    return MergedObjects(sighting_rows, best_rows, positions, covariances, is_moving, support)


def _group_sightings(estimator: Estimator) -> tuple[Array, Array]:
    """(S,) each sighting's object, and (N,) whether each object moves."""
    frames = estimator.flight.sightings["frame"]
    tracks = split_tracks(estimator.flight, estimator.registration.positions)
    track_is_moving, is_at_rest = find_moving_tracks(estimator, tracks)
    is_switching = find_chained_switches(estimator, tracks, track_is_moving)[tracks]
    if is_switching.any():
        tracks = np.where(is_switching, len(tracks) + np.arange(len(tracks)), tracks)
        tracks = np.unique(tracks, return_inverse=True)[1]
        track_is_moving, is_at_rest = find_moving_tracks(estimator, tracks)
    rows = np.flatnonzero(is_at_rest)
    static_tracks, groups = np.unique(tracks[rows], return_inverse=True)
    rows_by_track = split_groups(tracks)
    track_objects = len(static_tracks) + np.arange(len(track_is_moving))
    track_objects[static_tracks] = associate_tracks(
        estimator,
        estimator.create_estimates(groups, rows),
        [frames[rows_by_track[track]].tolist() for track in static_tracks],
    )
    objects = np.unique(track_objects, return_inverse=True)[1][tracks]
    is_moving = track_is_moving[tracks]

    rows = np.flatnonzero(_find_transient_objects(estimator, objects)[objects] & ~is_moving)
    pairs = np.array(join_untracked_sightings(estimator, rows), int).reshape(-1, 2)
    is_moving[pairs], objects[pairs] = True, len(objects) + pairs
    objects = _join_objects(objects, objects[pairs])
    if not estimator.flight.frames["is_still"].all():
        fragments = join_fragments(estimator, objects, np.bincount(objects, is_moving) > 0)
        objects = _join_objects(objects, np.array(fragments, int).reshape(-1, 2))
    return objects, np.bincount(objects, is_moving) > 0


def _find_transient_objects(estimator: Estimator, objects: Array) -> Array:
    """(N,) which objects may be a part of a moving one that has no track.

    Within the uncertainty, a few successive sightings of a slow object resemble a static one. They
    are scattered, and most other frames have nothing there.
    """
    counts, rates = np.bincount(objects), _measure_detections(estimator, objects)[1]
    estimates = estimator.create_estimates(objects)
    errors = estimator.registration.positions - estimates["position"][objects]
    mean_errors = np.bincount(objects, np.linalg.norm(errors, axis=1)) / counts
    is_scattered = mean_errors > 0.15 + 0.2 * np.exp(estimates["log_size"])
    is_brief = (counts <= _MAX_TRANSIENT_COUNT) & (rates <= _MAX_TRANSIENT_RATE)
    return np.asarray((counts == 1) | is_scattered & is_brief)


def _join_objects(objects: Array, pairs: Array) -> Array:
    """(S,) `objects` with (P, 2) `pairs` joined, numbered in the order of first sightings."""
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(objects.max() + 1,) * 2)
    components = connected_components(graph, directed=False)[1][objects]
    _, first_rows, components = np.unique(components, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first_rows))[components])


def _measure_detections(estimator: Estimator, objects: Array) -> tuple[Array, Array]:
    """(N,) each object's detections, and their ratio to the views of its position.

    Both count keyframes, since the frames between two of them are nearly the same view.
    """
    flight, registration = estimator.flight, estimator.registration
    keyframes = flight.frames["keyframe"][flight.sightings["frame"]]
    hit_counts = np.bincount(objects, 1 / np.bincount(flight.frames["keyframe"])[keyframes])
    best_rows = find_group_maxima(objects, estimator.weights)
    focal_lengths = np.array([k.view.intrinsics.matrix[0, 0] for k in flight.keyframes])
    ranges = np.linalg.norm(registration.offsets[best_rows], axis=1)
    resolutions = focal_lengths[keyframes[best_rows]] / ranges
    positions, sizes = registration.positions[best_rows], flight.sightings["size"][best_rows]
    view_counts = count_views(flight, registration, positions, sizes, resolutions)
    return hit_counts, hit_counts / np.maximum(view_counts, hit_counts)
