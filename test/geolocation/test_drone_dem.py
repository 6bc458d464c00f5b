"""`--dem` with stills and logged video: aligning the DEM with heights above take-off."""

import numpy as np
import pymap3d
import pytest
from drone_files import (
    ORIGIN,
    Camera,
    MarkerDetector,
    format_cues,
    measure_error,
    write_still,
    write_video,
)
from fake_detector import replace_loader
from helpers import read_json_lines

rasterio = pytest.importorskip("rasterio")

SLOPE, ORIGIN_ALTITUDE, TAKEOFF_ALTITUDE = 0.2, 400.0, 380.0
TAKEOFF_POINT = Camera(east=-100).coordinates
MARKER = (18.0, 14.0, ORIGIN_ALTITUDE + 18 * SLOPE - TAKEOFF_ALTITUDE)
CAMERA = Camera(height=70, angles=(30, -70, 0))


@pytest.fixture
def run_detect(run_cli, tmp_path, monkeypatch):
    """Over a plane that rises to the east. Returns the printed text and the marker's error."""
    replace_loader(monkeypatch, MarkerDetector)
    longitudes = ORIGIN[1] + (np.arange(100) - 49.5) * 1e-4
    east = pymap3d.geodetic2enu(np.full(100, ORIGIN[0]), longitudes, 0, *ORIGIN, 0)[0]
    transform = rasterio.Affine(1e-4, 0, ORIGIN[1] - 0.005, 0, -1e-4, ORIGIN[0] + 0.005)
    profile = {"width": 100, "height": 100, "count": 1, "dtype": "float32", "crs": "EPSG:4326"}
    with rasterio.open(tmp_path / "dem.tif", "w", transform=transform, **profile) as dem:
        dem.write(np.tile(ORIGIN_ALTITUDE + SLOPE * east, (100, 1)), 1)

    def run(source, *options, status=0):
        results = tmp_path / "results.jsonl"
        options = "--dem", tmp_path / "dem.tif", "--out", results, *options
        printed = run_cli("detect", source, "--map", tmp_path / "a.csv", *options, status=status)
        if status:
            return printed, None
        return printed, measure_error(
            read_json_lines(results)[-1]["detections"][0]["ground"], MARKER
        )

    return run


@pytest.mark.parametrize("altitude", [None, 250.0])
@pytest.mark.parametrize(
    "option",
    [
        ("--takeoff-point", "{},{}".format(*TAKEOFF_POINT)),
        ("--takeoff-altitude", TAKEOFF_ALTITUDE),
        ("--height", 50),
    ],
)
def test_missing_or_implausible_altitude_needs_an_option(run_detect, tmp_path, altitude, option):
    still = write_still(tmp_path / "a.jpg", CAMERA, [MARKER], gps={"GPSAltitude": altitude})
    assert "pass --takeoff-point LAT,LON or --takeoff-altitude" in run_detect(still, status=2)[0]
    assert run_detect(still, *option)[1] < 0.1


def test_plausible_altitude_is_used_and_stated(run_detect, tmp_path):
    still = write_still(tmp_path / "a.jpg", CAMERA, [MARKER], gps={"GPSAltitude": 450.0})
    printed, error = run_detect(still)
    assert "take-off point at 380 m" in printed
    (result,) = read_json_lines(tmp_path / "results.jsonl")
    assert result["detections"][0]["ground"]["covariance"][2][2] > 15**2
    assert error < 0.1


def test_home_point_of_a_log_aligns_the_dem(run_detect, tmp_path):
    video = write_video(tmp_path / "a.mp4", [CAMERA], [MARKER], 5)
    text = "GPS (8.5, 47.4, 15), HOME ({1}, {0}, 7.60m), H 70.00m, G.PRY (-70.0°, 0.0°, 30.0°)"
    (tmp_path / "a.SRT").write_text(format_cues([text.format(*TAKEOFF_POINT)], 1), "utf-8")
    assert run_detect(video, "--fov", 71.59)[1] < 0.1


def test_dem_of_another_area_is_refused(run_detect, tmp_path):
    still = write_still(tmp_path / "a.jpg", Camera(north=5000), [MARKER])
    assert "does not cover the flight" in run_detect(still, status=2)[0]


def test_dem_is_never_overwritten(run_detect, tmp_path):
    still = write_still(tmp_path / "a.jpg", CAMERA, [MARKER])
    options = "--draw", tmp_path / "dem.tif", "--overwrite"
    assert "among the inputs" in run_detect(still, *options, status=2)[0]
