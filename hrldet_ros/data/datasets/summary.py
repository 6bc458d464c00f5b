"""Statistics of a data set, for the user to check before training."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hrldet_ros.data.datasets.dataset import Dataset, SkippedItem
from hrldet_ros.ops import boxes as bx

_SIZE_BINS = (8, 16, 32, 96, 256)
_MAX_NOTES_PER_REASON, _MAX_NOTES = 10, 50


def summarize_dataset(dataset: Dataset) -> str:
    """Count the boxes by class and by size, which is the square root of the area in pixels."""
    samples = dataset.samples
    classes = np.concatenate([sample.classes for sample in samples])
    sizes = np.sqrt(np.concatenate([bx.compute_areas(sample.boxes) for sample in samples]))
    counts = np.zeros((len(dataset.labels), len(_SIZE_BINS) + 1), int)
    np.add.at(counts, (classes, np.searchsorted(_SIZE_BINS, sizes, "right")), 1)
    empty, regions = sum(not len(s.boxes) for s in samples), sum(len(s.ignored) for s in samples)
    width = max(map(len, (*dataset.labels, "Boxes by pixels")))
    rows = [("Boxes by pixels", *(f"<{edge}" for edge in _SIZE_BINS), "larger", "all")]
    rows += [(name, *row, row.sum()) for name, row in zip(dataset.labels, counts, strict=True)]
    lines = [
        f"{dataset}",
        f"{len({s.group for s in samples})} videos or stills, {empty} images without objects, "
        f"{regions} ignored regions",
        *(f"{name:{width}}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in rows),
    ]
    return "\n".join(lines + [f"skipped {note}" for note in abridge_notes(dataset.skipped)])


def abridge_notes(notes: Sequence[SkippedItem | str]) -> list[str]:
    """Return the first few messages for each `SkipReason`, and the count of the others."""
    counts, shown = Counter[object](), list[str]()
    for note in notes:
        key = note.reason if isinstance(note, SkippedItem) else note
        counts[key] += 1
        if counts[key] <= _MAX_NOTES_PER_REASON and len(shown) < _MAX_NOTES:
            shown.append(str(note))
    return shown + [f"{len(notes) - len(shown)} more like these"] * (len(notes) > len(shown))
