"""The launch file under the real `ros2 launch`, and the start of a bag's playback."""

import importlib.util
import os
import shutil
import signal
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

pytest.importorskip("rclpy")
from ros_harness import TIMEOUT_SECONDS
from vision_msgs.msg import Detection2DArray

from hrldet_ros.data import synthetic_flight
from hrldet_ros.io import messages
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.sources import open_source

ROOT = Path(__file__).parents[2]
EXECUTABLES = {
    "hrldet": "cli.main",
    "search_node": "ros.search_node",
    "router_node": "ros.router_node",
}


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """Return the path of a bag with three frames, and the stamp of the first."""
    path = tmp_path_factory.mktemp("bag") / "flight"
    write_bag(path, synthetic_flight.TOPICS, synthetic_flight.generate_flight_messages(3))
    with open_source(path) as source:
        return path, next(iter(source.frames)).stamp


class Workspace:
    """An install prefix with this checkout, as colcon lays it out."""

    def __init__(self, harness, prefix):
        self._harness, self._prefix, self._marker = harness, prefix, uuid.uuid4().hex
        for name, module in EXECUTABLES.items():
            code = f"from hrldet_ros.{module} import main\nmain()"
            self.install_executable("hrldet_ros", name, code)
        (prefix / "share/hrldet_ros").symlink_to(ROOT)

    def install_executable(self, package, name, code):
        executable = self._prefix / "lib" / package / name
        index_entry = self._prefix / "share/ament_index/resource_index/packages" / package
        for path in (executable, index_entry):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755)
        executable.write_text(f"#!{sys.executable}\n{code}\n")

    def start_launch(self, *arguments):
        prefixes = os.pathsep.join([str(self._prefix), os.environ["AMENT_PREFIX_PATH"]])
        environment = os.environ | {"AMENT_PREFIX_PATH": prefixes, "TEST_MARKER": self._marker}
        command = ["sh", "-c", 'exec "$@" >&2', "sh", "env", "--default-signal=INT"]
        command += ["ros2", "launch", ROOT / "launch/drone.launch.py", *arguments]
        return self._harness.start_process(*command, env=environment)

    def find_processes(self):
        """Return the ids of the running processes that `start_launch` started, directly or not."""
        process_ids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._marker.encode() in path.read_bytes():
                    process_ids.append(int(path.parent.name))
        return process_ids


@pytest.fixture
def workspace(harness, tmp_path):
    if not (importlib.util.find_spec("launch_ros") and shutil.which("ros2")):
        pytest.skip("this needs ROS 2's launch tools")
    workspace = Workspace(harness, tmp_path / "install")
    yield workspace
    for process_id in workspace.find_processes():
        with suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGKILL)


def subscribe_to_detections(harness, *roles):
    return [harness.subscribe_to(Detection2DArray, f"/hrldet/{role}/detections") for role in roles]


def test_player_waits_for_a_node_that_starts_late(harness, router, bag, monkeypatch):
    bag_path, first_stamp = bag
    received = subscribe_to_detections(harness, "search", "router")
    monkeypatch.setenv("HRLDET_LAUNCHED_NODES", "search_node router_node")
    harness.start_module("ros.search_node")  # With the default period of diagnostics.
    player = harness.start_player(bag_path)
    assert any(b"waiting for" in line and b"router_node" in line for line in player.stderr)
    harness.start_module("ros.router_node")
    harness.wait_until(lambda: all(received))
    assert [messages.get_stamp(results[0]) for results in received] == [first_stamp] * 2


@pytest.mark.parametrize("parameters", [{}, {"autostart": False}], ids=["idle", "unconfigured"])
def test_player_does_not_wait_for_a_node_that_needs_no_frames(
    harness, router, bag, parameters, monkeypatch
):
    bag_path, first_stamp = bag
    (received,) = subscribe_to_detections(harness, "search")
    monkeypatch.setenv("HRLDET_LAUNCHED_NODES", "search_node router_node")
    harness.start_module("ros.search_node")  # With the default period of diagnostics.
    harness.start_node(role="router", **parameters)
    player = harness.start_player(bag_path)
    harness.wait_until(lambda: received)
    assert messages.get_stamp(received[0]) == first_stamp
    assert b"timeout" not in player.stderr.read()


def test_both_launched_nodes_get_the_first_frame(harness, router, workspace, bag):
    bag_path, first_stamp = bag
    received = subscribe_to_detections(harness, "search", "router")
    launch = workspace.start_launch(f"bag:={bag_path}")
    harness.wait_until(lambda: all(received))
    assert [messages.get_stamp(results[0]) for results in received] == [first_stamp] * 2
    launch.send_signal(signal.SIGINT)
    assert launch.wait(TIMEOUT_SECONDS) == 0
    assert not workspace.find_processes()


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("rviz:=true", "the package rviz2 is not installed"),
        ("conf:=high", "conf:=high is not a number"),
        ("params:=missing.yaml", "params:=missing.yaml is not a file"),
        ("bag:=missing", "missing does not exist"),
        ("model:=missing", "missing is neither a shipped model"),
        ("library:=missing", "router_node-2 failed with exit status 1"),
    ],
)
def test_failed_start_leaves_no_process(workspace, bag, argument, expected):
    if argument == "rviz:=true" and shutil.which("rviz2"):
        pytest.skip("RViz is installed")
    launch = workspace.start_launch(f"bag:={bag[0]}", argument)
    assert expected in launch.communicate(timeout=TIMEOUT_SECONDS)[1].decode()
    assert (launch.returncode, workspace.find_processes()) == (1, [])


@pytest.mark.parametrize(("package", "name"), [("rviz2", "rviz2"), ("hrldet_ros", "hrldet")])
def test_crash_at_startup_stops_all_processes(workspace, bag, package, name):
    workspace.install_executable("rviz2", "rviz2", "import time; time.sleep(600)")
    workspace.install_executable(package, name, "raise SystemExit(7)")
    launch = workspace.start_launch(f"bag:={bag[0]}", "rviz:=true")
    assert "failed with exit status 7" in launch.communicate(timeout=TIMEOUT_SECONDS)[1].decode()
    assert (launch.returncode, workspace.find_processes()) == (1, [])


def test_node_that_crashes_after_startup_is_restarted(harness, workspace):
    launch = workspace.start_launch("nodes:=search")
    harness.wait_for_diagnostic("nobody publishes")
    (first_id,) = set(workspace.find_processes()) - {launch.pid}
    os.kill(first_id, signal.SIGKILL)
    harness.wait_until(lambda: set(workspace.find_processes()) - {launch.pid, first_id})
    harness.wait_for_diagnostic("nobody publishes")
    assert launch.poll() is None
