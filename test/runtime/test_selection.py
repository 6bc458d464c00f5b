"""The candidates of `resolve_runtime`, on simulated machines."""

import sys
from types import SimpleNamespace
from typing import get_args

import pytest
import torch

from hrldet_ros import HrldetError
from hrldet_ros.config.choices import Runtime
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.runtime import selection
from hrldet_ros.runtime.selection import RUNTIMES, resolve_runtime

INT8_MODEL = ModelSpec(labels=("car",), int8=True)
FP32_MODEL = ModelSpec(labels=("car",))
TEACHER_MODEL = INT8_MODEL.with_changes("test", search={"policy": "teacher"})
PAPER_MODEL = INT8_MODEL.with_changes("test", preset="paper")
CPU_RUNTIMES = ["onnx-int8", "onnx", "torch"]


@pytest.fixture
def simulate_machine(monkeypatch):
    def patch_machine(has_gpu=True, torch_has_cuda=True, tensorrt_version="10.3.0"):
        monkeypatch.setattr(selection, "has_gpu", lambda: has_gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_has_cuda)
        tensorrt = tensorrt_version and SimpleNamespace(__version__=tensorrt_version)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)

    return patch_machine


def list_candidates(name, spec=None):
    return [runtime.name for runtime in resolve_runtime(name, spec)]


@pytest.mark.parametrize(
    ("machine", "spec", "expected"),
    [
        ({}, None, ["tensorrt", "cuda", *CPU_RUNTIMES]),
        ({"tensorrt_version": "10.13.2"}, INT8_MODEL, ["tensorrt", "cuda", *CPU_RUNTIMES]),
        ({"tensorrt_version": "8.6.1"}, INT8_MODEL, ["cuda", *CPU_RUNTIMES]),
        ({"tensorrt_version": None}, INT8_MODEL, ["cuda", *CPU_RUNTIMES]),
        ({"torch_has_cuda": False}, INT8_MODEL, CPU_RUNTIMES),
        ({"has_gpu": False}, INT8_MODEL, CPU_RUNTIMES),
        ({}, FP32_MODEL, ["tensorrt", "cuda", "onnx", "torch"]),
        ({}, TEACHER_MODEL, ["cuda", "torch"]),
        ({"has_gpu": False}, PAPER_MODEL, ["torch"]),
    ],
)
def test_auto_lists_the_usable_runtimes_fastest_first(simulate_machine, machine, spec, expected):
    simulate_machine(**machine)
    assert list_candidates("auto", spec) == expected


def test_a_named_runtime_is_the_only_candidate(simulate_machine):
    simulate_machine()
    assert {"auto", *RUNTIMES} == set(get_args(Runtime))
    for name in RUNTIMES:
        assert list_candidates(name, INT8_MODEL) == [name]
    assert list_candidates("onnx-int8", FP32_MODEL) == ["onnx"]


@pytest.mark.parametrize(
    ("machine", "name", "spec", "message"),
    [
        ({}, "gpu", None, "unknown runtime 'gpu'; choose auto, tensorrt, cuda"),
        ({"has_gpu": False}, "cuda", None, "install the NVIDIA driver"),
        ({"torch_has_cuda": False}, "cuda", None, "install a CUDA build"),
        ({"tensorrt_version": None}, "tensorrt", None, "pip install tensorrt"),
        ({"tensorrt_version": "10.2.0"}, "tensorrt", None, r"older than 10\.3"),
        ({"has_gpu": False, "tensorrt_version": None}, "tensorrt", None, "driver.*; and TensorRT"),
        ({}, "onnx", TEACHER_MODEL, "has no export; use the torch or the cuda runtime"),
        ({}, "tensorrt", PAPER_MODEL, "has no export; use the torch or the cuda runtime"),
    ],
)
def test_an_unusable_runtime_is_explained(simulate_machine, machine, name, spec, message):
    simulate_machine(**machine)
    with pytest.raises(HrldetError, match=message):
        resolve_runtime(name, spec)


def test_an_unused_gpu_is_reported_only_if_there_is_one(simulate_machine):
    simulate_machine(torch_has_cuda=False)
    assert "cannot use the GPU: install a CUDA build" in selection.describe_unused_gpu()
    simulate_machine(has_gpu=False, torch_has_cuda=False)
    assert selection.describe_unused_gpu() == ""
