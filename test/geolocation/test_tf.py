"""The camera's pose from /tf and /tf_static."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from telemetry_helpers import (
    NADIR,
    NOW,
    OPTICAL,
    POSITION,
    assert_position,
    build_fix,
    build_pose,
    build_tf,
    compute_ground_point,
    create_locator,
    create_rotation,
    locate_box,
)

from hrldet_ros import HrldetError
from hrldet_ros.geolocation.transform_tree import MAX_DYNAMIC_FRAMES

ZERO, LEVER, IDENTITY = np.zeros(3), np.array([0.3, 0.1, -0.2]), create_rotation()
BODY, MOUNT = create_rotation(5, -4, 130), create_rotation(0, 60, 10)
EXPECTED = compute_ground_point(POSITION + BODY.apply(LEVER), BODY * MOUNT)
VEHICLE_EDGE = "map", "base_link", POSITION, BODY
LINK_EDGE = "base_link", "camera_link", LEVER, MOUNT
OPTICAL_EDGE = "camera_link", "camera_optical_frame", ZERO, OPTICAL


def create_tf_locator(static_edges, dynamic_edges=(), frame_id="camera_optical_frame", **settings):
    locator = create_locator(frame_id, **settings)
    locator.telemetry.add_message("tf_static", build_tf(0, *static_edges))
    for seconds in (NOW - 0.05, NOW + 0.05):
        locator.telemetry.add_message("tf", build_tf(seconds, *dynamic_edges))
    return locator


@given(st.floats(0, 0.35), st.floats(-180, 180))
def test_chain_with_odometry_and_a_gimbal_joint_is_interpolated(offset, odom_yaw):
    odom_offset, odom = np.array([300.0, -40, 2]), create_rotation(yaw=odom_yaw)

    def compute_state(seconds):
        position = POSITION + np.array([15 * seconds, 0, 0])
        return position, create_rotation(yaw=40 * seconds), create_rotation(0, 50 + 20 * seconds)

    locator = create_locator("/camera_optical_frame")
    locator.telemetry.add_message("tf_static", build_tf(0, OPTICAL_EDGE))
    for seconds in (0, 0.1, 0.2):
        position, body, joint = compute_state(seconds)
        edges = ("map", "odom", odom_offset, odom), ("odom", "base_link", position, body)
        message = build_tf(NOW + seconds, *edges, ("/base_link", "camera_link", LEVER, joint))
        locator.telemetry.add_message("tf", message)
    position, body, joint = compute_state(offset)
    origin = odom_offset + odom.apply(position + body.apply(LEVER))
    ground = locate_box(locator, NOW + offset)
    assert_position(ground, compute_ground_point(origin, odom * body * joint))
    assert ground.frame_id == "map"


def test_tf_and_the_pose_topic_give_the_same_covariance():
    from_tf = create_tf_locator([LINK_EDGE, OPTICAL_EDGE])
    from_topic = create_locator(mount_rpy=(0, 60, 10), mount_xyz=LEVER)
    for seconds in range(-4, 1):
        state = POSITION + seconds**2 * np.array([1, 2, 0]), create_rotation(seconds**2, 0, seconds)
        from_tf.telemetry.add_message("tf", build_tf(NOW + seconds, ("map", "base_link", *state)))
        from_topic.telemetry.add_message("pose", build_pose(NOW + seconds, *state))
    actual, expected = (locate_box(locator, NOW + 0.7) for locator in (from_tf, from_topic))
    np.testing.assert_allclose(actual.positions, expected.positions, atol=1e-6)
    np.testing.assert_allclose(actual.covariances, expected.covariances, atol=1e-6)


def test_static_mount_is_combined_with_the_pose_topic():
    locator = create_tf_locator([LINK_EDGE, OPTICAL_EDGE, ("map", "map_ned", ZERO, IDENTITY)])
    locator.telemetry.add_message("pose", build_pose(NOW, POSITION, BODY))
    assert_position(locate_box(locator), EXPECTED)


def test_settings_take_precedence_over_tf():
    edges = [LINK_EDGE, OPTICAL_EDGE], [VEHICLE_EDGE]
    expected = compute_ground_point(POSITION, BODY * create_rotation(pitch=90))
    assert_position(locate_box(create_tf_locator(*edges, **NADIR)), expected)
    locator = create_tf_locator(*edges, pose="/pose")
    locator.telemetry.add_message("pose", build_pose(NOW, POSITION + np.array([7, 0, 0]), BODY))
    assert_position(locate_box(locator), EXPECTED + np.array([7, 0, 0]))


@pytest.mark.parametrize(
    ("static_edges", "frame_id", "settings"),
    [
        ([LINK_EDGE, OPTICAL_EDGE], "camera_link", {}),
        ([LINK_EDGE], "camera_link", {"camera_axes": "body"}),
        ([("base_link", "cam0", LEVER, MOUNT * OPTICAL)], "cam0", {}),
        ([LINK_EDGE, OPTICAL_EDGE], "", {"camera_frame": "camera_optical_frame"}),
    ],
)
def test_camera_axes(static_edges, frame_id, settings):
    locator = create_tf_locator(static_edges, [VEHICLE_EDGE], frame_id, **settings)
    assert_position(locate_box(locator), EXPECTED)


@pytest.mark.parametrize(
    ("edge", "settings", "frame_id"),
    [
        (("odom", "base_link", POSITION, BODY), {}, "odom"),
        (("site", "base_link", POSITION, BODY), {"map_frame": "site"}, "site"),
        (("base_link", "map", BODY.inv().apply(-POSITION), BODY.inv()), {}, "map"),
    ],
)
def test_world_frame(edge, settings, frame_id):
    locator = create_tf_locator([LINK_EDGE, OPTICAL_EDGE], [edge], **settings)
    locator.telemetry.add_message("fix", build_fix(NOW))
    ground = locate_box(locator)
    assert np.isnan(ground.geodetic).all() == (frame_id == "odom")
    assert ("set `map_frame` to odom" in locator.no_geodetic_reason) == (frame_id == "odom")
    assert_position(ground, EXPECTED)
    assert ground.frame_id == frame_id


@pytest.mark.parametrize(
    ("edges", "frame_id", "expected"),
    [
        ([VEHICLE_EDGE], "cam0", "tf lacks the camera's frame 'cam0'"),
        ([VEHICLE_EDGE, LINK_EDGE], "camera_link", "set `camera_axes`"),
        ([VEHICLE_EDGE, OPTICAL_EDGE], "camera_optical_frame", "to camera_link, but not to map"),
        ([LINK_EDGE, OPTICAL_EDGE], "camera_optical_frame", "the pose has sent no message"),
        ([VEHICLE_EDGE, ("base_link", "map", ZERO, IDENTITY)], "map", "cycle"),
        (
            [("map", "base_link_frd", POSITION, BODY), ("base_link_frd", "gimbal_0", ZERO, MOUNT)],
            "gimbal_0",
            "set `gimbal`",
        ),
    ],
)
def test_unusable_tree_is_explained(edges, frame_id, expected):
    with pytest.raises(HrldetError, match=expected):
        locate_box(create_tf_locator([], edges, frame_id))


def test_stale_transform_is_named():
    locator = create_tf_locator([LINK_EDGE, OPTICAL_EDGE], [VEHICLE_EDGE])
    with pytest.raises(HrldetError, match="from map to base_link is stale"):
        locate_box(locator, NOW + 1)


def test_transient_frames_are_dropped_and_the_cameras_chain_is_kept():
    locator = create_tf_locator([LINK_EDGE, OPTICAL_EDGE], [VEHICLE_EDGE])
    for batch in range(6):
        edges = (("map", f"tag_{batch}_{index}", ZERO, IDENTITY) for index in range(100))
        locator.telemetry.add_message("tf", build_tf(NOW, *edges))
        assert_position(locate_box(locator), EXPECTED)
    assert len(locator.telemetry.transforms.list_children("map")) == MAX_DYNAMIC_FRAMES
