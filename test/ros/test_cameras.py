"""Several cameras on one node, remapping, and parameter files."""

import time
from collections import Counter

import pytest

from hrldet_ros import HrldetError
from hrldet_ros.common.latest_value_queue import LatestValueQueue
from hrldet_ros.config.run_settings import read_params

pytest.importorskip("rclpy")
from ros_harness import OUTPUT_PREFIX, FakeCamera, assert_message_equal
from sensor_msgs.msg import Image

TWO_CAMERAS = """
/**:
  ros__parameters:
    cameras: [front, down]
    down:
      image: /belly/image
      mount_rpy: [0.0, 90.0, 0.0]
"""


def test_queue_serves_senders_in_round_robin_order():
    queue = LatestValueQueue()
    for item, sender in ((1, "fast"), (2, "slow"), (3, "fast")):
        queue.put(item, sender)
    items = iter(queue)
    assert next(items) == 3
    queue.put(4, "fast")
    assert [next(items), next(items), queue.dropped_count["fast"]] == [2, 4, 1]


def test_two_cameras_have_separate_outputs_and_tracks_and_share_the_detector_fairly(
    harness, detector, aerial_image, tmp_path
):
    (tmp_path / "two.yaml").write_text(TWO_CAMERAS)
    harness.start_node("--params-file", tmp_path / "two.yaml")
    images = {"front": aerial_image[:360, :640], "down": aerial_image[360:, 640:]}
    cameras = {
        name: FakeCamera(harness, topic, f"{OUTPUT_PREFIX}/{name}/detections")
        for name, topic in (("front", "/front/image_raw"), ("down", "/belly/image"))
    }
    expected, track_ids = {name: detector(image) for name, image in images.items()}, {}
    for name in [*cameras] * 3:
        result = cameras[name].publish_and_wait(images[name])
        assert_message_equal(result, expected[name])
        actual_ids = [detection.id for detection in result.detections]
        assert actual_ids and actual_ids == track_ids.setdefault(name, actual_ids)

    result_counts = Counter()
    while result_counts["front"] + result_counts["down"] < 21:
        for name in ("front", "front", "front", "down"):
            cameras[name].publish_frame(images[name], frame_id=name)
            time.sleep(0.002)
        harness.executor.spin_once(0)
        results = cameras["front"].results + cameras["down"].results
        result_counts = Counter(result.header.frame_id for result in results)
    assert result_counts["down"] >= 7  # A share in proportion to the frames would be 5.

    harness.wait_for_diagnostic("detecting")
    front, down = harness.reports[-1].status
    assert (front.name, front.message) == ("/search_node: front", "detecting")
    assert down.message.startswith("no ground positions")
    assert "unconfigured" in harness.set_parameter("down.image", "/other").reason


def test_replay_uses_the_settings_of_the_camera_with_its_topic(tmp_path):
    (path := tmp_path / "two.yaml").write_text(TWO_CAMERAS)
    assert read_params(path).image == "/front/image_raw"
    assert read_params(path, image="belly/image/compressed").requests_positions
    assert not read_params(path, image="/other").requests_positions
    path.write_text(TWO_CAMERAS.replace("mount_rpy", "mount_ryp"))
    with pytest.raises(HrldetError, match=r"two\.yaml: down: .* nearest valid one is mount_rpy"):
        read_params(path)
    path.write_text(TWO_CAMERAS.replace("      mount_rpy", "    mount_rpy"))
    with pytest.raises(HrldetError, match=r"set front\.mount_rpy, not mount_rpy"):
        read_params(path)


def test_namespace_and_remapping_apply_to_inputs_and_outputs(harness, aerial_image):
    rules = ("__ns:=/drone1", "/camera/image_raw:=frames", "hrldet/search/detections:=/boxes")
    harness.start_node(*(argument for rule in rules for argument in ("-r", rule)))
    camera = FakeCamera(harness, "/drone1/frames", "/boxes")
    annotated_images = harness.subscribe_to(Image, f"/drone1{OUTPUT_PREFIX}/image")
    assert camera.publish_and_wait(aerial_image).detections
    assert camera.publish_and_wait(aerial_image, annotated_images).width


def test_parameter_errors_name_the_file(harness, tmp_path):
    (path := tmp_path / "user.yaml").write_text("/**:\n  ros__parameters:\n    conf: high\n")
    stderr = harness.start_node("--params-file", path).stderr.read()
    assert b"user.yaml: conf: Input should be a valid number" in stderr
    path.write_text("/**:\n  ros__parameters:\n    cnof: 0.5\n")
    line = harness.start_node("--params-file", path, autostart=False).stderr.readline()
    assert b"user.yaml: ignored the unknown key cnof; the nearest valid one is conf" in line
