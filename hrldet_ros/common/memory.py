"""Allocator settings for our own processes. The Python API does not apply them."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From malloc.h.


def configure_allocator() -> None:
    """Reuse large buffers. By default glibc returns each, and faults it in again by the page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
