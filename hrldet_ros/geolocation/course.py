"""The direction of travel along a sampled flight path."""

import math

import numpy as np

from hrldet_ros.common.arrays import Array

_CRAB_SIGMA = 5.0
"""Degrees between the camera's heading and the course in straight flight."""
_MAX_SIGMA = 30.0


def compute_course(path: Array, position_sigma: float) -> tuple[float, float] | None:
    """The course at `path[1]` and its standard deviation, in degrees clockwise from north.

    `path` is (3, 2) east and north in metres, and `position_sigma` the error of its points
    relative to each other. None in a hover or a sharp turn.
    """
    east, north = path[2] - path[0]
    legs = [leg for leg in np.diff(path, axis=0) if leg.any()]
    if not (distance := math.hypot(east, north)):
        return None
    turn = np.angle(complex(*legs[-1]) / complex(*legs[0]), deg=True)
    noise = math.degrees(math.sqrt(2) * position_sigma / distance)
    sigma = math.hypot(_CRAB_SIGMA, noise, turn / 2)
    return (math.degrees(math.atan2(east, north)), sigma) if sigma <= _MAX_SIGMA else None
