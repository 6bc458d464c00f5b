"""The runtimes, what each one requires, and the order in which `auto` tries them."""

import ctypes
import importlib
from typing import Any, Literal, NamedTuple

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Precision
from hrldet_ros.config.model_directory import ModelSpec

TENSORRT_INSTALLATION = "`pip install tensorrt`, or on a Jetson `sudo apt install nvidia-jetpack`"
_MIN_TENSORRT_VERSION = (10, 3)


class RuntimeSpec(NamedTuple):
    name: str
    backend: Literal["tensorrt", "torch", "onnx"]
    device: Literal["cuda", "cpu"]
    precision: Precision
    """The lowest that it may compute in."""


_FASTEST_FIRST = (
    RuntimeSpec("tensorrt", "tensorrt", "cuda", "int8"),
    RuntimeSpec("cuda", "torch", "cuda", "fp16"),
    RuntimeSpec("onnx-int8", "onnx", "cpu", "int8"),
    RuntimeSpec("onnx", "onnx", "cpu", "fp32"),
    RuntimeSpec("torch", "torch", "cpu", "fp32"),
)
RUNTIMES = {runtime.name: runtime for runtime in _FASTEST_FIRST}


def resolve_runtime(name: str, spec: ModelSpec | None = None) -> list[RuntimeSpec]:
    """The runtimes to try for `name`, in order: one, unless `name` is `auto`.

    With `spec`, only those that can run that model. `onnx-int8` is `onnx` if it has no INT8 ranges.
    """
    obstacle = describe_export_obstacle(spec) if spec else ""
    lacks_int8 = spec and not spec.int8
    if name == "auto":
        return [
            runtime
            for runtime in _FASTEST_FIRST
            if not (obstacle and runtime.backend != "torch")
            and not (lacks_int8 and runtime.name == "onnx-int8")
            and not describe_missing_requirement(runtime.name)
        ]
    if name not in RUNTIMES:
        raise HrldetError(f"unknown runtime {name!r}; choose auto, {', '.join(RUNTIMES)}")
    if problem := describe_missing_requirement(name):
        raise HrldetError(problem)
    if obstacle and RUNTIMES[name].backend != "torch":
        raise HrldetError(f"{obstacle}; use the torch or the cuda runtime")
    return [RUNTIMES["onnx" if lacks_int8 and name == "onnx-int8" else name]]


def describe_export_obstacle(spec: ModelSpec) -> str:
    """Why only eager torch can run this model, or an empty string."""
    if spec.preset == "paper":
        return "the paper preset's crops depend on the search, so it has no export"
    is_teacher = spec.search.policy == "teacher"
    return "the teacher's adaptive ODE solver has no export" if is_teacher else ""


def describe_missing_requirement(name: str) -> str:
    """What this machine lacks for the runtime `name` and how to install it, or an empty string."""
    runtime, problems = RUNTIMES[name], []
    checks = {check_cuda: runtime.device == "cuda", import_tensorrt: runtime.backend == "tensorrt"}
    for check in (check for check, is_required in checks.items() if is_required):
        try:
            check()
        except HrldetError as error:
            problems.append(str(error))
    return "; and ".join(problems)


def describe_unused_gpu() -> str:
    """Why `auto` cannot use this machine's GPU, or an empty string."""
    return describe_missing_requirement("cuda") if has_gpu() else ""


def has_gpu() -> bool:
    """Queries the driver, since importing torch to find no GPU would cost 475 MB."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def check_cuda() -> None:
    if not has_gpu():
        suggestion = "install the NVIDIA driver and a CUDA build of torch"
        raise HrldetError("there is no CUDA device", suggestion)
    import torch

    if not torch.cuda.is_available():
        suggestion = "install a CUDA build (docs/jetson.md)"
        raise HrldetError(f"torch {torch.__version__} cannot use the GPU", suggestion)


def import_tensorrt() -> Any:
    try:
        package = importlib.import_module("tensorrt")
    except ImportError as error:
        raise HrldetError(f"TensorRT is missing ({error})", TENSORRT_INSTALLATION) from error
    version = package.__version__
    if tuple(map(int, version.split(".")[:2])) < _MIN_TENSORRT_VERSION:
        raise HrldetError(f"TensorRT {version} is older than 10.3", TENSORRT_INSTALLATION)
    return package
