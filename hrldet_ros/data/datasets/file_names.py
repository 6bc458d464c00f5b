"""Parsing video names from file names, and undoing the renaming done by labeling tools."""

import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

UNNAMED_VIDEO = "video frames"
"""The video name of files such as `frame_000012`, as CVAT names them."""

_FRAME_NAMES = re.compile(
    r"(\d{7})_\d+_d_\d+"  # VisDrone-DET
    r"|([01]_\d+_\d+_[01])_\d{5}"  # HIT-UAV: night, height, angle, rain; frame
    r"|(uav\d+_\d+_[sv])\D.*"  # VisDrone-MOT, flattened
    r"|(.+?)[-_ .](?:frame|mp4|mov|avi)[-_ ]?\d+.*"  # As labeling tools name a video's frames
    r"|(.+)__\d+__\d+___\d+"  # The overlapping tiles of Ultralytics' split_dota
    r"|frame[-_ ]?\d+(?:_\d+)?",
    re.IGNORECASE,
)
_ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.\w", re.IGNORECASE)
# Label Studio prepends 8 hexadecimal digits to uploads and downloads. A date is not such a prefix.
_UPLOAD_PREFIX = re.compile(r"^(?:(?!(?:19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(?:-|__))+")


def get_name_key(name: str) -> str:
    """Return `name` in NFC form for comparison: macOS stores accents as combining characters."""
    return unicodedata.normalize("NFC", name)


def normalize_name(name: str) -> str:
    """Return `name` without differences of case and URL encoding, and with `_` for each space."""
    return get_name_key(unquote(name)).casefold().replace(" ", "_")


def remove_upload_prefix(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", name)


def get_roboflow_source(stem: str) -> str | None:
    """Return `bridge` for `bridge_jpg.rf.<hash>`, the stem of each of its augmented copies."""
    match = _ROBOFLOW_NAME.match(stem) if ".rf." in stem else None
    return match[1] if match else None


def get_video_name(image: Path) -> str | None:
    """Return the video's name if `image` is named like a frame of a video."""
    stem = image.stem
    match = _FRAME_NAMES.fullmatch(remove_upload_prefix(get_roboflow_source(stem) or stem))
    if not match:
        return None
    return match[match.lastindex] if match.lastindex else UNNAMED_VIDEO
