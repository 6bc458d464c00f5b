"""`make setup` on a copy of its scripts, with a PATH that the test controls and no downloads."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = os.path.realpath(sys._base_executable)
VERSION = sysconfig.get_python_version()
SYSTEM_PROGRAMS = ("bash", "dirname", "find", "grep", "make", "mktemp", "rm", "touch", "uname")
BUILD_PROGRAMS = ("cmake", "cc", "c++")
VENV_WITHOUT_PIP = """
import runpy, sys
sys.path.remove(__file__.rpartition("/")[0])
sys.argv.append("--without-pip")
runpy.run_module("venv", run_name="__main__")
"""

pytestmark = pytest.mark.skipif(
    sysconfig.get_platform() != "linux-x86_64" or Path("/etc/nv_tegra_release").exists(),
    reason="these tests simulate an x86-64 Linux machine",
)


class FakeMachine:
    """A checkout whose .python-version is the running version, and a directory that is PATH."""

    def __init__(self, directory):
        self.checkout, self.bin = directory / "my checkout", directory / "bin"
        self.venv = self.checkout / ".venv"
        shutil.copytree(ROOT / "tools", self.checkout / "tools")
        shutil.copy(ROOT / "Makefile", self.checkout)
        (self.checkout / ".python-version").write_text(f"{VERSION}\n")
        for name in ("setup.py", "tools/build_vision_msgs.py", "tools/keep_system.py"):
            (self.checkout / name).write_text("")
        self.bin.mkdir()
        for name in SYSTEM_PROGRAMS:
            (self.bin / name).symlink_to(shutil.which(name))
        for name in BUILD_PROGRAMS:
            self.add_program(name, "true")
        # The real `venv` module runs, with a pip that only logs its arguments.
        self.modules, self.pip_log = directory / "modules", directory / "pip.log"
        self.modules.mkdir()
        self.add_module("ensurepip")
        self.add_module("venv", VENV_WITHOUT_PIP)
        logger = f"print(*sys.argv[1:], file=open({str(self.pip_log)!r}, 'a'))"
        self.add_module("pip", f"import sys\nif __name__ == '__main__': {logger}")

    def add_module(self, name, source=""):
        (self.modules / f"{name}.py").write_text(source)

    def add_program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def add_python(self, name=f"python{VERSION}"):
        (self.bin / name).symlink_to(PYTHON)

    def add_ros(self):
        for name in ("rclpy", "diagnostic_msgs", "nav_msgs", "vision_msgs", "visualization_msgs"):
            self.add_module(name)

    def run_setup(self, succeeds=True, **variables):
        environment = {"PATH": str(self.bin), "PYTHONPATH": str(self.modules), **variables}
        result = subprocess.run(
            ["make", "setup"], cwd=self.checkout, env=environment, capture_output=True, text=True
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr

    def list_installs(self):
        return self.pip_log.read_text().splitlines() if self.pip_log.exists() else []

    def get_venv_python(self):
        return os.path.realpath(self.venv / "bin/python")


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path)


def test_setup_ignores_a_python3_of_another_version_and_installs_once(machine):
    machine.add_program("python3", "exit 1")
    machine.add_python()
    machine.run_setup()
    machine.run_setup()
    assert machine.get_venv_python() == PYTHON
    assert len(machine.list_installs()) == 1
    assert "tools/ros_wheels.txt" in machine.list_installs()[0]


def test_changed_dependencies_update_the_venv_without_replacing_it(machine):
    machine.add_python()
    machine.run_setup()
    (user_file := machine.venv / "installed_by_user").touch()
    os.utime(machine.venv / "ready", (0, 0))
    machine.run_setup()
    assert len(machine.list_installs()) == 2 and user_file.exists()


def test_explicit_python_stays_in_use_in_later_commands(machine):
    machine.run_setup(PYTHON=PYTHON)
    assert machine.run_setup() == ""


def test_missing_python_comes_from_uv(machine):
    machine.add_program(f"python{VERSION}", "exit 127")  # A pyenv shim of an absent version.
    find = f'test -e installed && echo "{PYTHON}"'
    machine.add_program("uv", f"case $2 in install) touch installed;; find) {find};; esac")
    machine.run_setup()
    assert machine.get_venv_python() == PYTHON


@pytest.mark.parametrize("has_uv", [True, False])
def test_failure_to_get_python_suggests_install_commands(machine, has_uv):
    if has_uv:
        machine.add_program("uv", "exit 2")
    output = machine.run_setup(succeeds=False)
    assert f"uv python install {VERSION}" in output and "make setup PYTHON=" in output
    assert not machine.venv.exists()


def test_unsupported_python_is_refused_before_the_venv_is_touched(machine):
    machine.run_setup(PYTHON=PYTHON)
    (machine.checkout / ".python-version").write_text("3.9\n")
    output = machine.run_setup(succeeds=False, PYTHON=PYTHON)
    assert f"is Python {VERSION}; expected 3.10 to 3.9" in output
    assert len(machine.list_installs()) == 1 and (machine.venv / "ready").exists()


def test_all_missing_system_packages_are_named_before_any_install(machine):
    machine.add_python()
    (machine.bin / "c++").unlink()
    machine.add_program("cmake", "exit 127")  # A pyenv shim of another version's program.
    machine.add_module(
        "ctypes", "def CDLL(name):\n    if name == 'libGL.so.1':\n        raise OSError(name)"
    )
    output = machine.run_setup(succeeds=False)
    assert "sudo apt-get install libgl1 cmake build-essential\n" in output
    assert not machine.list_installs() and not machine.venv.exists()


@pytest.mark.parametrize("old_python", ["exit 127", "echo cpython-315-x86_64-linux-gnu"])
def test_venv_of_a_deleted_or_other_python_is_replaced(machine, old_python):
    machine.add_python()
    machine.add_program("old_python", old_python)
    (machine.venv / "bin").mkdir(parents=True)
    (machine.venv / "bin/python").symlink_to(machine.bin / "old_python")
    (machine.venv / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
    assert "Replacing .venv" in machine.run_setup()
    assert machine.get_venv_python() == PYTHON


def test_sourced_ros_keeps_its_python_behind_a_shim_that_reads_the_version_file(machine):
    (machine.checkout / ".python-version").write_text("3.99\n")
    machine.add_program("python3", f'test -e .python-version && exit 127\nexec "{PYTHON}" "$@"')
    machine.add_ros()
    machine.run_setup(ROS_DISTRO="jazzy")
    assert machine.get_venv_python() == PYTHON
    assert "include-system-site-packages = true" in (machine.venv / "pyvenv.cfg").read_text()
    assert machine.list_installs()[0].endswith("--constraint .venv/constraints.txt")


def test_incomplete_ros_is_named(machine):
    machine.add_python("python3")
    machine.add_ros()
    machine.add_module("vision_msgs", "raise ImportError")
    output = machine.run_setup(succeeds=False, ROS_DISTRO="humble")
    assert "apt-get install ros-humble-vision-msgs\n" in output


def test_sourced_ros_replaces_the_wheels_but_not_the_reverse(machine):
    machine.add_python("python3")
    machine.add_ros()
    machine.run_setup()
    assert "Replacing .venv" in machine.run_setup(ROS_DISTRO="jazzy")
    assert "none is sourced now" in machine.run_setup(succeeds=False)
    assert (machine.venv / "constraints.txt").exists() and (machine.venv / "ready").exists()


def test_pip_accepts_the_pinned_python_and_names_it_on_a_newer_one():
    pinned_version = (ROOT / ".python-version").read_text().strip()
    major, minor = map(int, pinned_version.split("."))
    with mock.patch("setuptools.setup") as setup:
        with mock.patch.object(sys, "version_info", (major, minor, 0)):
            runpy.run_path(str(ROOT / "setup.py"))
        with (
            mock.patch.object(sys, "version_info", (major, minor + 1, 0)),
            pytest.raises(SystemExit, match=f"python{pinned_version} -m venv"),
        ):
            runpy.run_path(str(ROOT / "setup.py"))
    assert setup.call_args.kwargs["python_requires"] == f">=3.10,<{major}.{minor + 1}"
