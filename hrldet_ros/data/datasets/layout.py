"""Finding a data set's directories, splits and label files."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.file_names import get_name_key
from hrldet_ros.io.images import list_files

SPLITS = ("train", "val", "test")
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_SPLIT_NAME = re.compile(r"(?:visdrone\d*-(?:det|mot|vid)-)?([a-z]+)(?:(?:19|20)\d\d)?")


class MissingSplitError(HrldetError):
    def __init__(self, path: Path, split: str, available: Collection[str]) -> None:
        super().__init__(f"{path} has no {split} split")
        self.args = path, split, available  # These restore it from a pickle.

    def __str__(self) -> str:
        path, split, available = self.args
        return (
            f"{path} has no {split} split, only {', '.join(available)}. Export a {split} split; "
            "`hrldet eval` and `hrldet bag pack` also take another one with --split"
        )


def is_readable(path: Path) -> bool:
    """Unlike `Path.exists`, never raise for a path that a label file names."""
    return "\0" not in str(path) and os.access(path, os.R_OK)


def list_directories(directory: Path) -> list[Path]:
    hidden = (".", "__MACOSX", "lost+found", "System Volume Information")
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir()]
    return sorted(directory / name for name in names if not name.startswith(hidden))


def walk_directories(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `directory` and all below it, depth first. Links to an ancestor are skipped."""
    if directory.is_dir() and (resolved := directory.resolve()) not in ancestors:
        yield directory
        for subdirectory in list_directories(directory):
            yield from walk_directories(subdirectory, ancestors | {resolved})


def find_child_directory(directory: Path, *names: str) -> Path | None:
    """Return the first of the lower-case `names` that is a subdirectory, ignoring case."""
    children = {path.name.lower(): path for path in list_directories(directory)}
    return next((children[name] for name in names if name in children), None)


def get_split_aliases(split: str) -> tuple[str, ...]:
    """Return the lower-case names under which exporters store `split`."""
    return _SPLIT_ALIASES.get(split.lower(), (split.lower(),))


def identify_split(name: str) -> str | None:
    """Return the element of `SPLITS` that a directory, key or subset called `name` stands for."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return next((split for split in SPLITS if match and match[1] in _SPLIT_ALIASES[split]), None)


def find_subset(names: Collection[str], split: str) -> str | None:
    """Return the element of `names` that stands for `split`, preferring the exact spelling."""
    by_lower_case = {name.lower(): name for name in sorted(names)}
    if split.lower() in by_lower_case:
        return by_lower_case[split.lower()]
    standard = identify_split(split)
    return min((n for n in names if standard and identify_split(n) == standard), default=None)


def select_subsets(names: Collection[str], split: str, path: Path) -> list[str]:
    """Return the subset that stands for `split`, or all `names` if none is a standard split."""
    if (subset := find_subset(names, split)) is not None:
        return [subset]
    if any(map(identify_split, names)):
        raise MissingSplitError(path, split, list(names))
    return list(names)


def find_split_directory(directory: Path, split: str) -> Path | None:
    name = find_subset([path.name for path in list_directories(directory)], split)
    return directory / name if name else None


def index_label_files(directory: Path, suffix: str) -> dict[str, Path]:
    """Map the `get_name_key` of each label file's stem to its path."""
    if not directory.is_dir():
        return {}
    return {get_name_key(path.stem): path for path in list_files(directory, frozenset({suffix}))}
