"""Positions from a video and its DJI subtitle log. The layouts are those of real logs."""

import csv
import math

import av
import numpy as np
import pytest
from drone_files import (
    FOCAL_24_MM,
    Camera,
    MarkerDetector,
    format_cues,
    measure_error,
    write_video,
)
from helpers import read_json_lines
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.io.drone.dji_cue import parse_cue
from hrldet_ros.io.drone.dji_log import FlightLog
from hrldet_ros.io.drone.subtitles import Cue
from hrldet_ros.pipeline import loading

ORIGIN, MARKER, RATE = (-34.6, -58.4), (22.0, 4.0), 5
PITCH, HEADING, HEIGHT = ("--gimbal-pitch", -70), ("--heading", 90), ("--height", 50)
FOV = ("--fov", 71.59)
HEADER = '<font size="28">FrameCnt: 1, DiffTime: 33ms\n2024-02-27 22:30:45.395\n[iso: 100] '
POSITION = "[latitude: {lat}] [longitude: {lon}] [rel_alt: 50.000 abs_alt: 97.829] "
GIMBAL = "[gb_yaw: 90.0 gb_pitch: -70.0 gb_roll: 0.0] "
COMPACT = "F/5.6, SS 400, ISO 100, EV 0, GPS ({lon}, {lat}, 15), D 69.70m, H 50.00m, H.S 4.00m/s"
LAYOUTS = {
    "Mavic 3 Enterprise": (
        f"{HEADER}[focal_len: 24.00] [dzoom_ratio: 1.00], {POSITION}{GIMBAL}</font>",
        (),
    ),
    "H20T": (
        f"{HEADER}[focal_len: 12.00] [dzoom: 2.00] \n{POSITION}\n"
        f"[drone_yaw: -20.4 drone_pitch: 2.4 drone_roll: -2.1] \n{GIMBAL}\n\n0\n"
        "[dzoom_ratio: 20000, delta:0] </font>",
        (),
    ),
    "Mini 3 Pro": (
        f"{HEADER}[focal_len : 240] [dzoom_ratio: 10000, delta:0],{POSITION}</font>",
        (PITCH, HEADING),
    ),
    "Neo 2": (f"{HEADER}{POSITION}[shift x: 0.00, y: 0.00]</font>", (PITCH, HEADING, FOV)),
    "Mavic 2": (
        HEADER + "[focal_len : 240] [latitude : {lat}] [longtitude : {lon}] [altitude: 213.98] ",
        (PITCH, HEADING, ("--takeoff-altitude", 163.98)),
    ),
    "Mavic 2 in radians": (
        HEADER + "[focal_len : 240] [latitude : {lat_radians}] [longtitude : {lon_radians}] ",
        (PITCH, HEADING, HEIGHT),
    ),
    "Mavic 2 Enterprise": (
        f"{HEADER}[focal_len : 240] {POSITION}[Drone: Yaw:90.0, Pitch:4.5, Roll:-0.1] </font>",
        (PITCH,),
    ),
    "Phantom 4 RTK": (
        f"{COMPACT}, F.PRY (2.7°, -7.0°, 80.1°), G.PRY (-70.0°, 0.0°, 90.0°)".replace("GPS", "RTK"),
        (FOV,),
    ),
    "Mavic Mini": (f"{COMPACT}, V.S n/a ", (PITCH, ("--heading", "course"), FOV)),
    "Mavic Pro": (
        "HOME(-58.4001,-34.6002) 2017.08.05 14:11:51\nGPS({lon},{lat},16) BAROMETER:50.0\nISO:100",
        (PITCH, HEADING, FOV),
    ),
    "Phantom 3": ("GPS({lon},{lat},16) Hb:50.0 Hs:50.0\nISO:100 TV:60", (PITCH, HEADING, FOV)),
    "Matrice 300": (
        "2022.06.21 16:06:17\nGPS({lat},{lon},0.0M) BAROMETER:50.0M",
        (PITCH, HEADING, FOV),
    ),
}
COMPLETE = LAYOUTS["Mavic 3 Enterprise"][0]


def create_camera(seconds):
    return Camera(4 * seconds, angles=(90, -70, 0), size=(640, 360), origin=ORIGIN)


def create_texts(layout, times):
    texts = []
    for latitude, longitude in (create_camera(time).coordinates for time in times):
        values = {"lat": latitude, "lon": longitude}
        values |= {f"{name}_radians": math.radians(value) for name, value in values.items()}
        texts.append(layout.format(**{name: f"{value:.9f}" for name, value in values.items()}))
    return texts


def create_log(layout=COMPLETE, start=0, duration=3, period=1 / RATE):
    return format_cues(
        create_texts(layout, np.arange(start, duration, period)), period, max(start, 0)
    )


@pytest.fixture(scope="module")
def video_bytes(tmp_path_factory):
    cameras = [create_camera(index / RATE) for index in range(3 * RATE)]
    path = tmp_path_factory.mktemp("video") / "a.mp4"
    return write_video(path, cameras, [MARKER], RATE).read_bytes()


@pytest.fixture
def run_detect(run_cli, tmp_path, monkeypatch, video_bytes):
    """Returns the printed text, and each frame's position error in meters or else NaN."""
    monkeypatch.setattr(loading, "load_from_settings", lambda _, **__: MarkerDetector())
    (tmp_path / "DJI_0001.MP4").write_bytes(video_bytes)

    def detect_and_read(
        log, *options, status=0, video_name="DJI_0001.MP4", log_name="DJI_0001.SRT"
    ):
        if log is not None:
            (tmp_path / log_name).write_text(log, encoding="utf-8")
        results = tmp_path / "results.jsonl"
        options = "--out", results, "--map", tmp_path / "map.csv", *options
        output = run_cli("detect", tmp_path / video_name, *options, status=status)
        lines = read_json_lines(results) if status != 2 else []
        grounds = [line["detections"][0].get("ground") for line in lines]
        return output, np.array(
            [measure_error(g, MARKER, ORIGIN) if g else np.nan for g in grounds]
        )

    return detect_and_read


@pytest.mark.parametrize("model", LAYOUTS)
def test_layout_gives_the_true_position(run_detect, tmp_path, model):
    layout, options = LAYOUTS[model]
    if options:
        output, _ = run_detect(create_log(layout), status=2)
        assert all(option in output for option, _ in options)
        assert output.count("pass --") == len(options)
    _, errors = run_detect(create_log(layout), *(word for option in options for word in option))
    assert len(errors) == 3 * RATE
    assert errors.max() < 0.15
    (row,) = csv.DictReader((tmp_path / "map.csv").read_text().splitlines())
    assert measure_error(row, MARKER, ORIGIN) < 0.15


def test_slow_log_is_interpolated_and_extrapolated(run_detect):
    log = "\ufeff" + create_log(start=1, period=1).replace("\n", "\r\n").replace(" ", "\xa0")
    assert run_detect(log, log_name="DJI_0001.srt")[1].max() < 0.15


def test_frames_before_the_first_fix_are_reported(run_detect):
    unfixed = COMPLETE.format(lat="0.000000", lon="0.000000")
    texts = [unfixed] * 10 + create_texts(COMPLETE, np.arange(10, 15) / RATE)
    output, errors = run_detect(format_cues(texts, 1 / RATE), status=3)
    assert "no positions in 5 frames (0.00 s, 0.20 s, 0.40 s, ...): no GNSS fix" in output
    assert errors[5:].max() < 0.15


def test_truncated_log_gives_no_wrong_position(run_detect):
    log = create_log(duration=1.1)
    output, errors = run_detect(log[: log.rindex("[longitude: ") + 17], status=3)
    assert "the log ends before the video" in output
    assert np.nanmax(errors) < 0.15


def test_trimmed_video_needs_the_offset(run_detect):
    log = create_log(start=-6)
    assert "--srt-offset" in run_detect(log, status=2)[0]
    assert run_detect(log, "--srt-offset", 6)[1].max() < 0.15


def test_log_is_found_or_requested_and_never_overwritten(run_detect, tmp_path):
    assert "expected DJI_0001.SRT beside it" in run_detect(None, status=2)[0]
    options = "--srt", tmp_path / "log.txt"
    assert run_detect(create_log(), *options, log_name="log.txt")[1].max() < 0.15
    options = "--html", tmp_path / "DJI_0001.SRT", "--overwrite"
    assert "among the inputs" in run_detect(create_log(), *options, status=2)[0]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("", "no subtitle times"),
        (format_cues(["Hello"], 1), "no GNSS fix in its 1 cues"),
        (create_log() + create_log(), "the time goes back"),
        (create_log("GPS({lat},{lon},69.800) BAROMETER(50.0)"), "--gps-order"),
    ],
    ids=["empty", "captions", "concatenated", "ambiguous"],
)
def test_unusable_log_is_refused(run_detect, log, message):
    assert message in run_detect(log, status=2)[0]


def test_gps_order_resolves_an_ambiguous_log(run_detect):
    log = create_log("GPS({lat},{lon},69.800) BAROMETER(50.0)")
    assert run_detect(log, "--gps-order", "lat,lon", *PITCH, *HEADING, *FOV)[1].max() < 0.15


def test_subtitle_track_replaces_the_file(run_detect, tmp_path):
    (tmp_path / "log.srt").write_text(create_log())
    with (
        av.open(tmp_path / "DJI_0001.MP4") as video,
        av.open(tmp_path / "log.srt") as log,
        av.open(tmp_path / "embedded.mkv", "w") as output,
    ):
        streams = [output.add_stream_from_template(source.streams[0]) for source in (video, log)]
        for source, stream in zip((video, log), streams, strict=True):
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    assert run_detect(None, video_name="embedded.mkv")[1].max() < 0.15


def read_log(texts, period=1.0):
    return FlightLog([Cue(index * period, text) for index, text in enumerate(texts)], "log")


def test_angles_interpolate_across_north_and_the_nadir():
    position = POSITION.format(lat=10.5, lon=20.5)
    angles = (350, -88, 0), (-170, -88, 180)
    texts = [position + "[gb_yaw: {} gb_pitch: {} gb_roll: {}]".format(*row) for row in angles]
    metadata = read_log(texts).interpolate_metadata(0.5)
    assert (metadata.heading % 360, metadata.pitch, metadata.roll) == pytest.approx((0, -90, 0))


def test_repeated_fixes_give_smooth_motion():
    log = read_log(create_texts(COMPLETE, np.arange(60) // 6 / 5), 1 / 30)
    assert log.interpolate_metadata(0.5).coordinates == pytest.approx(
        create_camera(0.5).coordinates, abs=1e-8
    )


def test_four_decimals_are_smoothed_and_widen_the_uncertainty():
    cameras = [create_camera(time) for time in range(40)]
    log = read_log(["GPS({1:.4f},{0:.4f},18)".format(*camera.coordinates) for camera in cameras])
    for time in range(2, 38):
        metadata = log.interpolate_metadata(time)
        record = dict(zip(("latitude", "longitude"), metadata.coordinates, strict=True))
        assert measure_error(record, (4 * time, 0), ORIGIN) < 2  # Up to 4.6 m as logged.
        assert 3.2 < metadata.position_sigma < 3.6


def test_zoom_within_the_focal_length_is_applied_once():
    position = POSITION.format(lat=10.5, lon=20.5)
    log = read_log([f"{position}[focal_len: {40 * z}.00] [dzoom_ratio: {z}.00]" for z in (1, 2)])
    assert log.interpolate_metadata(1).lens.focal_length == pytest.approx(
        FOCAL_24_MM * 80 / 24, 1e-4
    )


@given(st.sampled_from(sorted(LAYOUTS)), st.integers(0, 400))
def test_truncated_cue_gives_correct_values_or_nan(model, length):
    (text,) = create_texts(LAYOUTS[model][0], [1])
    expected, actual = np.array(parse_cue(text)[:8]), np.array(parse_cue(text[:length])[:8])
    assert ((actual == expected) | np.isnan(actual)).all()
