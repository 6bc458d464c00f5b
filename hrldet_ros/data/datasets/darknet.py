"""YOLO labels without a YAML description, as CVAT, Roboflow and Label Studio export them."""

from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_json, read_text, read_yaml
from hrldet_ros.data.datasets import layout, yolo
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.json_record import JsonRecord
from hrldet_ros.data.datasets.layout import find_child_directory, identify_split, walk_directories
from hrldet_ros.data.datasets.reading import DatasetParseContext
from hrldet_ros.data.datasets.yolo_labels import LabelSchema, list_label_files, read_images
from hrldet_ros.io.images import list_files

_CLASS_FILES = ("notes.json", "classes.txt", "obj.names", "_darknet.labels", "data.yaml")
_SETTING_KEYS = ("classes", "names", "backup", "eval")


class _Category(JsonRecord):
    id: int
    name: str


class _Notes(JsonRecord):
    categories: list[_Category]


def read_directory(root: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    if (root / "obj.data").is_file():
        return _read_data_file(root / "obj.data", split, context)
    directory = root.resolve() if root.name in ("", "..") else root.absolute()
    images, labels = (find_child_directory(directory, name) for name in ("images", "labels"))
    if labels and any(list_files(d, frozenset({".txt"})) for d in walk_directories(labels)):
        images = images or directory / "images"
    elif not labels and list_files(directory) and list_label_files(directory):
        images = directory
    else:
        return None
    schema = _find_schema(directory, labels)
    if not schema:
        if not labels:  # Plain images, with some text files.
            return None
        raise HrldetError(f"{root} has labels but no class names; add data.yaml or classes.txt")
    names = [d.name for d in layout.list_directories(labels or directory) if identify_split(d.name)]
    context.has_splits = bool(names)
    sources = [images / name for name in layout.select_subsets(names, split, root)] or [images]
    if not sources[0].is_dir():
        raise HrldetError(
            f"{sources[0]} does not exist; export the data set with its images, or copy them there"
        )
    return read_images(sources, schema, context)


def _read_data_file(path: Path, split: str, context: DatasetParseContext) -> Dataset:
    """Read `obj.data`, whose lines are settings and `<subset> = <list file>`."""
    pairs = (line.partition("=") for line in read_text(path).splitlines())
    entries = {name.strip(): value.strip() for name, separator, value in pairs if separator}
    subsets = {name: value for name, value in entries.items() if name not in _SETTING_KEYS}
    directory = path.absolute().parent
    if not (subsets and (schema := _find_schema(directory, None))):
        raise HrldetError(f"{path}: expected a line such as train = train.txt, and obj.names")
    return yolo.read_subsets(subsets, split, [directory], schema, context)


def _find_schema(directory: Path, labels: Path | None) -> LabelSchema | None:
    """Read the class names in `directory`, in `labels` or, for a split's directory, above it."""
    parents = [directory, *(walk_directories(labels) if labels else ())]
    parents += [directory.parent] if identify_split(directory.name) else []
    paths = (parent / name for parent in parents for name in _CLASS_FILES)
    if not (path := next((path for path in paths if path.is_file()), None)):
        return None
    if path.suffix == ".yaml":
        return yolo.parse_schema(read_yaml(path), path)
    if path.suffix == ".json":  # Label Studio: class indices are these ids, not line numbers.
        names = {entry.id: entry.name for entry in _Notes.parse(read_json(path), path).categories}
        return LabelSchema(path, dict(sorted(names.items())))
    lines = [line.strip() for line in read_text(path).splitlines()]
    return LabelSchema(path, dict(enumerate(filter(None, lines))))
