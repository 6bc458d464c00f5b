"""Reading text files, and writing files atomically."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from hrldet_ros.common.errors import HrldetError

_MAX_YAML_BYTES = 8 << 20


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HrldetError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def has_prefix(path: Path, prefix: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(expected := prefix.encode())) == expected


def has_title(path: Path, title: str) -> bool:
    """Whether `path` begins as an HTML page with `title` does."""
    with path.open("rb") as file:
        return f"<title>{title}</title>".encode() in file.read(512)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise HrldetError(f"{path}: not JSON ({error})") from error


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, so that a class called `no` or `007` keeps its name."""
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise HrldetError(f"{path}: a YAML file may have at most {_MAX_YAML_BYTES >> 20} MB")
    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise HrldetError(f"{path}: not valid YAML ({error})") from error


@contextmanager
def write_atomically(path: Path, sync: bool = True, suffix: str | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    With `sync`, a power cut cannot leave the new name on an empty file. `suffix` is the temporary
    path's, by default that of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix if suffix is None else suffix
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove what `write_atomically` left in `directory` when its process was killed."""
    for path in directory.glob("." + "[0-9a-f]" * 32 + "*"):
        path.unlink()
