"""`hrldet doctor`: checks of ROS, DDS, the GPU and each runtime, with a suggestion per failure."""

import importlib.metadata
import os
import re
import shutil
import statistics
import subprocess
import sys
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.diagnostics.dds_check import check_dds, run_probe
from hrldet_ros.pipeline.loading import load
from hrldet_ros.runtime import parity, selection
from hrldet_ros.runtime.samples import create_synthetic_frames

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_ROS_PACKAGES = "rclpy, vision_msgs.msg, diagnostic_msgs.msg, visualization_msgs.msg"
_RUN_COUNT = 15


class CheckResult(NamedTuple):
    topic: str
    text: str
    suggestion: str = ""
    """Empty if the check passed."""

    def __str__(self) -> str:
        line = f"{'FIX' if self.suggestion else 'ok':4}{self.topic:10}{self.text}"
        return f"{line}\n{'':14}-> {self.suggestion}" if self.suggestion else line


def check_environment(model: str, size: tuple[int, int]) -> Iterator[CheckResult]:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numpy")]
    versions = [sys.version.split()[0], *versions, f"OpenCV {cv2.__version__}"]
    yield CheckResult("Python", ", ".join(versions))
    yield _check_ros()
    yield CheckResult("DDS", *check_dds(run_probe(), 3 * size[0] * size[1]))
    yield from _check_jetson()
    yield from _check_gpu()
    yield from _check_runtimes(model, size)


def _run_command(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def _check_ros() -> CheckResult:
    child = _run_command(sys.executable, "-c", f"import {_ROS_PACKAGES}")
    if child.returncode == 0:
        distribution = os.environ.get("ROS_DISTRO", "from wheels")
        return CheckResult("ROS", f"{distribution}, with {_ROS_PACKAGES}")
    suggestion = "source ROS 2 and run `rosdep install --from-paths . -y`. Only the nodes need it"
    return CheckResult("ROS", child.stderr.strip().rpartition("\n")[2], suggestion)


def _check_jetson() -> Iterator[CheckResult]:
    release = TEGRA_RELEASE.exists() and re.search(r"R(\d+)\D+([\d.]+)", TEGRA_RELEASE.read_text())
    if not release:
        yield CheckResult("JetPack", "this is not a Jetson")
        return
    major = int(release[1])
    name = "7" if major >= 38 else "6" if major >= 36 else "5 or older"
    suggestion = "flash JetPack 6.1 or later, which has TensorRT 10.3" if major < 36 else ""
    yield CheckResult("JetPack", f"{name} (L4T {major}.{release[2]})", suggestion)
    output = _run_command("nvpmodel", "-q").stdout if shutil.which("nvpmodel") else ""
    mode = match[1].strip() if (match := re.search(r"Power Mode:(.+)", output)) else "unknown"
    suggestion = "if the power supply allows, choose MAXN (`sudo nvpmodel -p --verbose` lists all)"
    yield CheckResult("Power", mode, "" if "MAXN" in mode else suggestion)


def _check_gpu() -> Iterator[CheckResult]:
    if not selection.has_gpu():
        suggestion = "install nvidia-jetpack, and add the user to the groups video and render"
        yield CheckResult("CUDA", "no NVIDIA GPU found", suggestion * TEGRA_RELEASE.exists())
        yield CheckResult("TensorRT", "not needed without a GPU")
        return
    try:
        selection.check_cuda()
    except HrldetError as error:
        yield CheckResult("CUDA", error.problem, error.suggestion)
    else:
        import torch

        from hrldet_ros.runtime import gpu

        yield CheckResult("CUDA", f"{torch.version.cuda} on {gpu.get_device_name()}")
    try:
        yield CheckResult("TensorRT", selection.import_tensorrt().__version__)
    except HrldetError as error:
        yield CheckResult("TensorRT", error.problem, error.suggestion)


def _check_runtimes(model: str, size: tuple[int, int]) -> Iterator[CheckResult]:
    """Time each available runtime on a synthetic frame, and compare it with torch on the CPU.

    The comparison has no zoom, since rounding can move a window, and with it many boxes.
    """
    (frame,) = create_synthetic_frames(size, 1)
    expected = load(model, "torch", zooms=0)(frame, 0.0)
    runtimes = selection.resolve_runtime("auto", ModelDirectory.find(model).spec)
    for name, _, _, precision in reversed(runtimes):
        try:
            detector = load(model, name)
            no_zoom = detector.spec.search.with_changes(model, zooms=0)
            actual = detector(frame, 0.0, search_config=no_zoom)
            error = parity.compute_detections_error(expected, actual)
            seconds = timeit.repeat(partial(detector, frame), number=1, repeat=_RUN_COUNT)
            parity.check_errors([error], "int8" if precision == "int8" else "fp16", name)
        except (HrldetError, RuntimeError) as failure:
            suggestion = "empty the cache directory and retry; if it fails, set another `runtime`"
            yield CheckResult(name, f"{failure!s:.400}", suggestion)
            continue
        ms = 1000 * statistics.median(seconds)
        text = f"{ms:.1f} ms at {size[0]}x{size[1]}, within {error:.4f} of torch"
        yield CheckResult(name, text, detector(frame).suggestion)
    yield CheckResult("auto", f"is {runtimes[0].name}")
