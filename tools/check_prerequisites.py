"""Exit with the install command if this machine lacks anything that `make setup` needs.

Usage: check_prerequisites.py system|wheels, with the interpreter that .venv will use.
It uses only the standard library, and runs on Python versions that the package does not support.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

MIN_PYTHON = (3, 10)
VERSION_FILE = Path(__file__).parents[1] / ".python-version"
OPENCV_LIBRARIES = {
    "libGL.so.1": "libgl1",
    "libgthread-2.0.so.0": "libglib2.0-0",
    "libxcb.so.1": "libxcb1",
}
"""The shared libraries that OpenCV's wheel links against, and their Debian packages."""
ROS_MODULES = ("rclpy", "diagnostic_msgs", "nav_msgs", "vision_msgs", "visualization_msgs")


def can_load_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


def can_run(command: str) -> bool:
    """A name on PATH is not enough: a pyenv shim exists for the programs of every version."""
    try:
        subprocess.run([*shlex.split(command), "--version"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def check_python_version() -> None:
    max_version = VERSION_FILE.read_text().strip()
    if not MIN_PYTHON <= sys.version_info[:2] <= tuple(map(int, max_version.split("."))):
        sys.exit(
            f"error: {sys.executable} is Python {sysconfig.get_python_version()}; expected "
            f"{MIN_PYTHON[0]}.{MIN_PYTHON[1]} to {max_version}.\n"
            f"With PYTHON unset and no ROS sourced, make setup finds or downloads {max_version}."
        )


def find_missing_packages(builds_messages: bool) -> dict[str, str]:
    """Map each missing prerequisite to the Debian package that provides it."""
    python = f"python{sysconfig.get_python_version()}"
    missing = {
        library: package
        for library, package in OPENCV_LIBRARIES.items()
        if not can_load_library(library)
    }
    if not can_import("ensurepip"):
        missing["Python's ensurepip module"] = f"{python}-venv"
    if builds_messages:
        if not can_run("cmake"):
            missing["CMake"] = "cmake"
        for language, variable, default in (("C", "CC", "cc"), ("C++", "CXX", "c++")):
            if not can_run(os.environ.get(variable) or default):
                missing[f"a {language} compiler"] = "build-essential"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            missing["Python.h"] = f"{python}-dev"
    if distribution := os.environ.get("ROS_DISTRO"):
        for module in ROS_MODULES:
            if not can_import(module):
                missing[module] = f"ros-{distribution}-{module.replace('_', '-')}"
    return missing


def main() -> None:
    check_python_version()
    if missing := find_missing_packages(builds_messages=sys.argv[1] == "wheels"):
        packages = " ".join(dict.fromkeys(missing.values()))
        sys.exit(
            f"error: not installed: {', '.join(missing)}. On Debian or Ubuntu, run:\n"
            f"  sudo apt-get update && sudo apt-get install {packages}"
        )


if __name__ == "__main__":
    main()
