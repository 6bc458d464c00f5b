"""Labeled images, independent of their file format."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import create_class_mapping

IGNORED = -1
"""The class that readers give to a region where nothing is scored or learned."""

Row = Sequence[float]
"""One label as a reader parses it: class, x1, y1, x2, y2."""


class SkipReason(Enum):
    INVALID_LABEL = auto()
    UNUSABLE_LABEL_FILE = auto()  # Unreadable, or written for another image size.
    MISSING_IMAGE = auto()
    UNREADABLE_IMAGE = auto()
    UNUSED_IMAGE = auto()  # Not a numbered frame, not annotated, or annotated duplicates.
    TRAINING_COPY = auto()
    EMPTY_BOX = auto()
    NOT_A_BOX = auto()
    UNSCORED_CLASS = auto()


@dataclass(frozen=True)
class SkippedItem:
    reason: SkipReason
    message: str
    """For the user, as `file:line: explanation`. Code reads `reason` instead."""

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its labels, in upright pixels."""

    image: Path
    size: tuple[int, int]
    """Width and height."""
    boxes: Array
    """(N, 4) xyxy, inside the image."""
    classes: Array
    """(N,) indices into the data set's labels."""
    ignored: Array
    """(M, 4) xyxy regions."""
    group: str
    """Shared by the frames of one video and the copies of one image: no split divides it."""

    @classmethod
    def from_rows(
        cls, image: Path, size: tuple[int, int], rows: Sequence[Row], group: str
    ) -> "Sample":
        """Clip the boxes to the image, and drop those with no remaining area."""
        table = np.array(rows, np.float32).reshape(-1, 5)
        classes, boxes = table[:, 0].astype(np.int64), bx.clip_boxes(table[:, 1:], *size)
        visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        scored = visible & (classes != IGNORED)
        ignored = boxes.compress(visible ^ scored, 0)  # Several times faster than a mask index.
        return cls(image, size, boxes.compress(scored, 0), classes[scored], ignored, group)

    def map_classes(self, mapping: Array) -> "Sample":
        """Replace each class by its entry in `mapping`, and drop the boxes that map to -1."""
        classes = mapping[self.classes]
        return replace(self, boxes=self.boxes[classes >= 0], classes=classes[classes >= 0])


@dataclass(frozen=True)
class Dataset:
    labels: tuple[str, ...]
    samples: tuple[Sample, ...]
    skipped: tuple[SkippedItem, ...] = ()
    warnings: tuple[SkippedItem | str, ...] = ()
    """Reported with metrics: `skipped` without the omissions that the format prescribes, and any
    overlap with the training split."""
    is_split: bool = False
    """Whether it is one split of a data set that has several."""

    def __post_init__(self) -> None:
        if duplicates := [name for name, count in Counter(self.labels).items() if count > 1]:
            raise HrldetError(f"two classes are called {duplicates[0]!r}; rename or merge them")

    def __str__(self) -> str:
        classes = np.concatenate([sample.classes for sample in self.samples])
        counts = zip(np.bincount(classes, minlength=len(self.labels)), self.labels, strict=True)
        return f"{len(self.samples)} images with {', '.join(f'{n} {name}' for n, name in counts)}"

    def compute_digest(self) -> str:
        """Hash the image names and labels. Runs and models store it, so it must not change."""
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(bytes(Path(sample.image.name)) + sample.boxes.tobytes())
            digest.update(sample.classes.tobytes())
        return digest.hexdigest()[:16]

    def choose_groups(self, fraction: float, seed: int = 0) -> tuple[str, ...]:
        """Sample a `fraction` of the groups to hold out. At least one remains for training."""
        groups = sorted({sample.group for sample in self.samples})
        count = min(int(np.ceil(fraction * len(groups))), len(groups) - 1)
        return tuple(sorted(random.Random(seed).sample(groups, count)))

    def map_labels(self, names: Sequence[str], labels: tuple[str, ...]) -> "Dataset":
        """Rename the classes to `names`, and keep only those that are in `labels`."""
        mapping = create_class_mapping(names, labels)
        samples = tuple(sample.map_classes(mapping) for sample in self.samples)
        return replace(self, labels=labels, samples=samples)

    def select_groups(self, groups: Iterable[str]) -> "Dataset":
        """Keep the samples of `groups`. A name that matches no group selects an image."""
        requested = set(groups)
        names = requested - {sample.group for sample in self.samples}
        suffixes = tuple(f"/{name}" for name in names if "/" in name)  # COCO's `file_name`.

        def is_selected(sample: Sample) -> bool:
            is_named = bool(names & {sample.image.stem, sample.image.name})
            return sample.group in requested or is_named or str(sample.image).endswith(suffixes)

        return replace(self, samples=tuple(filter(is_selected, self.samples)))

    def exclude_groups(self, groups: Iterable[str]) -> "Dataset":
        excluded = set(self.select_groups(groups).samples)
        return replace(self, samples=tuple(s for s in self.samples if s not in excluded))
