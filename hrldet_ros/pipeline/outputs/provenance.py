"""Which command wrote a file, and whether the file has changed since.

The record is an extended attribute of the file. On file systems without those, such as exFAT and
NFSv3, it is a file in the cache directory.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from hrldet_ros.runtime.cache import get_cache_directory

_ATTRIBUTE = "user.hrldet"


def record_origin(path: Path, origin: str, is_complete: bool = True) -> None:
    """An incomplete file may still grow, and keeps its origin if its writer is killed."""
    record = _build_record(path, origin, is_complete)
    try:
        os.setxattr(path, _ATTRIBUTE, record)
    except (OSError, AttributeError):  # Only Linux has the function.
        with suppress(OSError):  # Without a record, replacing the file requires --overwrite.
            (record_path := _get_record_path(path)).parent.mkdir(parents=True, exist_ok=True)
            record_path.write_bytes(record)


def match_origin(path: Path, origin: str) -> bool | None:
    """Whether `path` is unchanged since `origin` wrote it. None if it has no record."""
    try:
        record = os.getxattr(path, _ATTRIBUTE)
    except (OSError, AttributeError):
        try:
            record = _get_record_path(path).read_bytes()
        except OSError:
            return None
    return record in (_build_record(path, origin, True), _build_record(path, origin, False))


def _build_record(path: Path, origin: str, is_complete: bool) -> bytes:
    status = path.stat()
    version = (status.st_size, status.st_mtime_ns) if is_complete else status.st_ino
    # ext4 stores a value this short in the inode, without a further block for each file.
    return _compute_digest(f"{origin} {version}").encode()


def _get_record_path(path: Path) -> Path:
    return get_cache_directory() / "outputs" / _compute_digest(str(path.resolve()))


def _compute_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
