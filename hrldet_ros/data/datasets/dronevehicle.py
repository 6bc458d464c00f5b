"""DroneVehicle: `trainimg/` and `trainlabel/` for color, and with a final `r` for infrared."""

import re
from pathlib import Path

from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.layout import find_child_directory, index_label_files
from hrldet_ros.data.datasets.reading import DatasetParseContext
from hrldet_ros.data.datasets.voc import read_parts
from hrldet_ros.io.images import list_files

_FREIGHT_SPELLINGS = ("freight car", "freight_car", "feright car", "feright_car", "feright")
_NAMES = {name: name for name in ("bus", "car", "truck", "van")}
_NAMES |= dict.fromkeys(_FREIGHT_SPELLINGS, "freight car")
_GROUP_SIZE = 100  # Consecutive numbers are frames of one flight, of unknown length.


def read_directory(root: Path, split: str, context: DatasetParseContext) -> Dataset | None:
    """Read the color images, unless `root` is the infrared directory or there are none."""
    is_split = re.fullmatch(r"(train|val|test)img(r?)", root.name.lower())
    source = root if is_split else find_child_directory(root, f"{split}img", f"{split}imgr")
    name = source.name.lower().replace("img", "label") if source else ""
    if not (source and (labels := find_child_directory(source.absolute().parent, name))):
        return None
    context.has_splits = not is_split
    files, images = index_label_files(labels, ".xml"), list_files(source)
    context.record_unmatched_labels(files, images)
    return read_parts([(images, files)], context, _NAMES, _get_group)


def _get_group(image: Path) -> str | None:
    if not image.stem.isdecimal():
        return None
    return f"from {int(image.stem) // _GROUP_SIZE * _GROUP_SIZE}"
