"""VisDrone: comma-separated text in `annotations/`, a file for each image (DET) or video (MOT)."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import layout
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, Row, SkipReason
from hrldet_ros.data.datasets.file_names import get_name_key
from hrldet_ros.data.datasets.reading import COMMAS, DatasetParseContext, Label
from hrldet_ros.io.images import list_files

LABELS = (
    "pedestrian", "people", "bicycle", "car", "van",
    "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
_OTHERS_CATEGORY = 11  # Unscored, and unlike an ignored region it masks nothing.
_CATEGORIES = frozenset(range(_OTHERS_CATEGORY + 1))


def read_directory(directory: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    images = layout.find_child_directory(directory, "images", "sequences")
    annotations = layout.find_child_directory(directory, "annotations")
    if not (images and annotations and (files := layout.index_label_files(annotations, ".txt"))):
        return None
    if images.name.lower() == "sequences":
        for video in (videos := layout.list_directories(images)):
            _read_video(video, files.get(get_name_key(video.name)), context)
        context.record_unmatched_labels(files, videos)
    else:
        stills, parse_row = list_files(images), partial(_parse_row, context)
        context.add_files(stills, files, lambda f, _: context.parse_rows(f, COMMAS, parse_row))
        context.record_unmatched_labels(files, stills)
    return context.create_dataset(LABELS)


def _read_video(video: Path, file: Path | None, context: DatasetParseContext) -> None:
    by_frame: dict[float, list[Label]] = defaultdict(list)

    def parse_row(values: list[float], location: str) -> None:
        if row := _parse_row(context, values[2:], location, "frame,id,"):
            by_frame[values[0]].append((location, row))

    context.parse_rows(file, COMMAS, parse_row)
    for image in list_files(video):
        if not image.stem.isdecimal():
            context.record_skipped(SkipReason.UNUSED_IMAGE, f"{image}: not named by frame number")
            continue
        context.add_sample(image, lambda _: by_frame.pop(int(image.stem), []), video.name)  # noqa: B023
    for frame, labels in by_frame.items():
        message = f"{labels[0][0]}: there is no frame {frame:g}, for {len(labels)} labels"
        context.record_skipped(SkipReason.MISSING_IMAGE, message)


def _parse_row(
    context: DatasetParseContext, values: list[float], location: str, prefix: str = ""
) -> Row | None:
    if len(values) not in (6, 8) or values[5] not in _CATEGORIES:
        raise HrldetError(
            f"{location}: expected {prefix}left,top,width,height,score,category,truncation,"
            f"occlusion with a category from 0 to {_OTHERS_CATEGORY}, found {values[:9]}"
        )
    left, top, width, height, score, category = values[:6]
    if width < 0 or height < 0:
        raise HrldetError(f"{location}: the size {width:g}x{height:g} is negative")
    if category == _OTHERS_CATEGORY:
        message = f"{location}: category 11, others, is not scored"
        context.record_skipped(SkipReason.UNSCORED_CLASS, message, warn=False)
        return None
    # In ground truth, the score 0 marks a box that the evaluation ignores.
    class_index = int(category) - 1 if category and score else IGNORED
    return class_index, left, top, left + width, top + height
