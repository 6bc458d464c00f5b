"""Stills, and image messages against cv_bridge."""

import os
import pickle
import subprocess

import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros import HrldetError
from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import (
    create_compressed_image_message,
    create_image_message,
    to_bgr,
)
from hrldet_ros.io.images import read_image, read_image_size

HEADER = messages.create_header(5, "camera")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 4), np.uint8)
BGR = PIXELS[..., :3].copy()
CHANNELS = {"bgr8": 3, "rgb8": 3, "bgra8": 4, "rgba8": 4, "mono8": 1, "yuv422": 2}
CHANNELS |= {f"bayer_{pattern}8": 1 for pattern in ("rggb", "bggr", "gbrg", "grbg")}
CV_BRIDGE_SCRIPT = """
import pickle, sys
try:
    import cv2, cv_bridge, sensor_msgs.msg
except ImportError:
    sys.exit(77)
bridge, results = cv_bridge.CvBridge(), {}
for encoding, data in pickle.load(sys.stdin.buffer).items():
    step = len(data) // 6
    message = sensor_msgs.msg.Image(height=6, width=8, encoding=encoding, step=step, data=data)
    results[encoding] = bridge.imgmsg_to_cv2(message, "bgr8").tobytes()
pickle.dump(results, sys.stdout.buffer)
"""


def create_raw_message(encoding, rows, width=8, height=6, padding=0, big_endian=0):
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=77)
    fields = (HEADER, height, width, encoding, big_endian, rows.shape[1], rows.ravel())
    message = messages.create_message(messages.IMAGE, *fields)
    return messages.deserialize_cdr(messages.serialize_message(message), messages.IMAGE)


@pytest.fixture(scope="module")
def cv_bridge():
    """It needs NumPy 1, so it runs under the system's Python."""
    request = {name: PIXELS[..., :count].tobytes() for name, count in CHANNELS.items()}
    result = subprocess.run(
        ["/usr/bin/python3", "-c", CV_BRIDGE_SCRIPT],
        input=pickle.dumps(request),
        capture_output=True,
        env=os.environ if "ROS_DISTRO" in os.environ else {},
    )
    if result.returncode == 77:
        pytest.skip("cv_bridge is not installed for /usr/bin/python3")
    assert result.returncode == 0, result.stderr.decode()
    return pickle.loads(result.stdout)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", CHANNELS)
def test_encodings_agree_with_cv_bridge(cv_bridge, encoding, padding):
    actual = to_bgr(
        create_raw_message(encoding, PIXELS[..., : CHANNELS[encoding]], padding=padding)
    )
    assert actual.tobytes() == cv_bridge[encoding]


@pytest.mark.parametrize(("encoding", "order"), [("nv12", (90, 240)), ("nv21", (240, 90))])
def test_planar_yuv_decodes_red(encoding, order):
    rows = np.vstack([np.full((6, 8), 81), np.tile(order, (3, 4))]).astype(np.uint8)
    np.testing.assert_allclose(
        to_bgr(create_raw_message(encoding, rows, padding=3))[2, 2], (0, 0, 255), atol=2
    )


@pytest.mark.parametrize("order", "<>")
def test_thermal_pixels_are_stretched_to_their_content(order):
    counts = np.full((6, 8), 7000, f"{order}u2")
    counts[3:] = 7100
    image = to_bgr(create_raw_message("mono16", counts, padding=2, big_endian=order == ">"))
    assert (image[0, 0].tolist(), image[5, 0].tolist()) == ([0] * 3, [255] * 3)


def test_created_messages_round_trip():
    raw = messages.deserialize_cdr(create_image_message(BGR, HEADER), messages.IMAGE)
    png = create_compressed_image_message(cv2.imencode(".png", BGR)[1].tobytes(), HEADER)
    np.testing.assert_array_equal(to_bgr(raw), BGR)
    np.testing.assert_array_equal(
        to_bgr(messages.deserialize_cdr(png, messages.COMPRESSED_IMAGE)), BGR
    )


@given(
    st.sampled_from([*CHANNELS, "nv12", "mono16", "32FC1"]), st.integers(0, 99), st.integers(0, 9)
)
def test_any_size_decodes_or_raises(encoding, width, height):
    try:
        image = to_bgr(create_raw_message(encoding, PIXELS, width, height))
    except HrldetError as error:
        assert encoding in str(error)
    else:
        assert image.shape == (height, width, 3)


def test_stills_are_upright_and_eight_bit(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(BGR[..., ::-1])).save(tmp_path / "rotated.png", exif=exif)
    cv2.imwrite(str(tmp_path / "16_bit.png"), BGR.astype(np.uint16) * 257)
    for name in ("rotated.png", "16_bit.png"):
        np.testing.assert_array_equal(read_image(tmp_path / name), BGR)
        assert read_image_size(tmp_path / name) == (8, 6)


def test_truncated_jpeg_is_rejected(aerial_image, tmp_path):
    data = cv2.imencode(".jpg", aerial_image)[1].tobytes()
    (tmp_path / "truncated.jpg").write_bytes(data[: len(data) // 2])
    with pytest.raises(HrldetError, match=r"truncated\.jpg"):
        read_image(tmp_path / "truncated.jpg")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("encoding", [name for name in CHANNELS if name.endswith("8")])
def test_16_bit_encodings_equal_8_bit_ones(encoding, order):
    pixels = PIXELS[..., : CHANNELS[encoding]] // 4  # Dark, which must not trigger a stretch.
    pixels_16 = (pixels.astype(np.uint16) * 256).astype(f"{order}u2")
    message_16 = create_raw_message(
        encoding.replace("8", "16"), pixels_16, padding=3, big_endian=order == ">"
    )
    np.testing.assert_array_equal(to_bgr(message_16), to_bgr(create_raw_message(encoding, pixels)))


@pytest.mark.parametrize(
    ("alias", "known"),
    [("8UC1", "mono8"), ("8UC3", "bgr8"), ("uyvy", "yuv422"), ("yuyv", "yuv422")],
)
def test_encoding_aliases_decode_alike(alias, known):
    pixels = PIXELS[..., : CHANNELS[known]]
    actual = to_bgr(
        create_raw_message(alias, pixels[..., ::-1] if alias == "yuyv" else pixels, padding=1)
    )
    np.testing.assert_array_equal(actual, to_bgr(create_raw_message(known, pixels)))


def create_compressed_message(description, suffix, pixels):
    data = cv2.imencode(suffix, pixels)[1].ravel()
    return messages.create_message(messages.COMPRESSED_IMAGE, HEADER, description, data)


@pytest.mark.parametrize(
    ("topic", "frame_id"),
    [("/camera/depth/image_rect_raw", "a"), ("/a", "camera_depth_frame"), ("/oak/stereo/raw", "a")],
)
@pytest.mark.parametrize(("encoding", "dtype"), [("16UC1", "u2"), ("32FC1", "f4")])
def test_depth_is_refused_by_name(encoding, dtype, topic, frame_id):
    pixels = 1000 + PIXELS[..., 0].astype(dtype)
    compressed = create_compressed_message(f"{encoding}; tiff compressed ", ".tiff", pixels)
    for depth in (create_raw_message(encoding, pixels), compressed):
        depth.header = messages.create_header(5, frame_id)
        with pytest.raises(HrldetError, match=f"{encoding}.*is a depth image"):
            to_bgr(depth, topic)
        assert to_bgr(depth, f"/thermal{topic}").shape == (6, 8, 3)


def test_compressed_depth_and_empty_float_images_are_refused():
    depth = messages.create_message(
        messages.COMPRESSED_IMAGE, HEADER, "16UC1; compressedDepth png", PIXELS
    )
    empty = create_raw_message("32FC1", np.full((6, 8), np.nan, "f4"))
    for message, reason in ((depth, "compressedDepth"), (empty, "32FC1 image has no valid pixel")):
        with pytest.raises(HrldetError, match=reason):
            to_bgr(message)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("encoding", "dtype"), [("32FC1", "f4"), ("64FC1", "f8"), ("16SC1", "i2")])
def test_temperatures_map_like_raw_counts(encoding, dtype, order):
    values = PIXELS[..., 0].astype(int)
    temperatures = (values - 300).astype(order + dtype)
    actual = to_bgr(create_raw_message(encoding, temperatures, padding=3, big_endian=order == ">"))
    np.testing.assert_array_equal(
        actual, to_bgr(create_raw_message("mono16", (values + 7000).astype("u2")))
    )


@pytest.mark.parametrize("padding", [0, 3])
def test_nv24_agrees_with_nv12(padding):
    luma, chroma = 16 + PIXELS[..., 0] // 2, PIXELS[::2, ::2, 1:3]
    expected = to_bgr(create_raw_message("nv12", np.vstack([luma, chroma.reshape(3, 8)])))
    chroma_rows = chroma.repeat(2, 0).repeat(2, 1).reshape(6, 16)
    chroma_rows = np.pad(chroma_rows, ((0, 0), (0, 2 * padding))).reshape(12, -1)
    rows = np.vstack([np.pad(luma, ((0, 0), (0, padding))), chroma_rows])
    np.testing.assert_allclose(to_bgr(create_raw_message("nv24", rows)), expected, atol=1)


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize("codec", ["png", "tiff"])
@pytest.mark.parametrize("encoding", [name for name in CHANNELS if name.endswith("8")])
def test_compressed_transport_equals_the_raw_topic(encoding, codec, bit_depth):
    """The publisher converts color to BGR for PNG, and passes everything else on as it is."""
    pixels = PIXELS[..., : CHANNELS[encoding]].copy()
    pixels[..., 3:] = 255
    pixels = pixels if bit_depth == 8 else pixels.astype(np.uint16) * 16  # A 12-bit sensor.
    encoding = encoding.replace("8", str(bit_depth))
    expected, description = (
        to_bgr(create_raw_message(encoding, pixels)),
        f"{encoding}; {codec} compressed ",
    )
    if codec == "png" and pixels.shape[2] > 1:
        pixels = pixels[..., 2::-1] if encoding.startswith("rgb") else pixels[..., :3]
        description += f"bgr{bit_depth}"
    actual = to_bgr(create_compressed_message(description, f".{codec}", pixels))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("description", "stored", "expected"),
    [
        ("bayer_rggb8; jpeg compressed ", [[130, 120], [120, 110]], (110, 120, 130)),
        ("bayer_bggr8; jpeg compressed bayer_bggr8", [[130, 120], [120, 110]], (130, 120, 110)),
        ("bayer_rggb8; jpeg compressed mono8", [[90, 90], [90, 90]], (90, 90, 90)),
        ("rgb8; jpeg compressed bgr8", [[(200, 90, 10)] * 2] * 2, (200, 90, 10)),
        ("bgr8; jpeg compressed rgb8", [[(200, 90, 10)] * 2] * 2, (10, 90, 200)),
        ("yuv422; jpeg compressed bgr8", [[(200, 90, 10)] * 2] * 2, (200, 90, 10)),
    ],
)
def test_jpeg_transport_formats(description, stored, expected):
    pixels = np.tile(np.atleast_3d(np.array(stored, np.uint8)), (8, 8, 1))
    actual = to_bgr(create_compressed_message(description, ".jpg", pixels))
    np.testing.assert_allclose(actual.mean((0, 1)), expected, atol=2)


def test_dead_pixels_do_not_flatten_a_thermal_image(thermal_image):
    counts = 7000 + 3 * thermal_image[..., 0].astype(np.uint16)
    counts.flat[::997], counts.flat[500::997] = 0, 65535
    image = to_bgr(create_raw_message("16UC1", counts, 640, 512))
    assert image.std() > 0.9 * thermal_image.std()


@pytest.mark.parametrize("suffix", [".PNG", ".TIF", ".WebP"])
@pytest.mark.parametrize("mode", ["RGBA", "L", "rotated"])
def test_alpha_gray_and_rotated_stills_decode_to_bgr(mode, suffix, tmp_path):
    expected = cv2.cvtColor(BGR[..., 0], cv2.COLOR_GRAY2BGR)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6 if mode == "rotated" else 1
    image = PIL.Image.fromarray(np.rot90(expected) if mode == "rotated" else expected)
    image = image if mode == "rotated" else image.convert(mode)
    image.save(path := tmp_path / f"still{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(path), expected)
    assert read_image_size(path) == (8, 6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_webp_orientation_equals_png_orientation(orientation, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.webp", "a.png"):
        PIL.Image.fromarray(BGR).save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / "a.webp"), read_image(tmp_path / "a.png"))
