"""Ground truth for each frame of a source, from a dataset, a bag's topic or a COCO file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import coco
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.datasets.reading import DatasetParseContext
from hrldet_ros.data.recording import IGNORED_LABEL, get_label_info_topic
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.io.detection_messages import read_detections
from hrldet_ros.structures.detections import Detections, create_class_mapping
from hrldet_ros.structures.frame import Frame


@dataclass(frozen=True)
class GroundTruth:
    names: tuple[str, ...]
    find_sample: Callable[[Frame], Sample | None]
    """Returns None for an unlabeled frame."""

    def rename_classes(self, names: Sequence[str]) -> "GroundTruth":
        """Return a copy whose class i is `names[i]`. Classes with equal names are merged."""
        merged = tuple(dict.fromkeys(names))
        mapping, find = create_class_mapping(names, merged), self.find_sample
        return GroundTruth(merged, lambda f: (sample := find(f)) and sample.map_classes(mapping))


NO_LABELS = GroundTruth((), lambda frame: None)


def read_dataset_labels(dataset: Dataset) -> GroundTruth:
    by_file = {sample.image: sample for sample in dataset.samples}
    return GroundTruth(dataset.labels, lambda frame: by_file.get(frame.file or Path()))


def read_coco_labels(path: Path) -> GroundTruth:
    """Read COCO JSON whose file names end in the frame index, as `bag export` writes them."""
    dataset, by_index = coco.read_file(path, DatasetParseContext(), with_images=False), {}
    for sample in dataset.samples:
        digits = re.search(r"\d+$", sample.image.stem)
        if not digits or int(digits[0]) in by_index:
            raise HrldetError(f"{path}: {sample.image.name} must end in its own frame's index")
        by_index[int(digits[0])] = sample
    return GroundTruth(dataset.labels, lambda frame: by_index.get(int(frame.name)))


def read_topic_labels(bag: Bag, topic: str) -> GroundTruth:
    """Read a Detection2DArray topic. Each message labels the frame with the same stamp."""
    recorded = read_topic(bag, topic)
    used_names = {name for _, labels in recorded.values() for name in labels.labels}
    names = tuple(dict.fromkeys(read_class_names(bag, topic).values()))
    names += tuple(sorted(used_names - {*names, IGNORED_LABEL}))

    def find_sample(frame: Frame) -> Sample | None:
        if frame.stamp not in recorded:
            return None
        labels = map_detection_classes(recorded[frame.stamp][1], (*names, IGNORED_LABEL))
        scored = labels.classes < len(names)
        boxes, ignored = labels.boxes[scored], labels.boxes[~scored]
        return Sample(Path(), (0, 0), boxes, labels.classes[scored], ignored, "")

    return GroundTruth(names, find_sample)


def read_topic(bag: Bag, topic: str) -> dict[int | None, tuple[int, Detections]]:
    """Map each header stamp of a Detection2DArray topic to its receive time and detections."""
    recorded: dict[int | None, tuple[int, Detections]] = {}
    class_names = read_class_names(bag, topic)
    for message in bag.read_messages([topic]):
        content = bag.decode_message(message)
        if (stamp := messages.get_stamp(content)) in recorded:
            raise HrldetError(f"two messages on {topic} have the stamp {stamp}; it must be unique")
        recorded[stamp] = message.time, read_detections(content, topic, class_names)
    return recorded


def read_class_names(bag: Bag, topic: str) -> dict[int, str]:
    """Read the class names by ID from the LabelInfo of `topic`; empty if the bag has none.

    That is the topic's own `label_info`, else the only LabelInfo in its namespace, else the only
    one that belongs to no other Detection2DArray topic.
    """
    available = bag.list_topic_names(messages.LABEL_INFO)
    paired_topics = set(map(get_label_info_topic, bag.list_topic_names(messages.DETECTIONS)))
    namespace = topic.rpartition("/")[0]
    for candidates in (
        [name for name in available if name == get_label_info_topic(topic)],
        [name for name in available if name.rpartition("/")[0] == namespace],
        [name for name in available if name not in paired_topics],
    ):
        for message in bag.read_messages(candidates) if len(candidates) == 1 else ():
            class_map = bag.decode_message(message).class_map
            return {entry.class_id: entry.class_name for entry in class_map}
    return {}


def map_detection_classes(detections: Detections, names: tuple[str, ...]) -> Detections:
    """Keep the detections whose label is in `names` (case-insensitive), and reindex to `names`."""
    classes = create_class_mapping(detections.labels, names)[detections.classes]
    return replace(detections, classes=classes, labels=names)[classes >= 0]
