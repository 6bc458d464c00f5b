"""A test node, and the product's processes with which it communicates over DDS."""

import itertools
import subprocess
import sys
import time

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from hrldet_ros.io import messages
from hrldet_ros.io.detection_messages import read_detections
from hrldet_ros.io.image_messages import create_image_message

TIMEOUT_SECONDS = 120
CAMERA_TOPIC, OUTPUT_PREFIX = "/camera/image_raw", "/hrldet/search"
DETECTIONS_TOPIC = f"{OUTPUT_PREFIX}/detections"
SMALL_SEARCH = {"survey_size": 128, "glimpses": 4}
"""Node parameters for tests that ignore the detections."""
FAST_DIAGNOSTICS = "import hrldet_ros.ros.node as node; node._DIAGNOSTICS_PERIOD_SECONDS = 0.2"
stamps = itertools.count(10)


class RosTestHarness:
    def __init__(self):
        self.context = rclpy.Context()
        rclpy.init(context=self.context, signal_handler_options=SignalHandlerOptions.NO)
        self.node = rclpy.create_node("test_harness", context=self.context)
        self.executor = SingleThreadedExecutor(context=self.context)
        self.executor.add_node(self.node)
        self.processes, self._clients = [], {}
        self.reports = self.subscribe_to(DiagnosticArray, "/diagnostics")

    def start_process(self, *command, env=None):
        self.processes.append(subprocess.Popen(map(str, command), stderr=subprocess.PIPE, env=env))
        return self.processes[-1]

    def start_module(self, module, *arguments, prelude=""):
        """Run the Python code `prelude`, then `main` of `hrldet_ros.<module>`."""
        code = f"{prelude}\nfrom hrldet_ros.{module} import main\nmain()"
        return self.start_process(sys.executable, "-c", code, *arguments)

    def start_node(self, *ros_arguments, prelude="", role="search", **parameters):
        """Start a node with one inference thread and five diagnostic reports per second."""
        for name, value in ({"threads": 1} | parameters).items():
            ros_arguments += ("-p", f"{name}:={value}")
        prelude = f"{FAST_DIAGNOSTICS}\n{prelude}"
        return self.start_module(f"ros.{role}_node", "--ros-args", *ros_arguments, prelude=prelude)

    def start_player(self, *arguments):
        return self.start_module("cli.main", "bag", "play", *arguments)

    def subscribe_to(self, message_class, topic, qos=100):
        """Return a list to which each received message is appended."""
        received_messages = []
        self.node.create_subscription(message_class, topic, received_messages.append, qos)
        return received_messages

    def wait_until(self, condition, action=lambda: None, period_seconds=0.3):
        """Spin until `condition()` is true, and return its value. Repeat `action` meanwhile."""
        deadline, next_action_time = time.monotonic() + TIMEOUT_SECONDS, 0.0
        while not (value := condition()):
            assert time.monotonic() < deadline, self.reports[-1:]
            if time.monotonic() >= next_action_time:
                action()
                next_action_time = time.monotonic() + period_seconds
            self.executor.spin_once(0.05)
        return value

    def wait_for_diagnostic(self, text="", action=lambda: None):
        """Wait for a new report whose message contains `text`, and return its values."""
        self.reports.clear()
        self.wait_until(lambda: self.reports and text in self.reports[-1].status[0].message, action)
        status = self.reports[-1].status[0]
        return {"level": status.level} | {entry.key: entry.value for entry in status.values}

    def call_service(self, service_class, name, request, role="search"):
        if (service := f"/{role}_node/{name}") not in self._clients:
            self._clients[service] = self.node.create_client(service_class, service)
        client = self._clients[service]
        self.wait_until(client.service_is_ready)
        future = client.call_async(request)
        self.wait_until(future.done)
        return future.result()

    def set_parameter(self, name, value):
        parameter = Parameter(name, value=value).to_parameter_msg()
        request = SetParameters.Request(parameters=[parameter])
        return self.call_service(SetParameters, "set_parameters", request).results[0]

    def change_state(self, label="", transition_id=0):
        request = ChangeState.Request()
        request.transition.label, request.transition.id = label, transition_id
        return self.call_service(ChangeState, "change_state", request).success

    def close(self):
        for process in self.processes:
            process.terminate()
        try:
            for process in self.processes:
                print(process.communicate(timeout=TIMEOUT_SECONDS)[1].decode())
        finally:
            for process in self.processes:
                process.kill()
            self.executor.shutdown()
            self.node.destroy_node()
            rclpy.shutdown(context=self.context)


class FakeCamera:
    """Publishes frames on `topic`, and collects the node's detections in `results`."""

    def __init__(self, harness, topic=CAMERA_TOPIC, output_topic=DETECTIONS_TOPIC, depth=1):
        self._harness, self._create_message = harness, create_image_message
        self.publisher = harness.node.create_publisher(Image, topic, depth)
        self.results = harness.subscribe_to(Detection2DArray, output_topic)

    def replace_publisher(self, message_class, topic, create_message, qos=1):
        """`create_message(content, header)` builds the messages of later frames."""
        self._harness.node.destroy_publisher(self.publisher)
        self.publisher = self._harness.node.create_publisher(message_class, topic, qos)
        self._create_message = create_message

    def publish_frame(self, content, stamp=None, frame_id="optical"):
        """Return the frame's stamp, which by default exceeds all earlier ones."""
        stamp = next(stamps) if stamp is None else stamp
        header = messages.create_header(stamp, frame_id)
        self.publisher.publish(self._create_message(content, header))
        return stamp

    def publish_and_wait(self, content, results=None):
        """Return the frame's result. It is resent, because frames are lost during discovery."""
        results, previous_stamp = self.results if results is None else results, next(stamps)
        self._harness.wait_until(self.publisher.get_subscription_count)
        self._harness.wait_until(
            lambda: results and messages.get_stamp(results[-1]) > previous_stamp,
            lambda: self.publish_frame(content),
            period_seconds=0.5,
        )
        return results[-1]


def assert_message_equal(message, expected):
    actual = read_detections(message, "node")
    assert actual.names == expected.names
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
