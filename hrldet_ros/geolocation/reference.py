"""The geodetic position of a local east-north-up frame."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pymap3d

from hrldet_ros.common.arrays import Array

VerticalDatum = Literal["ellipsoid", "geoid"]


@dataclass(frozen=True)
class GeodeticReference:
    """`latitude` and `longitude` (WGS 84 degrees) are those of the local point `anchor`.

    The frame's z is an altitude difference: it follows the earth's curvature.
    """

    latitude: float
    longitude: float
    anchor: tuple[float, float] = (0.0, 0.0)
    """East and north in metres."""
    altitude: float | None = None
    """Of z = 0, in metres above `altitude_datum`. Only a DEM needs it."""
    altitude_datum: VerticalDatum = "geoid"
    altitude_sigma: float = 5.0
    """Standard deviation of `altitude`, metres."""
    takeoff_point: tuple[float, float] | None = None
    """East and north of a point where the ground's z is `ground_height`, if one is known."""

    def to_geodetic(self, positions: Array) -> Array:
        """(N, 2) latitude and longitude of (N, 2) or (N, 3) local `positions`. NaN stays NaN."""
        geodetic = np.full((len(positions), 2), np.nan)
        if (is_finite := np.isfinite(positions[:, 0])).any():
            offsets = positions[is_finite, :2] - self.anchor
            origins = np.tile([self.latitude, self.longitude], (len(offsets), 1))
            geodetic[is_finite] = shift_geodetic(origins, offsets)
        return geodetic

    def to_local(self, geodetic: Array) -> Array:
        """(N, 2) east and north of (N, 2) latitudes and longitudes."""
        latitudes, longitudes = np.asarray(geodetic, float).T
        origin = self.latitude, self.longitude, 0.0
        east, north, _ = pymap3d.geodetic2enu(latitudes, longitudes, 0.0, *origin)
        return np.asarray(np.column_stack([east, north]) + self.anchor)


def shift_geodetic(geodetic: Array, offsets: Array) -> Array:
    """(N, 2) latitudes and longitudes, moved by (N, 2) metres east and north."""
    zeros = np.zeros(len(offsets))
    return np.column_stack(pymap3d.enu2geodetic(*offsets.T, zeros, *geodetic.T, zeros)[:2])
