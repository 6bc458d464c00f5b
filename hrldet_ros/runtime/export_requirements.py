"""The modules that each format of `hrldet export` imports, and how to install them."""

import importlib.util

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import ExportFormat
from hrldet_ros.runtime.selection import TENSORRT_INSTALLATION

_ONNX = {"onnx": "`pip install onnx`", "onnxruntime": "`pip install onnxruntime`"}
_TENSORRT = _ONNX | {"tensorrt": TENSORRT_INSTALLATION}
EXPORT_REQUIREMENTS: dict[ExportFormat, dict[str, str]] = {
    "onnx": _ONNX,
    "tensorrt": _TENSORRT,
    "torch2trt": {
        **_TENSORRT,
        "torch2trt": "install torch2trt from github.com/NVIDIA-AI-IOT/torch2trt",
        "onnx_graphsurgeon": "`pip install onnx-graphsurgeon`",
    },
}
"""By format, the installation instruction of each module."""


def check_export_requirements(export_format: ExportFormat) -> None:
    """Raise one error that names every missing module of `export_format`."""
    missing = [
        f"{name} ({instruction})"
        for name, instruction in EXPORT_REQUIREMENTS[export_format].items()
        if not _is_installed(name)
    ]
    if missing:
        raise HrldetError(f"--format {export_format} lacks these modules: {'; '.join(missing)}")


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ValueError:  # The module is imported, and has no `__spec__`.
        return True
