"""Positions from geotagged stills, against an independent camera model."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from drone_files import (
    FOCAL_24_MM,
    Camera,
    MarkerDetector,
    create_dji_xmp,
    create_xmp,
    measure_error,
    write_still,
)
from helpers import read_json_lines
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.geolocation.drone_camera import create_camera
from hrldet_ros.io.drone.metadata import FrameMetadata
from hrldet_ros.io.drone.stills import read_still_metadata
from hrldet_ros.pipeline import loading

MARKER = (18.0, 14.0)
CAMERA = Camera()
NADIR = Camera(angles=(30, -90, 0))
DISTORTED = replace(
    CAMERA,
    focal_length=0.66,
    principal_offset=(6, -4),
    distortion=(-0.27, 0.11, 0.01, -0.02, -0.03),
)
DEWARP_TAGS = {
    "DewarpData": " 2018-09-04;4224.0,4224.0,60.0,-40.0,-0.27,0.11,0.01,-0.02,-0.03",
    "CalibratedOpticalCenterX": 3200,
    "DewarpFlag": 0,
}
SKYDIO_ANGLES = {"Roll": 0, "Pitch": -70, "Yaw": 30}
PIX4D_XMP = {"Camera:Yaw": 30, "Camera:Pitch": 20, "Camera:AboveGroundAltitude": "13107200/262144"}


@pytest.fixture
def run_detect(run_cli, tmp_path, monkeypatch):
    """Returns the printed text, and the ground record of each still's marker."""
    monkeypatch.setattr(loading, "load_from_settings", lambda _, **__: MarkerDetector())

    def detect_and_read(*options, status=0, has_map=True):
        results = tmp_path / "results.jsonl"
        options += ("--map", tmp_path / "map.csv") * has_map
        output = run_cli("detect", tmp_path / "stills", "--out", results, *options, status=status)
        lines = read_json_lines(results) if status != 2 else []
        return output, [line["detections"][0].get("ground") for line in lines]

    return detect_and_read


@pytest.fixture
def add_still(tmp_path):
    def write_to_directory(camera=CAMERA, name="a.jpg", marker=MARKER, **tags):
        return write_still(tmp_path / "stills" / name, camera, [marker], **tags)

    return write_to_directory


def format_elements(prefix, values):
    return "".join(f"<{prefix}:{name}>{value}</{prefix}:{name}>" for name, value in values.items())


CASES = {
    "oblique": (CAMERA, {}),
    "rolled": (replace(CAMERA, angles=(30, -70, 8)), {}),
    "roll of 180 at the nadir": (
        NADIR,
        {"xmp": create_dji_xmp(Camera(angles=(-150, -90, 180)), FlightYawDegree=30)},
    ),
    "roll of 180 past the nadir": (Camera(angles=(-150, -85, -180)), {}),
    "roll of 180 without a gimbal yaw": (
        NADIR,
        {
            "xmp": create_dji_xmp(
                Camera(angles=(0, -90, 180)), GimbalYawDegree=None, FlightYawDegree=30
            )
        },
    ),
    "gimbal facing north on a turned aircraft": (
        Camera(angles=(0, -80, 0)),
        {"xmp": create_dji_xmp(Camera(angles=(0, -80, 0)), FlightYawDegree=77)},
    ),
    "Mini 2 without a gimbal yaw": (
        CAMERA,
        {"Model": "FC7303", "xmp": create_dji_xmp(CAMERA, GimbalYawDegree=0, FlightYawDegree=30)},
    ),
    "south and west": (replace(CAMERA, origin=(-34.6, -58.4)), {}),
    "antimeridian": (replace(CAMERA, origin=(-16.8, 179.99995)), {}),
    "16:9 of a 4:3 sensor": (replace(CAMERA, size=(640, 360)), {}),
    "16:9 of a 3:2 sensor": (
        replace(CAMERA, size=(640, 360), focal_length=24 / 36),
        {"Model": "FC6310\0\0"},
    ),
    "4:3 of a 3:2 sensor": (replace(CAMERA, focal_length=24 / 32), {"Model": "FC6310"}),
    "resized": (CAMERA, {"ExifImageWidth": 4000, "ExifImageHeight": 3000}),
    "zoom apart from the focal length": (
        replace(CAMERA, focal_length=2 * FOCAL_24_MM),
        {"DigitalZoomRatio": 2.0},
    ),
    "zoom within the focal length": (
        replace(CAMERA, focal_length=2 * FOCAL_24_MM),
        {"DigitalZoomRatio": 2.0, "FocalLengthIn35mmFilm": 48},
    ),
    "focal plane resolution, resized": (
        replace(CAMERA, focal_length=4.4 / 5),
        {"FocalLengthIn35mmFilm": None, "FocalPlaneXResolution": 8000.0}
        | {"FocalPlaneResolutionUnit": 3, "ExifImageWidth": 4000, "ExifImageHeight": 3000},
    ),
    "DJI calibration, resized": (DISTORTED, {"xmp": create_dji_xmp(CAMERA, **DEWARP_TAGS)}),
    "DJI calibration, 4:3 of a 3:2 sensor": (
        replace(CAMERA, focal_length=0.75),
        {
            "Model": "FC6310R",
            "xmp": create_dji_xmp(
                CAMERA,
                CalibratedFocalLength=3648,
                CalibratedOpticalCenterX=2736,
                CalibratedOpticalCenterY=1824,
            ),
        },
    ),
    "DJI calibration, dewarped": (
        CAMERA,
        {"xmp": create_dji_xmp(CAMERA, **DEWARP_TAGS | {"DewarpFlag": 1})},
    ),
    "calibration of another camera": (
        CAMERA,
        {"xmp": create_dji_xmp(CAMERA, CalibratedFocalLength=24000, CalibratedOpticalCenterX=2000)},
    ),
    "fix only in XMP": (
        CAMERA,
        {"gps": {"GPSLatitude": None}}
        | {"xmp": create_dji_xmp(CAMERA, GpsLatitude="+47.4", GpsLongtitude="+8.5")},
    ),
    "XMP elements under another prefix": (
        CAMERA,
        {
            "xmp": create_xmp(
                {},
                'xmlns:ns1="http://www.dji.com/drone-dji/1.0/"',
                format_elements(
                    "ns1", {"GimbalYawDegree": 30, "GimbalPitchDegree": -70, "RelativeAltitude": 50}
                ),
            )
        },
    ),
    "Autel with DJI's schema": (
        CAMERA,
        {"xmp": create_dji_xmp(CAMERA).replace(b"drone-dji", b"drone")},
    ),
    "Pix4D's schema": (CAMERA, {"xmp": create_xmp(PIX4D_XMP, "")}),
    "Autel XL715": (
        CAMERA,
        {"Model": "XL715", "xmp": create_xmp(PIX4D_XMP | {"Camera:Pitch": -70}, "")},
    ),
    "Pix4D's calibration": (
        DISTORTED,
        {
            "FocalPlaneXResolution": 100.0,
            "FocalPlaneResolutionUnit": 4,
            "xmp": create_xmp(
                PIX4D_XMP
                | {
                    "Camera:PerspectiveFocalLength": "4224/1000",
                    "Camera:PrincipalPoint": "3.26,2.36",
                }
                | {"Camera:PerspectiveDistortion": "-0.27,0.11,-0.03,0.01,-0.02"},
                "",
            ),
        },
    ),
    "Skydio": (
        replace(CAMERA, focal_length=0.65),
        {
            "xmp": create_xmp(
                {},
                'xmlns:s="https://www.skydio.com/drone-skydio/1.0/"',
                format_elements(
                    "s",
                    {
                        "CameraOrientationFLU": format_elements("s", {"Pitch": 70, "Yaw": 5}),
                        "CameraOrientationNED": format_elements("s", SKYDIO_ANGLES),
                        "CameraPositionFLU": '<rdf:Description s:X="1" s:Z="50"/>',
                        "CalibratedFocalLength": "<s:X>2600</s:X>",
                        "CalibratedOpticalCenter": "<s:X>2000</s:X>",
                    },
                ),
            )
        },
    ),
    "TIFF": (CAMERA, {"name": "a.tif"}),
    "WebP": (CAMERA, {"name": "a.webp"}),
} | {
    f"orientation {orientation}": (
        DISTORTED,
        {"Orientation": orientation, "xmp": create_dji_xmp(CAMERA, **DEWARP_TAGS)},
    )
    for orientation in range(2, 9)
}


@pytest.mark.parametrize("case", CASES)
def test_still_gives_the_true_position(run_detect, add_still, tmp_path, case):
    camera, tags = CASES[case]
    add_still(camera, **tags)
    output, (ground,) = run_detect()
    (row,) = csv.DictReader((tmp_path / "map.csv").read_text().splitlines())
    assert measure_error(ground, MARKER, camera.origin) < 0.08
    assert measure_error(row, MARKER, camera.origin) < 0.08
    assert (row["frame"], "warning" in output) == (tags.get("name", "a.jpg"), False)


def test_pix4d_angles_equal_parrots_documented_example(add_still):
    """Parrot's photo metadata page gives one orientation in both conventions."""
    pix4d = {"Camera:Roll": -0.041258, "Camera:Pitch": 38.011101, "Camera:Yaw": 146.781036}
    parrot = {"Roll": -0.052789, "Pitch": -51.988888, "Yaw": 146.848038}
    parrot = {f"drone-parrot:Camera{name}Degree": value for name, value in parrot.items()}
    files = [
        add_still(name=f"{i}.jpg", xmp=create_xmp(p, "")) for i, p in enumerate((pix4d, parrot))
    ]
    rotations = [create_camera(m, CAMERA.size)[1] for m in read_still_metadata(files).values()]
    np.testing.assert_allclose(*rotations, atol=2e-5)


@pytest.mark.parametrize(
    ("tags", "option", "value"),
    [
        ({"xmp": create_dji_xmp(CAMERA, GimbalPitchDegree=None)}, "--gimbal-pitch", -70),
        ({"xmp": create_dji_xmp(CAMERA, GimbalPitchDegree="nan")}, "--gimbal-pitch", -70),
        (
            {"xmp": create_dji_xmp(Camera(angles=(0, 0, 0)), FlightYawDegree=30)},
            "--gimbal-pitch",
            -70,
        ),
        ({"xmp": create_dji_xmp(CAMERA, GimbalYawDegree=None)}, "--heading", 30),
        ({"xmp": create_dji_xmp(CAMERA, RelativeAltitude=None)}, "--height", 50),
        (
            {"xmp": create_dji_xmp(CAMERA, RelativeAltitude=None)}
            | {"gps": {"GPSAltitude": 20.0, "GPSAltitudeRef": b"\1"}},
            "--takeoff-altitude",
            -70,
        ),
        ({"FocalLengthIn35mmFilm": None}, "--fov", 71.59),
        ({"ExifImageWidth": 900, "ExifImageHeight": 480}, "--fov", 71.59),
        (
            {"FocalLength": 12.3, "FocalLengthIn35mmFilm": 48, "DigitalZoomRatio": 2.0},
            "--fov",
            71.59,
        ),
    ],
)
def test_missing_value_is_requested_by_option(run_detect, add_still, tags, option, value):
    add_still(**tags)
    output, _ = run_detect(status=2)
    assert option in output
    assert output.count("pass --") == 1
    output, grounds = run_detect(has_map=False)
    assert (option in output, grounds) == (True, [None])
    assert measure_error(run_detect(option, value)[1][0], MARKER) < 0.08


def test_all_missing_values_are_requested_at_once(run_detect, add_still):
    add_still(xmp=b"", FocalLengthIn35mmFilm=None)
    output, _ = run_detect(status=2)
    assert all(name in output for name in ("--gimbal-pitch", "--heading", "--height", "--fov"))


def test_unzoomed_still_resolves_an_ambiguous_zoom(run_detect, add_still):
    add_still(FocalLength=12.3)
    zoomed = replace(CAMERA, focal_length=2 * FOCAL_24_MM)
    add_still(zoomed, "b.jpg", FocalLength=12.3, FocalLengthIn35mmFilm=48, DigitalZoomRatio=2.0)
    assert max(measure_error(ground, MARKER) for ground in run_detect()[1]) < 0.08


def test_option_fills_gaps_or_else_replaces_all_values(run_detect, add_still):
    add_still(xmp=create_dji_xmp(CAMERA, GimbalPitchDegree=-60))
    output, (ground,) = run_detect("--gimbal-pitch", -70)
    assert "replaces the recorded value" in output
    assert measure_error(ground, MARKER) < 0.08
    add_still()
    add_still(NADIR, "b.jpg", xmp=create_dji_xmp(NADIR, GimbalPitchDegree=None))
    assert "(b.jpg): no gimbal pitch: pass --gimbal-pitch" in run_detect(status=3)[0]
    assert max(measure_error(g, MARKER) for g in run_detect("--gimbal-pitch", -90)[1]) < 0.08


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"gps": {"GPSLatitude": None}}, "no GNSS fix"),
        ({"gps": {"GPSLatitude": (0.0, 0.0, 0.0), "GPSLongitude": (0.0, 0.0, 0.0)}}, "no GNSS fix"),
        ({"gps": {"GPSLongitudeRef": None}}, "no GNSS fix"),
        ({"gps": {"GPSStatus": "V"}}, "no GNSS fix"),
        ({"gps": {"GPSLatitude": (12.0, 0.0, 0.0)}}, "the fix is over 30 km"),
        ({"xmp": create_dji_xmp(CAMERA, RelativeAltitude=-3)}, "the camera is not above"),
        ({"FocalLengthIn35mmFilm": 6}, "fisheye"),
        (
            {"camera": replace(CAMERA, size=(480, 640))}
            | {"ExifImageWidth": 640, "ExifImageHeight": 480},
            "the pixels were rotated",
        ),
    ],
)
def test_unusable_still_is_reported_and_others_are_mapped(
    run_detect, add_still, tmp_path, tags, reason
):
    add_still(**tags)
    add_still(name="b.jpg", DateTimeOriginal="2020:01:01 01:00:05", OffsetTimeOriginal="+01:00")
    output, grounds = run_detect("--map", tmp_path / "map.geojson", status=3)
    assert f"(a.jpg): {reason}" in output
    assert grounds[0] is None
    assert measure_error(grounds[1], MARKER) < 0.08
    (feature,) = json.loads((tmp_path / "map.geojson").read_text())["features"]
    assert feature["properties"]["seen_at"] == 1_577_836_805


def test_course_is_the_heading_except_in_a_sharp_turn(run_detect, add_still):
    for index, (east, north) in enumerate([(0, 0), (10, 0), (20, 0), (20, 10)]):
        camera = Camera(east, north, angles=(90 * (index < 3), -90, 0))
        add_still(camera, f"{index}.jpg", xmp=create_dji_xmp(camera, GimbalYawDegree=None))
    output, grounds = run_detect("--heading", "course", status=3)
    assert "(2.jpg): no course" in output
    assert max(measure_error(grounds[index], MARKER) for index in (0, 1, 3)) < 0.08


def test_results_have_positions_without_a_map(run_detect, add_still):
    add_still()
    add_still(name="b.jpg", gps={"GPSLatitude": None})
    _, (ground, missing) = run_detect(has_map=False)
    np.testing.assert_allclose(ground["position"], (*MARKER, 0), atol=0.08)
    assert missing is None


@pytest.mark.parametrize(
    "options", [("--heading", "north"), ("--fov", 0), ("--height", "nan"), ("--gimbal-pitch", 90)]
)
def test_invalid_option_is_named(run_detect, add_still, options):
    add_still()
    assert f"error: {options[0]}" in run_detect(*options, status=2)[0]


@given(st.lists(st.tuples(st.integers(2, 900), st.integers(0, 255)), max_size=12))
def test_damaged_metadata_never_raises(tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "damaged.jpg"
    write_still(path, replace(CAMERA, size=(32, 24)), xmp=create_dji_xmp(CAMERA, **DEWARP_TAGS))
    data = bytearray(path.read_bytes())
    for offset, value in edits:
        data[offset] = value
    path.write_bytes(data)
    metadata = read_still_metadata([path]).get(path, FrameMetadata())
    assert metadata.lens is None or metadata.lens.focal_length > 0
    assert edits or metadata.coordinates == pytest.approx(CAMERA.coordinates)
