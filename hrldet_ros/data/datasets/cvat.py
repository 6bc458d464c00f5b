"""CVAT's own format, for images and for video: `annotations.xml` and `images/`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import reading, shapes
from hrldet_ros.data.datasets.dataset import Dataset, SkipReason
from hrldet_ros.data.datasets.layout import find_child_directory, select_subsets, walk_directories
from hrldet_ros.data.datasets.matching import ImageLocator
from hrldet_ros.data.datasets.reading import DatasetParseContext, Label, Size, parse_numbers
from hrldet_ros.data.datasets.xml_tree import parse_xml
from hrldet_ros.io.images import list_files

_Shape = tuple[str, Element]
"""A class name and the element that holds the geometry."""
_SHAPES_WITHOUT_AREA = ("tag", "points", "polyline")
_CUBOID_KEYS = [f"{a}{c}{face}" for face in "12" for c in ("tl", "bl", "tr", "br") for a in "xy"]


def read_directory(directory: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    path = directory / "annotations.xml"
    return read_file(path, split, context) if path.is_file() else None


def read_file(path: Path, split: str, context: DatasetParseContext) -> Dataset:
    root = parse_xml(path)
    if root.tag != "annotations":
        raise HrldetError(
            f"{path}: found <{root.tag}> where CVAT has <annotations>; "
            "for Pascal VOC, pass the data set's directory"
        )
    entries = root.findall("image") or root.findall("track")
    all_subsets = dict.fromkeys(entry.get("subset", "") for entry in entries)
    subsets = select_subsets(all_subsets, split, path)
    context.has_splits = len(subsets) < len(all_subsets)
    reader = _ExportReader(path, _list_class_names(root), context)
    directory = find_child_directory(path.absolute().parent, "images") or path.absolute().parent
    for subset in subsets:
        selected = [entry for entry in entries if entry.get("subset", "") == subset]
        subset_directory = find_child_directory(directory, subset.lower()) or directory
        if entries[0].tag == "image":
            reader.add_images(selected, ImageLocator([subset_directory, directory]))
        else:
            reader.add_video(selected, subset_directory, root.find("meta//original_size"))
    return context.create_dataset(reader.names)


def _list_class_names(root: Element) -> list[str]:
    """Return the declared labels that can have a box, then those that only a shape names."""
    declared = [
        label.findtext("name", "").strip()
        for label in root.iterfind("meta//labels/label")
        if not label.findtext("parent") and label.findtext("type") not in _SHAPES_WITHOUT_AREA
    ]
    used = [
        element.get("label", "").strip()
        for element in (*root.iterfind("image/*"), *root.iterfind("track"))
        if (element[0] if element.tag == "track" and len(element) else element).tag
        not in _SHAPES_WITHOUT_AREA
    ]
    return [name for name in dict.fromkeys(declared + used) if name]


class _ExportReader:
    def __init__(self, path: Path, names: list[str], context: DatasetParseContext) -> None:
        self._path, self.names, self._context = path, names, context

    def add_images(self, images: Sequence[Element], locator: ImageLocator) -> None:
        for image in images:
            with self._context.collect_errors(SkipReason.MISSING_IMAGE):
                file = locator.locate_image(image.get("name", ""))
                elements = [(shape.get("label", ""), shape) for shape in image]
                self._add_sample(file, elements, [image.get(k, "0") for k in ("width", "height")])

    def add_video(self, tracks: Sequence[Element], directory: Path, size: Element | None) -> None:
        if len({track.get("task_id") for track in tracks}) > 1:
            raise HrldetError(
                f"{self._path} has tracks of several tasks in one subset, so a frame number "
                "does not identify an image; export the project as CVAT for images"
            )
        shapes_by_frame: dict[float, list[_Shape]] = defaultdict(list)
        for track in tracks:
            for shape in track:
                if shape.get("outside") != "1":
                    with self._context.collect_errors():
                        (frame,) = self._parse_attributes(shape, "frame")
                        shapes_by_frame[frame].append((track.get("label", ""), shape))
        stated = [size.findtext(k, "0") if size is not None else "0" for k in ("width", "height")]
        for image in (p for d in walk_directories(directory) for p in list_files(d)):
            if match := re.fullmatch(r"frame_(\d+)", image.stem):
                self._add_sample(image, shapes_by_frame.pop(int(match[1]), []), stated)
        for frame, elements in shapes_by_frame.items():
            location = self._get_location(elements[0][1])
            message = f"{location}: no image frame_{frame:06.0f}, for {len(elements)} labels"
            self._context.record_skipped(SkipReason.MISSING_IMAGE, message)

    def _add_sample(self, image: Path, elements: Sequence[_Shape], stated: Sequence[str]) -> None:
        def get_labels(size: Size) -> list[Label]:
            stated_size = parse_numbers(stated, f"{self._path}, size of {image}")
            reading.check_stated_size(image, size, stated_size)
            labels: list[Label] = []
            for name, shape in elements:
                location = self._get_location(shape)
                with self._context.collect_errors():
                    if shape.tag in _SHAPES_WITHOUT_AREA:
                        message = f"{location}: <{shape.tag}> is not a box"
                        warn = shape.tag != "tag"
                        self._context.record_skipped(SkipReason.NOT_A_BOX, message, warn)
                    elif name.strip() not in self.names:
                        raise HrldetError(f"{location}: <{shape.tag}> has no label")
                    elif box := self._get_box(shape):
                        labels.append((location, (self.names.index(name.strip()), *box)))
            return labels

        self._context.add_sample(image, get_labels)

    def _get_box(self, shape: Element) -> shapes.Box | None:
        """Return None for a skeleton whose points are all outside the frame."""
        location = self._get_location(shape)
        (rotation,) = parse_numbers([shape.get("rotation", "0")], location)
        if shape.tag == "box":
            box = shapes.enclose_points(self._parse_attributes(shape, "xtl", "ytl", "xbr", "ybr"))
            return shapes.enclose_rotated_box(box, rotation)
        if shape.tag == "ellipse":
            x, y, radius_x, radius_y = self._parse_attributes(shape, "cx", "cy", "rx", "ry")
            return shapes.enclose_ellipse(x, y, radius_x, radius_y, rotation)
        if shape.tag == "mask":
            x, y, width, height = self._parse_attributes(shape, "left", "top", "width", "height")
            return x, y, x + width, y + height
        if shape.tag == "cuboid":
            return shapes.enclose_points(self._parse_attributes(shape, *_CUBOID_KEYS))
        if shape.tag not in ("polygon", "skeleton"):
            raise HrldetError(f"{location}: <{shape.tag}> is not one of CVAT's shapes")
        parts = [shape] if shape.tag == "polygon" else shape.findall("points")
        if not (texts := [part.get("points", "") for part in parts if part.get("outside") != "1"]):
            return None
        coordinates = parse_numbers(re.split("[,;]", ";".join(texts)), location)
        if len(coordinates) % 2:
            raise HrldetError(f"{location}: expected x,y pairs, found {len(coordinates)} numbers")
        return shapes.enclose_points(coordinates)

    def _parse_attributes(self, element: Element, *names: str) -> list[float]:
        return parse_numbers([element.get(name, "") for name in names], self._get_location(element))

    def _get_location(self, element: Element) -> str:
        return f"{self._path}:{element.get('line')}"
