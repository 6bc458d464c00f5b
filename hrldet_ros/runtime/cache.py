"""The cache of exports and engines that passed the parity check, keyed by their inputs."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from hrldet_ros.common.files import write_atomically

EXPORT_FORMAT_VERSION = 1
"""Part of every cache key. Increment it when the same weights would export to another graph.

test/runtime/test_export_format.py fails when the structure of the graphs changes and this does not.
"""


def get_cache_directory() -> Path:
    return Path(os.environ.get("HRLDET_CACHE") or platformdirs.user_cache_dir("hrldet_ros"))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


class ArtifactCache:
    """The files for one `cache_key`. Each name includes a checksum, which detects corruption."""

    def __init__(self, label: str, cache_key: bytes) -> None:
        key = _compute_digest(b"%d " % EXPORT_FORMAT_VERSION + cache_key)
        self._directory = get_cache_directory() / f"{label}-{key}"

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other processes, unless the cache is not writable."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._directory.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self._directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def find_artifact(self, name: str) -> Path | None:
        for path in self._directory.glob(f"*-{name}"):
            try:
                if path.name == f"{_compute_digest(path.read_bytes())}-{name}":
                    return path
            except OSError:
                continue
        return None

    def store_artifact(self, name: str, content: bytes) -> None:
        path = self._directory / f"{_compute_digest(content)}-{name}"
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        for other in self._directory.glob("?" * 24 + f"-{name}"):
            if other != path:
                other.unlink(missing_ok=True)
