"""Ray intersection with GeoTIFF elevation models, against analytic surfaces."""

import sys

import numpy as np
import pymap3d
import pytest
from scipy.spatial.transform import Rotation
from telemetry_helpers import (
    BOXES,
    FOCAL_LENGTH,
    IMAGE_SIZE,
    NADIR,
    NOW,
    PIXEL,
    assert_position,
    build_fix,
    build_pose,
    compute_ray,
    create_locator,
    create_rotation,
    locate_box,
)

from hrldet_ros import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.camera import Intrinsics
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.geolocation.terrain import create_terrain

rasterio = pytest.importorskip("rasterio")
warp = pytest.importorskip("rasterio.warp")
ZURICH, ORIGIN_HEIGHT = (47.4, 8.5), 400.0
POSITION, OBLIQUE = np.array([10.0, 20.0, 90.0]), create_rotation(0, 35, 15)


def compute_slope(east, north):
    return 0.2 * east - 0.1 * north


def write_dem(
    path, surface=compute_slope, crs="EPSG:32632", cell=5.0, site=ZURICH, size=160, **options
):
    """`surface` is the height above `site`'s by east and north. `cell` is in the CRS's units."""
    ((x,), (y,)) = warp.transform("EPSG:4326", crs, [site[1]], [site[0]])
    left, top = x - cell * size / 2, y + cell * size / 2
    columns, rows = np.mgrid[:size, :size][::-1].reshape(2, -1) + 0.5
    longitudes, latitudes = warp.transform(
        crs, "EPSG:4326", left + cell * columns, top - cell * rows
    )
    east, north, _ = pymap3d.geodetic2enu(np.array(latitudes), np.array(longitudes), 0, *site, 0)
    heights = (ORIGIN_HEIGHT + surface(east, north)).reshape(size, size) / options.get("step", 1)
    transform = rasterio.Affine(cell, 0, left, 0, -cell, top)
    dtype = options.get("dtype", "float32")
    profile = {"crs": crs, "transform": transform, "dtype": dtype, "nodata": options.get("nodata")}
    with rasterio.open(path, "w", "GTiff", size, size, 1, **profile) as raster:
        raster.write(np.nan_to_num(heights, nan=options.get("fill", np.nan)).astype(dtype), 1)
        raster.scales, raster.units = [options.get("scale", 1)], [options.get("unit", "")]
    return str(path)


def create_view(dem, rotation=OBLIQUE, position=POSITION, reference=None, **settings):
    reference = reference or GeodeticReference(*ZURICH, takeoff_point=(0, 0))
    terrain = create_terrain(GroundSettings(dem=dem, **settings), reference)
    intrinsics = Intrinsics.from_focal_length(IMAGE_SIZE, FOCAL_LENGTH)
    return CameraView(intrinsics, position, rotation.as_matrix(), reference, terrain)


def intersect_surface(surface, rotation=OBLIQUE, position=POSITION, pixel=PIXEL):
    points = position + np.arange(0, 400, 0.005)[:, None] * compute_ray(rotation, pixel)
    return points[np.argmax(points[:, 2] <= surface(points[:, 0], points[:, 1]))]


@pytest.mark.parametrize(
    ("site", "options", "settings"),
    [
        (ZURICH, {}, {}),
        (ZURICH, {"crs": "EPSG:4326", "cell": 1 / 3600}, {}),
        (ZURICH, {"crs": "EPSG:3857"}, {}),
        (ZURICH, {"crs": "EPSG:2056+5728"}, {}),
        (ZURICH, {"dtype": "uint16", "step": 0.01, "scale": 0.01}, {}),
        (ZURICH, {"step": 0.3048, "unit": "ft"}, {}),
        (ZURICH, {"cell": 1.0, "size": 520}, {}),
        ((-16.8, 179.9995), {"crs": "EPSG:4326", "cell": 1 / 3600}, {}),
        ((78.2, 15.6), {"crs": "EPSG:3413"}, {}),
        ((37.8, -122.4), {"crs": "EPSG:2227+6360", "cell": 20.0, "step": 0.3048}, {}),
        ((37.8, -122.4), {"crs": "EPSG:2227", "cell": 20.0, "step": 0.3048}, {"dem_unit": "foot"}),
    ],
)
def test_slope_in_any_crs_and_unit(tmp_path, site, options, settings):
    dem = write_dem(tmp_path / "dem.tif", site=site, **options)
    view = create_view(dem, reference=GeodeticReference(*site, takeoff_point=(0, 0)), **settings)
    ground = view.locate_boxes(BOXES)
    assert_position(ground, intersect_surface(compute_slope), 0.03)
    np.testing.assert_allclose(view.project_to_pixels(ground.positions[:, :2]), [PIXEL], atol=0.05)


def test_raster_with_centimeter_cells(tmp_path):
    dem, rotation = write_dem(tmp_path / "dem.tif", cell=0.05, size=400), create_rotation(0, 90)
    position = np.array([1.0, 2, 15])
    expected = intersect_surface(compute_slope, rotation, position)
    assert_position(create_view(dem, rotation, position).locate_boxes(BOXES), expected, 0.02)


@pytest.mark.parametrize("pitch", [35, 12, 3], ids=["descending", "level", "ascending"])
def test_ray_stops_at_the_first_hill(tmp_path, pitch):
    def compute_ridges(east, _north):
        return 130 * (np.exp(-(((east - 110) / 25) ** 2)) + np.exp(-(((east - 250) / 25) ** 2)))

    dem = write_dem(tmp_path / "a.tif", compute_ridges, cell=2.5)
    rotation = create_rotation(0, pitch)
    expected = intersect_surface(compute_ridges, rotation)
    assert 70 < expected[0] < 110
    assert_position(create_view(dem, rotation).locate_boxes(BOXES), expected, 0.15)


@pytest.mark.parametrize(
    "options",
    [{}, {"nodata": 0, "fill": 0}, {"fill": -32768}],
    ids=["NaN", "declared", "undeclared"],
)
def test_nodata_gives_no_position_only_where_the_ray_ends(tmp_path, options):
    def compute_surface(east, north):
        return np.where((east > 60) & (east < 160), np.nan, 0 * north)

    view = create_view(write_dem(tmp_path / "dem.tif", compute_surface, **options))
    pixels = np.array([[500, 400], [500, 150], [500, -300.0]])  # The void, beyond it, and the sky.
    void, beyond, sky = view.project_to_ground(pixels)
    assert np.isnan([void, sky]).all()
    expected = intersect_surface(lambda *_: 0, pixel=pixels[1])
    np.testing.assert_allclose(beyond, expected, atol=0.02)
    assert len(view.locate_boxes(np.empty((0, 4))).positions) == 0


def test_covariance_on_a_slope_matches_monte_carlo_samples(tmp_path):
    view, rng = create_view(write_dem(tmp_path / "dem.tif"), dem_sigma=2), np.random.default_rng(0)
    origins = POSITION + rng.normal(0, (1, 1, 2), (20_000, 3))
    errors = Rotation.from_rotvec(rng.normal(0, (1, 1, 3), origins.shape), degrees=True)
    rays, normal = errors.apply(compute_ray(OBLIQUE)), np.array([-0.2, 0.1, 1])
    distances = (rng.normal(0, 2, len(rays)) - origins @ normal) / (rays @ normal)
    expected = np.cov((origins + rays * distances[:, None]).T)
    np.testing.assert_allclose(
        view.locate_boxes(BOXES).covariances[0], expected, rtol=0.1, atol=0.7
    )


@pytest.mark.parametrize(
    ("crs", "altitude", "altitude_datum", "settings"),
    [
        ("EPSG:32632", 400, "geoid", {}),
        ("EPSG:32632", 448, "ellipsoid", {"geoid_height": 48}),
        ("EPSG:32632", 400, "ellipsoid", {"dem_datum": "ellipsoid"}),
        ("EPSG:32632", 352, "geoid", {"dem_datum": "ellipsoid", "geoid_height": 48}),
        ("EPSG:4979", 400, "ellipsoid", {}),
        ("EPSG:32632", 77, "geoid", {"takeoff_point": ZURICH}),
    ],
)
def test_vertical_datum_without_a_known_origin(tmp_path, crs, altitude, altitude_datum, settings):
    dem = write_dem(tmp_path / "dem.tif", crs=crs, cell=1e-4 if crs == "EPSG:4979" else 5.0)
    reference = GeodeticReference(*ZURICH, altitude=altitude, altitude_datum=altitude_datum)
    ground = create_view(dem, reference=reference, **settings).locate_boxes(BOXES)
    assert_position(ground, intersect_surface(compute_slope), 0.03)


@pytest.mark.parametrize(
    ("options", "reference", "position", "expected"),
    [
        ({}, {}, POSITION, "set `takeoff_point`"),
        ({}, {"altitude": 448, "altitude_datum": "ellipsoid"}, POSITION, "set `geoid_height`"),
        ({"crs": "EPSG:32632+5773"}, {"altitude": 0, "takeoff_point": (0, 0)}, POSITION, "differs"),
        ({}, {"altitude": 400}, (300, 0, 20), "40 m below the DEM"),
        ({}, {"altitude": 400}, (900, 0, 90), "no heights below the camera"),
        ({"site": (-40, -170), "crs": "EPSG:32702"}, {"altitude": 400}, POSITION, "no heights"),
        ({"site": (37.8, -122.4), "crs": "EPSG:2227"}, {}, POSITION, "set `dem_unit`"),
    ],
)
def test_unusable_alignment_is_explained(tmp_path, options, reference, position, expected):
    dem = write_dem(tmp_path / "a.tif", **options)
    reference = GeodeticReference(*ZURICH, **reference)
    with pytest.raises(HrldetError, match=expected):
        create_view(dem, position=np.array(position), reference=reference).locate_boxes(BOXES)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_unusable_file_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "text.tif").write_text("<VRTDataset/>")
    georeference = {"crs": "EPSG:32632", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 5e6)}
    for name, count, profile in (("plain.tif", 1, {}), ("photo.tif", 3, georeference)):
        rasterio.open(tmp_path / name, "w", "GTiff", 4, 4, count, dtype="uint8", **profile).close()
    errors = {
        "absent": "not a file",
        "text": "as a GeoTIFF",
        "plain": "no geog",
        "photo": "3 bands",
    }
    for name, expected in errors.items():
        with pytest.raises(HrldetError, match=expected):
            create_locator(dem=str(tmp_path / f"{name}.tif"))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(HrldetError, match=r"hrldet_ros\[dem\]"):
        create_locator(dem=str(tmp_path / "photo.tif"))


def test_telemetry_aligns_the_dem_at_the_origin_for_any_fix_datum(tmp_path):
    locator = create_locator(dem=write_dem(tmp_path / "dem.tif"), **NADIR)
    position = np.array([150.0, -60, 100])
    locator.telemetry.add_message("pose", build_pose(NOW, position, create_rotation()))
    with pytest.raises(HrldetError, match="`dem` needs a latitude and longitude, but the fix"):
        locate_box(locator)
    latitude, longitude, _ = pymap3d.enu2geodetic(150, -60, 0, *ZURICH, 0)
    locator.telemetry.add_message("fix", build_fix(NOW, latitude, longitude, 548.0))
    expected = intersect_surface(compute_slope, create_rotation(0, 90), position)
    assert_position(locate_box(locator), expected, 0.02)


def test_flat_ground_includes_the_terrain_error():
    covariances = []
    for settings in ({"terrain_sigma": 0}, {}):
        locator = create_locator(mount_rpy=(0, 35, 15), **settings)
        locator.telemetry.add_message("pose", build_pose(NOW, POSITION, create_rotation()))
        covariances.append(locate_box(locator).covariances[0])
    displacement = 3 * (ray := compute_ray(OBLIQUE)) / ray[2]
    np.testing.assert_allclose(
        covariances[1] - covariances[0], np.outer(displacement, displacement)
    )
