"""The Fast DDS profiles on the installed middleware, and the DDS check of `hrldet doctor`."""

import json
import os
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from hrldet_ros.diagnostics import dds_check
from hrldet_ros.diagnostics.dds_check import Probe, check_dds, run_probe
from hrldet_ros.io import dds

FULL_HD_BYTES = 3 * 1920 * 1080
OLD_VARIABLE, NEW_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
MEASURE_BUFFERS_SCRIPT = """
import json
from hrldet_ros.ros.context import open_plain_node
from hrldet_ros.ros.dds_probe import measure_buffers
with open_plain_node("measured"):
    print(json.dumps(measure_buffers()))
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (*dds.VARIABLES, "RMW_IMPLEMENTATION"):
        monkeypatch.setenv(name, "")  # Records the value to restore, also where there was none.
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def installed_version():
    utilities = pytest.importorskip("rclpy.utilities")
    utilities.get_rmw_implementation_identifier()
    if not (dds.has_shared_memory_capacity() and (version := dds.get_loaded_fast_dds_version())):
        pytest.skip("this needs Fast DDS, and 128 MB in /dev/shm")
    return version


def list_elements(path):
    root = ElementTree.parse(path).getroot()
    return [(e.tag.rpartition("}")[2], e.attrib, (e.text or "").strip()) for e in root.iter()]


def test_profiles_differ_only_in_writer_timing():
    driver, old, new = map(list_elements, (dds.PROFILE, *dds.NODE_PROFILES.values()))
    assert old[: len(driver)] == driver
    assert "times" not in [name for name, _, _ in driver]
    differences = {(a[0], b[0]) for a, b in zip(old, new, strict=True) if a != b}
    assert differences == {("heartbeatPeriod", "heartbeat_period")}


@pytest.mark.parametrize(
    ("version", "environment", "expected"),
    [
        (2, {}, {OLD_VARIABLE: dds.NODE_PROFILES[2]}),
        (2, {OLD_VARIABLE: ""}, {OLD_VARIABLE: dds.NODE_PROFILES[2]}),
        (2, {OLD_VARIABLE: dds.PROFILE}, {OLD_VARIABLE: dds.NODE_PROFILES[2]}),
        (2, {OLD_VARIABLE: "user.xml"}, {OLD_VARIABLE: "user.xml"}),
        (2, {NEW_VARIABLE: "a.xml"}, {NEW_VARIABLE: "a.xml", OLD_VARIABLE: dds.NODE_PROFILES[2]}),
        (3, {}, {NEW_VARIABLE: dds.NODE_PROFILES[3]}),
        (3, {OLD_VARIABLE: dds.PROFILE}, {NEW_VARIABLE: dds.NODE_PROFILES[3]}),
        (3, {OLD_VARIABLE: "user.xml"}, {OLD_VARIABLE: "user.xml"}),
        (3, {NEW_VARIABLE: "user.xml"}, {NEW_VARIABLE: "user.xml"}),
    ],
)
def test_node_profile_is_selected_unless_the_user_has_one(version, environment, expected):
    os.environ.update({name: str(path) for name, path in environment.items()})
    dds.select_node_profile(version)
    actual = {name: os.environ[name] for name in dds.VARIABLES if name in os.environ}
    assert actual == {name: str(path) for name, path in expected.items()}


@pytest.mark.parametrize("variable", [None, *dds.VARIABLES])
def test_middleware_accepts_the_node_profile(installed_version, variable, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, str(dds.PROFILE))
    child = subprocess.run(
        [sys.executable, "-c", MEASURE_BUFFERS_SCRIPT], capture_output=True, text=True
    )
    assert (child.returncode, child.stderr) == (0, "")
    assert json.loads(child.stdout)["segment_bytes"] >= 32 << 20


def test_check_measures_the_active_profile(installed_version, tmp_path, monkeypatch):
    variable = dds.get_profile_variables(installed_version)[0]
    export = f"export {variable}={dds.PROFILE} where"
    assert check_dds(run_probe(), FULL_HD_BYTES)[1].startswith(export)

    monkeypatch.setenv(variable, str(dds.PROFILE))
    probe = run_probe()
    assert check_dds(probe, 4 * FULL_HD_BYTES)[1] == ""
    assert "segment_size is at least 199065600" in check_dds(probe, 16 * FULL_HD_BYTES)[1]

    unused_transport = dds.PROFILE.read_text().replace(' is_default_profile="true"', "")
    (profile := tmp_path / "user.xml").write_text(unused_transport)
    monkeypatch.setenv(variable, str(profile))
    assert "less than a frame" in check_dds(run_probe(), FULL_HD_BYTES)[0]

    other_version = dds.NODE_PROFILES[5 - installed_version]
    monkeypatch.setenv(variable, str(other_version))
    text, suggestion = check_dds(run_probe(), FULL_HD_BYTES)
    assert f"rejects {other_version}: Invalid element" in text
    assert export in suggestion


def test_check_names_a_variable_that_fast_dds_2_ignores(monkeypatch):
    monkeypatch.setenv(NEW_VARIABLE, str(dds.PROFILE))
    monkeypatch.setattr(dds, "has_shared_memory_capacity", lambda: True)
    text, suggestion = check_dds(Probe("rmw_fastrtps_cpp", 2, 549_408), FULL_HD_BYTES)
    assert f"it ignores {NEW_VARIABLE}" in text
    assert suggestion.startswith(f"export {OLD_VARIABLE}=")


def test_probe_reads_the_size_of_a_udp_receive_buffer():
    pytest.importorskip("rclpy")
    from hrldet_ros.ros.dds_probe import measure_buffers

    with socket.socket(type=socket.SOCK_DGRAM) as unbound:
        unbound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 30)
        expected = unbound.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        assert measure_buffers()["receive_buffer_bytes"] == expected


def test_cyclone_dds_needs_rmem_default_as_well_as_rmem_max(tmp_path, monkeypatch):
    measured = Probe("rmw_cyclonedds_cpp", receive_buffer_bytes=2 << 20)
    assert "net.core.rmem_default=24883200" in check_dds(measured, FULL_HD_BYTES)[1]
    assert check_dds(measured._replace(receive_buffer_bytes=24883200), FULL_HD_BYTES)[1] == ""

    (tmp_path / "rmem_max").write_text("24883200\n")
    (tmp_path / "rmem_default").write_text("212992\n")
    monkeypatch.setattr(dds_check, "_SOCKET_LIMITS", tmp_path)
    text, suggestion = check_dds(Probe("rmw_cyclonedds_cpp", start_error="?"), FULL_HD_BYTES)
    assert "by default it gets 2097152 bytes" in text
    assert "rmem_default" in suggestion


def test_middleware_start_failure_is_reported(monkeypatch):
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_missing_cpp")
    text, suggestion = check_dds(run_probe(), FULL_HD_BYTES)
    assert text.startswith("rmw_missing_cpp does not start: ")
    assert "RMW_IMPLEMENTATION" in suggestion
