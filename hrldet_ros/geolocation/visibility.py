"""Which keyframes could have seen a position."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.estimates import split_groups
from hrldet_ros.geolocation.registration import Registration
from hrldet_ros.geolocation.sightings import Flight, compute_resolutions

_KEYFRAMES_PER_STATION = 16
_SEARCH_RADIUS = 4.0  # In footprint radii.
_MIN_RESOLUTION_RATIO = 0.6


def compute_registered_resolutions(
    flight: Flight, registration: Registration, keyframe_index: int, positions: Array, sizes: Array
) -> Array:
    """(N,) pixels per metre at (N, 2) map `positions`. 0 where an object of (N,) `sizes` metres
    would not lie wholly inside the keyframe."""
    keyframe = flight.keyframes[keyframe_index]
    view, correction = keyframe.view, registration.adjustment.corrections[keyframe_index]
    local = positions - flight.frames["position"][keyframe.frame] + view.position[:2]
    rotation = Rotation.from_rotvec(correction[3:6]).as_matrix() @ view.rotation
    view = replace(view, position=view.position + correction[:3], rotation=rotation)
    return compute_resolutions(view, local, sizes / 2)


def count_views(
    flight: Flight, registration: Registration, positions: Array, sizes: Array, resolutions: Array
) -> Array:
    """(N,) keyframes that cover each of `positions` at nearly its (N,) `resolutions` or better.

    Where many keyframes coincide, as in a hover, a sample of them is tested.
    """
    counts, tree = np.zeros(len(positions)), KDTree(positions)
    for members in split_groups(registration.stations):
        sample = members[:: -(-len(members) // _KEYFRAMES_PER_STATION)]
        for index in sample.tolist():
            keyframe = flight.keyframes[index]
            center = flight.frames["position"][keyframe.frame] + keyframe.footprint.center
            if rows := tree.query_ball_point(center, _SEARCH_RADIUS * keyframe.footprint.radius):
                actual = compute_registered_resolutions(
                    flight, registration, index, positions[rows], sizes[rows]
                )
                is_covered = actual > _MIN_RESOLUTION_RATIO * resolutions[rows]
                counts[rows] += is_covered * len(members) / len(sample)
    return counts
