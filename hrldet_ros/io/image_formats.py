"""The image file formats, and the decoders for those that OpenCV does not read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import check_size

WRITABLE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dng .erf .fff .iiq .mef .mos .mrw .nef .nrw .orf .pef .raf .raw "  # noqa: SIM905
    ".rw2 .rwl .sr2 .srw".split()
)
UNSUPPORTED_FORMATS = {
    ".exr": "OpenEXR",
    ".gpr": "GoPro RAW",
    ".jxl": "JPEG XL",
    ".jxr": "JPEG XR",
    ".psd": "Photoshop",
    ".tga": "Targa",
    ".x3f": "Sigma RAW",
}
SUFFIXES = WRITABLE_SUFFIXES.union(
    (".jpe", ".jfif", ".mpo", ".rjpg", ".rjpeg", ".jp2", ".j2k", ".gif", ".avif"),
    (".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
    RAW_SUFFIXES,
    UNSUPPORTED_FORMATS,
)
"""Includes the unsupported formats, so that such a file is reported instead of skipped."""
SIGNATURE_LENGTH = 64
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")


def is_heif(signature: bytes) -> bool:
    """Whether a file's first `SIGNATURE_LENGTH` bytes are those of an HEVC-coded still image."""
    return (
        signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and b"avif" not in signature
    )


def read_heif_size(source: Path | io.BytesIO, name: str) -> tuple[int, int]:
    with _open_heif(source, name) as heif_file:
        width, height = heif_file.size
    return width, height


def read_heif_metadata(path: Path) -> tuple[bytes, bytes]:
    """The EXIF block and the XMP packet. Either may be empty."""
    with _open_heif(path, str(path)) as heif_file:
        return heif_file.info.get("exif") or b"", heif_file.info.get("xmp") or b""


def decode_heif(source: io.BytesIO, name: str) -> Array:
    """Return the primary image as upright BGR, with its tiles assembled."""
    with _open_heif(source, name) as heif_file:
        pixels = np.atleast_3d(heif_file)
        return pixels[..., [2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0]].copy()


def read_raw_size(source: Path | io.BytesIO, name: str) -> tuple[int, int]:
    with _open_raw(source, name) as raw_file:
        sizes = raw_file.sizes
    is_transposed = sizes.flip & 4
    return (sizes.height, sizes.width) if is_transposed else (sizes.width, sizes.height)


def decode_raw(source: io.BytesIO, name: str) -> Array:
    """Return the sensor data as upright BGR, developed with the camera's white balance."""
    with _open_raw(source, name) as raw_file:
        pixels = raw_file.postprocess(use_camera_wb=True)
        return pixels[..., [2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0]].copy()


@contextmanager
def _open_heif(source: Path | io.BytesIO, name: str) -> Iterator[Any]:
    import pi_heif

    try:
        heif_file = pi_heif.open_heif(source)
        width, height = heif_file.size
        check_size(width, height, name)
        yield heif_file
    except (ValueError, EOFError, SyntaxError, RuntimeError, IndexError) as error:
        reason = " ".join(str(error).split())
        raise HrldetError(f"{name}: cannot decode the HEIF image ({reason:.200})") from error


@contextmanager
def _open_raw(source: Path | io.BytesIO, name: str) -> Iterator[Any]:
    import rawpy

    try:
        with rawpy.imread(str(source) if isinstance(source, Path) else source) as raw_file:
            check_size(raw_file.sizes.width, raw_file.sizes.height, name)
            yield raw_file
    except rawpy.LibRawError as error:
        reason = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise HrldetError(
            f"{name}: cannot decode the camera RAW file ({reason}); convert it to TIFF or JPEG"
        ) from error
