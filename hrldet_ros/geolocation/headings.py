"""Correction of large heading errors, from a rotated image or a disturbed compass."""

from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.links import Link
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.sightings import Flight

_MAX_RELATIVE_ANGLE = np.radians(25)
_MAX_ESTIMATE_SIGMA = np.radians(24)
_MIN_CORRECTION = np.radians(12)  # The adjustment handles smaller errors.


def correct_headings(flight: Flight, links: list[Link]) -> list[Link]:
    """Rotate the frames of `flight` in place, and return the `links` that agree afterwards.

    A link shows in which direction of one image the other camera lies. GNSS gives the same
    direction independently of any heading, so the angle between the two is the heading's error.
    """
    if not links:
        return links
    frames = flight.frames[flight.keyframe_rows]
    ends = np.array([(link.first, link.second) for link in links])
    scales, shifts = np.array([_fit_similarity(link.get_offsets(flight)) for link in links]).T
    is_consistent = np.abs(np.angle(scales)) < _MAX_RELATIVE_ANGLE
    graph = coo_array(
        (np.ones(is_consistent.sum()), ends[is_consistent].T), shape=(len(frames),) * 2
    )
    group_count, groups = connected_components(graph, directed=False)

    baselines = np.diff(frames["position"][ends] @ (1, 1j))[:, 0]
    ranges = np.array([np.linalg.norm(link.get_offsets(flight)[0, 0]) for link in links])
    sigmas = frames["sigmas"][ends]
    variances = (sigmas[..., 0] ** 2 + (sigmas[..., 3] * ranges[:, None]) ** 2).sum(1) + 1
    votes, information = np.zeros(group_count, complex), np.zeros(group_count)
    for end, observed in enumerate((shifts, shifts / scales)):
        # A frame's position error recurs in each of its links.
        weights = 1 / (variances * np.bincount(ends.ravel())[ends[:, end]])
        np.add.at(votes, groups[ends[:, end]], weights * observed.conj() * baselines)
        np.add.at(information, groups[ends[:, end]], weights * np.abs(observed) ** 2)
    estimate_sigmas = np.minimum(information, np.abs(votes)).clip(1e-9) ** -0.5
    angles = np.angle(votes)
    is_significant = np.abs(angles) > np.maximum(4 * estimate_sigmas, _MIN_CORRECTION)
    angles = np.where(is_significant & (estimate_sigmas < _MAX_ESTIMATE_SIGMA), angles, 0)

    slices = flight.slice_sightings()
    frame_bounds = [*flight.keyframe_rows, len(flight.frames)]
    for index in np.flatnonzero(angles[groups]).tolist():
        rows = range(frame_bounds[index], frame_bounds[index + 1])
        _rotate_frames(flight, index, rows, slices, angles[groups[index]])
        sigma = estimate_sigmas[groups[index]]
        frame_sigmas = flight.frames["sigmas"]
        frame_sigmas[rows, 5] = np.hypot(frame_sigmas[rows, 5], sigma)
    remaining = scales * np.exp(1j * (angles[groups[ends]] @ (1, -1)))
    is_consistent = np.abs(np.angle(remaining)) < 2 * _MAX_RELATIVE_ANGLE
    return [link for link, is_kept in zip(links, is_consistent, strict=True) if is_kept]


def _fit_similarity(offsets: Array) -> tuple[complex, complex]:
    """The complex scale and shift from the second camera's (2, N, 3) `offsets` to the first's."""
    first, second = offsets[..., :2] @ (1, 1j)
    centered = second - second.mean()
    scale = np.vdot(centered, first) / np.vdot(centered, centered)
    return scale, first.mean() - scale * second.mean()


def _rotate_frames(
    flight: Flight, keyframe_index: int, rows: range, slices: list[slice], angle: float
) -> None:
    """Rotate a keyframe and the frames `rows` that follow it about the vertical."""
    cosine, sine = np.cos(angle), np.sin(angle)
    rotation = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    keyframe = flight.keyframes[keyframe_index]
    view = replace(keyframe.view, rotation=rotation @ keyframe.view.rotation)
    offsets = _intersect_terrain(view, keyframe.features.offsets @ rotation.T)
    flight.keyframes[keyframe_index] = replace(
        keyframe,
        view=view,
        footprint=replace(keyframe.footprint, center=rotation[:2, :2] @ keyframe.footprint.center),
        features=replace(keyframe.features, offsets=offsets),
    )
    flight.frames["rotation"][rows] = rotation @ flight.frames["rotation"][rows]
    sightings = flight.sightings[slices[rows[0]].start : slices[rows[-1]].stop]
    sightings["offset"] = sightings["offset"] @ rotation.T
    for column in ("covariance", "noise"):
        sightings[column] = rotation[:2, :2] @ sightings[column] @ rotation[:2, :2].T
    keyframe_sightings = flight.sightings[slices[rows[0]]]
    keyframe_sightings["offset"] = _intersect_terrain(view, keyframe_sightings["offset"])


def _intersect_terrain(view: CameraView, offsets: Array) -> Array:
    """(N, 3) `offsets` extended to the terrain, or unchanged where they miss it."""
    directions = offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
    intersections = view.terrain.intersect_rays(view.position, directions)[0] - view.position
    return np.where(np.isfinite(intersections), intersections, offsets).astype(np.float32)
