"""The ground positions of a frame's detections."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hrldet_ros.common.arrays import Array

if TYPE_CHECKING:
    from hrldet_ros.geolocation.projection import CameraView


@dataclass(frozen=True, eq=False)
class GroundPositions:
    """One row per detection. A row is NaN where the ray does not intersect the terrain."""

    frame_id: str
    """The east-north-up frame that the positions are in."""
    positions: Array
    """(N, 3) metres."""
    covariances: Array
    """(N, 3, 3) square metres."""
    geodetic: Array
    """(N, 2) WGS 84 latitude and longitude in degrees; NaN without a global fix."""
    independent_covariances: Array | None = None
    """(N, 3, 3) the part of `covariances` that is independent between the frame's detections.
    The remainder, from the camera's pose and the terrain, is common to all of them."""
    view: "CameraView | None" = None
    """The camera that the positions were projected from."""

    def __getitem__(self, rows: Array | slice) -> "GroundPositions":
        independent = self.independent_covariances
        return replace(
            self,
            positions=self.positions[rows],
            covariances=self.covariances[rows],
            geodetic=self.geodetic[rows],
            independent_covariances=None if independent is None else independent[rows],
        )

    @property
    def is_located(self) -> Array:
        """(N,) which rows have a position."""
        return np.asarray(np.isfinite(self.positions[:, 0]))

    def to_records(self) -> list[dict[str, Any] | None]:
        """One JSON-ready dict per row, or None where there is no position."""
        positions, covariances = self.positions.round(3), self.covariances.round(5)
        records: list[dict[str, Any] | None] = [None] * len(positions)
        for row in np.flatnonzero(self.is_located):
            records[row] = record = {
                "frame_id": self.frame_id,
                "position": positions[row].tolist(),
                "covariance": covariances[row].tolist(),
            }
            if np.isfinite(self.geodetic[row, 0]):
                record["latitude"], record["longitude"] = self.geodetic[row].round(8).tolist()
        return records
