"""Timing, process control and output that the benchmark scripts share."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import cv2

from hrldet_ros.common.arrays import Image
from hrldet_ros.io.images import list_files, read_image

ResultT = TypeVar("ResultT")

HRLDET_COMMAND = (sys.executable, "-m", "hrldet_ros.cli.main")
DETECTIONS_TOPIC = "/hrldet/search/detections"
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_MEASURE_CHILD = """
import resource, subprocess, sys, time
start = time.monotonic()
child = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(child.stderr if child.returncode else 0)
"""


def time_call(function: Callable[..., ResultT], *arguments: Any) -> tuple[ResultT, float]:
    """Return `function(*arguments)` and its wall-clock time in milliseconds."""
    start = time.perf_counter()
    result = function(*arguments)
    return result, 1000 * (time.perf_counter() - start)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def read_frame_loop(directory: Path, size: tuple[int, int], limit: int = 100) -> list[Image]:
    """Read the first `limit` frames, forward and then backward, so that they loop without a cut."""
    frames = [cv2.resize(read_image(path), size) for path in list_files(directory)[:limit]]
    return frames + frames[-2:0:-1]


def measure_process(*command: str | Path) -> tuple[float, float]:
    """Run `command`, and return its wall-clock time in seconds and its peak memory in MB.

    A new interpreter starts it, because a child's peak includes its parent's memory at the fork.
    """
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_CHILD, *command])
    seconds, kilobytes = map(float, output.split())
    return seconds, kilobytes / 1024


def read_memory_mb(process: subprocess.Popen, field: str) -> float:
    """Read a memory `field` of /proc/PID/status, such as `VmHWM` or `RssAnon`."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def isolate_ros_domain() -> None:
    """Restrict this process and its children to localhost and to a non-default ROS domain."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ["ROS_DOMAIN_ID"] = str(50 + os.getpid() % 50)


def create_node_command(*parameters: str) -> list[str]:
    """Return the command line of `search_node`. Each of `parameters` is `NAME:=VALUE`."""
    command = [sys.executable, "-m", "hrldet_ros.ros.search_node", "--ros-args"]
    return [*command, "--log-level", "error", *(word for p in parameters for word in ("-p", p))]


@contextmanager
def start_process(command: Sequence[str], stderr: int | None = None) -> Iterator[subprocess.Popen]:
    """Run `command` in the background, and terminate it when the context exits."""
    with subprocess.Popen(command, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)  # A stopped process would not handle SIGTERM.
            process.terminate()
