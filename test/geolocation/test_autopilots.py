"""The conventions of MAVLink, MAVROS, PX4 and ArduPilot, and the messages for missing inputs."""

import runpy
from pathlib import Path
from types import SimpleNamespace as Fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from telemetry_helpers import (
    NADIR,
    NOW,
    POSITION,
    assert_position,
    build_fix,
    build_pose,
    build_quaternion,
    compute_ground_point,
    create_locator,
    create_rotation,
    locate_box,
    to_stamp,
)

from hrldet_ros import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.topics import TopicSelection, select_topics
from hrldet_ros.io import messages

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/uncertainty.py"))
LEVEL, BODY = create_rotation(), create_rotation(9, -6, 40)
# The gimbal reports a pitch of -60 and a yaw of 20 degrees in forward-right-down axes.
REPORTED = create_rotation(0, -60, 20)
IN_EARTH, IN_HEADING = create_rotation(0, 60, 70), create_rotation(0, 60, 20)
IN_BODY = BODY * create_rotation(0, 60, -20)
POSE, FIX = "geometry_msgs/msg/PoseStamped", "sensor_msgs/msg/NavSatFix"
PX4_POSE, PX4_FIX = "px4_msgs/msg/VehicleOdometry", "px4_msgs/msg/VehicleGlobalPosition"


def build_gimbal_status(seconds, flags, rotation=REPORTED, is_px4=False, failure_flags=0):
    if is_px4:
        q, timestamp = np.roll(rotation.as_quat(), 1), round(seconds * 1e6)
        return Fields(timestamp=timestamp, device_flags=flags, q=q, failure_flags=failure_flags)
    header = messages.create_header(to_stamp(seconds), "base_link_frd")
    q = build_quaternion(rotation)
    return Fields(header=header, flags=flags, q=q, failure_flags=failure_flags)


def create_gimbal_locator(**settings):
    locator = create_locator(gimbal="/gimbal", **settings)
    locator.telemetry.add_message("pose", build_pose(NOW, POSITION, BODY))
    return locator


@pytest.mark.parametrize("is_px4", [False, True])
@pytest.mark.parametrize(
    ("flags", "gimbal_frame", "camera"),
    [
        (12, "", IN_HEADING),
        (12, "ned", IN_HEADING),
        (12 | 16, "heading_frd", IN_EARTH),
        (12 | 16 | 32, "ned", IN_HEADING),  # ArduPilot with its yaw locked.
        (12 | 32, "body_frd", IN_HEADING),
        (64, "", IN_EARTH),  # PX4 in Gazebo.
        (32, "body_frd", IN_BODY),  # PX4 with an unstabilized servo mount.
        (32, "ned", IN_HEADING),
        (0, "ned", IN_EARTH),
    ],
)
def test_gimbal_flags_select_the_reference_frame(flags, gimbal_frame, camera, is_px4):
    locator = create_gimbal_locator(gimbal_frame=gimbal_frame)
    locator.telemetry.add_message("gimbal", build_gimbal_status(NOW, flags, is_px4=is_px4))
    assert_position(locate_box(locator), compute_ground_point(POSITION, camera))


def test_ambiguous_gimbal_flags_widen_the_ellipse_to_both_interpretations():
    locator = create_gimbal_locator()
    locator.telemetry.add_message("gimbal", build_gimbal_status(NOW, 32))
    ground = locate_box(locator)
    error = (compute_ground_point(POSITION, IN_BODY) - ground.positions[0])[:2]
    assert np.linalg.norm(error) > 10
    assert error @ np.linalg.solve(ground.covariances[0, :2, :2], error) < 5.99


def test_gimbal_samples_are_not_interpolated_across_a_change_of_frame():
    locator = create_gimbal_locator()
    for offset, flags in ((-0.14, 12), (-0.04, 12), (0.06, 12 | 16)):
        rotation = REPORTED if flags == 12 else create_rotation(0, -60, 70)
        locator.telemetry.add_message("gimbal", build_gimbal_status(NOW + offset, flags, rotation))
    assert_position(locate_box(locator), compute_ground_point(POSITION, IN_HEADING))


@pytest.mark.parametrize(
    ("flags", "failure_flags", "expected"),
    [(96, 0, "both"), (12, 8, "encoder"), (12, 256, "calib")],
)
def test_invalid_gimbal_status_is_named(flags, failure_flags, expected):
    locator = create_gimbal_locator()
    status = build_gimbal_status(NOW, flags, failure_flags=failure_flags)
    locator.telemetry.add_message("gimbal", status)
    with pytest.raises(HrldetError, match=f"the gimbal is invalid: .*{expected}"):
        locate_box(locator)


def simulate_gimbal_pan(get_gimbal_stamp, pose_period=1, playback_speed=1.0):
    """A hover with a gimbal that pans at 15 degrees a second, received until `NOW`."""
    locator = create_locator(gimbal="/gimbal")
    for index in range(-50, 1):
        seconds, receive_time = NOW + index / 10, to_stamp(5000 + index / 10 / playback_speed)
        if index % pose_period == 0:
            pose = build_pose(seconds, POSITION, LEVEL)
            locator.telemetry.add_message("pose", pose, receive_time)
        rotation = create_rotation(0, -60, 1.5 * index)
        status = build_gimbal_status(get_gimbal_stamp(seconds), 12, rotation)
        locator.telemetry.add_message("gimbal", status, receive_time)
    locator.add_image_header(to_stamp(NOW), "camera", receive_time)
    return locator


@pytest.mark.parametrize(("pose_period", "playback_speed"), [(1, 1), (10, 1), (10, 0.25)])
@pytest.mark.parametrize("clock_offset", [0, -0.8, 2, 86_400])
def test_gimbal_clock_offset_is_corrected(clock_offset, pose_period, playback_speed):
    locator = simulate_gimbal_pan(
        lambda seconds: seconds + clock_offset, pose_period, playback_speed
    )
    assert_position(locate_box(locator), compute_ground_point(POSITION, create_rotation(0, 60)))
    assert ("own clock" in locator.pose_estimator.clock_note) == bool(clock_offset)


def test_small_gimbal_clock_offset_is_inside_the_ellipse():
    ground = locate_box(simulate_gimbal_pan(lambda seconds: seconds + 0.45))
    error = (compute_ground_point(POSITION, create_rotation(0, 60)) - ground.positions[0])[:2]
    assert np.linalg.norm(error) > 5
    assert error @ np.linalg.solve(ground.covariances[0, :2, :2], error) < 3


def test_constant_gimbal_stamps_give_no_position():
    with pytest.raises(HrldetError, match="gimbal do not advance"):
        locate_box(simulate_gimbal_pan(lambda _: NOW))


def test_pose_clock_ahead_of_the_camera_is_refused():
    locator = create_locator(**NADIR)
    for seconds in NOW + np.arange(-50, 1) / 10:
        pose = build_pose(seconds + 2, POSITION, LEVEL)
        locator.telemetry.add_message("pose", pose, to_stamp(seconds))
    locator.add_image_header(to_stamp(NOW), "camera", to_stamp(NOW))
    with pytest.raises(HrldetError, match="clock is 2 s ahead"):
        locate_box(locator)


@given(st.floats(-2.9, 1.4))
def test_1_hz_pose_locates_every_frame(offset):
    def compute_state(seconds):
        return POSITION + np.array([12 * seconds, 0, 0]), create_rotation(yaw=170 + 10 * seconds)

    locator = create_locator(**NADIR)
    for seconds in range(-3, 1):
        locator.telemetry.add_message("pose", build_pose(NOW + seconds, *compute_state(seconds)))
    position, body = compute_state(offset)
    expected = compute_ground_point(position, body * create_rotation(pitch=90))
    assert_position(locate_box(locator, NOW + offset), expected)
    with pytest.raises(HrldetError, match="stale"):
        locate_box(locator, NOW + 1.6)


@pytest.mark.parametrize(
    "scenario",
    [(30, 10, True, True, "default", 2), (1, 0, True, True), (1, 1, True, False)],
    ids=["own gimbal clock", "1 Hz live", "1 Hz replay"],
)
def test_simulated_positions_are_inside_the_95_percent_ellipse(scenario):
    result = SIMULATION["measure_coverage"](SIMULATION["Scenario"](*scenario), 120)
    assert 0.9 <= result.coverage <= 0.99
    assert result.located_fraction == 1


@pytest.mark.parametrize(
    ("pose", "fix"),
    [
        ("/ap/pose/filtered", "/ap/navsat"),
        ("/ap/pose/filtered", "/ap/navsat/navsat0"),
        ("/ap/v7/pose/filtered", "/ap/v7/navsat"),
        ("/fmu/out/vehicle_odometry_v1", "/fmu/out/vehicle_global_position_v2"),
        ("/uav1/fmu/out/vehicle_odometry", "/uav1/fmu/out/vehicle_global_position"),
        ("/uav1/mavros/local_position/pose", "/uav1/mavros/global_position/global"),
    ],
)
def test_default_topics_are_those_of_the_cameras_vehicle(pose, fix):
    types = {"/uav2/mavros/local_position/pose": POSE, "/uav2/mavros/global_position/global": FIX}
    types |= {"/fmu/in/vehicle_visual_odometry": PX4_POSE, "/fmu/in/aux_global_position": PX4_FIX}
    types |= {pose: PX4_POSE, fix: PX4_FIX} if "fmu" in pose else {pose: POSE, fix: FIX}
    selection = select_topics(GroundSettings(**NADIR), "/uav1/camera/image", types)
    assert selection.topics == {"pose": pose, "fix": fix}


def test_one_of_several_ardupilot_vehicles_must_be_named():
    types = {f"/ap/v{index}/pose/filtered": POSE for index in (1, 2)}
    types |= {f"/ap/v{index}/navsat": FIX for index in (1, 2)}
    selection = select_topics(GroundSettings(**NADIR), "/image", types)
    assert selection.topics == {}
    assert "set `pose` to one of /ap/v1/pose/filtered, /ap/v2" in selection.missing["pose"]
    settings = GroundSettings(pose="/ap/v2/pose/filtered", **NADIR)
    assert select_topics(settings, "/image", types).topics["fix"] == "/ap/v2/navsat"


def test_quaternion_gimbal_needs_its_frame():
    types = {"/gimbal": "geometry_msgs/msg/QuaternionStamped"}
    errors = select_topics(GroundSettings(gimbal="/gimbal"), "/image", types).errors
    assert any("set `gimbal_frame`" in error for error in errors)


@pytest.mark.parametrize(
    ("topic", "datum"), [("/ap/navsat", "geoid"), ("/mavros/global_position/global", "ellipsoid")]
)
def test_ardupilot_frame_and_altitude_datum(topic, datum):
    locator = create_locator(**NADIR)
    locator.telemetry.selection = TopicSelection({"fix": topic}, {}, [])
    locator.telemetry.add_message("pose", build_pose(NOW, POSITION, LEVEL, "base_link"))
    locator.telemetry.add_message("fix", build_fix(NOW, altitude=500.0))
    ground = locate_box(locator)
    reference = ground.view.reference
    assert (ground.frame_id, reference.altitude, reference.altitude_datum) == ("map", 420, datum)


@pytest.mark.parametrize(
    ("fix", "expected"),
    [
        (None, "the fix has sent no message yet"),
        (build_fix(NOW, status=-1), "status is -1 (no GNSS fix)"),
        (build_fix(NOW, 0.0, 0.0), "coordinates are zero"),
        (build_fix(NOW, np.nan, np.nan), "coordinates are zero or invalid"),
        (Fields(timestamp=10**8, lat=47, lon=8, lat_lon_valid=False), "lat_lon_valid is false"),
        (build_fix(NOW - 6), "the fix is stale"),
    ],
)
def test_without_a_fix_positions_are_local_and_the_cause_is_named(fix, expected):
    locator = create_locator(**NADIR)
    locator.telemetry.add_message("pose", build_pose(NOW, POSITION, LEVEL))
    if fix:
        locator.telemetry.add_message("fix", fix)
    ground = locate_box(locator)
    assert_position(ground, compute_ground_point(POSITION, create_rotation(pitch=90)))
    assert np.isnan(ground.geodetic).all()
    assert expected in locator.no_geodetic_reason


def test_px4_odometry_without_a_position_is_named():
    locator, position = create_locator(**NADIR), [np.nan, np.nan, -80]
    odometry = Fields(timestamp=10**8, pose_frame=1, q=[1, 0, 0, 0], position=position)
    locator.telemetry.add_message("pose", odometry)
    with pytest.raises(HrldetError, match="the pose is invalid: its position is NaN"):
        locate_box(locator)


def test_ardupilot_pose_without_a_position_is_named():
    locator = create_locator(**NADIR)
    locator.telemetry.add_message("pose", build_pose(NOW, (0, 0, 0), BODY, "base_link"))
    with pytest.raises(HrldetError, match="no position estimate or GNSS fix"):
        locate_box(locator)


def test_reported_gnss_variance_replaces_a_smaller_position_sigma():
    variances = []
    for variance in (0.0, 0.01, 25.0):
        locator = create_locator(**NADIR)
        locator.telemetry.add_message("pose", build_pose(NOW, POSITION, LEVEL))
        locator.telemetry.add_message("fix", build_fix(NOW, variance=variance))
        variances.append(locate_box(locator).covariances[0, 0, 0])
    np.testing.assert_allclose(np.diff(variances), [0, 24], atol=1e-9)


@pytest.mark.parametrize("is_east_north_up", [True, False])
def test_frame_that_is_not_east_north_up_gives_no_latitude(is_east_north_up):
    locator, direction = create_locator(**NADIR), (0, 1, 0) if is_east_north_up else (1, 0, 0)
    for seconds in range(6):
        position = POSITION + 10 * seconds * np.array(direction)
        locator.telemetry.add_message("pose", build_pose(NOW + seconds, position, LEVEL))
        locator.telemetry.add_message("fix", build_fix(NOW + seconds, 47 + seconds * 10 / 111_171))
        ground = locate_box(locator, NOW + seconds)
    assert np.isfinite(ground.geodetic).all() == is_east_north_up
    assert ("rotated by about 90 degrees" in locator.no_geodetic_reason) != is_east_north_up
