"""Records of failed ONNX exports, so that `auto` does not repeat one at every start."""

import hashlib
import importlib.util
import json
import math
import platform
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.runtime.cache import ArtifactCache

REJECTED_STATUS = 3
"""The exit status of an export that a check rejected. It would be rejected again."""
INVALID_MODEL_STATUS = 4
RETRY_SECONDS = 3600
"""The lifetime of the record of any other failure, whose cause may be temporary."""
_EXTERNAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_EXPORT_MODULES = ("hrldet_ros", "numpy", "onnx", "onnxruntime", "timm", "torch")
_RECORD_NAME = "failure.json"


class InvalidModelError(HrldetError):
    """The model's files cannot be loaded, so no other runtime would work either."""


def record_failure(cache: ArtifactCache, exit_status: int, message: str) -> None:
    """An export that the user or the out-of-memory killer ended is not recorded."""
    if -exit_status in _EXTERNAL_SIGNALS:
        return
    lifetime = math.inf if exit_status == REJECTED_STATUS else RETRY_SECONDS
    record = {
        "environment": _fingerprint_environment(),
        "time": time.time(),
        "lifetime": lifetime,
        "message": message,
    }
    with suppress(OSError):
        cache.store_artifact(_RECORD_NAME, json.dumps(record).encode())


def find_failure(cache: ArtifactCache) -> str:
    """Return the message of a failure that still applies, or an empty string."""
    with suppress(OSError):
        if path := cache.find_artifact(_RECORD_NAME):
            record = json.loads(path.read_bytes())
            age = abs(time.time() - record["time"])  # A computer without an RTC boots in the past.
            if age < record["lifetime"] and record["environment"] == _fingerprint_environment():
                return str(record["message"])
    return ""


def _fingerprint_environment() -> str:
    """Hash the CPU's instruction sets and the installed libraries, without importing them."""
    parts: list[object] = [platform.machine(), platform.python_version()]
    with suppress(OSError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        parts += re.findall(r"^(?:flags|Features)\s*:.*", cpu_info, re.MULTILINE)[:1]
    for name in _EXPORT_MODULES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            status = Path(spec.origin).stat()
            parts.append((spec.origin, status.st_mtime_ns, status.st_size))
    return hashlib.sha256(repr(parts).encode()).hexdigest()
