"""Pascal VOC, as the challenge, DIOR, HIT-UAV, RSOD and the labeling tools lay it out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_text
from hrldet_ros.data.datasets import layout
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, SkipReason
from hrldet_ros.data.datasets.file_names import get_name_key
from hrldet_ros.data.datasets.layout import find_child_directory, identify_split, index_label_files
from hrldet_ros.data.datasets.matching import match_label_files
from hrldet_ros.data.datasets.reading import DatasetParseContext, Label, Size, check_stated_size
from hrldet_ros.data.datasets.voc_xml import Annotation, read_annotation
from hrldet_ros.io.images import list_files

Part = tuple[list[Path], dict[str, Path]]
"""Images, and label files by name."""
_LabelFiles = dict[Path, dict[str, Path]]
"""Label files by name, for each directory relative to `Annotations/`."""


def read_directory(
    directory: Path, split: str, context: DatasetParseContext, nested: bool = False
) -> Dataset | None:
    """Read `directory`, or else merge its subdirectories: RSOD has one for each class.

    `nested` also accepts a set whose label files are all in subdirectories of `Annotations/`.
    """
    if files := _find_label_files(directory):
        sets = {directory: files}
    elif any(identify_split(child.name) for child in layout.list_directories(directory)):
        return None
    else:
        sets = {child: _find_label_files(child) for child in layout.list_directories(directory)}
    parts = [
        part
        for child, files in sets.items()
        if files and (nested or files[Path()])
        for part in _select_parts(child, split, files, context)
    ]
    return read_parts(parts, context) if any(images for images, _ in parts) else None


def read_parts(
    parts: Sequence[Part],
    context: DatasetParseContext,
    names: Mapping[str, str] | None = None,
    get_group: Callable[[Path], str | None] = lambda image: None,
) -> Dataset:
    """`names` maps each known spelling to its class. Without it, every name is a class."""
    annotations: dict[Path | None, Annotation] = {None: (empty := Annotation([]))}
    for _, files in parts:
        for path in files.values():  # Every file, so that the splits agree on the classes.
            with context.collect_errors(SkipReason.UNUSABLE_LABEL_FILE):
                annotations[path] = empty if context.paths_only else read_annotation(path, context)
    names = names or {n: n for entry in annotations.values() for _, n, _ in entry.objects if n}
    labels = sorted(set(names.values()))
    index = {None: IGNORED} | {name: labels.index(label) for name, label in names.items()}

    def read_labels(file: Path | None, size: Size) -> list[Label]:
        objects, stated_size = annotations[file]
        check_stated_size(file or Path(), size, stated_size)
        for location, name, _ in objects:
            if name not in index:
                message = f"{location}: {name!r} is not a known class, so it is an ignored region"
                context.record_skipped(SkipReason.UNSCORED_CLASS, message)
        return [(location, (index.get(name, IGNORED), *box)) for location, name, box in objects]

    for images, files in parts:
        readable = [image for image in images if files.get(get_name_key(image.stem)) in annotations]
        context.add_files(readable, files, read_labels, get_group)
    return context.create_dataset(labels)


def _find_label_files(directory: Path) -> _LabelFiles:
    if parent := find_child_directory(directory, "annotations", "annotation"):
        root = find_child_directory(parent, "horizontal bounding boxes", "xml") or parent
        directories = layout.walk_directories(root)
        files = {d.relative_to(root): index_label_files(d, ".xml") for d in directories}
        return files if any(files.values()) else {}
    siblings = index_label_files(directory, ".xml")  # As LabelImg and Roboflow save them.
    stems = (get_name_key(path.stem) for path in list_files(directory)) if siblings else ()
    is_paired = any(stem in siblings for stem in stems)
    return {Path(): siblings} if is_paired else {}


def _select_parts(
    directory: Path, split: str, files: _LabelFiles, context: DatasetParseContext
) -> list[Part]:
    """Return a part for each directory of label files, with the images of `split` in it."""
    image_names = "jpegimages", "images", "jpegimages-trainval"
    root = find_child_directory(directory, *image_names) or directory
    test_directory = find_child_directory(directory, "jpegimages-test")  # DIOR
    test_images = list_files(test_directory) if test_directory else []
    parts: dict[Path, Part] = {}
    for relative, named_files in files.items():  # CVAT keeps the subdirectories of an upload.
        images = list_files(root / relative) if (root / relative).is_dir() else []
        all_images = images if relative.parts else images + test_images
        parts[relative] = all_images, match_label_files(named_files, all_images)
        context.record_unmatched_labels(parts[relative][1], all_images)
    if list_file := _find_split_list(directory, split):
        context.has_splits = True
        selected = _read_split_list(list_file, parts, root, context)
        return [(selected[relative], part[1]) for relative, part in parts.items()]
    if test_images:
        context.has_splits = split == "test"
        return [(test_images if split == "test" else list_files(root), parts[Path()][1])]
    if files[Path()]:
        return list(parts.values())
    names = list(dict.fromkeys(relative.parts[0] for relative in parts if relative.parts))
    subsets = {(name,) for name in layout.select_subsets(names, split, directory)}
    context.has_splits = len(subsets) < len(names)
    return [(part[0] if r.parts[:1] in subsets else [], part[1]) for r, part in parts.items()]


def _find_split_list(directory: Path, split: str) -> Path | None:
    parent = find_child_directory(directory, "imagesets") or directory
    lists = index_label_files(find_child_directory(parent, "main") or parent, ".txt")
    training = layout.find_subset(lists, "train") or layout.find_subset(lists, "trainval")
    name = training if split == "train" else layout.find_subset(lists, split)
    if training and not name:
        available = [name for name in lists if identify_split(name) or name == training]
        raise layout.MissingSplitError(directory, split, available)
    return lists[name] if name else None


def _read_split_list(
    list_file: Path, parts: Mapping[Path, Part], root: Path, context: DatasetParseContext
) -> dict[Path, list[Path]]:
    by_name = {
        get_name_key(prefix + name): (relative, image)
        for relative, (images, _) in parts.items()
        for prefix in ["".join(f"{part}/" for part in relative.parts)]
        for image in images
        for name in (image.stem, image.name)
    }
    selected: dict[Path, list[Path]] = {relative: [] for relative in parts}
    for index, line in enumerate(read_text(list_file).splitlines(), 1):
        if name := get_name_key(line.strip().strip('"').replace("\\", "/")):
            with context.collect_errors(SkipReason.MISSING_IMAGE):
                if not (entry := by_name.get(name) or by_name.get(name.rpartition("/")[2])):
                    raise HrldetError(f"{list_file}:{index}: {name} is not in {root}")
                selected[entry[0]].append(entry[1])
    return selected
