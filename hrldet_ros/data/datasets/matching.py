"""Pairing images with the label files and the file names that refer to them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.file_names import get_name_key, normalize_name, remove_upload_prefix
from hrldet_ros.data.datasets.layout import is_readable


class _NameIndex:
    """Finds a name that differs in case, URL encoding or Label Studio's upload prefix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._normalized: dict[str, list[str]] = defaultdict(list)
        self._unprefixed: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._normalized[normalized := normalize_name(name)].append(name)
            self._unprefixed[remove_upload_prefix(normalized)].append(name)

    def find_name(self, name: str) -> str | None:
        """Return the only match. Names with different prefixes are different uploads."""
        normalized = normalize_name(name)
        matches = (
            self._normalized.get(normalized)
            or self._normalized.get(remove_upload_prefix(normalized))
            or self._unprefixed.get(normalized)
            or []
        )
        return matches[0] if len(matches) == 1 else None


def match_label_files(files: Mapping[str, Path], images: Iterable[Path]) -> dict[str, Path]:
    """Return `files`, with each one that inexactly names one image under that image's stem."""
    stems, matched = {get_name_key(image.stem) for image in images}, dict(files)
    if unmatched := files.keys() - stems:
        index, candidates = _NameIndex(stems - files.keys()), defaultdict(list)
        for name in unmatched:
            candidates[index.find_name(name)].append(name)
        for stem, names in candidates.items():
            if stem is not None and len(names) == 1:
                matched[stem] = matched.pop(names[0])
    return matched


class _DirectoryIndex:
    def __init__(self, directory: Path) -> None:
        with os.scandir(directory) as entries:
            self._names = {get_name_key(e.name): e.name for e in entries if e.is_file()}
        self._directory = directory
        self._index: _NameIndex | None = None

    def find_file(self, name: str, exact: bool) -> Path | None:
        if exact:
            match = self._names.get(get_name_key(name))
        else:
            self._index = self._index or _NameIndex(self._names.values())
            match = self._index.find_name(name)
        return self._directory / match if match else None


class ImageLocator:
    """Resolves the paths and URLs in a label file, which often are those of another machine."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._listings: dict[Path, _DirectoryIndex] = {}
        self._listings_by_parent: dict[str, list[_DirectoryIndex]] = {}
        self._references: dict[str, str] = {}

    def locate_image(self, reference: str) -> Path:
        """Return the file in `directories` that matches the longest suffix of `reference`."""
        parent, name = split_reference(reference)
        if parent not in self._listings_by_parent:
            self._listings_by_parent[parent] = self._list_directories(parent)
        listings = self._listings_by_parent[parent]
        matches = (entry.find_file(name, exact) for exact in (True, False) for entry in listings)
        if not (path := next(filter(None, matches), None)):
            raise HrldetError(
                f"{reference}: no such file, or several of that name, in {self._directories[0]}; "
                "export the data set with its images, or copy them there"
            )
        normalized = os.path.normpath(f"{parent}{name}")
        if (other := self._references.setdefault(str(path), normalized)) != normalized:
            raise HrldetError(f"{path}: both {other} and {reference} resolve to this one file")
        return path

    def _list_directories(self, parent: str) -> list[_DirectoryIndex]:
        suffixes = dict.fromkeys(
            Path(*parts[index:])
            for parts in (Path(parent).parts, Path(unquote(parent)).parts)
            for index in range(len(parts) + 1)
        )
        ordered = sorted(suffixes, key=lambda suffix: -len(suffix.parts))
        candidates = dict.fromkeys(root / path for path in ordered for root in self._directories)
        existing = list(filter(is_readable, candidates))
        for path in existing:
            if path not in self._listings and path.is_dir():
                self._listings[path] = _DirectoryIndex(path)
        return [self._listings[path] for path in existing if path in self._listings]


def split_reference(reference: str) -> tuple[str, str]:
    """Return the directory, with its final slash, and the file name of a path or URL."""
    if "?d=" in reference:  # Label Studio's local storage: /data/local-files/?d=<path>
        reference = unquote(reference.partition("?d=")[2])
    elif "://" in reference:
        reference = reference.partition("://")[2].partition("?")[0]
    parent, separator, name = reference.replace("\\", "/").rpartition("/")
    return parent + separator, name
