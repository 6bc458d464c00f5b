"""The DDS check of `hrldet doctor`: whether the configured buffers can hold a frame."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from hrldet_ros.io import dds

_PROBE_TIMEOUT_SECONDS = 60
_SEGMENT_OVERHEAD = 1.05  # A segment's file also holds the allocator's records.
_SOCKET_OVERHEAD = 2  # Linux charges each packet's bookkeeping to the buffer; see socket(7).
_CYCLONE_REQUEST_BYTES = 1 << 20
_SOCKET_LIMITS = Path("/proc/sys/net/core")


class Probe(NamedTuple):
    """What ros/dds_probe.py measured."""

    middleware: str
    fast_dds_version: int | None = None
    segment_bytes: int = 0
    receive_buffer_bytes: int = 0
    profile_error: str = ""
    start_error: str = ""
    """Why no participant started. Nothing is measured then."""


def run_probe() -> Probe:
    middleware = os.environ.get("RMW_IMPLEMENTATION") or "the default middleware"
    command = [sys.executable, "-m", "hrldet_ros.ros.dds_probe"]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Probe(middleware, start_error=f"no result within {_PROBE_TIMEOUT_SECONDS} s")
    output = (child.stdout + child.stderr).decode(errors="replace")
    output = re.sub(r"\x1b\[[\d;]*m", "", output).strip()  # Fast DDS colors its log.
    if not (result := re.search(r'^\{"middleware".*?\}', output, re.MULTILINE)):
        reason = output.rpartition("\n")[2] or f"exit status {child.returncode}"
        return Probe(middleware, start_error=reason[:300])
    error = re.search(r"\[XML\w+ Error\] (.*?)(?: -> Function|$)", output, re.MULTILINE)
    return Probe(**json.loads(result[0]), profile_error=error[1] if error else "")


def check_dds(probe: Probe, frame_bytes: int) -> tuple[str, str]:
    """Return the buffer configuration, and a suggestion that is empty if a frame fits."""
    if "cyclone" in probe.middleware:
        return _check_cyclone_dds(probe, frame_bytes)
    if probe.start_error:
        text = f"{probe.middleware} does not start: {probe.start_error}"
        return text, "source ROS 2, and check RMW_IMPLEMENTATION. Only the nodes need it"
    if probe.fast_dds_version:
        return _check_fast_dds(probe, probe.fast_dds_version, frame_bytes)
    return f"{probe.middleware}, whose buffers are not checked", ""


def _check_fast_dds(probe: Probe, version: int, frame_bytes: int) -> tuple[str, str]:
    profiles = dds.get_configured_profiles(version)
    paths, variable = " and ".join(profiles.values()), dds.get_profile_variables(version)[0]
    export = f"export {variable}={dds.PROFILE} where you start the camera driver"
    if probe.profile_error:
        text = f"Fast DDS {version} rejects {paths or 'its profile'}: {probe.profile_error}"
        return text, f"correct the file, or {export}"
    text = f"Fast DDS {version} has a shared-memory segment of {probe.segment_bytes} bytes"
    text += f" with {paths}" if profiles else ""
    if probe.segment_bytes >= _SEGMENT_OVERHEAD * frame_bytes:
        return f"{text}; start the camera driver with the same environment", ""
    text += f", less than a frame of {frame_bytes}"
    if not dds.has_shared_memory_capacity():
        suggestion = "give /dev/shm 512 MB; for Docker, use --ipc=host or --shm-size=512m"
        return f"{text}, and /dev/shm has no room for more", suggestion
    if profiles:
        return text, (
            f"give your default participant an SHM transport whose segment_size is at least "
            f"{2 * frame_bytes}; {dds.PROFILE} is an example to copy"
        )
    ignored = "".join(f"; it ignores {name}" for name in dds.VARIABLES if os.environ.get(name))
    return f"{text}{ignored}. Only the nodes and the player load a profile themselves", export


def _check_cyclone_dds(probe: Probe, frame_bytes: int) -> tuple[str, str]:
    size, required = probe.receive_buffer_bytes, _SOCKET_OVERHEAD * frame_bytes
    text = f"Cyclone DDS has a receive buffer of {size} bytes"
    if probe.start_error:
        default, limit = (
            int((_SOCKET_LIMITS / name).read_text()) for name in ("rmem_default", "rmem_max")
        )
        size = max(default, _SOCKET_OVERHEAD * min(limit, _CYCLONE_REQUEST_BYTES))
        text = f"Cyclone DDS does not start ({probe.start_error}); by default it gets {size} bytes"
    if size >= required:
        return text, "check its installation and CYCLONEDDS_URI" if probe.start_error else ""
    return f"{text}, and a frame needs {required}", (
        f"sudo sysctl -w net.core.rmem_max={2 * required} net.core.rmem_default={2 * required}; "
        "in place of rmem_default, SocketReceiveBufferSize in CYCLONEDDS_URI also works"
    )
