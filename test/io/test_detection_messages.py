import numpy as np
import pytest
from helpers import create_detections
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.geolocation.camera import Intrinsics
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.io import messages
from hrldet_ros.io.detection_messages import (
    read_detections,
    serialize_detections,
    serialize_detections_3d,
    serialize_ground_detections,
)
from hrldet_ros.structures.ground import GroundPositions

serialization = pytest.importorskip("rclpy.serialization")
Detection2DArray = pytest.importorskip("vision_msgs.msg").Detection2DArray
Detection3DArray = pytest.importorskip("vision_msgs.msg").Detection3DArray
TEXT = st.text("abcé車", max_size=9)


def test_type_hashes_equal_those_of_vision_msgs():
    expected_hash = "RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"
    assert messages.get_default_typestore().hash_rihs01(messages.DETECTIONS) == expected_hash
    expected_hash = "RIHS01_793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018"
    assert messages.get_default_typestore().hash_rihs01(messages.DETECTIONS_3D) == expected_hash


@given(TEXT, st.tuples(TEXT, TEXT), st.lists(st.integers(1, 10**9), max_size=5))
def test_rclpy_deserializes_detections_at_every_alignment(frame_id, labels, ids):
    classes = np.arange(len(ids)) % 2
    expected = create_detections(
        [[10, 20, 40, 60]] * len(ids), [0.5] * len(ids), classes, labels, ids=np.array(ids)
    )
    data = serialize_detections(expected, 7_000_000_009, frame_id)
    array = serialization.deserialize_message(data, Detection2DArray)
    header = array.header
    assert (header.stamp.sec, header.stamp.nanosec, header.frame_id) == (7, 9, frame_id)
    for actual_detection, name, track_id in zip(array.detections, expected.names, ids, strict=True):
        (result,), box = actual_detection.results, actual_detection.bbox
        assert (actual_detection.header, actual_detection.id) == (header, str(track_id))
        assert (result.hypothesis.class_id, result.hypothesis.score) == (name, 0.5)
        center = box.center.position
        assert (center.x, center.y, box.size_x, box.size_y) == (25, 40, 30, 40)
    round_trip = read_detections(messages.deserialize_cdr(data, messages.DETECTIONS), "test")
    assert (round_trip.names, round_trip.boxes.tolist()) == (
        expected.names,
        expected.boxes.tolist(),
    )


def test_ground_message_has_only_located_detections():
    positions = np.array([[np.nan] * 3, [1, 2, 3]])
    ground = GroundPositions("odom", positions, np.arange(18.0).reshape(2, 3, 3), np.zeros((2, 2)))
    data = serialize_ground_detections(create_detections([[0, 0, 1, 1]] * 2, ground=ground), 1)
    array = serialization.deserialize_message(data, Detection2DArray)
    (detection,) = array.detections
    pose = detection.results[0].pose
    assert array.header.frame_id == "odom"
    assert (pose.pose.position.x, pose.pose.position.y, pose.pose.position.z) == (1, 2, 3)
    np.testing.assert_array_equal(pose.covariance.reshape(6, 6)[:3, :3], ground.covariances[1])


@given(TEXT, TEXT)
def test_rclpy_deserializes_3d_detections(frame_id, label):
    intrinsics = Intrinsics.from_focal_length((1000, 800), 1000.0)
    nadir = np.array([[0, 0, 1.0], [0, 1, 0], [-1, 0, 0]])  # The image's top is east.
    view = CameraView(intrinsics, np.array([5.0, 6, 100]), nadir, frame_id=frame_id)
    boxes = np.array([[590, 380, 610, 420.0], [0, 0, 1, 1], [490, 190, 510, 210]])
    ground = view.locate_boxes(boxes)
    ground.positions[1] = np.nan
    detections = create_detections(
        boxes, labels=(label,), ids=np.array([7, 8, 1234]), ground=ground
    )
    data = serialize_detections_3d(detections, 7_000_000_009)
    array = serialization.deserialize_message(data, Detection3DArray)
    assert (messages.get_stamp(array), array.header.frame_id) == (7_000_000_009, frame_id)
    assert [detection.id for detection in array.detections] == ["7", "1234"]
    (result,), box = array.detections[0].results, array.detections[0].bbox
    assert (result.hypothesis.class_id, box.center) == (label, result.pose.pose)
    point, size = box.center.position, box.size
    actual = point.x, point.y, point.z, size.x, size.y, size.z, box.center.orientation.w
    np.testing.assert_allclose(actual, (5, -4, 0, 4, 2, 0, 1), atol=1e-9)
    covariance = result.pose.covariance.reshape(6, 6)
    np.testing.assert_array_equal(covariance[:3, :3], ground.covariances[0])
    assert np.linalg.eigvalsh(covariance).min() > 0
