"""Conversion of frames and their labels to the messages of a bag."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.prefetch import map_prefetched
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.data.datasets.formats import find_dataset
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import is_bag
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.detection_messages import serialize_detections
from hrldet_ros.io.image_messages import create_compressed_image_message, create_image_message
from hrldet_ros.io.sources import Source, create_stills_source, open_source
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND, Frame

LABELS_TOPIC = "/labels"
IGNORED_LABEL = "ignored_region"
"""The class of a label that marks a region where nothing is scored."""
_FIRST_STAMP = NANOSECONDS_PER_SECOND  # In ROS, time 0 means "no time".
_JPEG_AND_PNG_SIGNATURES = (b"\xff\xd8", b"\x89PNG")


@contextmanager
def open_for_recording(path: Path, split: str) -> Iterator[tuple[Source, Dataset | None]]:
    """Yield the frames of `path`, and its labels if it is a data set."""
    if is_bag(path):
        raise HrldetError(f"{path} is a bag already")
    if dataset := find_dataset(path, split):
        yield create_stills_source([sample.image for sample in dataset.samples]), dataset
    else:
        with open_source(path) as source:
            yield source, None


def create_bag_content(
    source: Source, topic: str, rate: float, compress: bool, dataset: Dataset | None = None
) -> tuple[list[Topic], Iterator[Message]]:
    """Convert `source` losslessly to topics and messages. Stills are stamped at `rate` Hz.

    `dataset` holds the labels of its frames.
    """
    topics = [Topic(topic, messages.COMPRESSED_IMAGE if compress else messages.IMAGE)]
    samples = {sample.image: sample for sample in dataset.samples} if dataset else {}
    if dataset:
        topics.append(Topic(LABELS_TOPIC, messages.DETECTIONS))
        topics.append(Topic(get_label_info_topic(LABELS_TOPIC), messages.LABEL_INFO))

    def encode_frame(item: tuple[int, tuple[Frame, Image]]) -> tuple[Frame, int, bytes]:
        index, (frame, image) = item
        time = round(index * NANOSECONDS_PER_SECOND / rate) if frame.stamp is None else frame.stamp
        header = messages.create_header(stamp := _FIRST_STAMP + time, frame.frame_id)
        if compress:
            data = _compress_frame(frame, image)
            return frame, stamp, create_compressed_image_message(data, header)
        return frame, stamp, create_image_message(image, header)

    def generate_messages() -> Iterator[Message]:
        if dataset:
            label_info = messages.create_label_info(dataset.labels, 0.0, _FIRST_STAMP)
            yield Message(topics[2].name, _FIRST_STAMP, label_info)
        for frame, stamp, data in map_prefetched(encode_frame, enumerate(source.decode_frames())):
            yield Message(topic, stamp, data)
            if dataset and frame.file:
                labels = _convert_to_detections(samples[frame.file], dataset.labels)
                data = serialize_detections(labels, stamp, frame.frame_id)
                yield Message(LABELS_TOPIC, stamp, data)

    return topics, generate_messages()


def get_label_info_topic(detections_topic: str) -> str:
    """Return the LabelInfo topic that belongs to `detections_topic`."""
    return f"{detections_topic.removesuffix('/detections')}/label_info"


def _compress_frame(frame: Frame, image: Image) -> bytes:
    if frame.file and (data := frame.file.read_bytes()).startswith(_JPEG_AND_PNG_SIGNATURES):
        return data
    return cv2.imencode(".png", image)[1].tobytes()


def _convert_to_detections(sample: Sample, labels: tuple[str, ...]) -> Detections:
    classes = np.append(sample.classes, np.full(len(sample.ignored), len(labels)))
    boxes = np.vstack([sample.boxes, sample.ignored])
    return Detections(boxes, np.ones(len(boxes)), classes, (*labels, IGNORED_LABEL))
