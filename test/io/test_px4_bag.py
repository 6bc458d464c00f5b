"""Native PX4 telemetry, from a bag's bytes to a map."""

import numpy as np
import pytest
from helpers import read_json_lines
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from hrldet_ros.data import synthetic_flight
from hrldet_ros.io import messages
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.bags.writer import write_bag

ODOMETRY = Topic("/fmu/out/vehicle_odometry", "px4_msgs/msg/VehicleOdometry")
FIELDS = "uint64 timestamp\nuint64 timestamp_sample\nfloat64 lat\nfloat64 lon\nfloat32 alt"
FIX = Topic("/fmu/out/vehicle_global_position", "px4_msgs/msg/VehicleGlobalPosition", 0, FIELDS)


def convert_to_px4(content):
    """Convert a flight that heads north. Only the bag's own definition describes the fix's type."""
    store = get_typestore(Stores.EMPTY)
    store.register(get_types_from_msg(FIELDS, FIX.message_type))
    for topic, time, data in content:
        stamps = [time // 1000] * 2
        if topic == synthetic_flight.POSE.name:
            enu = messages.deserialize_cdr(data, synthetic_flight.POSE.message_type).pose.position
            ned, identity = np.float32([enu.y, enu.x, -enu.z]), np.float32([1, 0, 0, 0])
            fields = *stamps, 1, ned, identity, 1, *[np.zeros(3, np.float32)] * 5, 0, 0
            topic, data = ODOMETRY.name, messages.serialize_fields(ODOMETRY.message_type, *fields)
        elif topic == synthetic_flight.FIX.name:
            fix = messages.deserialize_cdr(data, synthetic_flight.FIX.message_type)
            fix = store.types[FIX.message_type](*stamps, fix.latitude, fix.longitude, fix.altitude)
            topic, data = FIX.name, bytes(store.serialize_cdr(fix, FIX.message_type))
        yield Message(topic, time, data)


def test_px4_and_mavros_bags_of_one_flight_agree(run_cli, tmp_path):
    content = list(synthetic_flight.generate_flight_messages(3))
    write_bag(tmp_path / "mavros", synthetic_flight.TOPICS, content)
    write_bag(
        tmp_path / "px4", [*synthetic_flight.TOPICS[:2], ODOMETRY, FIX], convert_to_px4(content)
    )
    (tmp_path / "params.yaml").write_text("mount_rpy: [0, 90, 0]")
    grounds = []
    for name in ("mavros", "px4"):
        output_path = tmp_path / f"{name}.jsonl"
        run_cli(
            "detect", tmp_path / name, "--params", tmp_path / "params.yaml", "--out", output_path
        )
        grounds.append(
            [
                entry["ground"]
                for line in read_json_lines(output_path)
                for entry in line["detections"]
            ]
        )
    assert grounds[0]
    for mavros, px4 in zip(*grounds, strict=True):
        assert px4["position"] == pytest.approx(mavros["position"], abs=0.002)
        assert px4["latitude"] == pytest.approx(mavros["latitude"], abs=1e-7)
