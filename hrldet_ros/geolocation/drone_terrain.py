"""The DEM under a drone's flight, aligned with heights that count from the take-off point."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.dem import open_dem
from hrldet_ros.geolocation.drone_flight import Coordinates
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.geolocation.terrain import Terrain, create_terrain
from hrldet_ros.io.drone.metadata import FrameMetadata

_MAX_LANDED_HEIGHT = 1.0
_MAX_ALTITUDE_SIGMA = 20.0
_TAKEOFF_RADIUS = 200.0
"""Metres from the flight path within which the take-off point is expected."""


def create_aligned_terrain(
    settings: GroundSettings,
    reference: GeodeticReference,
    samples: Sequence[FrameMetadata],
    home: Coordinates | None,
    takeoff_altitude: float | None,
) -> tuple[Terrain, list[str]]:
    """The terrain with z = 0 at the take-off point, and notes for the user.

    That point's altitude is the first known of `takeoff_altitude`, the DEM's value at the point,
    and the difference between the altitudes and the heights of `samples`.
    """
    dem = open_dem(settings.dem, settings.dem_unit)
    steps = np.linspace(-_TAKEOFF_RADIUS, _TAKEOFF_RADIUS, 5)
    offsets = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 1, 2)
    path = reference.to_local(np.array([sample.coordinates for sample in samples]))
    nearby_heights = dem.sample_geodetic(reference.to_geodetic((path + offsets).reshape(-1, 2)))
    if np.isnan(nearby_heights).all():
        raise HrldetError(
            f"the DEM {settings.dem} does not cover the flight at "
            f"{reference.latitude:.5f}, {reference.longitude:.5f}"
        )
    settings = settings.with_changes("--dem", ground_height=0)
    if takeoff_altitude is not None:
        reference = replace(reference, altitude=takeoff_altitude, altitude_sigma=0)
        return create_terrain(settings.with_changes("--dem", dem_datum="geoid"), reference), []
    if (height := samples[0].height) is not None and abs(height) < _MAX_LANDED_HEIGHT:
        home = samples[0].coordinates
    if (
        home
        and not settings.takeoff_point
        and np.isfinite(dem.sample_geodetic(np.array([home]))[0])
    ):
        settings = settings.with_changes("--dem", takeoff_point=home)
    differences = [
        sample.altitude - sample.height
        for sample in samples
        if sample.altitude is not None and sample.height is not None
    ]
    altitude = float(np.median(differences)) if differences else None
    reference = replace(reference, altitude=altitude, altitude_datum=dem.datum or "geoid")
    if settings.takeoff_point or settings.dem_datum != "auto":
        return create_terrain(settings, reference), []
    # A recorded altitude is often barometric or in another datum, and wrong by tens of metres.
    lowest, highest = np.nanmin(nearby_heights), np.nanmax(nearby_heights)
    margin = reference.altitude_sigma
    options = "--takeoff-point LAT,LON or --takeoff-altitude METRES"
    if altitude is None:
        raise HrldetError(f"--dem needs the take-off point, which is not recorded: pass {options}")
    statement = f"the recorded altitudes put the take-off point at {altitude:.0f} m"
    if not lowest - margin <= altitude <= highest + margin:
        raise HrldetError(
            f"{statement}, but the DEM spans {lowest:.0f} to {highest:.0f} m near the flight: "
            f"pass {options}"
        )
    # On uneven ground that check admits larger errors.
    sigma = float(np.clip(np.nanstd(nearby_heights), margin, _MAX_ALTITUDE_SIGMA))
    reference = replace(reference, altitude_sigma=sigma)
    return create_terrain(settings, reference), [f"{statement}; to correct that, pass {options}"]
