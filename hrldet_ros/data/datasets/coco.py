"""COCO JSON, as COCO, CVAT, Roboflow, Label Studio, HIT-UAV and `hrldet bag export` write it."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_json, read_text
from hrldet_ros.data.datasets import label_studio, reading
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, SkipReason
from hrldet_ros.data.datasets.json_record import JsonRecord
from hrldet_ros.data.datasets.layout import find_child_directory, get_split_aliases, identify_split
from hrldet_ros.data.datasets.matching import ImageLocator, split_reference
from hrldet_ros.data.datasets.reading import DatasetParseContext, Label, Size, check_stated_size
from hrldet_ros.data.datasets.shapes import Box, enclose_points, enclose_rotated_box
from hrldet_ros.io.images import list_files

ANNOTATIONS_FILE, IMAGE_DIRECTORY = "annotations.json", "images"
_SUBSET_PREFIX = re.compile(r"(?:.*instances|person_keypoints|annotations)_(.+)", re.IGNORECASE)


class _Image(JsonRecord):
    id: int | str
    file_name: str = Field(validation_alias=AliasChoices("file_name", "filename"))
    width: NonNegativeInt | None = None
    height: NonNegativeInt | None = None
    """CVAT writes 0 and Label Studio null for an image that the exporter could not open."""
    video_id: int | str | None = None


class _Annotation(JsonRecord):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    iscrowd: bool | None = False
    segmentation: Any = None
    attributes: Any = None


class _Polygons(JsonRecord):
    segmentation: list[list[float]]


class _Category(JsonRecord):
    id: int | str
    name: str
    supercategory: Any = None
    keypoints: Any = None


class _Content(JsonRecord):
    images: list[_Image]
    annotations: list[Any] = Field(validation_alias=AliasChoices("annotations", "annotation"))
    categories: list[_Category]
    info: Any = None

    @property
    def is_from_label_studio(self) -> bool:
        return isinstance(self.info, dict) and self.info.get("contributor") == "Label Studio"


def read_directory(directory: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    parents = filter(None, (directory, find_child_directory(directory, "annotations")))
    files = [file for parent in parents for file in list_files(parent, frozenset({".json"}))]
    split_pattern = rf"({'|'.join(map(re.escape, get_split_aliases(split)))})\d*"
    unsplit_pattern = r"_?annotations(\.coco)?|instances(_default)?|project-\d+-at-.*"
    unsplit_pattern += "|labels|result|coco" * bool(
        find_child_directory(directory, IMAGE_DIRECTORY, "data")
    )
    unsplit_files = [file for file in files if not identify_split(_get_subset_name(file))]
    for pattern, candidates in (
        (rf"(.*instances|annotations)?[-_]?{split_pattern}", files),
        (rf"person_keypoints_{split_pattern}", files),
        (unsplit_pattern, files),
        ("instances_.+", files if unsplit_files == files else []),  # CVAT, with custom subsets.
        ("person_keypoints_.+", files if unsplit_files == files else []),
    ):
        matches = [file for file in candidates if re.fullmatch(pattern, file.stem.lower())]
        if len(matches) > 1:
            raise HrldetError(f"{directory} has {' and '.join(p.name for p in matches)}; name one")
        if matches:
            context.has_splits = split_pattern in pattern
            return read_file(matches[0], context)
    return None


def read_file(path: Path, context: DatasetParseContext, with_images: bool = True) -> Dataset:
    """`with_images` locates each image and reads its size. Otherwise the stated size is used."""
    document = _read_image_list(path) if context.paths_only else read_json(path)
    if isinstance(document, list) and with_images:
        return label_studio.read_tasks(document, path, context)
    if isinstance(document, dict) and "items" in document and "images" not in document:
        raise HrldetError(f"{path} is in Datumaro format; export the data set as COCO or YOLO")
    content = _Content.parse(document, path)
    if len({image.id for image in content.images}) < len(content.images):
        raise HrldetError(f"{path}: two images have the same id")
    names, class_indices = _assign_classes(content, path)
    labels, polygon_locations = _read_annotations(content, class_indices, path, context)
    locator = ImageLocator(_list_image_directories(path))

    def add_image(image: _Image) -> None:
        stated, rows = (image.width or 0, image.height or 0), labels.get(image.id, [])
        if with_images:
            file = locator.locate_image(image.file_name)
        elif all(stated):
            file = Path(*split_reference(image.file_name))
        else:
            raise HrldetError(f"{path}: {image.file_name} needs a positive width and height")

        def get_labels(size: Size) -> Sequence[Label]:
            if content.is_from_label_studio and stated == size[::-1]:
                return _rescale_polygons(rows, polygon_locations, size)
            check_stated_size(file, size, stated)
            return rows

        video = None if image.video_id is None else str(image.video_id)
        known_size = None if with_images else stated
        context.add_sample(file, get_labels, video, known_size, image.file_name)

    for image in content.images:
        with context.collect_errors(SkipReason.MISSING_IMAGE):
            add_image(image)
    return context.create_dataset(names)


def _read_image_list(path: Path) -> Any:
    """Return the document without its annotations, which take gigabytes in a large one."""
    text = read_text(path)
    if match := re.search(r'"images"\s*:\s*(?=\[)', text):
        with suppress(ValueError, RecursionError):
            images, _ = json.JSONDecoder().raw_decode(text, match.end())
            return {"images": images, "annotations": [], "categories": []}
    return read_json(path)


def _assign_classes(content: _Content, path: Path) -> tuple[list[str], dict[int | str, int | None]]:
    """Return the class names, and each category's class index; None if it is not a class.

    Roboflow lists its project as a category, the parent of all classes. Label Studio puts all
    keypoints of an image in one object. Categories of one name are one class.
    """
    categories = content.categories
    parents = {str(category.supercategory) for category in categories}
    used_ids = set()
    if any(category.supercategory for category in categories):
        used_ids = {str(a.get("category_id")) for a in content.annotations if isinstance(a, dict)}
    names: dict[str, _Category] = {}
    class_names: dict[int | str, str | None] = {}
    for category in categories:
        is_used = str(category.id) in used_ids
        is_project = category.supercategory == "none" and category.name in parents and not is_used
        if is_project or (content.is_from_label_studio and category.keypoints):
            class_names[category.id] = None
            continue
        other = names.setdefault(category.name, category)
        distinct = {str(c.supercategory) for c in (category, other) if str(c.id) in used_ids}
        if len(distinct - {"none", "None", "", category.name}) > 1:
            raise HrldetError(
                f"{path}: the categories {other.id} and {category.id} are both called "
                f"{category.name!r}, in different super-categories; rename one"
            )
        class_names[category.id] = category.name
    indices = {name: index for index, name in enumerate(names)}
    return list(names), {key: indices.get(name or "") for key, name in class_names.items()}


def _read_annotations(
    content: _Content,
    class_indices: dict[int | str, int | None],
    path: Path,
    context: DatasetParseContext,
) -> tuple[dict[int | str, list[Label]], set[str]]:
    """Return the labels by image id, and the locations of Label Studio's polygons."""
    has_scaled_polygons = content.is_from_label_studio
    image_ids, prefix = {image.id for image in content.images}, f"{path}: annotation"
    labels: dict[int | str, list[Label]] = defaultdict(list)
    polygon_locations: set[str] = set()
    for index, values in enumerate(content.annotations):
        with context.collect_errors():
            entry = _Annotation.parse(values, location := f"{prefix} {index}")
            if entry.category_id not in class_indices or entry.image_id not in image_ids:
                raise HrldetError(
                    f"{location} names an unknown category or image: "
                    f"category_id {entry.category_id!r}, image_id {entry.image_id!r}"
                )
            if (class_index := class_indices[entry.category_id]) is None:
                message = f"{location}: keypoints are not a box"
                context.record_skipped(SkipReason.NOT_A_BOX, message, warn=False)
                continue
            if entry.iscrowd and not _is_cvat_mask(entry):
                class_index = IGNORED
            if entry.segmentation and has_scaled_polygons:
                polygon_locations.add(location)
            labels[entry.image_id].append((location, (class_index, *_get_box(entry, location))))
    return labels, polygon_locations


def _is_cvat_mask(entry: _Annotation) -> bool:
    """CVAT sets `iscrowd` on every mask and ellipse, only to say that it is run-length encoded."""
    from_cvat = isinstance(entry.attributes, dict) and "occluded" in entry.attributes
    return from_cvat and isinstance(entry.segmentation, dict)


def _get_box(entry: _Annotation, location: str) -> Box:
    if entry.segmentation and isinstance(entry.segmentation, list) and not any(entry.bbox or ()):
        polygons = _Polygons.parse({"segmentation": entry.segmentation}, location).segmentation
        if all(len(polygon) >= 6 and len(polygon) % 2 == 0 for polygon in polygons):
            return enclose_points([value for polygon in polygons for value in polygon])
    if not (bbox := entry.bbox) or len(bbox) != 4 or bbox[2] < 0 or bbox[3] < 0:
        raise HrldetError(
            f"{location}: expected a polygon, or a bbox of left, top, width >= 0 and height >= 0; "
            f"found bbox {bbox!s:.100}"
        )
    left, top, width, height = bbox
    box = left, top, left + width, top + height
    # CVAT stores a rotated rectangle unrotated. A polygon's or mask's bbox is final.
    if isinstance(entry.attributes, dict) and not entry.segmentation:
        rotation = str(entry.attributes.get("rotation") or 0)
        return enclose_rotated_box(box, reading.parse_number(rotation, f"{location}, rotation"))
    return box


def _rescale_polygons(rows: list[Label], polygon_locations: set[str], size: Size) -> list[Label]:
    """Correct Label Studio's labels for an image whose EXIF orientation is a 90-degree rotation.

    The exporter states the stored size and scales polygons by it, but rectangles by the upright.
    """
    ratio = size[0] / size[1]
    return [
        (location, (index, x1 * ratio, y1 / ratio, x2 * ratio, y2 / ratio))
        if location in polygon_locations
        else (location, (index, x1, y1, x2, y2))
        for location, (index, x1, y1, x2, y2) in rows
    ]


def _get_subset_name(path: Path) -> str:
    match = _SUBSET_PREFIX.fullmatch(path.stem)
    return match[1] if match else path.stem


def _list_image_directories(path: Path) -> list[Path]:
    """`annotations/instances_val2017.json` has its images in `val2017/` or `images/val2017/`."""
    directory = path.absolute().parent
    root = directory.parent if directory.name.lower() == "annotations" else directory
    subsets = _get_subset_name(path).lower(), path.stem.split("_")[-1].lower()
    images = find_child_directory(root, IMAGE_DIRECTORY, "data")
    parents = filter(None, (root, images))
    candidates = (*(find_child_directory(parent, *subsets) for parent in parents), images, root)
    return [candidate for candidate in candidates if candidate]
