"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import Dataset, SkipReason
from hrldet_ros.data.datasets.json_record import JsonRecord
from hrldet_ros.data.datasets.layout import find_child_directory
from hrldet_ros.data.datasets.matching import ImageLocator, split_reference
from hrldet_ros.data.datasets.reading import DatasetParseContext, Label, Size, check_stated_size
from hrldet_ros.data.datasets.shapes import enclose_ellipse, enclose_points, enclose_rotated_box
from hrldet_ros.io.images import SUFFIXES

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")
_GEOMETRY_KEYS = frozenset({"x", "points", "rle", "sequence"})


class _Region(JsonRecord):
    id: Any = None
    """Shared by the results that describe one region: its shape, its labels and its attributes."""
    type: Any = None
    names: list[str] = Field(default=[], validation_alias=AliasChoices(*_LABEL_KEYS))
    original_width: float | None = None
    original_height: float | None = None
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = Field(default=None, alias="radiusX")
    radius_y: float | None = Field(default=None, alias="radiusY")
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    keypointlabels: Any = None


class _Annotation(JsonRecord):
    result: list[dict[str, Any]] = []  # noqa: RUF012
    was_cancelled: bool = Field(False, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool = False
    created_at: Any = ""


class _Task(JsonRecord):
    data: dict[str, Any]
    annotations: list[_Annotation] = Field(
        default=[], validation_alias=AliasChoices("annotations", "completions")
    )


def read_tasks(records: list[Any], path: Path, context: DatasetParseContext) -> Dataset:
    """Read the `records` of the file `path`. The images are beside it, or in `images/`."""
    if not all(isinstance(r, dict) and ("data" in r or "id" in r) for r in records):
        raise HrldetError(
            f"{path} is a JSON list, but not of Label Studio tasks. CreateML files and COCO "
            "result lists are not read; export the data set as COCO, YOLO or Pascal VOC"
        )
    tasks: dict[str, tuple[str, list[_Region]]] = {}
    for index, record in enumerate(records):
        with context.collect_errors():
            location = f"{path}: task {record.get('id', index)}"
            reference, regions = _parse_task(record, location)
            if regions is None:
                message = f"{location}: the task has no submitted annotation"
                context.record_skipped(SkipReason.UNUSED_IMAGE, message)
            elif reference in tasks:  # JSON-MIN has a record for each annotation, newest first.
                message = f"{location}: an earlier record annotates the same image"
                context.record_skipped(SkipReason.UNUSED_IMAGE, message)
            else:
                tasks[reference] = location, regions
    names = sorted({n for _, regions in tasks.values() for region in regions for n in region.names})
    directory = path.absolute().parent
    image_directory = find_child_directory(directory, "images", "upload")
    locator = ImageLocator([image_directory, directory] if image_directory else [directory])
    for reference, (location, regions) in tasks.items():
        with context.collect_errors(SkipReason.MISSING_IMAGE):
            image = locator.locate_image(reference)
            convert = partial(_convert_regions, regions, names, image, location, context)
            context.add_sample(image, convert)
    return context.create_dataset(names)


def _parse_task(record: dict[str, Any], location: str) -> tuple[str, list[_Region] | None]:
    """Return the image's URL, and the regions of the ground-truth or else the newest annotation."""
    results: list[Any] | None
    if isinstance(record.get("data"), dict):
        task = _Task.parse(record, location)
        submitted = [entry for entry in task.annotations if not entry.was_cancelled]
        best = max(submitted, key=lambda a: (a.ground_truth, str(a.created_at)), default=None)
        data, results = task.data, None
        if best:
            results = [r | r["value"] for r in best.result if isinstance(r.get("value"), dict)]
    else:
        data = record
        results = [item for value in record.values() if isinstance(value, list) for item in value]
        if not results and not record.get("annotation_id"):
            results = None
    strings = (value for value in data.values() if isinstance(value, str))
    references = [s for s in strings if Path(split_reference(s)[1]).suffix.lower() in SUFFIXES]
    if len(references) != 1 and data.get("image") not in references:
        raise HrldetError(
            f"{location}: expected one image among its data, found {len(references)}; "
            "video and multi-image tasks are not read"
        )
    reference = references[0] if len(references) == 1 else data["image"]
    if results is None:
        return reference, None
    shapes = [r for r in results if isinstance(r, dict) and _GEOMETRY_KEYS & r.keys()]
    return reference, [_Region.parse(shape, location) for shape in shapes]


def _convert_regions(
    regions: Sequence[_Region],
    names: list[str],
    image: Path,
    location: str,
    context: DatasetParseContext,
    size: Size,
) -> list[Label]:
    labels: list[Label] = []
    labeled_ids = [region.id for region in regions if region.names]
    for region in regions:
        check_stated_size(image, size, (region.original_width, region.original_height))
        if region.names:
            box = _get_box(region, size, location)
            labels += [(location, (names.index(name), *box)) for name in region.names]
        elif region.keypointlabels:
            message = f"{location}: a keypoint is not a box"
            context.record_skipped(SkipReason.NOT_A_BOX, message, warn=not labeled_ids)
        elif region.id not in labeled_ids:
            context.record_skipped(SkipReason.INVALID_LABEL, f"{location}: a region has no label")
    return labels


def _get_box(region: _Region, size: Size, location: str) -> tuple[float, ...]:
    """Scale to pixels before rotating: percent of width and percent of height differ in length."""
    scale_x, scale_y, rotation = size[0] / 100, size[1] / 100, region.rotation or 0
    if region.points:
        return enclose_points([v for x, y in region.points for v in (x * scale_x, y * scale_y)])
    if region.x is not None and region.y is not None:
        x, y = region.x * scale_x, region.y * scale_y
        if region.radius_x is not None and region.radius_y is not None:
            radii = region.radius_x * scale_x, region.radius_y * scale_y
            return enclose_ellipse(x, y, *radii, rotation)
        if region.width is not None and region.height is not None:
            box = enclose_points((x, y, x + region.width * scale_x, y + region.height * scale_y))
            return enclose_rotated_box(box, rotation, pivot=(x, y))
    raise HrldetError(
        f"{location}: the region {region.names[0]!r} is a brush mask, a point or a video track; "
        "expected a rectangle, a polygon or an ellipse"
    )
