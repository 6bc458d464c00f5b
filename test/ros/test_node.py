"""The nodes, each in its own process."""

import signal
import time

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import DescribeParameters
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from ros_harness import (
    CAMERA_TOPIC,
    DETECTIONS_TOPIC,
    OUTPUT_PREFIX,
    SMALL_SEARCH,
    FakeCamera,
    assert_message_equal,
)
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray, LabelInfo, VisionInfo

from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_compressed_image_message, to_bgr

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
BLACK_IMAGE = np.zeros((48, 64, 3), np.uint8)
FAILING_ENTRY_PRELUDE = """
from hrldet_ros.routing.entries import EntryProcessor
original_call, failed_processors = EntryProcessor.process_frame, []
def fail_first_entry(processor, image, *arguments):
    if len(image) == 500:
        failed_processors.append(processor)
        if processor is failed_processors[0]:
            raise ZeroDivisionError
    return original_call(processor, image, *arguments)
EntryProcessor.process_frame = fail_first_entry
"""


def test_default_node_publishes_the_detectors_results(harness, detector, aerial_image):
    process = harness.start_module("ros.search_node")
    publisher = harness.node.create_publisher(Image, CAMERA_TOPIC, 1)
    harness.wait_for_diagnostic("idle")
    assert publisher.get_subscription_count() == 0

    camera = FakeCamera(harness)
    result = camera.publish_and_wait(aerial_image)
    assert result.header.frame_id == "optical"
    assert_message_equal(result, detector(aerial_image))
    assert len({detection.id for detection in result.detections}) == len(result.detections) > 5
    assert camera.publish_and_wait(BLACK_IMAGE).detections == []

    label_infos = harness.subscribe_to(LabelInfo, f"{OUTPUT_PREFIX}/label_info", LATCHED_QOS)
    vision_infos = harness.subscribe_to(VisionInfo, f"{OUTPUT_PREFIX}/vision_info", LATCHED_QOS)
    harness.wait_until(lambda: label_infos and vision_infos)
    assert tuple(entry.class_name for entry in label_infos[0].class_map) == detector.labels
    assert vision_infos[0].method == "visdrone on onnx-int8"
    annotated_images = harness.subscribe_to(Image, f"{OUTPUT_PREFIX}/image")
    annotated_image = to_bgr(camera.publish_and_wait(aerial_image, annotated_images))
    assert 0 < (annotated_image != aerial_image).mean() < 0.2
    assert {"rate_hz", "latency_p95_ms", "dropped"} <= set(harness.wait_for_diagnostic("detecting"))

    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def test_node_reports_missing_input_and_adapts_to_a_new_publisher(harness, detector, aerial_image):
    harness.start_node(use_sim_time=True)
    harness.subscribe_to(Detection2DArray, DETECTIONS_TOPIC)
    harness.wait_for_diagnostic("there is no image topic")
    harness.node.create_publisher(Image, "/gimbal/image", 1)
    harness.wait_for_diagnostic(f"publishes {CAMERA_TOPIC}; set `image` to one of /gimbal/image")

    camera = FakeCamera(harness)
    harness.wait_for_diagnostic("has a publisher")
    camera.publish_and_wait(BLACK_IMAGE)
    topic, best_effort = f"{CAMERA_TOPIC}/compressed", qos_profile_sensor_data
    camera.replace_publisher(CompressedImage, topic, create_compressed_image_message, best_effort)
    jpeg = cv2.imencode(".jpg", aerial_image)[1]
    expected = detector(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    assert_message_equal(camera.publish_and_wait(jpeg.tobytes()), expected)


def test_slow_node_drops_all_but_the_newest_frame(harness):
    prelude = (
        "import time, hrldet_ros.pipeline.stream as stream\n"
        "stream.check_frame = lambda *_: time.sleep(0.3)"
    )
    harness.start_node(prelude=prelude, **SMALL_SEARCH)
    camera = FakeCamera(harness, depth=50)
    camera.publish_and_wait(BLACK_IMAGE)
    results = camera.results
    results.clear()
    for _ in range(40):
        last_stamp = camera.publish_frame(BLACK_IMAGE)
        time.sleep(0.005)
    harness.wait_until(lambda: results and messages.get_stamp(results[-1]) == last_stamp)
    assert len(results) < 10
    harness.wait_until(lambda: int(harness.wait_for_diagnostic()["dropped"]) > 0)


def test_parameter_changes_depend_on_the_lifecycle_state(harness, detector, aerial_image):
    harness.start_node(autostart=False, conf=1, image="/front")
    camera = FakeCamera(harness, "/front")
    harness.wait_for_diagnostic("unconfigured")
    request = DescribeParameters.Request(names=list(RunSettings.model_fields))
    response = harness.call_service(DescribeParameters, "describe_parameters", request)
    descriptors = {descriptor.name: descriptor for descriptor in response.descriptors}
    assert all(descriptor.description for descriptor in descriptors.values())
    assert descriptors["conf"].floating_point_range[0].to_value == 1

    assert harness.set_parameter("model", "missing").successful
    assert not harness.change_state("configure")
    harness.wait_for_diagnostic("missing is neither")
    assert harness.set_parameter("model", "visdrone").successful
    for label in ("configure", "activate", "deactivate", "cleanup", "configure", "activate"):
        assert harness.change_state(label)
    assert camera.publish_and_wait(aerial_image).detections == []

    assert harness.set_parameter("conf", 0.2).successful
    assert harness.set_parameter("classes", ["car"]).successful
    assert not harness.set_parameter("conf", 1.5).successful
    assert "the classes are" in harness.set_parameter("classes", ["cat"]).reason
    assert "unconfigured" in harness.set_parameter("model", "other").reason
    expected = detector(aerial_image, 0.2)
    assert_message_equal(camera.publish_and_wait(aerial_image), expected.only(["car"]))
    assert harness.set_parameter("classes", "").successful
    assert_message_equal(camera.publish_and_wait(aerial_image), expected)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("model", "missing", "neither a shipped"), ("conf", 2.0, "conf"), ("image", "a b", "valid")],
)
def test_failed_start_prints_the_reason(harness, name, value, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HRLDET_READY_FILE", str(tmp_path / "ready"))
    process = harness.start_node(prelude="node._EXIT_DELAY_SECONDS = 0", **{name: value})
    stderr = process.stderr.read().decode()
    assert process.wait() == 1
    assert expected in stderr
    assert "Traceback" not in stderr
    assert not (tmp_path / "ready").exists()


def test_router_publishes_its_route_and_falls_back_after_an_exception(
    harness, router, aerial_image, thermal_image
):
    harness.start_node(prelude=FAILING_ENTRY_PRELUDE, role="router")
    camera = FakeCamera(harness, output_topic="/hrldet/router/detections")
    routes = harness.subscribe_to(DiagnosticArray, "/hrldet/router/route")
    for image in (aerial_image, thermal_image):
        expected = router(image)
        camera.publish_and_wait(image)  # The modality changes on the second frame.
        (route,) = camera.publish_and_wait(image, routes).status
        header = routes[-1].header
        (result,) = harness.wait_until(
            lambda header=header: [array for array in camera.results if array.header == header]
        )
        assert_message_equal(result, expected)
        assert (route.name, route.message) == (expected.detector, "best")
        assert {f"q/{route.name}", "selector_ms", "detector_ms"} <= {
            entry.key for entry in route.values
        }
    camera.publish_and_wait(thermal_image[:500])
    harness.wait_for_diagnostic("failed (ZeroDivisionError")


def test_node_halves_its_threads_while_the_other_node_is_in_use(harness, aerial_image):
    harness.start_node(prelude="import cv2; cv2.getNumberOfCPUs = lambda: 4", threads=0)
    camera = FakeCamera(harness)
    harness.node.create_publisher(Detection2DArray, "/hrldet/router/detections", 1)
    camera.publish_and_wait(BLACK_IMAGE)
    assert harness.wait_for_diagnostic("detecting")["threads"] == "4"
    harness.subscribe_to(Detection2DArray, "/hrldet/router/detections")
    harness.wait_until(lambda: harness.wait_for_diagnostic()["threads"] == "2")
    assert camera.publish_and_wait(aerial_image).detections
