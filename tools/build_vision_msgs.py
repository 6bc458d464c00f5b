"""Generate vision_msgs and tf2_msgs into the virtual environment that holds the ROS wheels."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from hrldet_ros.io.definitions import TF2_MSGS, VISION_MSGS

PACKAGES = {"vision_msgs": ("4.1.1", VISION_MSGS), "tf2_msgs": ("0.36.0", TF2_MSGS)}
PACKAGE_XML_TEMPLATE = """<?xml version="1.0"?>
<package format="3">
  <name>@NAME@</name>
  <version>@VERSION@</version>
  <description>The messages of @NAME@ that hrldet_ros uses.</description>
  <maintainer email="maintainers@example.invalid">The hrldet_ros developers</maintainer>
  <license>Apache-2.0</license>
  <depend>geometry_msgs</depend>
  <depend>std_msgs</depend>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
"""
CMAKE_TEMPLATE = """cmake_minimum_required(VERSION 3.15)
project(@NAME@)
foreach(dependency ament_cmake rosidl_default_generators geometry_msgs std_msgs)
  find_package(${dependency} REQUIRED)
endforeach()
file(GLOB messages RELATIVE ${PROJECT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(@NAME@ ${messages} DEPENDENCIES geometry_msgs std_msgs)
ament_package()
"""


def main() -> None:
    prefix = Path(sys.prefix)
    # The wheels name the include directories of the machine that built them.
    includes = f'"{sysconfig.get_path("include")};{np.get_include()}"'
    for path in prefix.glob("share/*/cmake/*generator_pyExport.cmake"):
        path.write_text(re.sub(r'"/opt/python/[^"]*"', includes, path.read_text()))
    for package in PACKAGES:
        build_package(package, prefix)


def build_package(package: str, prefix: Path) -> None:
    version, definitions = PACKAGES[package]
    with tempfile.TemporaryDirectory() as directory:
        source, build = Path(directory), Path(directory, "build")
        (source / "msg").mkdir()
        for name, template in (
            ("package.xml", PACKAGE_XML_TEMPLATE),
            ("CMakeLists.txt", CMAKE_TEMPLATE),
        ):
            text = template.replace("@NAME@", package).replace("@VERSION@", version)
            (source / name).write_text(text)
        for name, fields in definitions.items():
            (source / f"msg/{name}.msg").write_text(fields + "\n")
        options = [f"-DCMAKE_INSTALL_PREFIX={prefix}", f"-DPython3_EXECUTABLE={sys.executable}"]
        prefix_variables = dict.fromkeys(("AMENT_PREFIX_PATH", "CMAKE_PREFIX_PATH"), str(prefix))
        environment = os.environ | prefix_variables
        for arguments in (
            ["-S", source, "-B", build, "-Wno-dev", "-DBUILD_TESTING=OFF", *options],
            ["--build", build, "--target", "install", "--parallel", str(os.cpu_count())],
        ):
            command = ["cmake", *arguments]
            subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
