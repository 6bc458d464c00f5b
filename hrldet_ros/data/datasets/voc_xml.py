"""The objects of one Pascal VOC file, with the polygons and rotations of its variants."""

import math
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import SkipReason
from hrldet_ros.data.datasets.reading import DatasetParseContext, is_ignored_class, parse_number
from hrldet_ros.data.datasets.shapes import Box, enclose_points, enclose_rotated_box
from hrldet_ros.data.datasets.xml_tree import parse_xml

Object = tuple[str, str | None, Box]
"""The location as `file:line`, the class name or None for an ignored region, and the box."""


class Annotation(NamedTuple):
    objects: list[Object]
    stated_size: tuple[float, ...] = (0, 0)


def read_annotation(path: Path, context: DatasetParseContext) -> Annotation:
    root = parse_xml(path)
    _check_format(root, path)
    objects: list[Object] = []
    for element in root.iterfind("object"):
        location, name = f"{path}:{element.get('line')}", element.findtext("name", "").strip()
        if element.find("point") is not None and element.find("bndbox") is None:
            context.record_skipped(SkipReason.NOT_A_BOX, f"{location}: the object is a point")
            continue
        with context.collect_errors():
            box, rotation = _parse_geometry(element, location)
            if not name or box[2] < box[0] or box[3] < box[1]:
                raise HrldetError(f"{location}: expected a name, xmin <= xmax and ymin <= ymax")
            ignored = element.findtext("difficult", "").strip() == "1" or is_ignored_class(name)
            box = enclose_rotated_box(box, rotation)
            objects.append((location, None if ignored else name, box))
    size = root.find("size")
    texts = ["" if size is None else size.findtext(tag, "").strip() for tag in ("width", "height")]
    # Converters write words such as "Unspecified" for a size that they do not know.
    is_known = all(text[:1].isdecimal() for text in texts)
    stated_size = tuple(parse_number(text, f"{path}, size") if is_known else 0 for text in texts)
    return Annotation(objects, stated_size)


def _check_format(root: Element, path: Path) -> None:
    if root.tag != "annotation":
        raise HrldetError(f"{path}: found <{root.tag}> where Pascal VOC has <annotation>")
    if root.find("imagesize") is not None:
        raise HrldetError(f"{path} is LabelMe XML; export the data set as COCO, YOLO or Pascal VOC")
    if root.findtext("segmented", "").strip() == "1" and (
        root.find("object") is None or root.findtext("source/annotation") == "Unknown"  # CVAT
    ):
        raise HrldetError(
            f"{path}: <segmented> is 1, so the image's polygons and masks are only in "
            "SegmentationObject/, which is not read; export as COCO or CVAT for images"
        )


def _parse_geometry(element: Element, location: str) -> tuple[Box, float]:
    """Return the unrotated box, and its clockwise rotation about its center in degrees."""

    def parse_values(parent: Element, tags: list[str]) -> list[float]:
        prefix = f"{location}, {parent.tag}/"
        return [parse_number(parent.findtext(tag, ""), prefix + tag) for tag in tags]

    if (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = parse_values(box, ["xmin", "ymin", "xmax", "ymax"])
        attributes = element.find("attributes")  # CVAT
        for attribute in () if attributes is None else attributes:
            if attribute.findtext("name", "").strip() == "rotation":
                return (x1, y1, x2, y2), parse_values(attribute, ["value"])[0]
        return (x1, y1, x2, y2), 0
    if (polygon := element.find("polygon")) is not None:  # DroneVehicle and Roboflow
        indices = range(1, max(3, (len(polygon) + 1) // 2) + 1)
        return enclose_points(parse_values(polygon, [f"{a}{i}" for i in indices for a in "xy"])), 0
    if (box := element.find("robndbox")) is not None:  # roLabelImg
        x, y, width, height, radians = parse_values(box, ["cx", "cy", "w", "h", "angle"])
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return corners, math.degrees(radians % math.tau)
    raise HrldetError(f"{location}: expected <bndbox>, <polygon> or <robndbox> in the object")
