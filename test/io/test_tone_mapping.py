"""Tone mapping of thermal frames, in files, messages and sequences."""

from unittest.mock import MagicMock

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from media_files import SCENE, map_frame

from hrldet_ros.io import messages
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.images import read_image, read_image_size
from hrldet_ros.io.sources import Source, open_source
from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

PERIOD = NANOSECONDS_PER_SECOND // 30
CENTER = np.s_[90:170, 100:220]


def replace_region(pixels, region, values):
    result = pixels.copy()
    result[region] = values
    return result


def test_clean_scene_is_mapped_linearly_to_full_range():
    actual = map_frame(SCENE)
    assert (actual.min(), actual.max()) == (0, 255)
    assert np.corrcoef(actual.ravel(), SCENE.ravel())[0, 1] > 0.9999


@pytest.mark.parametrize(
    ("region", "low", "high"),
    [
        (np.s_[20:32, 20:32], 16383, 16384),
        (np.s_[20:32, 20:32], 12000, 65536),
        (np.s_[:2], 0, 65536),
        (np.s_[-4:], 0, 2),
        (np.s_[:, 50], 0, 1),
    ],
    ids=["saturated_fire", "fire", "telemetry", "zero_rows", "dead_column"],
)
def test_outliers_do_not_change_the_scene(region, low, high):
    values = np.random.default_rng(1).integers(low, high, SCENE[region].shape)
    actual = map_frame(replace_region(SCENE, region, values))
    np.testing.assert_allclose(actual[CENTER], map_frame(SCENE)[CENTER], atol=1)


def test_large_fire_does_not_change_the_uncovered_scene():
    flames = np.random.default_rng(1).integers(20000, 40000, (50, 320))
    actual = map_frame(replace_region(SCENE, np.s_[-50:], flames))
    np.testing.assert_allclose(actual[CENTER], map_frame(SCENE[:-50])[CENTER], atol=8)


def test_fire_is_white_and_telemetry_is_concealed():
    pixels = replace_region(replace_region(SCENE, np.s_[20:32, 20:32], 16383), np.s_[:2], 0)
    actual = map_frame(pixels)
    assert (actual[21:31, 21:31] == 255).all()
    np.testing.assert_array_equal(actual[:2], actual[[2, 2]])


@pytest.mark.parametrize("width", [1, 8, 100])
@pytest.mark.parametrize("fill", [0, 65535, -9999, np.nan, np.inf, np.finfo(np.float32).min])
def test_fill_border_does_not_change_the_scene(fill, width):
    pixels = SCENE if fill == 65535 else (SCENE / 20 - 330).astype(np.float32)
    actual = map_frame(np.pad(pixels, width, constant_values=fill))
    np.testing.assert_allclose(actual[width:-width, width:-width], map_frame(SCENE), atol=8)
    assert 20 < actual[0].mean() < 235


@pytest.mark.parametrize("value", [0, 65535, np.nan])
def test_dead_pixels_are_interpolated(value):
    pixels = SCENE.astype(np.float32)
    pixels[5::13, 5::11] = value
    np.testing.assert_allclose(map_frame(pixels), map_frame(SCENE), atol=8)


def test_person_on_water_stands_out_from_sensor_noise():
    water = np.random.default_rng(0).normal(29000, 5, SCENE.shape).astype(np.uint16)
    actual = map_frame(replace_region(water, np.s_[20:24, 20:24], 30000))
    assert actual[CENTER].std() < 6
    assert actual[21:23, 21:23].min() - actual[CENTER].max() > 100


def test_water_and_land_are_both_kept():
    actual = map_frame(SCENE + 1500 * (np.arange(320) > 200).astype(np.uint16))
    assert min(actual[:, :190].std(), actual[:, 210:].std()) > 8


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "channel_count"),
    [("f4", 0.05, -370, 1), ("f8", 0.01, 220, 1), ("i2", 1, -7200, 1), ("u2", 4, 0, 3)],
)
def test_radiometric_tiff_in_any_unit(dtype, gain, offset, channel_count, tmp_path):
    counts = replace_region(SCENE, np.s_[20:32, 20:32], 16383)
    pixels = (counts * float(gain) + offset).astype(dtype)
    cv2.imwrite(str(path := tmp_path / "frame.tiff"), np.dstack([pixels] * channel_count))
    actual = read_image(path)
    assert (actual.shape, read_image_size(path)) == ((256, 320, 3), (320, 256))
    np.testing.assert_allclose(actual[CENTER][..., 0], map_frame(SCENE)[CENTER], atol=2)


@pytest.mark.filterwarnings("error")
@given(
    numpy_strategies.arrays(
        st.sampled_from(["u2", "i2", "i4", "f4", "f8"]),
        st.tuples(st.integers(1, 24), st.integers(1, 24), st.sampled_from([1, 3])),
    )
)
def test_any_values_give_eight_bits(pixels):
    tone_mapper = ToneMapper()
    for index in range(2):
        actual = tone_mapper.map_frame(pixels, index * PERIOD)
        assert (actual.dtype, actual.size) == (np.uint8, pixels.size)


def create_sequence():
    """A warm roof enters the view in frame 2, and stays."""
    with_roof = replace_region(SCENE, np.s_[20:70, 20:70], SCENE[20:70, 20:70] + 500)
    return [SCENE] * 2 + [with_roof] * 10


def test_levels_change_gradually_and_converge():
    tone_mapper, frames = ToneMapper(), create_sequence()
    means = [tone_mapper.map_frame(f, i * PERIOD)[CENTER].mean() for i, f in enumerate(frames)]
    expected = map_frame(frames[-1])[CENTER].mean()
    assert means[0] - expected > 30
    assert np.abs(np.diff(means)).max() < 4
    converged = tone_mapper.map_frame(frames[-1], 9 * NANOSECONDS_PER_SECOND)
    assert converged[CENTER].mean() == pytest.approx(expected, 0.01)


@pytest.mark.parametrize(
    ("pixels", "stamp"),
    [(SCENE + 300, 2 * PERIOD), (SCENE // 5, 2 * PERIOD), (create_sequence()[-1], 0)],
    ids=["flat_field_correction", "gain_switch", "time_reversal"],
)
def test_discontinuity_resets_the_levels(pixels, stamp):
    tone_mapper = ToneMapper()
    tone_mapper.map_frame(SCENE, PERIOD)
    np.testing.assert_allclose(tone_mapper.map_frame(pixels, stamp), map_frame(pixels), atol=1)


def serialize_frame(pixels, stamp):
    fields = (256, 320, "mono16", 0, 640, pixels.view(np.uint8).ravel())
    return messages.serialize_fields(messages.IMAGE, messages.create_header(stamp, "a"), *fields)


def compute_smoothed_frames():
    tone_mapper = ToneMapper()
    return [tone_mapper.map_frame(f, i * PERIOD) for i, f in enumerate(create_sequence())]


@pytest.mark.parametrize("decode", [Source.decode_frames, Source.prefetch_frames])
def test_bag_is_smoothed_in_order(decode, tmp_path):
    frames = {NANOSECONDS_PER_SECOND + i * PERIOD: f for i, f in enumerate(create_sequence())}
    content = [Message("/thermal", t, serialize_frame(pixels, t)) for t, pixels in frames.items()]
    write_bag(tmp_path / "bag", [Topic("/thermal", messages.IMAGE)], content)
    with open_source(tmp_path / "bag") as source:
        actual = [image[..., 0] for _, image in decode(source)]
    np.testing.assert_array_equal(actual, compute_smoothed_frames())


def test_sixteen_bit_video_is_smoothed(tmp_path):
    with av.open(str(tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=320, height=256, pix_fmt="gray16le")
        for pixels in create_sequence():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray16le")))
        container.mux(stream.encode())
    with open_source(tmp_path / "thermal.mkv") as source:
        actual = [image[..., 0] for _, image in source.decode_frames()]
    np.testing.assert_allclose(actual, compute_smoothed_frames(), atol=1)


def test_node_channel_is_smoothed(monkeypatch):
    pytest.importorskip("rclpy")
    from hrldet_ros.ros import channel

    monkeypatch.setattr(
        channel, "CameraSubscription", MagicMock(return_value=MagicMock(topic="/thermal"))
    )
    monkeypatch.setattr(channel, "CameraHealth", MagicMock())
    stream = MagicMock(locator=None)
    subject = channel.CameraChannel(MagicMock(), "camera", "/thermal", stream, MagicMock(), print)
    for index, pixels in enumerate(create_sequence()):
        data = serialize_frame(pixels, index * PERIOD)
        frame = channel.ReceivedFrame("camera", data, messages.IMAGE, 0.0, 0)
        assert subject.process_frame(frame) is None
    actual = [call.args[0][..., 0] for call in stream.call_args_list]
    np.testing.assert_array_equal(actual, compute_smoothed_frames())
