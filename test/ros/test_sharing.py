"""The router node reuses the search node's results while both run the same search."""

import signal

import pytest

pytest.importorskip("rclpy")
from ros_harness import DETECTIONS_TOPIC, FakeCamera
from vision_msgs.msg import Detection2DArray

from hrldet_ros.io.detection_messages import read_detections

ROUTER_PRELUDE = """
import numpy as np
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.routing.router import Router
Router.compute_q_values = lambda self, _: 99.0 * np.array([d.name == "visdrone" for d in self.detectors])
original_call = SearchDetector._detect_objects
def count_call(*arguments, **options):
    with open({path!r}, "a") as file:
        file.write(".")
    return original_call(*arguments, **options)
SearchDetector._detect_objects = count_call
"""  # noqa: E501


@pytest.fixture
def search_log(tmp_path):
    """Has one character for each search in the router node."""
    return tmp_path / "searches.txt"


@pytest.fixture
def camera(harness, router, search_log):
    harness.start_node(prelude=ROUTER_PRELUDE.format(path=str(search_log)), role="router")
    harness.subscribe_to(Detection2DArray, DETECTIONS_TOPIC)
    return FakeCamera(harness, output_topic="/hrldet/router/detections")


def is_router_sharing(harness):
    statuses = [r.status[0] for r in harness.reports if "router" in r.status[0].name]
    values = {entry.key: entry.value for status in statuses[-1:] for entry in status.values}
    return values.get("sharing") == "True"


def test_router_reuses_results_and_resumes_when_the_search_node_stalls(
    harness, camera, aerial_image, search_log
):
    expected = read_detections(camera.publish_and_wait(aerial_image), "node")
    search_node = harness.start_node()
    harness.wait_until(
        lambda: is_router_sharing(harness), lambda: camera.publish_and_wait(aerial_image)
    )

    def publish_shared_frame():
        """Whether the router published a frame's result without a search."""
        search_count = search_log.stat().st_size
        camera.publish_and_wait(aerial_image)
        return search_log.stat().st_size == search_count > 0

    harness.wait_until(publish_shared_frame)
    actual = read_detections(camera.results[-1], "node")
    assert actual.names == expected.names
    assert actual.boxes == pytest.approx(expected.boxes, abs=0.01)
    search_node.send_signal(signal.SIGSTOP)
    try:
        harness.wait_until(lambda: not publish_shared_frame())
    finally:
        search_node.send_signal(signal.SIGCONT)


def test_results_are_not_shared_between_different_settings(harness, camera, aerial_image):
    expected_count = len(camera.publish_and_wait(aerial_image).detections)
    search_results = harness.subscribe_to(Detection2DArray, DETECTIONS_TOPIC)
    harness.start_node(conf=0.6)
    for _ in range(4):
        assert (
            len(camera.publish_and_wait(aerial_image, search_results).detections) < expected_count
        )
        assert len(camera.publish_and_wait(aerial_image).detections) == expected_count
    assert not is_router_sharing(harness)
