"""`hrldet doctor`. test/ros/test_dds.py covers its DDS check on the installed middleware."""

import sys

import torch

from hrldet_ros.diagnostics import environment_checks
from hrldet_ros.diagnostics.dds_check import Probe
from hrldet_ros.io import dds
from hrldet_ros.runtime import selection


def test_each_problem_has_a_suggestion(run_cli, detector, fp32_detector, tmp_path, monkeypatch):
    """On a simulated Jetson with a low power mode, a CPU build of torch and no TensorRT."""
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'; echo 2\n")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(environment_checks, "TEGRA_RELEASE", tmp_path / "release")
    monkeypatch.setattr(environment_checks, "_RUN_COUNT", 1)
    monkeypatch.setattr(environment_checks, "run_probe", lambda: Probe("rmw_fastrtps", 2, 500_000))
    monkeypatch.setattr(dds, "has_shared_memory_capacity", lambda: True)
    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    for name in dds.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    output = run_cli("doctor", "--frame", "640x360", status=1)
    for expected in (
        "ok  JetPack   6 (L4T 36.4.3)",
        "FIX Power     15W",
        f"={dds.PROFILE} where you start the camera driver",
        "cannot use the GPU\n              -> install a CUDA build",
        "FIX TensorRT  TensorRT is missing",
        "ok  torch",
        "ok  onnx ",
        "ok  onnx-int8",
        "ok  auto      is onnx-int8",
    ):
        assert expected in output
    assert output.count("FIX") == output.count("->")
