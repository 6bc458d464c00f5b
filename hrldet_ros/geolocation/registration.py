"""Registers the frames of a flight to each other, and corrects every sighting's position."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.adjustment import (
    MIN_SIGMAS,
    Adjustment,
    adjust_keyframes,
    apply_corrections,
    compute_jacobians,
    compute_slopes,
)
from hrldet_ros.geolocation.headings import correct_headings
from hrldet_ros.geolocation.links import Link, link_by_detections, link_by_features, select_pairs
from hrldet_ros.geolocation.sightings import Flight

_MAX_JITTER_INTERVAL = 0.35  # Seconds. Over longer ones, maneuvers would count as jitter.
_RELIEF_NEIGHBOR_COUNT = 15
_MIN_PARALLAX = 0.12  # Difference of two rays' slopes from which a height is triangulated.
_UNKNOWN_RELIEF_SIGMA = 0.015  # As a fraction of the camera's height.


@dataclass(frozen=True, eq=False)
class Registration:
    adjustment: Adjustment
    stations: Array
    """(K,) see `select_pairs`."""
    positions: Array
    """(S, 2) of each sighting in the map's frame."""
    offsets: Array
    """(S, 3) from the corrected camera to the terrain."""
    height_sigmas: Array
    """(S,) of the object's center above the surface that `positions` assume."""


def register_flight(flight: Flight) -> Registration:
    """`flight` is modified: headings are corrected, and noise is added for unregistered frames."""
    pairs, stations = select_pairs(flight)
    candidates = (link_by_features(flight, *pair) for pair in pairs)
    links = correct_headings(flight, [link for link in candidates if link])
    linked_pairs = {(link.first, link.second) for link in links}
    links += link_by_detections(flight, [pair for pair in pairs if pair not in linked_pairs])
    jitter = _measure_jitter(flight.frames)
    adjustment = adjust_keyframes(flight, links, jitter)
    positions, offsets = _correct_sightings(flight, adjustment.corrections, jitter)
    heights, height_sigmas = _estimate_relief(flight, links, adjustment.corrections, positions)
    positions -= heights[:, None] * compute_slopes(offsets)
    height_sigmas = np.hypot(height_sigmas, 0.6 + 0.1 * flight.sightings["size"])
    return Registration(adjustment, stations, positions, offsets, height_sigmas)


def _measure_jitter(frames: Array) -> Array:
    """(8,) standard deviation of the white part of a video's errors, per correction component."""
    intervals = np.diff(frames["time"])
    is_short = ~frames["is_still"][1:] & (intervals > 0) & (intervals < _MAX_JITTER_INTERVAL)
    if len(rows := np.flatnonzero(is_short[:-1] & is_short[1:])) < 8:
        return np.zeros(8)
    rotations = Rotation.from_matrix(frames["rotation"])
    turns = (rotations[1:] * rotations[:-1].inv()).as_rotvec()
    steps = np.column_stack([np.diff(frames["position"], axis=0), np.diff(frames["height"]), turns])
    differences = steps[rows + 1] - steps[rows] * (intervals[rows + 1] / intervals[rows])[:, None]
    # A second difference has 6 times the variance, and 1.28 sigma is its 80th percentile.
    sigmas = np.percentile(np.abs(differences), 80, axis=0) / (1.28 * 6**0.5)
    return np.pad(sigmas, (0, 2))


def _correct_sightings(flight: Flight, corrections: Array, jitter: Array) -> tuple[Array, Array]:
    """(S, 2) positions and (S, 3) offsets.

    A frame between two keyframes gets their interpolated correction, refined by the tracks that it
    shares with them.
    """
    frames, sightings, keyframe_rows = flight.frames, flight.sightings, flight.keyframe_rows
    previous = frames["keyframe"]
    following = np.minimum(previous + 1, len(keyframe_rows) - 1)
    start, end = (frames["time"][keyframe_rows[indices]] for indices in (previous, following))
    is_continuous = (frames["run"][keyframe_rows[following]] == frames["run"]) & (end > start)
    fractions = is_continuous * (frames["time"] - start) / np.where(is_continuous, end - start, 1)
    steps = corrections[following] - corrections[previous]
    frame_corrections = corrections[previous] + fractions[:, None] * steps

    positions, offsets = np.zeros((len(sightings), 2)), np.zeros((len(sightings), 3))
    slices = flight.slice_sightings()

    def correct_rows(rows: slice) -> None:
        if rows.stop > rows.start:
            indices = sightings["frame"][rows]
            points, offsets[rows] = apply_corrections(
                sightings["offset"][rows], frame_corrections[indices]
            )
            positions[rows] = points + frames["position"][indices]

    for row in keyframe_rows:
        correct_rows(slices[row])
    prior_weights = np.diag(np.hypot(1.3 * jitter, 5 * MIN_SIGMAS) ** -2)
    for first, stop in pairwise([*keyframe_rows, len(frames)]):
        rows = slice(slices[first].stop, slices[stop - 1].stop)
        if rows.stop == rows.start:
            continue
        correct_rows(rows)
        frame_indices = sightings["frame"][rows] - first
        targets, weights = _interpolate_tracks(
            sightings,
            positions,
            rows,
            (slices[first], slices[stop] if is_continuous[first] else slice(0)),
            fractions[sightings["frame"][rows]],
        )
        jacobians, residuals = compute_jacobians(offsets[rows]), targets - positions[rows]
        sums = np.equal.outer(np.arange(stop - first), frame_indices)
        products = (jacobians.swapaxes(1, 2) @ jacobians).reshape(-1, 64)
        gradients = (residuals[:, None] @ jacobians)[:, 0]
        robust_weights = weights
        for kernel_variance in (16, 4, 4):
            weighted_sums = sums * robust_weights
            information = (weighted_sums @ products).reshape(-1, 8, 8) + prior_weights
            covariances = np.linalg.inv(information)
            updates = covariances @ (weighted_sums @ gradients)[..., None]
            errors = residuals - (jacobians @ updates[frame_indices])[..., 0]
            robust_weights = weights / (1 + weights * (errors**2).sum(1) / kernel_variance)
        frame_corrections[first:stop] += updates[..., 0]
        correct_rows(rows)
        noise = jacobians @ covariances[frame_indices] @ jacobians.swapaxes(1, 2)
        sightings["noise"][rows] += noise
    return positions, offsets


def _interpolate_tracks(
    sightings: Array,
    positions: Array,
    rows: slice,
    keyframe_slices: tuple[slice, slice],
    fractions: Array,
) -> tuple[Array, Array]:
    """Interpolate the tracks of `rows` in two keyframes: (N, 2) positions and (N,) inverse
    variances, which are 0 for a track that neither has."""
    variances = np.trace(sightings["noise"][rows], axis1=1, axis2=2) / 2
    targets, totals, counts = np.zeros((len(variances), 2)), np.zeros(len(variances)), 0
    for keyframe_rows, coefficients in zip(
        keyframe_slices, (1 - fractions, fractions), strict=True
    ):
        keyframe = sightings[keyframe_rows]
        is_same = (sightings["track"][rows, None] == keyframe["track"]) & ~keyframe["is_truncated"]
        weights = is_same * (coefficients[:, None] + 1e-6)
        targets += weights @ positions[keyframe_rows]
        totals += weights.sum(1)
        counts += is_same.any(1)
    # A track that only one keyframe has may have moved since.
    variances = variances + np.where(counts == 1, 0.5, 0)
    targets = np.where(totals[:, None] > 0, targets / totals[:, None].clip(1e-9), positions[rows])
    return targets, (totals > 0) / variances


def _estimate_relief(
    flight: Flight, links: list[Link], corrections: Array, positions: Array
) -> tuple[Array, Array]:
    """(S,) height above the assumed terrain of the features around each sighting, and its sigma.

    Without it, parallax would separate the sightings of a car on a slope or on a roof.
    """
    cameras = flight.frames["position"][flight.keyframe_rows]
    samples: dict[int, list[Array]] = defaultdict(list)
    for link in links:
        if link.matches is None:
            continue
        ends, points, rays = (link.first, link.second), [], []
        for index, rows in zip(ends, link.matches.T, strict=True):
            offsets = flight.keyframes[index].features.offsets[rows]
            point, ray = apply_corrections(offsets, corrections[index])
            points.append(point + cameras[index])
            rays.append(ray)
        parallax = (compute_slopes(rays[0]) - compute_slopes(rays[1])) @ (1, 1j)
        lengths = np.abs(parallax).clip(1e-9)
        # The real part lies along the baseline. A false match shows in the imaginary part.
        residuals = (points[0] - points[1]) @ (1, 1j) * parallax.conj() / lengths
        heights = residuals.real / lengths
        is_valid = (lengths > _MIN_PARALLAX) & (np.abs(residuals.imag) < 2 * link.sigma)
        is_valid &= np.abs(heights) < -0.6 * rays[0][:, 2]
        for index, point in zip(ends, points, strict=True):
            samples[index].append(np.column_stack([point, heights])[is_valid])

    heights = np.zeros(len(positions))
    sigmas = _UNKNOWN_RELIEF_SIGMA * np.abs(flight.sightings["offset"][:, 2], dtype=float)
    keyframe_indices = flight.frames["keyframe"][flight.sightings["frame"]]
    bounds = np.searchsorted(keyframe_indices, np.arange(len(cameras) + 1))
    for index, arrays in samples.items():
        rows, table = np.arange(bounds[index], bounds[index + 1]), np.concatenate(arrays)
        if not len(rows) or len(table) < _RELIEF_NEIGHBOR_COUNT:
            continue
        distances, neighbors = KDTree(table[:, :2]).query(positions[rows], _RELIEF_NEIGHBOR_COUNT)
        nearby = table[neighbors, 2]
        medians = np.median(nearby, axis=1)
        deviations = np.percentile(np.abs(nearby - medians[:, None]), 75, axis=1)
        # Tree crowns, and false matches along painted rows, give heights that disagree.
        is_surface = deviations < 0.6 + 0.08 * np.abs(medians)
        spreads = np.hypot(0.2 * medians, 0.05 * np.median(distances, axis=1))
        heights[rows[is_surface]] = medians[is_surface]
        sigmas[rows[is_surface]] = spreads[is_surface]
    return heights, sigmas
