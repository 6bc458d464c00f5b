"""Which keyframes overlap, and the tie points between them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from scipy.spatial import KDTree

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.appearance import compute_color_costs, compute_label_likelihoods
from hrldet_ros.geolocation.constellations import match_constellations
from hrldet_ros.geolocation.features import match_features
from hrldet_ros.geolocation.sightings import Flight, compute_resolutions

_NEIGHBOR_COUNT = 4  # Earlier passes' keyframes that each keyframe is matched with.
_RECENT_COUNT = 4  # Keyframes that count as the same pass.
_STATION_SPACING, _MAX_DISTANCE = 0.45, 3.0  # In footprint radii.
_INLIER_THRESHOLD = 5.0  # Rectified pixels.
_PATCH_SIZE = 20  # Rectified pixels.
_MIN_PATCHES, _MIN_ROTATED_PATCHES = 6, 12
_TIE_COUNT = 12
_CANDIDATE_COUNT = 12
_OVERLAP_MARGIN = 1.0  # Standard deviations.
_GATE = 4.5  # Standard deviations.


@dataclass(frozen=True, eq=False)
class Link:
    """Points that two keyframes both see."""

    first: int
    second: int
    ties: Array
    """(N, 2) indices of each keyframe's features, or of sightings if `matches` is None."""
    sigma: float
    """Of a tie's residual, metres."""
    matches: Array | None = None
    """(M, 2) all feature matches, including those above the ground plane and false ones."""

    def get_offsets(self, flight: Flight) -> Array:
        """(2, N, 3) from each camera to its ties."""
        if self.matches is None:
            return np.asarray(flight.sightings["offset"][self.ties.T], float)
        first, second = (flight.keyframes[k].features.offsets for k in (self.first, self.second))
        return np.array([first[self.ties[:, 0]], second[self.ties[:, 1]]], float)


def select_pairs(flight: Flight) -> tuple[list[tuple[int, int]], Array]:
    """Pairs of keyframes to match, and (K,) each keyframe's station.

    A station is the first keyframe to cover an area. Later passes are matched with stations only,
    which bounds the number of pairs per keyframe even in a hover.
    """
    centers = flight.frames["position"][flight.keyframe_rows]
    centers = centers + [keyframe.footprint.center for keyframe in flight.keyframes]
    radii = np.array([keyframe.footprint.radius for keyframe in flight.keyframes])
    # One grid per power of two of the radius, so that each cell holds few stations.
    levels = np.ceil(np.log2(radii)).astype(int)
    grid: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    pairs, stations = [], np.arange(len(radii))

    def get_cell(index: int, level: int) -> tuple[int, int, int]:
        column, row = (centers[index] // (_MAX_DISTANCE * 2.0**level)).astype(int).tolist()
        return level, column, row

    for index, level in enumerate(levels.tolist()):
        nearby = []
        for other_level, column, row in (get_cell(index, level + step) for step in (-1, 0, 1)):
            for east, north in product((-1, 0, 1), repeat=2):
                nearby += grid.get((other_level, column + east, row + north), [])
        others = np.array(sorted({*nearby, *range(max(index - 2, 0), index)}), int)
        distances = np.linalg.norm(centers[others] - centers[index], axis=1)
        distances = distances / np.maximum(radii[others], radii[index])
        distances += np.abs(np.log(radii[others] / radii[index]))
        order = np.argsort(distances)
        others, distances = others[order], distances[order]
        is_coincident = (stations[others] == others) & (distances < _STATION_SPACING)
        if is_coincident.any():
            stations[index] = others[is_coincident][0]
        else:
            grid[get_cell(index, level)].append(index)
        others = others[distances < _MAX_DISTANCE]
        ages = index - others
        selected = [*others[ages <= 2], *others[ages > _RECENT_COUNT][:_NEIGHBOR_COUNT]]
        pairs += [(int(other), index) for other in selected]
    return pairs, stations


def link_by_features(flight: Flight, first: int, second: int) -> Link | None:
    """A transform within the telemetry's uncertainty is preferred. Any other needs more inliers."""
    keyframes = flight.keyframes[first], flight.keyframes[second]
    matches = match_features(keyframes[0].features, keyframes[1].features)
    if len(matches) < _MIN_PATCHES:
        return None
    frames = flight.frames[[keyframe.frame for keyframe in keyframes]]
    offsets = np.array([k.features.offsets[matches[:, i]] for i, k in enumerate(keyframes)])
    baseline = frames["position"][1] - frames["position"][0]
    sigmas = np.hypot(*(_compute_point_sigmas(offsets[i], frames["sigmas"][i]) for i in (0, 1)))
    distances = np.linalg.norm(offsets[1, :, :2] + baseline - offsets[0, :, :2], axis=1)
    pixel_size = max(keyframe.features.pixel_size for keyframe in keyframes)
    prior_sigmas = _compute_prior_sigmas(frames["sigmas"], offsets)

    for gate in (_GATE, np.inf):
        rows = np.flatnonzero(distances < gate * sigmas)
        if len(rows) < _MIN_PATCHES:
            continue
        targets, sources = offsets[:, rows, :2].copy()
        transform, is_inlier = cv2.estimateAffinePartial2D(
            sources, targets, ransacReprojThreshold=_INLIER_THRESHOLD * pixel_size, maxIters=300
        )
        rows = rows[is_inlier.ravel() > 0]
        if transform is None or len(rows) < _MIN_PATCHES:
            continue
        scale = complex(*transform[:, 0])
        if not 0.5 < abs(scale) < 2:
            continue
        # Pyramid levels repeat a corner, so the evidence is counted in patches.
        points = offsets[0, rows, :2]
        patch_count = len(np.unique(points // (_PATCH_SIZE * pixel_size) @ (1, 1j)))
        angle_error = abs(np.angle(scale)) / prior_sigmas[2]
        if angle_error < _GATE:
            error = np.median(distances[rows] / sigmas[rows])
            is_plausible = patch_count >= _MIN_PATCHES + min(error, _GATE) ** 2
        else:
            # The distance between the cameras does not depend on their headings.
            length, expected = np.hypot(*transform[:, 2]), np.hypot(*baseline)
            is_plausible = abs(length - expected) < 0.5 * expected + _GATE * prior_sigmas[0]
            is_plausible &= patch_count >= _MIN_ROTATED_PATCHES
        if is_plausible:
            ties = matches[rows[_sample_farthest_points(points)]]
            return Link(first, second, ties, 1.5 * pixel_size, matches)
    return None


def link_by_detections(flight: Flight, pairs: list[tuple[int, int]]) -> list[Link]:
    """Links of those `pairs` whose detections form the same pattern."""
    slices, links = flight.slice_sightings(), []
    label_costs = -np.log(compute_label_likelihoods(flight.labels).clip(1e-9))
    for pair in pairs:
        frame_rows = [flight.keyframes[index].frame for index in pair]
        first, second = (flight.sightings[slices[row]] for row in frame_rows)
        if min(len(first), len(second)) < 2:
            continue
        frames = flight.frames[frame_rows]
        baseline = frames["position"][1] - frames["position"][0]
        points = first["offset"][:, :2], second["offset"][:, :2] + baseline
        count = min(_CANDIDATE_COUNT, len(second))
        distances, columns = (a.ravel() for a in KDTree(points[1]).query(points[0], count))
        rows = np.repeat(np.arange(len(first)), count)
        a, b = first[rows], second[columns]
        first_sigmas = _compute_point_sigmas(a["offset"], frames["sigmas"][0])
        sigmas = np.hypot(first_sigmas, _compute_point_sigmas(b["offset"], frames["sigmas"][1]))
        costs = compute_color_costs(a["color"], b["color"]) / 2
        costs += label_costs[a["label"], b["label"]]
        costs += np.isin(a["track"], second["track"]) & (a["track"] != b["track"])
        is_candidate = costs < 4
        is_candidate &= distances < _GATE * sigmas
        # Otherwise a shift along a row of cars would gain matches by enlarging the overlap.
        view = flight.keyframes[pair[1]].view
        local = view.position[:2] + points[0][rows] - baseline
        is_candidate &= compute_resolutions(view, local, _OVERLAP_MARGIN * sigmas) > 0
        if is_candidate.sum() < 2:
            continue
        rows, columns = rows[is_candidate], columns[is_candidate]
        a, b = a[is_candidate], b[is_candidate]
        variances = np.trace(a["noise"] + b["noise"], axis1=1, axis2=2) / 2
        matches = match_constellations(
            points[0][rows] @ (1, 1j),
            points[1][columns] @ (1, 1j),
            costs[is_candidate],
            variances,
            _compute_prior_sigmas(frames["sigmas"], np.array([a["offset"], b["offset"]])),
        )
        if len(matches):
            typical_variance = np.median(variances[matches])
            matches = matches[variances[matches] < 2 * typical_variance]
            matches = matches[_sample_farthest_points(points[0][rows[matches]])]
            starts = [slices[row].start for row in frame_rows]
            ties = np.column_stack([rows[matches], columns[matches]]) + starts
            links.append(Link(*pair, ties, float(np.sqrt(typical_variance))))
    return links


def _compute_point_sigmas(offsets: Array, pose_sigmas: Array) -> Array:
    """(N,) approximate standard deviation per axis of the positions at (N, 3) `offsets`."""
    distances = np.linalg.norm(offsets[:, :2], axis=1)
    heights = np.maximum(-offsets[:, 2], 0.05 * distances + 0.1)
    variances = (pose_sigmas[2] * distances / heights) ** 2 + (pose_sigmas[5] * distances) ** 2
    tilt_sigmas = pose_sigmas[3] * (heights + distances**2 / heights)
    return np.asarray(np.sqrt(max(pose_sigmas[0], 0.5) ** 2 + variances / 2 + tilt_sigmas**2))


def _compute_prior_sigmas(pose_sigmas: Array, offsets: Array) -> Array:
    """Of the translation, scale and rotation between two frames, around (2, N, 3) `offsets`."""
    centers = offsets.mean(1, keepdims=True)
    translation = np.hypot(*(_compute_point_sigmas(centers[i], pose_sigmas[i])[0] for i in (0, 1)))
    camera_heights = np.maximum(-centers[:, 0, 2], 1)
    scale = np.hypot(*(pose_sigmas[:, 2] / camera_heights))
    return np.array([translation, max(scale, 0.02), max(np.hypot(*pose_sigmas[:, 5]), 0.02)])


def _sample_farthest_points(points: Array) -> Array:
    """Indices of at most `_TIE_COUNT` of (N, 2) `points`, by farthest-point sampling."""
    distances, selected = np.linalg.norm(points - points.mean(0), axis=1), []
    for _ in range(min(_TIE_COUNT, len(points))):
        selected.append(index := distances.argmax())
        distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
        distances[index] = -1
    return np.array(selected)
