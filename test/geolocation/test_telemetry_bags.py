"""Autopilot messages in bags, with and without stored definitions, and maps without a fix."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from fake_detector import replace_loader
from helpers import read_json_lines
from telemetry_helpers import TF_STATIC, build_tf, convert_flight_to_tf, create_rotation

from hrldet_ros.data import synthetic_flight
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.bags.writer import write_bag

PX4_FIX = Topic("/fmu/out/vehicle_global_position", "px4_msgs/msg/VehicleGlobalPosition")
PX4_GIMBAL = Topic("/gimbal", "px4_msgs/msg/GimbalDeviceAttitudeStatus")
MAVROS_GIMBAL = Topic("/gimbal", "mavros_msgs/msg/GimbalDeviceAttitudeStatus")
CDR_HEADER = b"\0\1\0\0"
FIXED_MOUNT, GIMBAL_MOUNT = "mount_rpy: [0, 90, 0]", "{gimbal: /gimbal, gimbal_frame: heading_frd}"
HALF_ROOT = 0.5**0.5  # A pitch of -90 degrees has w = HALF_ROOT and y = -HALF_ROOT.
# The bytes after `alt_ellipsoid`, or after `failure_flags`, by px4_msgs' release tags.
FIX_TAILS = {"1.15": bytes(22), "1.16": b"\1\1" + bytes(28), "unknown": bytes(60)}
GIMBAL_TAILS = {"1.15": bytes(1), "1.17": bytes(10), "unknown": bytes(40)}


@pytest.fixture(scope="module")
def flight():
    return list(synthetic_flight.generate_flight_messages(2))


@pytest.fixture
def run_detect(run_cli, tmp_path, monkeypatch):
    """Returns the printed text and the ground record of one fixed box in each frame."""
    replace_loader(monkeypatch)

    def run(name, topics, content, parameters, *options, status=0):
        bag, results = tmp_path / name, tmp_path / f"{name}.jsonl"
        write_bag(bag, topics, sorted(content, key=lambda message: message.time))
        (tmp_path / "params.yaml").write_text(parameters)
        options = "--params", tmp_path / "params.yaml", "--out", results, *options
        printed = run_cli("detect", bag, *options, status=status)
        lines = read_json_lines(results) if results.exists() else []
        return printed, [line["detections"][0].get("ground") for line in lines]

    return run


def convert_fixes(flight, tail):
    for message in flight:
        if message.topic == synthetic_flight.FIX.name:
            fix = messages.deserialize_cdr(message.data, synthetic_flight.FIX.message_type)
            times = [message.time // 1000] * 2
            data = struct.pack("<QQddff", *times, fix.latitude, fix.longitude, 0, 0)
            message = Message(PX4_FIX.name, message.time, CDR_HEADER + data + tail)
        yield message


def add_gimbal(flight, tail):
    """PX4's message with `tail`, or MAVROS' if that is None."""
    for message in flight:
        yield message
        if message.topic != synthetic_flight.POSE.name:
            continue
        if tail is None:
            data = struct.pack("<iIIxBBxH6x", *divmod(message.time, 10**9), 1, 0, 0, 12)
            data += struct.pack("<4d16x", 0, -HALF_ROOT, 0, HALF_ROOT)
        else:
            quaternion = HALF_ROOT, 0, -HALF_ROOT, 0
            data = struct.pack("<QBBH4f16x", message.time // 1000, 0, 0, 12, *quaternion) + tail
        yield Message("/gimbal", message.time, CDR_HEADER + data)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("release", ["1.15", "1.16"])
def test_px4_fix_without_definition(run_detect, flight, release, padding):
    _, expected = run_detect("mavros", synthetic_flight.TOPICS, flight, FIXED_MOUNT)
    content = convert_fixes(flight, FIX_TAILS[release] + bytes(padding))
    _, actual = run_detect("px4", [*synthetic_flight.TOPICS[:3], PX4_FIX], content, FIXED_MOUNT)
    assert "latitude" in expected[0]
    assert actual == expected


def test_undecodable_fix_stops_only_a_map(run_detect, flight, tmp_path):
    topics = [*synthetic_flight.TOPICS[:3], PX4_FIX]
    content = list(convert_fixes(flight, FIX_TAILS["unknown"]))
    printed, grounds = run_detect("a", topics, content, FIXED_MOUNT)
    assert "no usable definition" in printed
    assert [len(ground["position"]) for ground in grounds] == [3, 3]
    printed, _ = run_detect(
        "b", topics, content, FIXED_MOUNT, "--map", tmp_path / "a.csv", status=2
    )
    assert "no usable definition" in printed


@pytest.mark.parametrize("release", ["1.15", "1.17", "mavros"])
def test_gimbal_pointing_down_equals_fixed_mount(run_detect, flight, release):
    _, expected = run_detect("fixed", synthetic_flight.TOPICS, flight, FIXED_MOUNT)
    topics = [*synthetic_flight.TOPICS, MAVROS_GIMBAL if release == "mavros" else PX4_GIMBAL]
    content = add_gimbal(flight, GIMBAL_TAILS.get(release))
    _, actual = run_detect("gimbal", topics, content, GIMBAL_MOUNT)
    positions = ([ground["position"] for ground in grounds] for grounds in (actual, expected))
    np.testing.assert_allclose(*positions, atol=0.002)


def test_undecodable_gimbal_is_refused_before_work(run_detect, flight):
    topics = [*synthetic_flight.TOPICS, PX4_GIMBAL]
    content = add_gimbal(flight, GIMBAL_TAILS["unknown"])
    printed, grounds = run_detect("gimbal", topics, content, GIMBAL_MOUNT, status=2)
    assert ("--storage mcap" in printed, grounds) == (True, [])


def test_map_without_valid_fix_is_incomplete(run_detect, flight, tmp_path):
    def invalidate_fix(message):
        if message.topic != synthetic_flight.FIX.name:
            return message
        fix = messages.deserialize_cdr(message.data, synthetic_flight.FIX.message_type)
        fix = replace(fix, status=replace(fix.status, status=-1))
        return message._replace(data=messages.serialize_message(fix))

    options = FIXED_MOUNT, "--map", tmp_path / "a.geojson"
    content = map(invalidate_fix, flight)
    printed, _ = run_detect("a", synthetic_flight.TOPICS, content, *options, status=3)
    assert f"in 2 frames: no valid global fix on {synthetic_flight.FIX.name}" in printed
    assert json.loads((tmp_path / "a.geojson").read_text())["features"] == []


@pytest.mark.parametrize("name", ["a.geojson", "a.csv"])
def test_map_without_provenance_record_is_recognized(run_detect, flight, tmp_path, name):
    run_detect("a", synthetic_flight.TOPICS, flight, FIXED_MOUNT, "--map", tmp_path / name)
    content = (tmp_path / name).read_bytes()
    (copy := tmp_path / f"copy_{name}").write_bytes(content)
    run_detect("b", synthetic_flight.TOPICS, flight, FIXED_MOUNT, "--map", copy)
    (edited := tmp_path / f"edited_{name}").write_bytes(content.replace(b"sightings", b"checked"))
    run_detect("c", synthetic_flight.TOPICS, flight, FIXED_MOUNT, "--map", edited, status=2)


@pytest.mark.parametrize("keep_pose_topic", [False, True])
def test_tf_needs_no_parameters(run_detect, run_cli, flight, tmp_path, keep_pose_topic):
    _, expected = run_detect("mount", synthetic_flight.TOPICS, flight, FIXED_MOUNT)
    topics, content = convert_flight_to_tf(flight, keep_pose_topic)
    content[0] = content[0]._replace(time=flight[-1].time + 10**10)  # /tf_static is recorded last.
    _, actual = run_detect("tf", topics, content, "", "--map", tmp_path / "a.geojson")
    for key in ("position", "covariance", "latitude"):
        np.testing.assert_allclose([g[key] for g in actual], [g[key] for g in expected], atol=1e-7)
    assert json.loads((tmp_path / "a.geojson").read_text())["features"]

    run_cli("bag", "annotate", tmp_path / "tf", "--out", tmp_path / "copy")
    with Bag(tmp_path / "copy") as bag:
        arrays = list(map(bag.decode_message, bag.read_messages(["/hrldet/search/detections_3d"])))
    points = [array.detections[0].bbox.center.position for array in arrays]
    positions = [ground["position"] for ground in expected]
    np.testing.assert_allclose([(p.x, p.y, p.z) for p in points], positions, atol=0.001)


def test_unrelated_tf_is_reported_only_if_positions_are_requested(run_detect, flight, tmp_path):
    edge = "camera_link", "camera", (0, 0, 0), create_rotation()
    content = [Message(TF_STATIC.name, 0, messages.serialize_message(build_tf(0, edge))), *flight]
    topics, options = [*synthetic_flight.TOPICS, TF_STATIC], ("--map", tmp_path / "a.csv")
    printed, grounds = run_detect("a", topics, content, "")
    assert ("positions" in printed, grounds) == (False, [None, None])
    printed, _ = run_detect("b", topics, content, "", *options, status=3)
    assert "tf connects camera to camera_link, but not to map" in printed
    printed, _ = run_detect("c", synthetic_flight.TOPICS, flight, "", *options, status=2)
    assert "set `mount_rpy` or `gimbal`" in printed


@pytest.mark.parametrize("has_receive_times", [True, False])
def test_look_ahead_stops_where_stamps_jump_back(run_detect, flight, has_receive_times):
    def shift_stamp(message, seconds, delay):
        (topic,) = (topic for topic in synthetic_flight.TOPICS if topic.name == message.topic)
        content = messages.deserialize_cdr(message.data, topic.message_type)
        stamp = messages.get_stamp(content) + seconds * 10**9
        data = messages.serialize_message(
            replace(content, header=messages.create_header(stamp, "map"))
        )
        return Message(message.topic, (message.time + delay) * has_receive_times, data)

    content = [shift_stamp(message, 100, 0) for message in flight]
    content += [shift_stamp(message, 0, 2 * 10**8) for message in flight]
    _, grounds = run_detect("a", synthetic_flight.TOPICS, content, FIXED_MOUNT)
    assert "latitude" in grounds[1]
    assert grounds[:2] == grounds[2:]


def test_ardupilot_geopose_without_definition(run_detect, flight):
    def convert_message(message):
        if message.topic == synthetic_flight.FIX.name:
            fix = messages.deserialize_cdr(message.data, synthetic_flight.FIX.message_type)
            header = struct.pack("<iII4x", *divmod(message.time, 10**9), 1)
            data = struct.pack("<7d", fix.latitude, fix.longitude, fix.altitude, 0, 0, 0, 1)
            return Message(geopose.name, message.time, CDR_HEADER + header + data)
        is_pose = message.topic == synthetic_flight.POSE.name
        return message._replace(topic=pose.name) if is_pose else message

    geopose = Topic("/ap/geopose/filtered", "geographic_msgs/msg/GeoPoseStamped")
    pose = Topic("/ap/pose/filtered", synthetic_flight.POSE.message_type)
    _, expected = run_detect("mavros", synthetic_flight.TOPICS, flight, FIXED_MOUNT)
    topics = [*synthetic_flight.TOPICS[:2], pose, geopose]
    assert run_detect("ap", topics, map(convert_message, flight), FIXED_MOUNT)[1] == expected
