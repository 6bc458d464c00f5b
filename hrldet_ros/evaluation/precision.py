"""Average precision, computed by faster-coco-eval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from hrldet_ros.common.arrays import Array
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import MAX_DETECTIONS, Detections

_SIZES = ("small", "medium", "large")
_VISDRONE_LIMIT, _MAX_VISDRONE_PIXELS, _MEDIAN_VISDRONE_PIXELS = 500, 2048 * 1536, 1360 * 765
Pair = tuple[Detections, Sample]
"""One frame's detections and ground truth, with the same class indices."""


def _get_detection_limit(sample: Sample) -> int:
    """VisDrone's limit, raised for a frame that has more pixels or labels than VisDrone's."""
    pixels, label_count = sample.size[0] * sample.size[1], len(sample.boxes)
    if pixels <= _MAX_VISDRONE_PIXELS and label_count <= _VISDRONE_LIMIT:
        return _VISDRONE_LIMIT
    return max(2 * label_count, _VISDRONE_LIMIT * pixels // _MEDIAN_VISDRONE_PIXELS)


def _create_coco_datasets(pairs: Sequence[Pair], class_count: int) -> tuple[COCO, COCO]:
    """Return the ground truth and the results. An ignored region is a crowd box of every class."""
    labels: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for image_id, (detections, sample) in enumerate(pairs):
        labels += _create_entries(image_id, sample.boxes, sample.classes, "iscrowd", 0)
        regions = np.repeat(sample.ignored, class_count, 0)
        region_classes = np.tile(np.arange(class_count), len(sample.ignored))
        labels += _create_entries(image_id, regions, region_classes, "iscrowd", 1)
        top = detections[: _get_detection_limit(sample)]
        results += _create_entries(image_id, top.boxes, top.classes, "score", top.scores)
    for entries in (labels, results):
        for entry_id, entry in enumerate(entries, 1):
            entry["id"] = entry_id
    common = {
        "images": [{"id": image_id} for image_id in range(len(pairs))],
        "categories": [{"id": class_id} for class_id in range(class_count)],
    }
    return COCO(common | {"annotations": labels}), COCO(common | {"annotations": results})


def compute_average_precision(pairs: Sequence[Pair], names: tuple[str, ...]) -> dict[str, Any]:
    """Compute AP overall, by size and by class. A value is None if its subset has no labels."""
    datasets = _create_coco_datasets(pairs, len(names))
    evaluator = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    evaluator.params.maxDets = [MAX_DETECTIONS]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[..., 0]  # (IoU, recall, class, size)
    counts = np.bincount(np.concatenate([s.classes for _, s in pairs]), minlength=len(names))
    by_class = {
        name: {
            "labels": int(counts[index]),
            "ap": _compute_mean(precision[:, :, index, 0]),
            "ap50": _compute_mean(precision[0, :, index, 0]),
            "precision_by_recall": precision[0, :, index, 0].round(4).tolist(),
        }
        for index, name in enumerate(names)
        if counts[index]
    }
    return {
        "ap": _compute_mean(precision[..., 0]),
        "ap50": _compute_mean(precision[0, ..., 0]),
        "ap75": _compute_mean(precision[5, ..., 0]),
        **{
            f"ap_{size}": _compute_mean(precision[..., index])
            for index, size in enumerate(_SIZES, 1)
        },
        "classes": by_class,
    }


def _create_entries(
    image_id: int, boxes: Array, classes: Array, key: str, values: Array | int
) -> list[dict[str, Any]]:
    xywh, values = bx.to_xywh(boxes.astype(float)).tolist(), np.broadcast_to(values, len(boxes))
    return [
        {"image_id": image_id, "category_id": c, "bbox": box, "area": box[2] * box[3], key: value}
        for box, c, value in zip(xywh, classes.tolist(), values.tolist(), strict=True)
    ]


def _compute_mean(precision: Array) -> float | None:
    defined = precision[precision > -1]
    return float(defined.mean()) if defined.size else None
