"""Ground positions against a forward projection that shares no code with the product."""

import csv
from types import SimpleNamespace as Fields

import numpy as np
import pytest
from helpers import create_detections
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.locator import Locator
from hrldet_ros.geolocation.object_map import ObjectMap
from hrldet_ros.geolocation.topics import select_topics
from hrldet_ros.pipeline.maps.files import write_map_file

IMAGE_SIZE, FOCAL_LENGTH, PRINCIPAL_POINT = (1920, 1080), 1400.0, (951.0, 547.0)
DISTORTION = (-0.25, 0.08, 0.001, -0.002, -0.01)
NOW = 100.0


def compute_quaternion(roll, pitch, yaw):
    """x, y, z, w of yaw, then pitch, then roll, in degrees."""
    half = np.radians([roll, pitch, yaw]) / 2
    (cr, cp, cy), (sr, sp, sy) = np.cos(half), np.sin(half)
    vector = (sr * cp * cy - cr * sp * sy, cr * sp * cy + sr * cp * sy, cr * cp * sy - sr * sp * cy)
    return (*vector, cr * cp * cy + sr * sp * sy)


def compute_matrix(roll, pitch, yaw):
    angles = np.radians([roll, pitch, yaw])
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles), np.sin(angles)
    about_z = np.array([[cy, -sy, 0], [sy, cy, 0], [0, 0, 1]])
    about_y = np.array([[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]])
    return about_z @ about_y @ np.array([[1, 0, 0], [0, cr, -sr], [0, sr, cr]])


def project_point(origin, camera, right=0.45, ground=0.0, focal=FOCAL_LENGTH, fisheye=False):
    """A point on the ground in the given direction, and a box around its pixel."""
    x, y = right, -0.25
    ray, r2 = camera @ (1, -x, -y), x**2 + y**2
    k1, k2, p1, p2, k3 = DISTORTION
    if fisheye:
        angle = np.arctan(r2**0.5)
        distorted = np.array([x, y]) * angle * (1 + k1 * angle**2 + k2 * angle**4) / r2**0.5
    else:
        distorted = np.array([x, y]) * (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3)
        distorted += (
            2 * p1 * x * y + p2 * (r2 + 2 * x * x),
            p1 * (r2 + 2 * y * y) + 2 * p2 * x * y,
        )
    pixel = focal * distorted + PRINCIPAL_POINT + 0.5
    return origin + ray * (ground - origin[2]) / ray[2], np.array([[*pixel - 1, *pixel + 1]])


def build_header(seconds):
    return Fields(stamp=Fields(sec=0, nanosec=round(seconds * 1e9)), frame_id="odom")


def build_vector(values):
    return Fields(**dict(zip("xyzw", values, strict=False)))


def build_pose(seconds, position, angles):
    content = Fields(
        position=build_vector(position), orientation=build_vector(compute_quaternion(*angles))
    )
    return Fields(header=build_header(seconds), pose=content)


def build_camera_info(seconds=0.0, focal=FOCAL_LENGTH, **changes):
    k = [focal, 0, PRINCIPAL_POINT[0], 0, focal, PRINCIPAL_POINT[1], 0, 0, 1]
    roi = Fields(x_offset=0, y_offset=0, width=0, height=0)
    fields = {"width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1], "k": k, "d": DISTORTION, "roi": roi}
    fields |= {"binning_x": 0, "binning_y": 0, "distortion_model": "plumb_bob"}
    return Fields(header=build_header(seconds), **fields | changes)


def create_locator(*poses, **settings):
    locator = Locator(GroundSettings(**settings))
    locator.telemetry.add_message("camera_info", build_camera_info())
    for message in poses:
        locator.telemetry.add_message("pose", message)
    return locator


def locate_boxes(locator, boxes, seconds=NOW, size=IMAGE_SIZE):
    return locator.locate_boxes(boxes, size, round(seconds * 1e9))


tilt, heading = st.floats(-8, 8), st.floats(-180, 180)


@given(st.floats(30, 120), st.floats(45, 90), st.tuples(tilt, tilt, heading), st.floats(-0.6, 0.6))
def test_exact_inputs_give_exact_positions(height, pitch, attitude, right):
    position, lever = np.array([210.0, -75.0, height + 12]), (0.3, 0.1, -0.2)
    body = compute_matrix(*attitude)
    point, box = project_point(
        position + body @ lever, body @ compute_matrix(0, pitch, 0), right, ground=12
    )
    settings = {"mount_rpy": (0, pitch, 0), "mount_xyz": lever, "ground_height": 12}
    ground = locate_boxes(create_locator(build_pose(NOW, position, attitude), **settings), box)
    assert np.linalg.norm(ground.positions[0] - point) < 0.005
    assert ground.frame_id == "odom"


POSITION = np.array([10.0, 20.0, 80.0])
NADIR = {"mount_rpy": (0, 90, 0)}


def test_px4_odometry_is_converted_from_ned():
    # Heading 30 degrees east of north, nose 5 up, right wing 7 down.
    odometry = Fields(timestamp=1, timestamp_sample=int(NOW * 1e6), pose_frame=1, reset_counter=0)
    odometry.position, odometry.q = (20, 10, -80), np.roll(compute_quaternion(7, 5, 30), 1)
    point, box = project_point(POSITION, compute_matrix(7, -5, 60) @ compute_matrix(0, 90, 0))
    np.testing.assert_allclose(
        locate_boxes(create_locator(odometry, **NADIR), box).positions[0], point, atol=0.005
    )


@pytest.mark.parametrize(
    ("frame", "reported", "camera"),
    [
        ("body_flu", (0, 60, 20), compute_matrix(9, -6, 40) @ compute_matrix(0, 60, 20)),
        ("body_frd", (0, -60, -20), compute_matrix(9, -6, 40) @ compute_matrix(0, 60, 20)),
        ("heading_flu", (0, 60, 20), compute_matrix(0, 60, 60)),
        ("heading_frd", (0, -60, -20), compute_matrix(0, 60, 60)),
        ("enu", (0, 60, 20), compute_matrix(0, 60, 20)),
        ("ned", (0, -60, 70), compute_matrix(0, 60, 20)),
    ],
)
def test_gimbal_quaternion_is_converted_from_each_frame(frame, reported, camera):
    odometry = Fields(header=build_header(NOW), pose=build_pose(NOW, POSITION, (9, -6, 40)))
    odometry.pose.covariance = np.zeros(36)
    locator = create_locator(odometry, gimbal="/gimbal", gimbal_frame=frame)
    locator.telemetry.add_message(
        "gimbal",
        Fields(header=build_header(NOW), quaternion=build_vector(compute_quaternion(*reported))),
    )
    point, box = project_point(POSITION, camera)
    np.testing.assert_allclose(locate_boxes(locator, box).positions[0], point, atol=0.005)


@pytest.mark.parametrize("exposure", [0.07, 0.25], ids=["between poses", "after the last"])
def test_pose_is_interpolated_to_the_exposure_time(exposure):
    def compute_state(t):
        return POSITION + np.array([15 * t, 0, 0]), (0, 0, 175 + 60 * t)

    locator = create_locator(
        *(build_pose(NOW + t, *compute_state(t)) for t in (0.2, 0, 0.1)), camera_delay=0.3, **NADIR
    )
    position, attitude = compute_state(exposure)
    point, box = project_point(position, compute_matrix(*attitude) @ compute_matrix(0, 90, 0))
    ground = locate_boxes(locator, box, NOW + exposure + 0.3)
    np.testing.assert_allclose(ground.positions[0], point, atol=0.005)


def test_intrinsics_follow_zoom_resizing_and_fisheye_distortion():
    locator = create_locator(*(build_pose(NOW + t, POSITION, (0, 0, 0)) for t in (0, 0.2)), **NADIR)
    lens = {"distortion_model": "equidistant", "d": (*DISTORTION[:2], 0, 0)}
    locator.telemetry.add_message("camera_info", build_camera_info(NOW + 0.1, 900.0, **lens))
    point, early = project_point(POSITION, compute_matrix(0, 90, 0))
    _, late = project_point(POSITION, compute_matrix(0, 90, 0), focal=900.0, fisheye=True)
    for ground in (
        locate_boxes(locator, early, NOW + 0.09),
        locate_boxes(locator, late, NOW + 0.1),
        locate_boxes(locator, early / 2, size=(960, 540)),
    ):
        np.testing.assert_allclose(ground.positions[0], point, atol=0.005)
    with pytest.raises(HrldetError, match="does not fit"):
        locate_boxes(locator, early, size=(640, 480))


def test_no_position_above_the_horizon_or_from_a_stale_pose():
    locator = create_locator(build_pose(NOW, POSITION, (0, 0, 0)), mount_rpy=(0, 0, 0))
    sky_and_ground = np.array([[900, 100, 910, 110], [900, 1000, 910, 1010.0]])
    ground = locate_boxes(locator, sky_and_ground)
    assert ground.is_located.tolist() == [False, True]
    assert ground.to_records()[0] is None
    assert len(locate_boxes(locator, np.empty((0, 4))).positions) == 0
    locator.telemetry.add_message("pose", build_pose(NOW - 0.1, POSITION, (0, 0, 0)))
    with pytest.raises(HrldetError, match="stale"):
        locate_boxes(locator, sky_and_ground, NOW + 0.31)


def test_covariance_matches_monte_carlo_samples():
    rng, speed, yaw_rate = np.random.default_rng(0), np.array([15.0, 0, 0]), 40
    sigmas = {"tilt_sigma": 0.5, "heading_sigma": 1, "timing_sigma": 0.04, "height_sigma": 1.5}
    poses = (
        build_pose(NOW + t, POSITION + speed * t, (0, 0, yaw_rate * t)) for t in (-0.1, 0, 0.1)
    )
    locator = create_locator(
        *poses, mount_rpy=(0, 50, 0), position_sigma=0.7, terrain_sigma=0, **sigmas
    )
    points = []
    for t in rng.normal(0, 0.04, 4000):
        position = POSITION + speed * t + rng.normal(0, (0.7, 0.7, 1.5))
        camera = compute_matrix(*rng.normal(0, (0.5, 0.5, 1))) @ compute_matrix(0, 50, yaw_rate * t)
        points.append(project_point(position, camera)[0][:2])
    covariance = locate_boxes(
        locator, project_point(POSITION, compute_matrix(0, 50, 0))[1]
    ).covariances[0, :2, :2]
    np.testing.assert_allclose(covariance, np.cov(np.transpose(points)), rtol=0.08, atol=0.3)


def test_fix_gives_geodetic_positions_and_one_map_row(tmp_path):
    poses = (build_pose(NOW + t, POSITION + np.array([10 * t, 0, 0]), (0, 0, 0)) for t in (-2, 0))
    locator = create_locator(*poses, **NADIR)
    fix = Fields(
        header=build_header(NOW - 2), latitude=60.0, longitude=10.0, status=Fields(status=0)
    )
    fix.altitude = 300.0
    locator.telemetry.add_message("fix", fix)
    point, box = project_point(POSITION, compute_matrix(0, 90, 0))
    east, north = point[:2] - (-10, 20)
    expected = (60 + north / 111_412.3, 10 + east / 55_800.0)  # Metres in a degree, at 60 north.
    ground = locate_boxes(locator, box)
    np.testing.assert_allclose(ground.geodetic[0], expected, atol=1e-7, rtol=0)

    objects = ObjectMap()
    detections = create_detections(box, labels=("=1+1",), ids=np.array([7]), ground=ground)
    for index, run in enumerate((1, 1, 2)):
        objects.add_frame(detections, np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8), index, 10**9, run)
    write_map_file(tmp_path / "map.csv", objects.compute_objects())
    rows = list(csv.DictReader((tmp_path / "map.csv").read_text().splitlines()))
    assert [(row["label"], row["sightings"]) for row in rows] == [("'=1+1", "3")]


def test_pose_topic_is_not_selected_by_type_alone():
    available = {
        "/goal": "geometry_msgs/msg/PoseStamped",
        "/a/camera_info": "sensor_msgs/msg/CameraInfo",
    }
    topics, _, (missing,) = select_topics(GroundSettings(**NADIR), "/a/image/compressed", available)
    assert topics == {"camera_info": "/a/camera_info"}
    assert "set `pose` to one of /goal" in missing
