"""An elevation model in a local frame: its vertical alignment, and ray intersection."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.dem import MIN_CELL_SIZE, Dem, open_dem
from hrldet_ros.geolocation.reference import GeodeticReference

MAX_RANGE = 5000.0
"""Metres along a ray."""
_MIN_RELATIVE_STEP = 0.002  # Of the distance, which bounds the step count on a fine raster.
_STEPS_PER_BATCH, _REFINEMENT_COUNT = 32, 3
_MIN_GRADIENT_BASELINE = 2.0  # Metres to each side.
_MAX_DATUM_DISAGREEMENT = 20.0  # Metres, in addition to 3 sigma of the fix's altitude.
_FIT_POINTS = np.array([(east, north) for east in (-1.0, 0, 1) for north in (-1.0, 0, 1)])
_FIT_RADIUS = 1000.0


@dataclass(frozen=True, eq=False)
class DemTerrain:
    dem: Dem
    reference: GeodeticReference
    origin_height: float
    """The DEM height that corresponds to z = 0."""
    sigma: float

    def compute_heights(self, positions: Array) -> Array:
        heights = np.full(len(positions), np.nan)
        if (is_finite := np.isfinite(positions[:, 0])).any():
            geodetic = self.reference.to_geodetic(positions[is_finite])
            heights[is_finite] = self.dem.sample_geodetic(geodetic)
        return heights - self.origin_height

    def intersect_rays(self, origin: Array, directions: Array) -> tuple[Array, Array]:
        compute_heights = self._fit_height_function(origin)
        if (clearance := origin[2] - compute_heights(origin[None])[0]) <= 0:
            raise HrldetError(
                f"the camera is {abs(clearance):.0f} m below the DEM's surface; check `dem_datum` "
                "and `takeoff_point`"
            )

        def compute_clearances(rows: Array, distances: Array) -> Array:
            points = origin + directions[rows, None] * distances[..., None]
            heights = compute_heights(points.reshape(-1, 3)).reshape(distances.shape)
            return np.asarray(points[..., 2] - heights)

        distances = self._march_rays(directions, compute_clearances)
        if np.isnan(clearance) and np.isnan(distances).all() and len(distances):
            raise HrldetError(f"the DEM {self.dem.path} has no heights below the camera or in view")
        points = origin + directions * distances[:, None]
        baseline = max(self.dem.cell_size / 2, _MIN_GRADIENT_BASELINE)
        differences = [
            compute_heights(points + offset) - compute_heights(points - offset)
            for offset in baseline * np.eye(3)[:2]
        ]
        return points, np.nan_to_num(np.column_stack(differences) / (2 * baseline))

    def _march_rays(
        self, directions: Array, compute_clearances: Callable[[Array, Array], Array]
    ) -> Array:
        """(N,) distance to each ray's first crossing from above to below the surface, or NaN."""
        steps = _compute_steps(self.dem.cell_size)
        scales = 1 / np.maximum(np.linalg.norm(directions[:, :2], axis=1), 0.02)
        bounds = np.full((len(directions), 2), np.nan)
        rows = np.flatnonzero(np.isfinite(scales))
        for start in range(0, len(steps) - 1, _STEPS_PER_BATCH):
            if not len(rows := rows[scales[rows] * steps[start] < MAX_RANGE]):
                break
            distances = np.outer(scales[rows], steps[start : start + _STEPS_PER_BATCH + 1])
            is_below = compute_clearances(rows, distances.clip(max=MAX_RANGE))[:, 1:] <= 0
            is_hit = is_below.any(1)
            columns = is_below[is_hit].argmax(1)[:, None] + (0, 1)
            bounds[rows[is_hit]] = np.take_along_axis(distances[is_hit], columns, 1)
            rows = rows[~is_hit]
        rows = np.flatnonzero(np.isfinite(bounds[:, 0]))
        for _ in range(_REFINEMENT_COUNT):
            distances = np.linspace(bounds[rows, 0], bounds[rows, 1], 9, axis=1)
            columns = (compute_clearances(rows, distances)[:, 1:] <= 0).argmax(1)[:, None] + (0, 1)
            bounds[rows] = np.take_along_axis(distances, columns, 1)
        # The result is NaN for a ray that is already below the surface when it leaves nodata.
        above, below = compute_clearances(rows, bounds[rows]).T
        result = np.full(len(directions), np.nan)
        fraction = above / np.maximum(above - below, 1e-12)
        result[rows] = bounds[rows, 0] + fraction.clip(0, 1) * np.diff(bounds[rows])[:, 0]
        return result

    def _fit_height_function(self, origin: Array) -> Callable[[Array], Array]:
        """As `compute_heights`, but with a quadratic fit of the map projection near `origin`."""
        geodetic = self.reference.to_geodetic(origin[:2] + _FIT_RADIUS * _FIT_POINTS)
        fit = np.linalg.pinv(_compute_monomials(_FIT_POINTS)) @ self.dem.convert_to_grid(geodetic)

        def compute_heights(points: Array) -> Array:
            grid = _compute_monomials((points[:, :2] - origin[:2]) / _FIT_RADIUS) @ fit
            return np.asarray(self.dem.sample_heights(grid) - self.origin_height)

        return compute_heights


def create_dem_terrain(settings: GroundSettings, reference: GeodeticReference) -> DemTerrain:
    """Align the DEM's heights with the local frame's z, as `dem_datum` specifies."""
    dem, mode = open_dem(settings.dem, settings.dem_unit), settings.dem_datum
    if mode in ("auto", "takeoff"):
        takeoff_height = _sample_takeoff_height(dem, settings, reference)
        if np.isfinite(takeoff_height):
            origin_height = takeoff_height - settings.ground_height
            if mode == "auto" and not settings.takeoff_point:
                _check_agreement(dem, reference, origin_height)
            return DemTerrain(dem, reference, origin_height, settings.dem_sigma)
        if mode == "takeoff" or settings.takeoff_point or reference.altitude is None:
            raise HrldetError(
                f"the DEM {settings.dem} has no height at the takeoff point, or that point is "
                "unknown; set `takeoff_point` to a latitude and longitude that the DEM covers"
            )
    if (altitude := reference.altitude) is None:
        raise HrldetError(f"`dem_datum` is {mode}, but the fix has no altitude; use `takeoff`")
    datum = (dem.datum or "geoid") if mode == "auto" else mode
    if datum != reference.altitude_datum:
        if not settings.geoid_height:
            raise HrldetError(
                f"the DEM's heights are taken to be above the {datum} (`dem_datum`), and the fix's "
                f"are above the {reference.altitude_datum}; set `geoid_height`, or `takeoff_point` "
                "to a point that the DEM covers"
            )
        altitude += settings.geoid_height * (1 if datum == "ellipsoid" else -1)
    sigma = float(np.hypot(settings.dem_sigma, reference.altitude_sigma))
    return DemTerrain(dem, reference, altitude, sigma)


def _sample_takeoff_height(
    dem: Dem, settings: GroundSettings, reference: GeodeticReference
) -> float:
    if settings.takeoff_point:
        geodetic = np.array([settings.takeoff_point])
    elif reference.takeoff_point:
        geodetic = reference.to_geodetic(np.array([reference.takeoff_point]))
    else:
        return np.nan
    return float(dem.sample_geodetic(geodetic)[0])


def _check_agreement(dem: Dem, reference: GeodeticReference, origin_height: float) -> None:
    """Raise if the fix's altitude shows that the frame's origin is not on the DEM's surface."""
    if dem.datum == reference.altitude_datum and reference.altitude is not None:
        difference = reference.altitude - origin_height
        if abs(difference) > _MAX_DATUM_DISAGREEMENT + 3 * reference.altitude_sigma:
            raise HrldetError(
                f"the fix's altitude differs by about {round(difference, -1):.0f} m from the DEM "
                f"at the takeoff point; set `dem_datum` to `takeoff` or `{dem.datum}`"
            )


@functools.cache
def _compute_steps(cell_size: float) -> Array:
    """Horizontal distances at which a ray is sampled: at least twice in each cell nearby."""
    steps, min_step = [0.0], max(cell_size / 2, MIN_CELL_SIZE)
    while steps[-1] < MAX_RANGE:
        steps.append(steps[-1] + max(min_step, _MIN_RELATIVE_STEP * steps[-1]))
    return np.array(steps)


def _compute_monomials(points: Array) -> Array:
    east, north = points.T
    return np.column_stack([np.ones(len(points)), east, north, east**2, east * north, north**2])
