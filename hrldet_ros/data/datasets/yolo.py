"""Ultralytics' YOLO layout: a YAML description that names the classes and each split's images."""

import math
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_text, read_yaml
from hrldet_ros.data.datasets.dataset import Dataset, SkipReason
from hrldet_ros.data.datasets.layout import identify_split, is_readable, select_subsets
from hrldet_ros.data.datasets.matching import ImageLocator
from hrldet_ros.data.datasets.reading import DatasetParseContext
from hrldet_ros.data.datasets.yolo_labels import LabelSchema, read_images
from hrldet_ros.io.images import SUFFIXES as IMAGE_SUFFIXES
from hrldet_ros.io.images import list_files

SUFFIXES = frozenset({".yaml", ".yml"})
_MAX_CLASS_COUNT = 100_000
# `read_yaml` keeps every scalar as text.
_NULLS: tuple[object, ...] = ("", "null", "Null", "NULL", "~", [])


def read_directory(directory: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    files = list_files(directory, SUFFIXES)
    matches = [path for path in files if path.stem.lower() in ("data", "dataset")]
    matches = matches or [path for path in files if _declares_classes(read_yaml(path))]
    if len(matches) > 1:
        raise HrldetError(f"{directory} has {' and '.join(p.name for p in matches)}; name one")
    return read_description(matches[0], split, context) if matches else None


def read_description(path: Path, split: str, context: DatasetParseContext) -> Dataset:
    description = read_yaml(path)
    schema = parse_schema(description, path)
    subsets = {  # CVAT names a key after each subset, such as `Train` or `flight 1`.
        name: value
        for name, value in description.items()
        if value not in _NULLS
        and (name == split or identify_split(name) or (name != "names" and value == f"{name}.txt"))
    }
    if not subsets:
        raise HrldetError(f"{path}: expected a YOLO description with the keys names and {split}")
    root, directory = description.get("path"), path.absolute().parent
    if "roboflow" in description:  # Its `../train/images` is not the directory of that name.
        subsets |= {k: v.removeprefix("../") for k, v in subsets.items() if isinstance(v, str)}
    roots = [directory / root.replace("\\", "/")] if isinstance(root, str) else []
    return read_subsets(subsets, split, [*roots, directory], schema, context)


def read_subsets(
    subsets: Mapping[str, Any],
    split: str,
    directories: list[Path],
    schema: LabelSchema,
    context: DatasetParseContext,
) -> Dataset:
    """Read `split`. Each subset is one or more directories, list files or images."""
    sources: list[Path] = []
    selected = select_subsets(subsets, split, schema.path)
    context.has_splits = len(selected) < len(subsets)
    for value in (subsets[name] for name in selected):
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise HrldetError(f"{schema.path}: {split} must be a path or a list of paths")
            source = _locate_entry(entry, directories, schema.path)
            is_list = source.is_file() and source.suffix.lower() not in IMAGE_SUFFIXES
            sources += _read_list_file(source, directories, context) if is_list else [source]
    return read_images(sources, schema, context)


def parse_schema(description: Any, path: Path) -> LabelSchema:
    if not _declares_classes(description):
        raise HrldetError(f"{path}: expected a YOLO description with the key names or nc")
    names = description.get("names")
    if names is None or names in _NULLS:
        count = _parse_count(description["nc"], "nc", path)
        names = [f"class_{index}" for index in range(count)]  # As Ultralytics names them.
    elif isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
        raise HrldetError(f"{path}: names must be a list, or a mapping from 0, 1, 2 and so on")
    shape = description.get("kpt_shape", "")
    if shape in _NULLS:
        return LabelSchema(path, dict(enumerate(names)), 0)
    if not (isinstance(shape, list) and len(shape) == 2):
        raise HrldetError(f"{path}: kpt_shape must be [keypoint count, 2 or 3]")
    value_count = math.prod(_parse_count(value, "kpt_shape", path) for value in shape)
    return LabelSchema(path, dict(enumerate(names)), value_count)


def _declares_classes(description: Any) -> bool:
    return isinstance(description, dict) and any(
        description.get(name, "") not in _NULLS for name in ("names", "nc")
    )


def _parse_count(value: Any, name: str, path: Path) -> int:
    text = value.removesuffix(".0") if isinstance(value, str) else ""
    if not (text.isdecimal() and len(text) < 9 and int(text) <= _MAX_CLASS_COUNT):
        expected = f"an integer up to {_MAX_CLASS_COUNT}"
        raise HrldetError(f"{path}: {name} must be {expected}, found {text[:40]!r}")
    return int(text)


def _locate_entry(entry: str, directories: list[Path], description: Path) -> Path:
    """Return the longest suffix of `entry` that exists in one of `directories`.

    An entry often starts with the path on its author's machine, Roboflow's `../` or CVAT's `data/`.
    The name of a split is never removed, since the rest could be the images of another split.
    """
    parts = Path(entry.replace("\\", "/")).parts
    last_split = max((i for i, part in enumerate(parts) if identify_split(part)), default=None)
    if last_split is not None:
        starts = [*range(last_split + 1)]
    elif PureWindowsPath(entry).root:  # Absolute, with slashes of either kind.
        starts = [*range(len(parts))]
    else:
        prefixes = ("..", "data", description.resolve().parent.name)
        starts = [0, *(index + 1 for index, part in enumerate(parts[:-1]) if part in prefixes)]
    for path in (directory.joinpath(*parts[i:]) for i in starts for directory in directories):
        if is_readable(path):
            return path
    raise HrldetError(
        f"{description} names {entry}, but {directories[-1] / entry} does not exist; "
        "correct the entry, or use a split that was exported"
    )


def _read_list_file(
    path: Path, directories: list[Path], context: DatasetParseContext
) -> list[Path]:
    locator, images = ImageLocator([path.parent, *directories]), []
    for line in read_text(path).splitlines():
        if (reference := line.strip().strip('"')) and not reference.startswith("#"):
            with context.collect_errors(SkipReason.MISSING_IMAGE):
                images.append(locator.locate_image(reference))
    return images
