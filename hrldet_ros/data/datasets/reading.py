"""Shared by the readers: parsing rows of numbers, and recording each skipped item."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_text
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, Row, Sample, SkippedItem, SkipReason
from hrldet_ros.data.datasets.file_names import get_name_key, get_roboflow_source, get_video_name
from hrldet_ros.io.images import read_image_size

Size = tuple[int, int]
"""Width and height."""
Label = tuple[str, Row]
"""The label's location, as `file:line`, and its row."""
LabelReader = Callable[[Size], Sequence[Label]]
"""Returns an image's labels, given its width and height."""
RowParser = Callable[[list[float], str], Row | None]
"""Takes the numbers of a line and its location."""
COMMAS = r"[,;\t]"
"""A comma, or the separators that spreadsheets write instead."""
_MAX_ERROR_FRACTION = 0.2  # A higher error rate means that the format was misidentified.
_IGNORED_CLASS = re.compile(r"don'?t[-_ ]?care|ignored[-_ ]?regions?", re.IGNORECASE)


@dataclass(slots=True)
class _ErrorCollector:
    """Counts each block that it guards and, if lenient, records the block's error and continues."""

    context: "DatasetParseContext"
    reason: SkipReason

    def __enter__(self) -> "_ErrorCollector":
        self.context.item_count += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        if is_skipped := self.context.lenient and isinstance(error, HrldetError):
            self.context.errors.append(SkippedItem(self.reason, str(error)))
        return is_skipped


class DatasetParseContext:
    """The state of one pass over a data set. Unless `lenient`, an unreadable item raises.

    With `paths_only`, it collects `image_paths` and opens no image and no per-image label file.
    """

    def __init__(self, lenient: bool = False, paths_only: bool = False) -> None:
        self.lenient, self.paths_only, self.item_count = lenient, paths_only, 0
        self.image_paths: list[Path] = []
        self.has_splits = False
        """Set by a reader that selected the requested split from those of the data set."""
        self.errors: list[SkippedItem] = []
        self._skipped: list[SkippedItem] = []
        self._warnings: list[SkippedItem] = []
        self._samples: list[Sample] = []

    def collect_errors(self, reason: SkipReason = SkipReason.INVALID_LABEL) -> _ErrorCollector:
        """Return a context manager for the parsing of one line or file."""
        return _ErrorCollector(self, reason)

    def record_skipped(self, reason: SkipReason, message: str, warn: bool = True) -> None:
        """Record an omission. `warn` is False for one that the format's own rules prescribe."""
        self._skipped.append(SkippedItem(reason, message))
        if warn:
            self._warnings.append(self._skipped[-1])

    def parse_rows(
        self, path: Path | None, separator: str, parse_row: RowParser, ignored_characters: str = '"'
    ) -> list[Label]:
        """Parse each non-blank line of `path`, split at the regular expression `separator`."""
        if not path or self.paths_only:
            return []
        text = unicodedata.normalize("NFKC", read_text(path))
        lines = text.translate(dict.fromkeys(map(ord, ignored_characters))).splitlines()
        labels, split_fields, name = [], re.compile(separator).split, str(path)
        collector = self.collect_errors()
        for number, line in enumerate(lines, 1):
            if fields := line.strip().rstrip(",; \t"):
                location = f"{name}:{number}"
                with collector:
                    if row := parse_row(parse_numbers(split_fields(fields), location), location):
                        labels.append((location, row))
        return labels

    def add_sample(
        self,
        image: Path,
        read_labels: LabelReader,
        group: str | None = None,
        size: Size | None = None,
        still_name: str | None = None,
    ) -> None:
        """Add `image` with `read_labels(size)`. If either is unreadable, the sample is skipped.

        `group` defaults to the video or Roboflow source in the name, `still_name`, or the stem.
        """
        if self.paths_only:
            self.image_paths.append(image)
            return
        with self.collect_errors(SkipReason.UNREADABLE_IMAGE) as collector:
            width, height = size = size or read_image_size(image)
            collector.reason = SkipReason.UNUSABLE_LABEL_FILE
            labels = read_labels(size)
            for location, (_, x1, y1, x2, y2) in labels:
                if not (x1 < x2 and y1 < y2 and x2 > 0 and y2 > 0 and x1 < width and y1 < height):
                    message = f"{location}: the box has no area inside the {width}x{height} image"
                    self.record_skipped(SkipReason.EMPTY_BOX, message)
            group = group or get_video_name(image) or get_roboflow_source(image.stem) or still_name
            rows = [row for _, row in labels]
            self._samples.append(Sample.from_rows(image, size, rows, group or image.stem))

    def add_files(
        self,
        images: Iterable[Path],
        files: Mapping[str, Path],
        read_labels: Callable[[Path | None, Size], Sequence[Label]],
        get_group: Callable[[Path], str | None] = lambda image: None,
    ) -> None:
        """Add each of `images` with the label file that has its stem."""
        for image in images:
            file = files.get(get_name_key(image.stem))
            self.add_sample(image, partial(read_labels, file), get_group(image))

    def record_unmatched_labels(self, files: Mapping[str, Path], images: Iterable[Path]) -> None:
        stems = {get_name_key(image.stem) for image in images}
        for stem in sorted(files.keys() - stems - {"classes"}):
            self.record_skipped(SkipReason.MISSING_IMAGE, f"{files[stem]}: no image has this name")

    def create_dataset(self, labels: Sequence[str]) -> Dataset:
        """Return what was read. The boxes of a class such as `DontCare` become ignored regions."""
        errors, samples = self.errors, self._samples
        if self.paths_only:
            return Dataset((), ())
        if len(errors) > _MAX_ERROR_FRACTION * self.item_count or (errors and not samples):
            raise HrldetError(f"{errors[0]} (the first of {len(errors)} errors)")
        if self._warnings and not any(len(s.boxes) or len(s.ignored) for s in samples):
            raise HrldetError(
                f"none of the labels gives a box in one of the {len(samples)} images: "
                f"{self._warnings[0]} (the first of {len(self._warnings)} omissions)"
            )
        _check_pixel_units(samples)
        labels = [name.replace("\N{NO-BREAK SPACE}", " ") for name in labels]
        scored = [name for name in labels if not is_ignored_class(name)]
        if len(scored) < len(labels):
            mapping = np.array([scored.index(n) if n in scored else IGNORED for n in labels])
            samples = [_convert_to_ignored_regions(sample, mapping) for sample in samples]
        skipped, warnings = (*errors, *self._skipped), (*errors, *self._warnings)
        return Dataset(tuple(scored), tuple(samples), skipped, warnings)


def is_ignored_class(name: str) -> bool:
    return bool(_IGNORED_CLASS.fullmatch(name))


def check_stated_size(path: Path, size: Size, stated: Sequence[float | None]) -> None:
    """Raise if the size `stated` in the labels differs from `size`. 0 or None means unknown."""
    if all(stated) and tuple(stated) != size:
        cause = (
            "they ignore its EXIF orientation, or it was rotated after labeling"
            if tuple(stated) == size[::-1]
            else "it was resized or replaced after labeling"
        )
        raise HrldetError(
            f"{path}: the upright image is {size[0]}x{size[1]}, but its labels are for "
            f"{stated[0]:g}x{stated[1]:g}: {cause}; export the images and labels together"
        )


def parse_numbers(fields: Sequence[str], location: str) -> list[float]:
    """Apply `parse_number` to each of `fields`, with a fast path for valid ones."""
    try:
        values = list(map(float, fields))
        if math.isfinite(sum(values)):
            return values
    except ValueError:
        pass
    return [parse_number(field, location) for field in fields]


def parse_number(text: str, location: str) -> float:
    """Return a finite number, or raise an error that names `location`."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise HrldetError(f"{location}: found {text.strip()[:40]!r}, expected a finite number")
    return value


def _check_pixel_units(samples: Sequence[Sample]) -> None:
    first = next((sample for sample in samples if len(sample.boxes)), None)
    if first and all(sample.boxes.max(initial=0) <= 2 < min(sample.size) for sample in samples):
        raise HrldetError(
            f"{first.image}: found the box {first.boxes[0].astype(float).round(4).tolist()}, and "
            "no coordinate above 2 in any image; expected pixels, not normalized coordinates"
        )


def _convert_to_ignored_regions(sample: Sample, mapping: np.ndarray) -> Sample:
    is_ignored = mapping[sample.classes] == IGNORED
    regions = np.vstack([sample.ignored, sample.boxes[is_ignored]])
    return replace(sample.map_classes(mapping), ignored=regions)
