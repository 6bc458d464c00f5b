"""The files that a command reads, and that its outputs must therefore not replace."""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.library import LIBRARY_FILE, Library
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.config.selector_directory import SELECTOR_SPEC_FILE, SELECTOR_WEIGHTS_FILE
from hrldet_ros.io.bags.reader import METADATA_FILE, is_bag
from hrldet_ros.io.images import list_files

FileId = tuple[int, int]
"""Device and inode: the same for all spellings of a path, and for symbolic and hard links."""


class Inputs:
    """Directories are listed only if an output path exists, so a first run costs nothing.

    `sources` are as `hrldet detect` takes them; `files` are parameter and label files. Each
    of `settings` adds its library, or else its model.
    """

    def __init__(
        self,
        *,
        sources: Iterable[str | Path | None] = (),
        files: Iterable[str | Path | None] = (),
        datasets: Iterable[Path] = (),
        models: Iterable[str | None] = (),
        libraries: Iterable[str | None] = (),
        settings: Iterable[RunSettings] = (),
    ) -> None:
        self._sources = [Path(source).expanduser() for source in sources if source]
        self._files = [Path(file) for file in files if file]
        self._datasets = list(datasets)
        self._models = list(filter(None, models))
        self._libraries = list(filter(None, libraries))
        for run in settings:
            (self._libraries if run.library else self._models).append(run.library or run.model)

    def find_read_file(self, path: Path) -> Path | None:
        """The input that `path` is, among the named files and the stills of a source."""
        return self._read_files.get(get_file_id(path))

    def find_contained_file(self, path: Path) -> Path | None:
        """The file of an input directory, bag, dataset, model or library that `path` is."""
        return self._contained_files.get(get_file_id(path))

    def find_referenced_file(self, path: Path) -> Path | None:
        """The image or label of a dataset that `path` is, wherever the dataset's description
        puts those. This reads the dataset."""
        return self._referenced_files.get(get_file_id(path))

    def find_enclosing_bag(self, path: Path) -> Path | None:
        """The input bag directory that `path` is in or equal to. `path` is resolved."""
        bags = filter(None, map(_find_bag_directory, self._sources))
        return next((bag for bag in bags if path.is_relative_to(bag.resolve())), None)

    @functools.cached_property
    def _read_files(self) -> dict[FileId | None, Path]:
        stills = (file for path in self._sources if path.is_dir() for file in list_files(path))
        return _index_files([*self._sources, *self._files, *self._datasets, *stills])

    @functools.cached_property
    def _contained_files(self) -> dict[FileId | None, Path]:
        roots = [SHIPPED_DIRECTORY, *(ModelDirectory.find(model).path for model in self._models)]
        roots += [path for library in self._libraries for path in _list_library_paths(library)]
        roots += [path if path.is_dir() else path.parent for path in self._datasets]
        for source in self._sources:
            directory = _find_bag_directory(source) or source
            # A source's subdirectories are not read. SQLite keeps recent messages in `-wal`.
            paths = directory.iterdir() if directory.is_dir() else [Path(f"{source}-wal")]
            roots += [path for path in paths if not path.is_dir()]
        return _index_files(_walk_files(roots))

    @functools.cached_property
    def _referenced_files(self) -> dict[FileId | None, Path]:
        roots = {root for path in self._datasets for root in _list_dataset_directories(path)}
        return _index_files(_walk_files(roots))


def get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _index_files(paths: Iterable[Path]) -> dict[FileId | None, Path]:
    return {file_id: path for path in paths if (file_id := get_file_id(path))}


def _walk_files(roots: Iterable[Path]) -> Iterator[Path]:
    """All files at or below `roots`, following symbolic links and visiting no directory twice."""
    pending, visited = list(roots), set()
    while pending:
        if not (path := pending.pop()).is_dir():
            yield path
        elif (file_id := get_file_id(path)) not in visited:
            visited.add(file_id)
            with suppress(PermissionError):
                pending += path.iterdir()


def _find_bag_directory(source: Path) -> Path | None:
    """The ROS 2 bag directory that `source` is, or is a file of."""
    directory = source if source.is_dir() else source.parent
    return directory if is_bag(source) and (directory / METADATA_FILE).exists() else None


def _list_library_paths(name: str) -> Iterator[Path]:
    library = Library.find(name)
    directory = library.path.parent
    yield from (library.path, directory / SELECTOR_SPEC_FILE, directory / SELECTOR_WEIGHTS_FILE)
    if library.path.name == LIBRARY_FILE and Path(name).expanduser().is_dir():
        yield directory
    for entry in library.spec.detectors:
        paths = (Path(getattr(entry, key, "")) for key in ("model", "weights", "export"))
        yield from (path for path in paths if path.is_absolute())  # Others are model names.


def _list_dataset_directories(path: Path) -> Iterator[Path]:
    """The directories of the images of all splits, and those of their labels."""
    from hrldet_ros.data.datasets.formats import find_dataset
    from hrldet_ros.data.datasets.layout import SPLITS

    image_directories: set[Path] = set()
    for split in SPLITS:
        with suppress(HrldetError, OSError):  # The split is absent or invalid.
            if dataset := find_dataset(path, split, lenient=True):
                image_directories.update(sample.image.parent for sample in dataset.samples)
    for directory in map(Path, map(os.path.abspath, image_directories)):
        yield directory
        parents = [p for p in (directory, *directory.parents) if p.name.lower() == "images"]
        yield from (parent.with_name("labels") for parent in parents[:1])  # As YOLO finds them.
