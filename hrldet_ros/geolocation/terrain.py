"""The surface that camera rays intersect."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.dem_terrain import create_dem_terrain
from hrldet_ros.geolocation.reference import GeodeticReference

MIN_GRAZING_SINE = np.sin(np.radians(1))


class Terrain(Protocol):
    """A surface in a local east-north-up frame."""

    @property
    def sigma(self) -> float:
        """Standard deviation of its height, metres."""

    def compute_heights(self, positions: Array) -> Array:
        """(N,) z of the surface at (N, 2) or (N, 3) `positions`; NaN where it is unknown."""

    def intersect_rays(self, origin: Array, directions: Array) -> tuple[Array, Array]:
        """The first intersections (N, 3) of (N, 3) unit `directions`, and the surface's (N, 2)
        gradients there. A row is NaN without one. Raises if `origin` is below the surface."""


@dataclass(frozen=True)
class FlatTerrain:
    height: float = 0.0
    sigma: float = GroundSettings().terrain_sigma

    def compute_heights(self, positions: Array) -> Array:
        return np.full(len(positions), self.height)

    def intersect_rays(self, origin: Array, directions: Array) -> tuple[Array, Array]:
        if (clearance := origin[2] - self.height) <= 0:
            raise HrldetError(f"the camera is {abs(clearance):.1f} m below ground_height")
        descent = np.where(directions[:, 2:] < -MIN_GRAZING_SINE, -directions[:, 2:], np.nan)
        return origin + directions * (clearance / descent), np.zeros((len(directions), 2))


def create_terrain(settings: GroundSettings, reference: GeodeticReference | None) -> Terrain:
    """The terrain that `settings` describe, in the frame of `reference`."""
    if not settings.dem:
        return FlatTerrain(settings.ground_height, settings.terrain_sigma)
    if not reference:
        raise HrldetError("`dem` needs a latitude and longitude, and there is no global fix")
    return create_dem_terrain(settings, reference)
