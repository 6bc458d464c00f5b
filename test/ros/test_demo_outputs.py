"""The demo replaces neither its source nor a user's file."""

import os
from unittest.mock import patch

import pytest
from media_files import write_video

from hrldet_ros import HrldetError


@pytest.mark.parametrize(
    ("source_name", "reason"),
    [("annotated.mp4", "among the inputs"), ("flight.mp4", "annotated.mp4")],
)
def test_existing_video_is_kept(source_name, reason, tmp_path):
    demo = pytest.importorskip("hrldet_ros.ros.demo")
    (output_directory := tmp_path / "output").mkdir()
    expected = write_video(output_directory / "annotated.mp4", [0]).read_bytes()
    write_video(output_directory / "flight.mp4", [0])
    with patch.dict(os.environ), pytest.raises(HrldetError, match=reason):
        demo.run_demo(str(output_directory / source_name), output_directory)
    assert (output_directory / "annotated.mp4").read_bytes() == expected
