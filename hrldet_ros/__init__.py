"""Finds tiny objects in large drone frames on a small computer.

>>> detections = hrldet_ros.load("visdrone")(cv2.imread("frame.jpg"))
"""

import importlib
from typing import Any

__all__ = ["Detections", "HrldetError", "Stream", "load", "load_library"]
_HOMES = {
    "Detections": "structures.detections",
    "HrldetError": "common.errors",
    "Stream": "pipeline.stream",
    "load": "pipeline.loading",
    "load_library": "pipeline.loading",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `hrldet --help` and the launch file start at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
