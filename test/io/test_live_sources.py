"""Cameras through a fake capture, and streams through a server on the loopback interface."""

import functools
import http.server
import threading
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
from media_files import IMAGE, SCENE, map_frame, write_video

from hrldet_ros import HrldetError
from hrldet_ros.io.sources import open_source


def install_fake_capture(monkeypatch, pixels, fourcc="MJPG", has_gstreamer=True):
    constructor = MagicMock()
    constructor.return_value.read.side_effect = [(True, pixels)] * 3 + [(False, None)]
    constructor.return_value.get.return_value = cv2.VideoWriter.fourcc(*fourcc)
    monkeypatch.setattr(cv2, "VideoCapture", constructor)
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: has_gstreamer)
    return constructor


def read_last_frame(name):
    with open_source(name) as source:
        assert source.frame_count is None
        frame, image = list(source.decode_frames())[-1]
    return frame.name, image, source.read_errors


@pytest.mark.parametrize(("name", "argument"), [("7", 7), ("/dev/video7", "/dev/video7")])
def test_camera_is_read_until_it_disconnects(name, argument, monkeypatch):
    constructor = install_fake_capture(monkeypatch, IMAGE)
    index, image, errors = read_last_frame(name)
    assert (index, errors) == (2, [f"{name} stopped after 3 frames"])
    np.testing.assert_array_equal(image, IMAGE)
    constructor.assert_called_once_with(argument)
    constructor.return_value.release.assert_called_once()


def test_sixteen_bit_camera_is_tone_mapped(monkeypatch):
    constructor = install_fake_capture(monkeypatch, SCENE, "Y16 ")
    np.testing.assert_array_equal(read_last_frame("7")[1][..., 2], map_frame(SCENE))
    constructor.return_value.set.assert_called_once_with(cv2.CAP_PROP_CONVERT_RGB, 0)


@pytest.mark.parametrize(
    ("source_format", "sink_format"), [("NV12", "BGR"), ("GRAY16_BE", "GRAY16_LE")]
)
def test_pipeline_goes_to_gstreamer(source_format, sink_format, monkeypatch):
    pipeline = f"v4l2src ! {'queue ! ' * 40} video/x-raw,format={source_format} ! appsink"
    constructor = install_fake_capture(monkeypatch, IMAGE)
    _, image, errors = read_last_frame(pipeline)
    np.testing.assert_array_equal(image, IMAGE)
    assert errors == []
    converter = f"videoconvert ! video/x-raw,format={sink_format}"
    expected = pipeline.replace("appsink", f"{converter} ! appsink")
    constructor.assert_called_once_with(expected, cv2.CAP_GSTREAMER)
    install_fake_capture(monkeypatch, IMAGE, has_gstreamer=False)
    with pytest.raises(HrldetError, match="built without GStreamer"):
        read_last_frame(pipeline)


def test_stream_is_read_and_errors_hide_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_video(tmp_path / "a.mkv", range(0, 10**9, 10**8))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            index, image, errors = read_last_frame(f"http://{address}/a.mkv")
            with pytest.raises(HrldetError, match=f"http://{address}/b.mkv .*404") as raised:
                read_last_frame(f"http://user:secret@{address}/b.mkv?token=secret")
        finally:
            server.shutdown()
    assert (index, errors) == (9, [])
    assert cv2.absdiff(image, IMAGE).mean() < 3
    assert "secret" not in str(raised.value)
