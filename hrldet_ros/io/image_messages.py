"""Conversion between BGR arrays and sensor_msgs' Image and CompressedImage."""

import re
from typing import Any

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import check_size
from hrldet_ros.io import messages
from hrldet_ros.io.images import decode_pixels
from hrldet_ros.io.tone_mapping import ToneMapper

_LAYOUTS = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    # OpenCV names a Bayer pattern by its second row and column.
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_MEASUREMENT_TYPES = {"16uc1": "u2", "16sc1": "i2", "32fc1": "f4", "64fc1": "f8"}
"""Thermal cameras and depth cameras both publish these encodings."""
_ENCODINGS: dict[str, tuple[str, int, int | None]] = {
    **{
        f"{name}{8 * size}": (f"u{size}", *layout)
        for name, layout in _LAYOUTS.items()
        for size in (1, 2)
    },
    "8uc1": ("u1", *_LAYOUTS["mono"]),
    "8uc3": ("u1", *_LAYOUTS["bgr"]),
    "8uc4": ("u1", *_LAYOUTS["bgra"]),
    "16uc3": ("u2", *_LAYOUTS["bgr"]),
    **{name: (dtype, *_LAYOUTS["mono"]) for name, dtype in _MEASUREMENT_TYPES.items()},
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2BGR_YUY2)),
    "nv12": ("u1", 1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": ("u1", 1, cv2.COLOR_YUV2BGR_NV21),
    "nv24": ("u1", 1, None),
}
"""The data type, the channel count, and the conversion to BGR."""
_ROWS_PER_IMAGE_ROW = {"nv12": 1.5, "nv21": 1.5, "nv24": 3}  # With the chroma plane.
_YUV_GAINS = np.array([[1.164, 2.018, 0], [1.164, -0.391, -0.813], [1.164, 0, 1.596]])
_YUV_TO_BGR = np.column_stack([_YUV_GAINS, -_YUV_GAINS @ (16, 128, 128)])
"""Limited-range BT.601, as in OpenCV's conversions of the other YUV encodings."""
_DEPTH_NAME = re.compile("depth|disparity|stereo", re.IGNORECASE)
_THERMAL_NAME = re.compile("therm|lwir|temperature", re.IGNORECASE)
_TRANSPORT_FORMAT = re.compile(r"(\w+); *(\w+) compressed *(\w*)")
"""compressed_image_transport: the source encoding, the codec, and the stored encoding if any."""


def to_bgr(message: Any, topic: str = "", tone_mapper: ToneMapper | None = None) -> Image:
    """Decode an Image or a CompressedImage. The result may be a read-only view of `message`.

    `topic` helps to tell depth from thermal images. Pass one `tone_mapper` for all messages of a
    camera, so that the brightness of its 16-bit or floating-point frames is stable.
    """
    is_compressed = hasattr(message, "format")
    _reject_depth(message.format if is_compressed else message.encoding, topic, message.header)
    pixels, encoding = (_decompress_pixels if is_compressed else _unpack_pixels)(message)
    if pixels.dtype.kind == "f" and not (np.isfinite(pixels) & (pixels != 0)).any():
        bits = 8 * pixels.itemsize
        raise HrldetError(f"the {bits}FC1 image has no valid pixel: all are 0, NaN or infinite")
    stamp, is_mosaic = messages.get_stamp(message), encoding.startswith("bayer")
    image = (tone_mapper or ToneMapper()).map_frame(pixels, stamp, is_mosaic)
    if (conversion := _ENCODINGS[encoding][2]) is None:
        return image
    try:
        return cv2.cvtColor(image, conversion)
    except cv2.error as error:
        raise HrldetError(f"a {encoding} image needs an even width and height") from error


def create_image_message(image: Image, header: Any) -> bytes:
    height, width = image.shape[:2]
    fields = (header, height, width, "bgr8", 0, 3 * width, image.reshape(-1))
    return messages.serialize_fields(messages.IMAGE, *fields)


def create_compressed_image_message(data: bytes, header: Any) -> bytes:
    """`data` is the content of a JPEG or PNG file."""
    fields = (header, "png" if data.startswith(b"\x89PNG") else "jpeg", np.frombuffer(data, "u1"))
    return messages.serialize_fields(messages.COMPRESSED_IMAGE, *fields)


def _reject_depth(description: str, topic: str, header: Any) -> None:
    """`description` is an encoding or a format. Only names distinguish depth from temperature."""
    if "compressedDepth" in description:
        raise HrldetError("compressedDepth holds distances; use the color or thermal topic")
    encoding = description.partition(";")[0]
    if encoding.lower() not in _MEASUREMENT_TYPES or _THERMAL_NAME.search(topic):
        return
    if _DEPTH_NAME.search(topic) or _DEPTH_NAME.search(header.frame_id):
        raise HrldetError(
            f"{encoding} on topic {topic!r} with frame_id {header.frame_id[:80]!r} is a depth "
            "image; use the color or thermal topic, or put 'thermal' in this topic's name"
        )


def _decompress_pixels(message: Any) -> tuple[Array, str]:
    """Return the pixels and an encoding that has their channel layout."""
    pixels = decode_pixels(memoryview(message.data), f"CompressedImage ({message.format:.40})")
    stored_encoding = ""
    if match := _TRANSPORT_FORMAT.match(message.format.lower()):
        source_encoding, codec, stored_encoding = match.groups()
        # The transport converts color to BGR for JPEG and PNG, and converts nothing for TIFF.
        if not stored_encoding and (codec == "tiff" or pixels.ndim == 2):
            stored_encoding = source_encoding
    elif message.format.startswith("bayer"):
        stored_encoding = message.format.partition(";")[0]
    if pixels.ndim == 3:
        return pixels, "rgb8" if stored_encoding.startswith("rgb") else "bgr8"
    is_mosaic = stored_encoding.startswith("bayer") and stored_encoding in _ENCODINGS
    return pixels, stored_encoding if is_mosaic else "mono8"


def _unpack_pixels(message: Any) -> tuple[Array, str]:
    """Return the pixels and an encoding that has their channel layout."""
    encoding, step = message.encoding.lower(), message.step
    width, height = message.width, message.height
    if encoding not in _ENCODINGS:
        raise HrldetError(
            f"the encoding {message.encoding[:40]!r} is not supported; use {', '.join(_ENCODINGS)}"
        )
    check_size(width, height, f"a {message.encoding} image")
    type_code, channels, _ = _ENCODINGS[encoding]
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}{type_code}")
    row_count = int(height * _ROWS_PER_IMAGE_ROW.get(encoding, 1))
    pixel_size = channels * dtype.itemsize
    if not row_count or not 0 < width * pixel_size <= step or len(message.data) < row_count * step:
        raise HrldetError(
            f"{len(message.data)} bytes cannot be a {width}x{height} {message.encoding} image "
            f"with step {step}"
        )
    strides = (step, pixel_size, dtype.itemsize)
    pixels: Array = np.ndarray((row_count, width, channels), dtype, message.data, strides=strides)
    if encoding == "nv24":  # A luma plane, then interleaved U and V in rows of twice the step.
        strides = (2 * step, 2, 1)
        chroma = np.ndarray((height, width, 2), dtype, message.data, height * step, strides)
        return cv2.transform(cv2.merge([pixels[:height], chroma]), _YUV_TO_BGR), "bgr8"
    # OpenCV needs native byte order, and misreads 16-bit rows with an odd step.
    return np.require(pixels, dtype.newbyteorder("="), "A"), encoding
