"""YOLO's label files: a row of normalized numbers for each box, polygon, rotated box or pose."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import layout
from hrldet_ros.data.datasets.dataset import Dataset, Row
from hrldet_ros.data.datasets.layout import find_child_directory, identify_split, walk_directories
from hrldet_ros.data.datasets.matching import match_label_files
from hrldet_ros.data.datasets.reading import DatasetParseContext, Label, Size
from hrldet_ros.data.datasets.shapes import enclose_points
from hrldet_ros.io.images import list_files

_MAX_COORDINATE = 1.5  # Boxes may cross the edge, but larger values must be pixels.
_SEPARATOR = r"[,;]?\s+|;"
_VISIBILITY_FLAGS = frozenset({0, 1, 2})


@dataclass(frozen=True)
class LabelSchema:
    path: Path
    """The file that declares the classes."""
    names: Mapping[int, str]
    """By the class number that the label files use."""
    keypoint_value_count: int | None = None
    """Numbers that follow a pose's box: the product of `kpt_shape`, 0 if a YAML file has none,
    and None in a format that cannot state it."""


def read_images(
    sources: Sequence[Path], schema: LabelSchema, context: DatasetParseContext
) -> Dataset:
    """Read `sources`, each an image or a directory tree of images, with their label files."""
    by_directory: dict[Path, list[Path]] = defaultdict(list)
    listings: dict[Path, list[Path]] = {}
    for source in sources:
        if not source.is_dir():
            by_directory[source.parent].append(source)
            continue
        for directory in walk_directories(source):
            listings[directory] = list_files(directory)
            if listings[directory]:
                by_directory[directory] += listings[directory]
        if (label_root := find_label_directory(source)) != source:
            for directory in walk_directories(label_root):  # It may have no image directory.
                by_directory.setdefault(source / directory.relative_to(label_root), [])
    if context.paths_only:
        context.image_paths += [image for images in by_directory.values() for image in images]
        return context.create_dataset(())
    files = {directory: list_label_files(directory) for directory in by_directory}
    if any(by_directory.values()) and not any(files.values()):
        directory = find_label_directory(next(iter(files)))
        raise HrldetError(f"{schema.path}: no label files in {directory}")
    indices = {float(number): index for index, number in enumerate(schema.names)}

    def read_rows(file: Path | None, size: Size) -> list[Label]:
        return context.parse_rows(file, _SEPARATOR, partial(_parse_row, size, schema, indices))

    stems = Counter(image.stem for images in by_directory.values() for image in images)
    for directory, images in by_directory.items():
        if directory not in listings:
            listings[directory] = list_files(directory) if directory.is_dir() else []
        matched = match_label_files(files[directory], listings[directory])
        # Directories that reuse the same file names hold the frames of videos.
        is_video = sum(stems[image.stem] > 1 for image in images) > len(images) / 2
        video = directory.name if is_video else None
        context.add_files(images, matched, read_rows, lambda _: video)  # noqa: B023
        context.record_unmatched_labels(matched, listings[directory])
    return context.create_dataset(list(schema.names.values()))


def find_label_directory(image_directory: Path) -> Path:
    """Return the path with its last `images` replaced by `labels`, if there is such a directory.

    Otherwise the label files are beside the images, as in Darknet's layout.
    """
    for parent in (image_directory, *image_directory.parents):
        if parent.name.lower() == "images":
            labels = find_child_directory(parent.parent, "labels")
            return labels / image_directory.relative_to(parent) if labels else image_directory
    return image_directory


def list_label_files(image_directory: Path) -> dict[str, Path]:
    """Return the label files for `image_directory`, without class lists, split lists and notes."""
    directory = find_label_directory(image_directory)
    return {
        stem: path
        for stem, path in layout.index_label_files(directory, ".txt").items()
        if stem != "classes"
        and not (
            directory == image_directory
            and (identify_split(stem) or stem.lower().startswith(("readme", "license")))
            and not any(directory.glob(f"{stem}.[!t]*"))
        )
    }


def _parse_row(
    size: Size,
    schema: LabelSchema,
    indices: Mapping[float, int],
    numbers: list[float],
    location: str,
) -> Row:
    class_number, *values = numbers
    if len(values) != 4:
        values = _remove_extra_values(values, schema, location)
    if len(values) == 4:
        x, y, width, height = values
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        x1, y1, x2, y2 = enclose_points(values)
    if class_number not in indices:
        raise HrldetError(
            f"{location}: found class {class_number:g}, which is not among the {len(indices)} "
            f"classes of {schema.path.name}"
        )
    if max(map(abs, values)) > _MAX_COORDINATE or x2 < x1 or y2 < y1:
        raise HrldetError(f"{location}: expected normalized values, 0 to 1, found {values[:8]}")
    return indices[class_number], x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]


def _remove_extra_values(values: list[float], schema: LabelSchema, location: str) -> list[float]:
    """Return the box or polygon in `values`, without keypoints and a final track id or score."""
    count, keypoint_value_count = len(values), schema.keypoint_value_count
    if keypoint_value_count:
        if count - 4 - keypoint_value_count in (0, 1):
            return values[:4]
        raise HrldetError(
            f"{location}: expected class x y width height and the {keypoint_value_count} numbers "
            f"of kpt_shape, found {count + 1} numbers"
        )
    if count == 5 and (values[4].is_integer() or 0 <= values[4] <= 1) and values[4] >= 0:
        return values[:4]
    flags = values[6::3]
    has_keypoints = count % 3 == 1 and count > 4 and _VISIBILITY_FLAGS.issuperset(flags)
    # A polygon on the image's edge also has zeros and ones, but never a 2 or only zeros.
    if has_keypoints and (count % 2 or 2 in flags or not any(values[4:])):
        if count > 7 or keypoint_value_count is None:  # 7 may be a triangle and its track id.
            return values[:4]
    elif count >= 6 and (count % 2 == 0 or values[-1].is_integer() or count % 3 != 1):
        return values[: count - count % 2]
    raise HrldetError(
        f"{location}: expected class x y width height, or a polygon, found {count + 1} numbers; "
        "if they end in keypoints, add kpt_shape to data.yaml"
    )
