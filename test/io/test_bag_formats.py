"""Bags as other recorders and converters write them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import create_detections
from hypothesis import given
from hypothesis import strategies as st
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType, Writer
from rosbags import rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from hrldet_ros import HrldetError
from hrldet_ros.evaluation.ground_truth import read_topic
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.detection_messages import serialize_detections
from hrldet_ros.io.image_messages import create_image_message
from hrldet_ros.io.messages import create_message
from hrldet_ros.io.sources import open_source

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 48, 3), np.uint8)
CDR_IMAGES = [
    create_image_message(image, messages.create_header(i + 1, "")) for i, image in enumerate(IMAGES)
]
ROS1_IMAGES = [
    bytes(messages.get_default_typestore().cdr_to_ros1(data, messages.IMAGE)) for data in CDR_IMAGES
]
ROS1_SCHEMA = get_typestore(Stores.ROS1_NOETIC).generate_msgdef(messages.IMAGE)[0].encode()
CDR_SCHEMA = (
    messages.get_default_typestore().generate_msgdef(messages.IMAGE, ros_version=2)[0].encode()
)
BINARY = b"\x28\xb5\x2f\xfd\xff\xfe\0"  # Not UTF-8, and begins as a zstd frame does.

# A channel is (topic, message encoding, schema or None, payloads).
CAMERAS = {
    "rosbag2": ("/camera", "cdr", (messages.IMAGE, "ros2msg", CDR_SCHEMA), CDR_IMAGES),
    "no_definition": ("/camera", "cdr", (messages.IMAGE, "unknown", b""), CDR_IMAGES),
    "short_name": ("/camera", "cdr", ("sensor_msgs/Image", "ros2msg", CDR_SCHEMA), CDR_IMAGES),
    "omgidl": ("/camera", "cdr", ("sensor_msgs::msg::Image", "omgidl", b"module"), CDR_IMAGES),
    "dds": ("rt/camera", "cdr", ("sensor_msgs::msg::dds_::Image_", "omgidl", b""), CDR_IMAGES),
    "ros1": ("/camera", "ros1", ("sensor_msgs/Image", "ros1msg", ROS1_SCHEMA), ROS1_IMAGES),
    "ros1_no_definition": ("/camera", "ros1", ("sensor_msgs/Image", "ros1msg", b""), ROS1_IMAGES),
}
OTHER_CHANNELS = [
    ("/log", "protobuf", ("foxglove.Log", "protobuf", BINARY), [BINARY, b""]),
    ("/grid", "flatbuffer", ("foxglove.Grid", "flatbuffer", BINARY), [BINARY]),
    ("/bridge", "json", (messages.IMAGE, "jsonschema", b"{}"), [b"{}"]),
    ("/schemaless", "json", None, [b"{}"]),
    ("/schemaless_cdr", "cdr", None, [b"\0\1\0\0"]),
    ("/idl", "cdr", ("acme::State", "omgidl", b"module acme { union"), [b"\0\7\0\0"]),
    ("/old", "ros1", ("acme/Old", "ros1msg", b"acme/Missing field"), [b"\1"]),
    ("/service/_service_event", "cdr", ("acme/srv/Arm_Event", "ros2msg", b"---"), [b"\0\1\0\0"]),
    ("/camera", "json", ("Status", "jsonschema", b"{}"), [b"{}"]),
    ("/log", "json", ("Log", "jsonschema", b"{}"), [b"{}"]),
]
WRITER_OPTIONS = {
    "default": {},
    "lz4": {"compression": CompressionType.LZ4, "chunk_size": 5000},
    "unchunked": {"use_chunking": False},
    "no_message_index": {"index_types": IndexType.CHUNK, "chunk_size": 5000},
    "no_statistics": {"use_statistics": False},
    "no_summary": {
        "index_types": IndexType.NONE,
        "repeat_channels": False,
        "repeat_schemas": False,
        "use_statistics": False,
    },
    "no_summary_schemas": {"repeat_schemas": False},
}
IDL_SEPARATOR = "=" * 80 + "\nIDL: px4_msgs/msg/VehicleGlobalPosition\n"
FIX_IDL = """module px4_msgs { module msg { struct VehicleGlobalPosition {
  uint64 timestamp; double lat; double lon; }; }; };"""
NOETIC_VISION_MSGS = {
    "ObjectHypothesisWithPose": "int64 id\nfloat64 score",
    "BoundingBox2D": "geometry_msgs/Pose2D center\nfloat64 size_x\nfloat64 size_y",
    "Detection2D": "ObjectHypothesisWithPose[] results\nBoundingBox2D bbox",
    "Detection2DArray": "std_msgs/Header header\nDetection2D[] detections",
}


def write_mcap(path, channels, **options):
    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start()
        for name, encoding, schema, payloads in channels:
            schema_id = writer.register_schema(*schema) if schema else 0
            metadata = {"offered_qos_profiles": "- {depth: 1}"}
            channel_id = writer.register_channel(name, encoding, schema_id, metadata)
            for index, data in enumerate(payloads):
                writer.add_message(channel_id, index + 1, data, index + 1)
        writer.finish()
    return path


def write_sqlite(path):
    with rosbag2.Writer(path, version=8) as writer:
        connection = writer.add_connection(
            "/camera", messages.IMAGE, typestore=messages.get_default_typestore()
        )
        for index, data in enumerate(CDR_IMAGES):
            writer.write(connection, index + 1, data)
    return path


def assert_images(path):
    with open_source(path) as source:
        np.testing.assert_array_equal([image for _, image in source.decode_frames()], IMAGES)
        assert source.read_errors == []


@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("layout", WRITER_OPTIONS)
def test_other_channels_do_not_affect_replay(camera, layout, tmp_path):
    channels = [*OTHER_CHANNELS, CAMERAS[camera]]
    assert_images(write_mcap(tmp_path / "a.mcap", channels, **WRITER_OPTIONS[layout]))


@pytest.mark.parametrize("layout", WRITER_OPTIONS)
def test_truncated_file_with_other_channels_is_recovered_and_reported(layout, tmp_path):
    channels = [*OTHER_CHANNELS, CAMERAS["ros1"]]
    path = write_mcap(tmp_path / "a.mcap", channels, **WRITER_OPTIONS[layout])
    path.write_bytes(path.read_bytes()[:-40])
    with open_source(path) as source:
        np.testing.assert_array_equal([image for _, image in source.decode_frames()], IMAGES)
        assert "truncated" in source.read_errors[0]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 400))
def test_overlapping_chunks_are_read_in_time_order(tmp_path_factory, times, chunk_size):
    path = tmp_path_factory.mktemp("bag") / "a.mcap"
    writer = Writer(str(path), chunk_size)
    writer.start()
    channel_id = writer.register_channel("/a", "json", 0)
    for time in times:
        writer.add_message(channel_id, time, str(time).encode(), time)
    writer.finish()
    with Bag(path) as bag:
        assert [int(message.data) for message in bag.read_messages(["/a"])] == sorted(times)


def test_changed_byte_in_a_chunk_is_reported(tmp_path):
    path = write_mcap(tmp_path / "a.mcap", [CAMERAS["rosbag2"]], compression=CompressionType.NONE)
    data = bytearray(path.read_bytes())
    data[data.index(IMAGES[2].tobytes())] ^= 1
    path.write_bytes(data)
    with open_source(path) as source:
        list(source.frames)
        assert "damaged" in source.read_errors[0]


def test_annotate_copies_other_channels_unchanged(run_cli, tmp_path):
    path = write_mcap(tmp_path / "a.mcap", [*OTHER_CHANNELS, CAMERAS["ros1"]])
    run_cli("bag", "annotate", path, "--model", "hit-uav", "--out", tmp_path / "copy")
    assert_images(tmp_path / "copy")
    with (tmp_path / "copy/copy.mcap").open("rb") as file:
        actual = [
            (c.topic, c.message_encoding, s and (s.name, s.encoding, s.data), message.data)
            for s, c, message in make_reader(file).iter_messages()
        ]
    for *channel, payloads in OTHER_CHANNELS:
        assert [row[3] for row in actual if list(row[:3]) == channel] == payloads


def test_bag_without_ros_images_lists_its_types(tmp_path):
    path = write_mcap(tmp_path / "a.mcap", OTHER_CHANNELS)
    with pytest.raises(HrldetError, match=r"foxglove\.Grid \(flatbuffer\)"), open_source(path):
        pass


def test_sqlite_with_other_formats_and_invalid_qos(tmp_path):
    path = write_sqlite(tmp_path / "bag")
    with closing(sqlite3.connect(path / "bag.db3")) as database, database:
        database.execute("INSERT INTO topics VALUES (9, '/log', 'Log', 'protobuf', '[', '')")
        database.execute("INSERT INTO messages VALUES (99, 9, 2, ?)", (BINARY,))
        database.execute(
            "INSERT INTO message_definitions VALUES (9, 'Log', 'protobuf', CAST(? AS TEXT), '')",
            (BINARY,),
        )
    assert_images(path)


def test_converted_copy_in_the_bag_directory_does_not_double_the_frames(tmp_path):
    path = write_sqlite(tmp_path / "bag")
    write_mcap(path / "bag.mcap", [CAMERAS["rosbag2"]])
    shutil.copy(path / "bag.db3", path / "recovered.db3")
    assert_images(path)
    (path / "metadata.yaml").unlink()
    with pytest.raises(HrldetError, match="name one file"):
        Bag(path)


@pytest.mark.parametrize(("encoding", "prefix"), [("ros2idl", IDL_SEPARATOR), ("omgidl", "")])
def test_idl_definition_is_used(encoding, prefix, tmp_path):
    data = b"\0\1\0\0" + np.uint64(5).tobytes() + np.float64([47.5, 8.25]).tobytes()
    schema = "px4_msgs/msg/VehicleGlobalPosition", encoding, (prefix + FIX_IDL).encode()
    with Bag(write_mcap(tmp_path / "a.mcap", [("/fix", "cdr", schema, [data])])) as bag:
        (fix,) = map(bag.decode_message, bag.read_messages(["/fix"]))
    assert (fix.timestamp, fix.lat, fix.lon) == (5, 47.5, 8.25)


def write_detections(path, class_ids, class_map, info_topic="/yolo/label_info"):
    """Two labeled boxes, and recorded detections of them with the given `class_id` strings."""
    boxes = [[1, 1, 11, 11], [20, 5, 40, 25]]
    labels = create_detections(boxes, [1, 1], [0, 1], ("car", "bus"))
    detections = create_detections(boxes, [0.9, 0.8], [0, 1], class_ids)
    classes = [create_message("vision_msgs/msg/VisionClass", *item) for item in class_map.items()]
    info = create_message(messages.LABEL_INFO, messages.create_header(1, ""), classes, 0.0)
    label_info = messages.create_label_info(labels.labels, 0, 1)
    content = {
        Topic("/camera", messages.IMAGE): CDR_IMAGES[0],
        Topic("/labels", messages.DETECTIONS): serialize_detections(labels, 1, ""),
        Topic("/labels/label_info", messages.LABEL_INFO): label_info,
        Topic("/yolo/boxes", messages.DETECTIONS): serialize_detections(detections, 1, ""),
    }
    if class_map:
        content[Topic(info_topic, messages.LABEL_INFO)] = messages.serialize_message(info)
    write_bag(path, content, (Message(topic.name, 1, data) for topic, data in content.items()))
    return path


@pytest.mark.parametrize("info_topic", ["/yolo/label_info", "/yolo/boxes/label_info", "/classes"])
def test_numeric_class_ids_are_resolved_by_label_info(run_cli, tmp_path, info_topic):
    path = write_detections(tmp_path / "bag", ("7", "2"), {2: "bus", 7: "car"}, info_topic)
    run_cli("eval", path, "--mode", "recorded", "--json", tmp_path / "a.json")
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert (run["precision"], run["recall"]) == (1, 1)


@pytest.mark.parametrize(
    ("class_map", "expected_message"), [({}, "record the LabelInfo"), ({7: "car"}, "class_id 2")]
)
def test_unresolved_class_ids_are_refused(run_cli, tmp_path, class_map, expected_message):
    path = write_detections(tmp_path / "bag", ("7", "2"), class_map)
    assert expected_message in run_cli("eval", path, "--mode", "recorded", status=2)


def test_numeric_label_names_stay_names(tmp_path):
    with Bag(write_detections(tmp_path / "bag", ("1", "0"), {0: "1", 1: "0"})) as bag:
        assert list(read_topic(bag, "/yolo/boxes")[1][1].names) == ["1", "0"]


def test_ros1_vision_msgs_are_read(tmp_path):
    store = get_typestore(Stores.ROS1_NOETIC)
    for name, fields in NOETIC_VISION_MSGS.items():
        store.register(get_types_from_msg(fields, f"vision_msgs/msg/{name}"))
    types = {Path(name).name: message_class for name, message_class in store.types.items()}
    box = types["BoundingBox2D"](types["Pose2D"](20, 30, 0), 10, 4)
    detection = types["Detection2D"]([types["ObjectHypothesisWithPose"](3, 0.5)], box)
    stamp = store.types["builtin_interfaces/msg/Time"](0, 1)
    array = types["Detection2DArray"](types["Header"](0, stamp, ""), [detection])
    definition = store.generate_msgdef(messages.DETECTIONS)[0].encode()
    schema = "vision_msgs/Detection2DArray", "ros1msg", definition
    data = bytes(store.serialize_ros1(array, messages.DETECTIONS))
    with Bag(write_mcap(tmp_path / "a.mcap", [("/boxes", "ros1", schema, [data])])) as bag:
        _, detections = read_topic(bag, "/boxes")[1]
    assert (list(detections.names), detections.boxes.tolist()) == (["3"], [[15, 28, 25, 32]])
