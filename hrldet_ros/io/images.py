"""Still images on disk."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
import PIL.ImageSequence
from PIL.ExifTags import Base

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import TOO_LARGE_MESSAGE, check_size
from hrldet_ros.io import image_formats
from hrldet_ros.io.image_formats import SIGNATURE_LENGTH, SUFFIXES, WRITABLE_SUFFIXES
from hrldet_ros.io.tone_mapping import ToneMapper

_MAX_FILE_BYTES = 2 << 30
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # cv2.flip codes, applied after transposing.
_PILLOW_FORMATS = ("AVIF", "GIF")
"""Not every build of OpenCV reads these."""
_MULTI_FRAME_SUFFIXES = (".tif", ".tiff", ".gif", ".webp", ".avif")


class _Header(NamedTuple):
    size: tuple[int, int]
    """Width and height before `orientation` is applied."""
    orientation: int
    format: str | None


def list_files(directory: Path, suffixes: frozenset[str] = SUFFIXES) -> list[Path]:
    """List the files directly in `directory` with one of `suffixes`, in any case, sorted by name.

    Hidden files are excluded: macOS writes a `._name.jpg` metadata file beside each copied image.
    """
    # Names sort several times faster than paths, and in the same order.
    names = sorted(os.listdir(directory))  # noqa: PTH208
    paths = (directory / name for name in names if not name.startswith("."))
    return [path for path in paths if path.suffix.lower() in suffixes]


def decode_image(data: bytes | memoryview, name: str) -> Image:
    """Decode the content of an image file to upright 8-bit BGR. `name` is the file's name."""
    return convert_to_bgr(ToneMapper().map_frame(decode_pixels(data, name)))


def decode_pixels(data: bytes | memoryview, name: str) -> Array:
    """Return upright (H, W) gray or (H, W, 3) BGR pixels in the file's own data type."""
    stream = io.BytesIO(data)
    if image_formats.is_heif(stream.read(SIGNATURE_LENGTH)):
        return image_formats.decode_heif(io.BytesIO(data), name)
    header = _read_header(stream, name)
    if _is_raw(header, name):
        return image_formats.decode_raw(io.BytesIO(data), name)
    pixels = None
    if header and header.format in _PILLOW_FORMATS:
        with suppress(OSError, ValueError, RuntimeError, SyntaxError), open_image(stream) as image:
            pixels = cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
            pixels = apply_orientation(pixels, header.orientation)
    else:
        pixels = _decode_with_opencv(data, header)
    if pixels is None:
        reason = f"its {len(data)} bytes are not a complete, supported image"
        raise _create_decode_error(name, reason)
    return pixels


def _decode_with_opencv(data: bytes | memoryview, header: _Header | None) -> Array | None:
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    # Some OpenCV versions ignore the orientation of a WebP file, so it is applied here.
    orientation = header.orientation if header and header.format == "WEBP" else 1
    flags |= cv2.IMREAD_IGNORE_ORIENTATION * (orientation != 1)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:  # An empty buffer, or a header that claims too many pixels.
        return None
    return None if pixels is None else apply_orientation(pixels, orientation)


def convert_to_bgr(image: Array) -> Image:
    """Return an 8-bit gray or BGR image as BGR."""
    return image if image.shape[2:] == (3,) else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def apply_orientation(image: Array, orientation: int) -> Array:
    """`orientation` is an EXIF orientation, from 1 to 8."""
    image = cv2.transpose(image) if orientation in TRANSPOSED_ORIENTATIONS else image
    return cv2.flip(image, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else image


def read_image(path: Path) -> Image:
    """Return the image as 8-bit BGR, with its EXIF orientation applied."""
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise HrldetError(f"{path}: {size} bytes are over the limit of 2 GB for an image")
    return decode_image(path.read_bytes(), str(path))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the result of `read_image`, from the file's header."""
    name = str(path)
    header = _read_header(path, name)
    if not header and not path.is_file():
        raise HrldetError(f"{path}: no such file")
    # Ultralytics registers a HEIF plugin with Pillow.
    if (not header or header.format == "HEIF") and is_heif_file(path):
        return image_formats.read_heif_size(path, name)
    if _is_raw(header, name):
        return image_formats.read_raw_size(path, name)
    if not header:  # Pillow lacks some layouts that OpenCV reads, such as float64 TIFF.
        height, width = read_image(path).shape[:2]
        return width, height
    if path.suffix.lower() in image_formats.UNSUPPORTED_FORMATS:
        raise _create_decode_error(name, "not a readable image")
    return header.size[::-1] if header.orientation in TRANSPOSED_ORIENTATIONS else header.size


def is_heif_file(path: Path) -> bool:
    with path.open("rb") as file:
        return image_formats.is_heif(file.read(SIGNATURE_LENGTH))


def has_multiple_frames(path: Path) -> bool:
    """Whether `path` is an animation or a multi-page TIFF. Previews and masks do not count."""
    if path.suffix.lower() not in _MULTI_FRAME_SUFFIXES:
        return False
    with suppress(Exception), open_image(path) as image:  # `read_image` reports a damaged file.
        if image.format != "TIFF":
            return bool(getattr(image, "is_animated", False))
        layouts = ((page.size, page.mode) for page in PIL.ImageSequence.Iterator(image))
        return next(layouts) in layouts
    return False


def _is_raw(header: _Header | None, name: str) -> bool:
    """Most RAW files are TIFF containers whose first image is a thumbnail."""
    if header and header.format != "TIFF":
        return header.format == "DNG"
    return Path(name).suffix.lower() in image_formats.RAW_SUFFIXES


def _create_decode_error(name: str, reason: str) -> HrldetError:
    if format_name := image_formats.UNSUPPORTED_FORMATS.get(Path(name).suffix.lower()):
        reason = f"the {format_name} format is not supported; convert the file to PNG or TIFF"
    return HrldetError(f"{name}: {reason}")


@contextmanager
def open_image(source: Path | io.BytesIO) -> Iterator[PIL.Image.Image]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of images that are well within our limit.
        with PIL.Image.open(source) as image:
            yield image


def _read_header(source: Path | io.BytesIO, name: str) -> _Header | None:
    """Return None if Pillow cannot parse the header. Raise if the size exceeds the limits."""
    try:
        with open_image(source) as image:
            # The base method reads only the header; PNG's own decodes the pixels too.
            tags, size = PIL.Image.Image.getexif(image), image.size
            if image.format == "TIFF":  # Newer Pillow versions apply the orientation to `size`.
                size = tags[Base.ImageWidth], tags[Base.ImageLength]
    except PIL.Image.DecompressionBombError as error:  # Pillow's limit is just above ours.
        raise HrldetError(f"{name}: {TOO_LARGE_MESSAGE}") from error
    except Exception:  # Pillow's parsers fail in many ways.
        return None
    check_size(*size, name)
    is_dng = image.format == "TIFF" and Base.DNGVersion in tags
    return _Header(size, tags.get(Base.Orientation, 1), "DNG" if is_dng else image.format)


def get_writable_name(name: str) -> str:
    """Return the name for a copy of the image `name`: `a.png` stays, `a.heic` gets `.jpg`."""
    return name if Path(name).suffix.lower() in WRITABLE_SUFFIXES else f"{name}.jpg"


def write_image(path: Path, image: Image) -> None:
    """Save in the format that the suffix names."""
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        suffixes = ", ".join(sorted(WRITABLE_SUFFIXES))
        raise HrldetError(f"cannot write {path}: expected one of the suffixes {suffixes}")
    height, width = image.shape[:2]
    success, data = cv2.imencode(path.suffix, image)
    if not success:
        raise HrldetError(f"cannot write {path}: {width}x{height} is too large for its format")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(data.tobytes())
    except OSError as error:  # An error from write(), such as ENOSPC, carries no file name.
        raise OSError(error.errno, error.strerror, str(path)) from error
