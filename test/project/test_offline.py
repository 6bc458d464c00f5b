"""Under strace, the only network destinations are DDS and a stream that the user specified."""

import functools
import http.server
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from hrldet_ros.io.images import write_image
from hrldet_ros.io.video import VideoWriter

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
HRLDET = [sys.executable, "-m", "hrldet_ros.cli.main"]


def create_strace_command(log_path):
    calls = "trace=socket,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", log_path]


def read_destinations(log_path):
    """Return the (host, port) of each connect or send call."""
    pattern = r"sin6?_port=htons\((\d+)\).*?\"([\d.:a-f]+)\""
    return {(host, int(port)) for port, host in re.findall(pattern, log_path.read_text())}


def get_user_environment():
    """Omit the variables that disable third-party telemetry: the package itself must set them."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "YOLO_", "HF_"))}


@pytest.fixture
def server_address(aerial_image, tmp_path):
    writer = VideoWriter(tmp_path / "clip.avi")
    for index in range(5):
        writer.write(aerial_image[:240, :320], index * 10**8)
    writer.close()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield http_server.server_address
        http_server.shutdown()


def test_detection_opens_no_socket_even_while_it_exports(aerial_image, tmp_path):
    write_image(tmp_path / "frame.jpg", aerial_image)
    environment = get_user_environment() | {"HRLDET_CACHE": str(tmp_path)}
    command = [*create_strace_command(tmp_path / "log"), *HRLDET, "detect", tmp_path / "frame.jpg"]
    subprocess.run(command, check=True, env=environment)
    assert list(tmp_path.glob("*/*.onnx"))
    assert not read_destinations(tmp_path / "log")


def test_only_the_specified_stream_is_opened(router, server_address, tmp_path):
    url, log_path = f"http://{server_address[0]}:{server_address[1]}/clip.avi", tmp_path / "log"
    command = [*create_strace_command(log_path), *HRLDET, "detect", "--library", "default"]
    subprocess.run([*command, url], check=True, env=get_user_environment())
    assert read_destinations(log_path) == {server_address}
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
    (tmp_path / "local.m3u8").write_text(playlist)
    assert subprocess.run([*command, tmp_path / "local.m3u8"]).returncode == 2
    assert not read_destinations(log_path)


@pytest.mark.parametrize("role", ["search", "router"])
def test_node_sends_only_dds_traffic(harness, router, aerial_image, role, tmp_path):
    from ros_harness import FakeCamera

    log_path = tmp_path / "log"
    command = [*create_strace_command(log_path), sys.executable, f"-mhrldet_ros.ros.{role}_node"]
    tracer = harness.start_process(*command, env=get_user_environment())
    try:
        camera = FakeCamera(harness, output_topic=f"/hrldet/{role}/detections")
        camera.publish_and_wait(aerial_image)
    finally:
        children = Path(f"/proc/{tracer.pid}/task/{tracer.pid}/children").read_text()
        os.kill(int(children), signal.SIGTERM)
    assert tracer.wait(60) == 0
    first_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])  # RTPS has 250 ports per domain.
    destinations = read_destinations(log_path)
    assert destinations
    assert destinations <= {("127.0.0.1", first_port + offset) for offset in range(250)}
    assert "AF_INET, SOCK_STREAM" not in log_path.read_text()
