"""Reading and writing video by its timestamps."""

import io
import signal
import struct
import subprocess
import sys
from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media_files import IMAGE, write_video

from hrldet_ros import HrldetError
from hrldet_ros.io.sources import open_source
from hrldet_ros.io.video import CODECS, VideoWriter
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

MILLISECOND = NANOSECONDS_PER_SECOND // 1000
WRITER_SCRIPT = """
import os, resource, signal, sys
from contextlib import closing
from pathlib import Path
import numpy as np
from hrldet_ros import HrldetError
from hrldet_ros.io.video import CODECS, VideoWriter

directory, mode = Path(sys.argv[1]), sys.argv[2]
images = np.random.default_rng(0).integers(0, 256, (60, 64, 96, 3), np.uint8)

def write_frames(name):
    writer = VideoWriter(directory / name)
    for index, image in enumerate(images):
        writer.write(image, index * 10**9 // 30)
    return writer

if mode == "kill":
    writers = [write_frames(f"video{suffix}") for suffix in CODECS]
    os.kill(os.getpid(), signal.SIGKILL)
for suffix in CODECS:
    write_frames(f"whole{suffix}").close()
    size = (directory / f"whole{suffix}").stat().st_size
    for name, limit in (("half", size // 2), ("almost", size - 1)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            write_frames(f"{name}{suffix}").close()
        except HrldetError as error:
            print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""


def encode_video(path, times_ms, audio_seconds=0, subtitle_count=0, options=None):
    """Write a fixture without the writer under test. It has B-frames."""
    with av.open(str(path), "w", container_options=options) as container:
        video = container.add_stream("mpeg4", 25, {"bf": "2", "qmax": "2"}, width=96, height=64)
        video.codec_context.time_base = Fraction(1, 25)
        packets = []
        if audio_seconds:
            audio = container.add_stream("mp2", 32000, layout="mono")
            samples = np.zeros((1, 32000 * audio_seconds), np.int16)
            frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            frame.sample_rate, frame.pts = 32000, 0
            packets += [*audio.encode(frame), *audio.encode()]
        if subtitle_count:
            cue = "1\n00:00:00,100 --> 00:00:00,101\naltitude\n\n"
            cues = "".join(cue.replace("altitude", str(index)) for index in range(subtitle_count))
            with av.open(io.BytesIO(cues.encode()), format="srt") as subtitles:
                stream = container.add_stream_from_template(subtitles.streams[0])
                for packet in subtitles.demux():
                    if packet.size:
                        packet.stream = stream
                        packets.append(packet)
        for index, time_ms in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(np.roll(IMAGE, 5 * index, 1), "bgr24")
            frame.pts, frame.time_base = time_ms // 40, Fraction(1, 25)
            packets += video.encode(frame)
        container.mux([*packets, *video.encode()])
    return path


def read_video(path):
    """Return the stamps, the images and the read errors."""
    with open_source(path) as source:
        pairs = list(source.decode_frames())
    return [frame.stamp for frame, _ in pairs], [image for _, image in pairs], source.read_errors


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_variable_frame_rate_with_longer_audio(suffix, tmp_path):
    times_ms = [0, 40, 80, 400, 440, 1200, 1240, 1280]
    stamps, _, errors = read_video(encode_video(tmp_path / f"a{suffix}", times_ms, audio_seconds=4))
    assert (stamps, errors) == ([time * MILLISECOND for time in times_ms], [])


def test_subtitle_packets_do_not_end_the_video(tmp_path):
    path = encode_video(tmp_path / "a.mkv", range(0, 800, 40), subtitle_count=5000)
    stamps, _, errors = read_video(path)
    assert (len(stamps), errors) == (20, [])


def test_restarting_timestamps_keep_increasing(tmp_path):
    path = encode_video(tmp_path / "a.ts", range(0, 1000, 40))
    path.write_bytes(path.read_bytes() * 2)
    assert read_video(path)[0] == [index * 40 * MILLISECOND for index in range(50)]


def test_unusual_file_name_and_tag_encoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_video(
        tmp_path.joinpath("12:30 %d é.MKV").relative_to(tmp_path), [0, NANOSECONDS_PER_SECOND]
    )
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9avf"))
    assert read_video(path)[0] == [0, NANOSECONDS_PER_SECOND]


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),
        ((-1, 0, 0, -1), lambda image: np.rot90(image, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_display_matrix_is_applied(matrix, transform, tmp_path):
    path = encode_video(tmp_path / "a.mp4", [0, 40])
    expected = [transform(image) for image in read_video(path)[1]]
    data = bytearray(path.read_bytes())
    offset = data.index(b"tkhd") + 44
    a, b, c, d = (value << 16 for value in matrix)
    data[offset : offset + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(data)
    np.testing.assert_array_equal(read_video(path)[1], expected)


@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_damage_is_reported_and_the_rest_is_read(suffix, damage, tmp_path):
    options = {"movflags": "faststart"} if suffix == ".mp4" else None
    path = encode_video(tmp_path / f"a{suffix}", range(0, 4000, 40), options=options)
    data = path.read_bytes()
    start, end = len(data) * 6 // 10, len(data) * 7 // 10
    path.write_bytes(
        data[:start] + (b"" if damage == "truncated" else bytes(end - start) + data[end:])
    )
    stamps, _, errors = read_video(path)
    assert 30 < len(stamps) < 100
    assert len(errors) == 1
    assert str(path) in errors[0]


def test_files_without_video_are_refused(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [0, 40])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(HrldetError, match=r"a\.mp4.*moov"):
        read_video(path)
    (tmp_path / "a.srt").write_text("1\n00:00:00,100 --> 00:00:00,200\ntext\n\n")
    with pytest.raises(HrldetError, match="no video stream"):
        read_video(tmp_path / "a.srt")


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("size", [(96, 64), (95, 63)])
def test_written_pixels_and_stamps_round_trip(suffix, size, tmp_path):
    image = cv2.resize(IMAGE, size)
    expected = [40 * MILLISECOND * index for index in (0, 2, 3, 4, 9, 10, 11, 12, 13, 50, 51)]
    path = write_video(tmp_path / f"a{suffix}", [10**18 + stamp for stamp in expected], image)
    stamps, images, errors = read_video(path)
    assert (stamps, errors) == (expected, [])
    assert cv2.absdiff(images[-1], image).mean() < 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize(
    ("rate", "resolution"), [(60, MILLISECOND), (30, MILLISECOND), (30000 / 1001, 1), (0.5, 1)]
)
def test_opencv_reads_the_written_rate(rate, resolution, suffix, tmp_path):
    """This also uses the FFmpeg builds of OpenCV and PyAV in one process."""
    stamps = [
        round(index * NANOSECONDS_PER_SECOND / rate / resolution) * resolution
        for index in range(60)
    ]
    capture = cv2.VideoCapture(str(write_video(tmp_path / f"a{suffix}", stamps)))
    assert capture.get(cv2.CAP_PROP_FPS) == pytest.approx(rate, rel=5e-4)
    assert sum(capture.read()[0] for _ in range(70)) == 60


@given(
    st.lists(st.integers(2 * MILLISECOND, 3 * NANOSECONDS_PER_SECOND), max_size=20),
    st.sampled_from([".mp4", ".mkv"]),
)
def test_any_intervals_are_kept(tmp_path_factory, intervals, suffix):
    expected = np.cumsum([0, *intervals]).tolist()
    stamps, _, errors = read_video(
        write_video(tmp_path_factory.mktemp("v") / f"a{suffix}", expected)
    )
    np.testing.assert_allclose(stamps, expected, atol=MILLISECOND)
    assert errors == []


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize(
    "stamps",
    [[None] * 4, [5] * 4, [0, NANOSECONDS_PER_SECOND // 10, 10**18, 0]],
    ids=["none", "equal", "jumps"],
)
def test_unusable_stamps_advance_by_one_period(stamps, suffix, tmp_path):
    actual = read_video(write_video(tmp_path / f"a{suffix}", stamps))[0]
    assert actual == [index * NANOSECONDS_PER_SECOND // 10 for index in range(4)]


def test_frame_of_another_size_is_fitted(tmp_path):
    with closing(VideoWriter(tmp_path / "a.mp4")) as writer:
        writer.write(IMAGE)
        writer.write(np.full((128, 96, 3), 200, np.uint8))
    image = read_video(tmp_path / "a.mp4")[1][1]
    np.testing.assert_allclose([image[:, :44].mean(), image[:, 52:].mean()], [200, 0], atol=3)


def test_unwritable_output_is_an_error(tmp_path):
    with pytest.raises(HrldetError, match=r"a\.mp4: No such file"):
        write_video(tmp_path / "missing/a.mp4", [0])
    with pytest.raises(HrldetError, match="8192x16 is over the limit"):
        write_video(tmp_path / "a.mp4", [0], np.zeros((16, 8192, 3), np.uint8))


def test_killed_writer_leaves_playable_files(tmp_path):
    result = subprocess.run([sys.executable, "-c", WRITER_SCRIPT, tmp_path, "kill"])
    assert result.returncode == -signal.SIGKILL
    for suffix in CODECS:
        min_count = 48 if suffix in (".mkv", ".webm") else 59
        assert len(read_video(tmp_path / f"video{suffix}")[0]) >= min_count, suffix


def test_failed_write_is_an_error_and_earlier_frames_survive(tmp_path):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path, "limit"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for suffix in CODECS:
        for name, min_count in (("half", 12), ("almost", 48)):
            assert f"cannot write {tmp_path / name}{suffix}: File too large" in output
            assert len(read_video(tmp_path / f"{name}{suffix}")[0]) >= min_count, (name, suffix)
