"""NWPU VHR-10: `(x1,y1),(x2,y2),class` in `ground truth/`, for the `positive image set/`."""

from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets.dataset import Dataset, Row
from hrldet_ros.data.datasets.layout import find_child_directory, index_label_files
from hrldet_ros.data.datasets.reading import COMMAS, DatasetParseContext
from hrldet_ros.io.images import list_files

LABELS = (
    "airplane", "ship", "storage tank", "baseball diamond", "tennis court",
    "basketball court", "ground track field", "harbor", "bridge", "vehicle",
)  # fmt: skip


def read_directory(directory: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    annotations, positive, negative = (
        find_child_directory(directory, name, name.replace(" ", "_"))
        for name in ("ground truth", "positive image set", "negative image set")
    )
    if not (annotations and positive):
        return None
    files, images = index_label_files(annotations, ".txt"), list_files(positive)
    context.add_files(images, files, lambda f, _: context.parse_rows(f, COMMAS, _parse_row, '"()'))
    context.record_unmatched_labels(files, images)
    for image in list_files(negative) if negative else ():  # They reuse the positives' names.
        context.add_sample(image, lambda _: [], f"negative {image.stem}")
    return context.create_dataset(LABELS)


def _parse_row(values: list[float], location: str) -> Row:
    if len(values) != 5 or values[4] - 1 not in range(len(LABELS)):
        raise HrldetError(f"{location}: expected (x1,y1),(x2,y2),class 1 to 10, found {values[:6]}")
    return values[4] - 1, *values[:4]
