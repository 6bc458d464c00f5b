"""`hrldet bag annotate` and `bag export`: a bag with detections added, and a COCO dataset."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.data.datasets import coco
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.io.bags.records import Message, Topic
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.detection_messages import (
    serialize_detections,
    serialize_detections_3d,
    serialize_ground_detections,
)
from hrldet_ros.io.images import write_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.pipeline.replay import ReplayResult
from hrldet_ros.pipeline.stream import Stream

EXPORT_MEMBERS = rf"{re.escape(coco.ANNOTATIONS_FILE)}|{coco.IMAGE_DIRECTORY}/[^/]+\.png"
"""The relative paths that `export_frames` writes."""


def annotate_bag(
    bag: Bag, stream: Stream, results: Iterable[ReplayResult], output_path: Path, prefix: str
) -> None:
    """Copy `bag` to `output_path`, with the topics that the node would publish under `prefix`."""
    boxes_2d, classes, ground, boxes_3d = added = [
        Topic(f"{prefix}/detections", messages.DETECTIONS),
        Topic(f"{prefix}/label_info", messages.LABEL_INFO),
        Topic(f"{prefix}/ground", messages.DETECTIONS),
        Topic(f"{prefix}/detections_3d", messages.DETECTIONS_3D),
    ]
    if existing := [topic.name for topic in added if topic.name in bag.topics]:
        raise HrldetError(f"{bag.path} has {existing[0]} already; choose another --prefix")

    def generate_messages() -> Iterator[Message]:
        labels, conf = stream.detector.labels, stream.settings.conf
        for index, result in enumerate(results):
            frame, stamp, detections = result.frame, result.frame.stamp or 0, result.detections
            time = (frame.received or 0) + round(result.ms * 1e6)
            if not index:
                yield Message(classes.name, time, messages.create_label_info(labels, conf, stamp))
            data = serialize_detections(detections, stamp, frame.frame_id)
            yield Message(boxes_2d.name, time, data)
            if detections.ground:
                yield Message(ground.name, time, serialize_ground_detections(detections, stamp))
                yield Message(boxes_3d.name, time, serialize_detections_3d(detections, stamp))

    content = heapq.merge(bag.read_messages(bag.topics), generate_messages(), key=lambda m: m.time)
    write_bag(output_path, [*bag.topics.values(), *added[: None if stream.locator else 2]], content)


def export_frames(
    results: Iterable[ReplayResult], labels: tuple[str, ...], source_name: str, directory: Path
) -> int:
    """Write PNGs and their detections as a COCO dataset in `directory`. Returns the frame count."""
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id, result in enumerate(results, 1):
        name, (height, width) = result.frame.name, result.image.shape[:2]
        file = f"{name}.png" if isinstance(name, str) else f"{source_name}_{name:06d}.png"
        write_image(directory / coco.IMAGE_DIRECTORY / file, result.image)
        images.append({"id": image_id, "file_name": file, "width": width, "height": height})
        if result.frame.stamp is not None:
            images[-1]["video_id"] = source_name
        detections = result.detections
        boxes = bx.to_xywh(detections.boxes).astype(float).round(2).tolist()
        for box, label, score in zip(boxes, detections.classes, detections.scores, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(label) + 1}
            geometry = {"bbox": box, "area": round(box[2] * box[3], 2)}
            annotations.append(ids | geometry | {"iscrowd": 0, "score": round(float(score), 4)})
    content = {
        "info": {"description": f"Frames of {source_name}, model-labelled by hrldet_ros"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": index, "name": name} for index, name in enumerate(labels, 1)],
    }
    if images:
        (directory / coco.ANNOTATIONS_FILE).write_text(json.dumps(content), encoding="utf-8")
    return len(images)
