"""Output paths that `OutputGuard` has accepted, and the ways to write them."""

import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically
from hrldet_ros.common.interrupts import defer_stop_signals
from hrldet_ros.pipeline.outputs.provenance import record_origin

_STAGING_PREFIX = ".hrldet-"
_DESCRIPTOR_ALIASES = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


class _Output:
    """`check_path` raises if `path` may not be written. It runs again before each replacement."""

    def __init__(self, path: Path, origin: str, check_path: Callable[[], None]) -> None:
        self.path, self._origin, self._check_path = path, origin, check_path
        self.target = resolve_path(path)

    @contextmanager
    def name_write_errors(self) -> Iterator[None]:
        """The OSError of a full disk names no file."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise HrldetError(f"cannot write {self.path}: {error.strerror or error}") from error


class OutputFile(_Output):
    @property
    def is_special_file(self) -> bool:
        """A pipe, a terminal, `/dev/null` or an open descriptor: written to, never replaced."""
        return bool(self._descriptor) or self.path.is_fifo() or self.path.is_char_device()

    @contextmanager
    def stage_write(self, sync: bool = True) -> Iterator[Path]:
        """Yield a temporary path with the output's suffix. If the block succeeds, that file
        replaces the output. `sync` is that of `write_atomically`."""
        self._check_path()
        with self.name_write_errors():
            if self.is_special_file:
                with tempfile.TemporaryDirectory() as directory:
                    yield (temporary_path := Path(directory, self.path.name))
                    with temporary_path.open("rb") as source, self._open_for_appending() as file:
                        shutil.copyfileobj(source, file)
                return
            with defer_stop_signals():
                with write_atomically(self.target, sync, self.path.suffix) as temporary_path:
                    yield temporary_path
                    with suppress(OSError):
                        shutil.copymode(self.target, temporary_path)
                record_origin(self.target, self._origin)

    @contextmanager
    def create_in_place(self) -> Iterator[Path]:
        """Yield the path of an empty file, for output that must be readable while it grows."""
        if self.is_special_file:
            yield self.path
            return
        with ExitStack() as stack:
            with defer_stop_signals():
                with self.stage_write(
                    sync=False
                ) as temporary_path:  # Other hard links keep their data.
                    temporary_path.touch()
                record_origin(self.target, self._origin, is_complete=False)
                file = stack.enter_context(self.target.open("rb"))  # Prevents reuse of the inode.
                stack.callback(self._finalize_file, file)
            yield self.target if self.target.suffix == self.path.suffix else self.path

    @contextmanager
    def open_lines(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that appends one line. Its first call replaces the file, so that a
        source without a readable frame replaces nothing."""
        with ExitStack() as stack:

            @functools.cache
            def get_file() -> IO[bytes]:
                stack.enter_context(self.create_in_place())
                return stack.enter_context(self._open_for_appending(buffering=0))

            def write_line(line: str) -> None:
                with self.name_write_errors():
                    _append_atomically(get_file(), f"{line}\n".encode())

            yield write_line

    @property
    def _descriptor(self) -> int | None:
        name = _DESCRIPTOR_ALIASES.get(str(self.path), str(self.path))
        match = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name)
        return int(match[1]) if match else None

    def _open_for_appending(self, buffering: int = -1) -> IO[bytes]:
        if self._descriptor:  # Opening its path again would give a second file position.
            return os.fdopen(os.dup(self._descriptor), "wb", buffering)
        return (self.path if self.is_special_file else self.target).open("ab", buffering)

    def _finalize_file(self, file: IO[bytes]) -> None:
        status = os.fstat(file.fileno())
        if not (self.target.exists() and os.path.samestat(self.target.stat(), status)):
            raise HrldetError(f"another process removed or replaced {self.path} during writing")
        with self.name_write_errors():  # Network file systems report a full disk only here.
            os.fsync(file.fileno())
        record_origin(self.target, self._origin)


class OutputDirectory(_Output):
    @contextmanager
    def stage_write(self) -> Iterator[Path]:
        """Yield a path to create a directory at. If the block succeeds, that replaces `path`."""
        # An existing directory is kept, since it may be a mount point or the working directory.
        parent = self.target if self.target.is_dir() else self.target.parent
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=_STAGING_PREFIX) as staging_directory:
            staged_path = Path(staging_directory, "new", self.target.name)
            with self.name_write_errors():
                yield staged_path
            self._check_path()
            with defer_stop_signals(), self.name_write_errors():
                if self.target.is_dir():
                    (previous := Path(staging_directory, "previous")).mkdir()
                    for entry in _list_entries(self.target):
                        entry.rename(previous / entry.name)
                    for entry in staged_path.iterdir():
                        entry.rename(self.target / entry.name)
                else:
                    staged_path.rename(self.target)
                for file in list_directory_files(self.target):
                    record_origin(file, self._origin)


@contextmanager
def open_stdout_lines() -> Iterator[Callable[[str], None]]:
    """As `OutputFile.open_lines`, for `-`."""
    if sys.stdout is None:
        raise HrldetError("cannot write to standard output, which is closed")
    yield lambda line: print(f"{line}\n", end="", flush=True)


def resolve_path(path: Path) -> Path:
    """Absolute and without symbolic links. A loop of links raises OSError."""
    resolved = Path(os.path.realpath(path))
    with suppress(FileNotFoundError, NotADirectoryError):
        resolved.stat()
    return resolved


def list_directory_files(directory: Path) -> Iterator[Path]:
    """Everything below `directory` except real subdirectories and staging directories."""
    for entry in _list_entries(directory) if directory.is_dir() else ():
        if entry.is_dir() and not entry.is_symlink():
            yield from list_directory_files(entry)
        else:
            yield entry


def _append_atomically(file: IO[bytes], data: bytes) -> None:
    """Write all of `data` to the unbuffered `file`, or remove the part that was written."""
    written_count = 0
    try:
        while written_count < len(data):
            written_count += file.write(data[written_count:])
    except OSError:
        if written_count:
            with suppress(OSError):  # A pipe cannot be truncated.
                file.truncate(file.tell() - written_count)
        raise


def _list_entries(directory: Path) -> list[Path]:
    return [entry for entry in directory.iterdir() if not entry.name.startswith(_STAGING_PREFIX)]
