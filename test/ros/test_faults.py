"""Fault injection into node processes. test_node.py covers changes of the camera's publisher."""

import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")
from ros_harness import (
    CAMERA_TOPIC,
    DETECTIONS_TOPIC,
    OUTPUT_PREFIX,
    SMALL_SEARCH,
    FakeCamera,
    assert_message_equal,
)
from sensor_msgs.msg import CompressedImage, Image

import hrldet_ros
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_compressed_image_message, create_image_message

EXCEPTION_HEIGHT, HANG_HEIGHT, CUDA_ERROR_HEIGHT = 13, 14, 15
FAULT_PRELUDE = f"""
import time, hrldet_ros.pipeline.stream as stream, hrldet_ros.ros.worker as worker
node._EXIT_DELAY_SECONDS = 1
def inject_fault(image, *_):
    if len(image) == {EXCEPTION_HEIGHT}:
        raise ZeroDivisionError
    if len(image) == {HANG_HEIGHT}:
        worker._SLOW_FRAME_SECONDS, worker._FRAME_TIMEOUT_SECONDS = 0.1, 0.5
        time.sleep(600)
    if len(image) == {CUDA_ERROR_HEIGHT}:
        raise RuntimeError("CUDA error: an illegal memory access")
stream.check_frame = inject_fault
"""
STALLED_SUBSCRIBER = f"""
import rclpy, os, signal
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray
rclpy.init()
node = rclpy.create_node("stalled")
node.create_subscription(Detection2DArray, "{DETECTIONS_TOPIC}", lambda _: None, 1)
stop_process = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
node.create_subscription(Image, "{OUTPUT_PREFIX}/image", stop_process, 1)
rclpy.spin(node)
"""


@pytest.fixture
def image(aerial_image):
    """A quarter of the frame, which takes less time to send and to process."""
    return np.ascontiguousarray(aerial_image[360:, 640:])


def test_invalid_frames_are_reported_and_skipped(harness, image):
    harness.start_node(prelude=FAULT_PRELUDE)
    camera = FakeCamera(harness)
    camera.publish_and_wait(image)
    header = messages.create_header(7, "invalid")
    invalid_messages = {
        "sensor_msgs/msg/Image": create_image_message(image, header)[:100_000],
        "encoding ''": Image(),
        "32SC2": Image(height=4, width=4, step=32, encoding="32SC2", data=bytes(128)),
        "9 bytes": Image(height=400, width=4, step=12, encoding="rgb8", data=bytes(9)),
        "ZeroDivisionError": create_image_message(image[:EXCEPTION_HEIGHT], header),
    }
    for failed_count, (reason, message) in enumerate(invalid_messages.items(), 1):
        camera.publisher.publish(message)
        assert harness.wait_for_diagnostic(reason)["failed"] == str(failed_count)
    assert camera.publish_and_wait(image).detections
    assert {result.header.frame_id for result in camera.results} == {"optical"}

    topic = f"{CAMERA_TOPIC}/compressed"
    camera.replace_publisher(CompressedImage, topic, create_compressed_image_message)
    harness.wait_for_diagnostic("0 bytes", partial(camera.publish_frame, b""))


def test_invalid_stamps_are_reported_and_do_not_change_the_boxes(harness, detector, image):
    harness.start_node()
    camera, expected = FakeCamera(harness), detector(image)
    camera.publish_and_wait(image)
    for stamp, reason in ((0, "stamps are zero"), (5, "stamps repeat")):
        harness.wait_for_diagnostic(reason, partial(camera.publish_frame, image, stamp))
        assert_message_equal(camera.results[-1], expected)
    camera.publish_and_wait(image)
    camera.publish_frame(image, 1)
    harness.wait_for_diagnostic("stamps decreased")


def test_each_result_matches_its_frame_under_overload(harness, detector, image):
    harness.start_node()
    camera = FakeCamera(harness)
    camera.publish_and_wait(image)
    images, image_indices = [image, image[:200, :333], np.zeros((48, 64, 3), np.uint8)], {}
    camera.results.clear()
    while len(camera.results) < 20 or len(image_indices) < 100:
        index = len(image_indices) % len(images)
        image_indices[camera.publish_frame(images[index], frame_id=f"image_{index}")] = index
        time.sleep(0.005)
        harness.executor.spin_once(0)
    expected = [detector(image) for image in images]
    for result in camera.results:
        if (index := image_indices.get(messages.get_stamp(result))) is not None:
            assert result.header.frame_id == f"image_{index}"
            assert_message_equal(result, expected[index])
    harness.wait_until(lambda: int(harness.wait_for_diagnostic()["dropped"]) > 0)


def test_stalled_subscriber_does_not_block_the_node(harness, image):
    harness.start_node(survey_size=128, glimpses=0, track=False, follow=False)
    camera = FakeCamera(harness)
    subscriber = harness.start_process(sys.executable, "-c", STALLED_SUBSCRIBER)
    try:
        while "(stopped)" not in Path(f"/proc/{subscriber.pid}/status").read_text():
            assert subscriber.poll() is None
            camera.publish_and_wait(image)
            time.sleep(0.1)
        for _ in range(70):  # 48 MB of images, which exceeds the shared-memory segment.
            camera.publish_and_wait(image)
    finally:
        subscriber.kill()
    assert harness.wait_for_diagnostic("detecting")["failed"] == "0"


@pytest.mark.parametrize(
    ("height", "reason"), [(HANG_HEIGHT, "has not returned"), (CUDA_ERROR_HEIGHT, "CUDA error")]
)
def test_fatal_detector_error_terminates_the_process(harness, image, height, reason):
    process = harness.start_node(prelude=FAULT_PRELUDE, **SMALL_SEARCH)
    camera = FakeCamera(harness)
    camera.publish_and_wait(image)
    camera.publish_frame(image[:height])
    harness.wait_until(lambda: process.poll() is not None)
    assert process.returncode == 1
    assert any(reason in report.status[0].message for report in harness.reports)


def test_corrupt_weights_are_reported_in_diagnostics(harness, tmp_path):
    model_directory = shutil.copytree(SHIPPED_DIRECTORY / "visdrone", tmp_path / "model")
    os.truncate(model_directory / "model.safetensors", 100_000)
    process = harness.start_node(model=model_directory)
    harness.wait_for_diagnostic("model.safetensors is damaged")
    assert process.wait(60) == 1


def test_concurrent_nodes_replace_a_corrupt_cache_while_one_cannot_write(
    harness, release_files, image, tmp_path, monkeypatch
):
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path / "cache"))
    model_directory = release_files / "model"
    expected = hrldet_ros.load(model_directory, "onnx")(image, 0.0)
    assert len(expected)
    corrupt_contents = set()
    for path in tmp_path.glob("cache/*/*.onnx"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1  # A changed weight, in a graph that still loads.
        path.write_bytes(content)
        corrupt_contents.add(path.read_bytes())
    assert corrupt_contents
    (tmp_path / "file").touch()
    full_disk_prelude = f"""
import errno, os
os.environ["ROS_LOG_DIR"] = "{tmp_path}/file/log"
def raise_disk_full(_): raise OSError(errno.ENOSPC, "No space left on device")
os.fsync = raise_disk_full
"""
    parameters = {"model": model_directory, "runtime": "onnx", "conf": 0.0}
    for name, prelude in (("a", ""), ("b", ""), ("c", full_disk_prelude)):
        harness.start_node("-r", f"__ns:=/{name}", prelude=prelude, **parameters)
    for name in "abc":
        camera = FakeCamera(harness, output_topic=f"/{name}{DETECTIONS_TOPIC}")
        assert_message_equal(camera.publish_and_wait(image), expected)
    assert not list(tmp_path.glob("cache/*/.*"))
    assert not corrupt_contents & {path.read_bytes() for path in tmp_path.glob("cache/*/*.onnx")}


def test_lifecycle_cycles_leak_no_threads_or_file_descriptors(harness, image):
    process = harness.start_node(autostart=False, threads=2, **SMALL_SEARCH)
    camera, resource_counts = FakeCamera(harness), []
    for _ in range(4):
        assert harness.change_state("configure")
        assert harness.change_state("activate")
        camera.publish_and_wait(image)
        assert harness.change_state("deactivate")
        assert harness.change_state("cleanup")
        directories = (Path(f"/proc/{process.pid}", name) for name in ("task", "fd"))
        resource_counts.append([len(list(directory.iterdir())) for directory in directories])
    assert resource_counts[-1] == resource_counts[1]


@pytest.mark.parametrize(
    ("owner", "function_name", "signal_name"),
    [
        ("builtins", "__build_class__", "SIGINT"),
        ("builtins", "__build_class__", "SIGTERM"),
        ("hrldet_ros.ros.parameters", "declare_parameters", "SIGINT"),
        ("hrldet_ros.runtime.onnx_backend:OnnxStage", "__call__", "SIGTERM"),
        ("hrldet_ros.ros.channel:CameraChannel", "__init__", "SIGINT"),
        ("hrldet_ros.ros.outputs:NodePublishers", "publish_detections", "SIGTERM"),
    ],
)
def test_repeated_signal_in_any_phase_exits_cleanly(
    harness, image, owner, function_name, signal_name
):
    prelude = f"""
import os, pkgutil, hrldet_ros.ros.search_node
owner = pkgutil.resolve_name({owner!r})
original_function = getattr(owner, {function_name!r})
def signal_and_call(*args, **kwargs):
    for _ in range(2):
        os.kill(os.getpid(), {signal.Signals[signal_name].value})
    return original_function(*args, **kwargs)
setattr(owner, {function_name!r}, signal_and_call)
"""
    process, camera = harness.start_module("ros.search_node", prelude=prelude), FakeCamera(harness)
    harness.wait_until(lambda: process.poll() is not None, partial(camera.publish_frame, image))
    assert (process.returncode, b"Traceback" in process.stderr.read()) == (0, False)
