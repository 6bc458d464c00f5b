"""The frame size limit. Readers check it in the file header, before they allocate."""

from hrldet_ros.common.errors import HrldetError

MAX_SIDE = 32_766
"""OpenCV's warps index pixels with 16 bits."""
MAX_PIXELS = 175_000_000
TOO_LARGE_MESSAGE = (
    f"over the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS // 10**6} megapixels"
)


def check_size(width: int, height: int, name: object) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise HrldetError(f"{name}: {width}x{height} is {TOO_LARGE_MESSAGE}")
