"""Any detector, run on overlapping tiles of a frame as well as on the whole of it."""

import itertools
from dataclasses import replace

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import MAX_DETECTIONS, Detections, Detector, uses_gpu

_OVERLAP = 0.2
_BORDER_MARGIN = 2.0  # Pixels. A box this near a tile border is truncated, and is dropped.


class TiledDetector:
    def __init__(self, detector: Detector, tile: int) -> None:
        self.name, self.labels, self.runtime = detector.name, detector.labels, detector.runtime
        self.uses_gpu, self._detector, self._tile = uses_gpu(detector), detector, tile

    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        whole = self._detector(image, conf, iou)
        parts = [(whole.boxes, whole.scores, whole.classes)]
        frame = np.array([0, 0, image.shape[1], image.shape[0]])
        for window in compute_tiles(image.shape[1], image.shape[0], self._tile):
            x1, y1, x2, y2 = window
            result = self._detector(np.ascontiguousarray(image[y1:y2, x1:x2]), conf, iou)
            boxes = result.boxes + np.array([x1, y1, x1, y1], np.float32)
            is_complete = ~((np.abs(boxes - window) < _BORDER_MARGIN) & (window != frame)).any(1)
            parts.append(
                (boxes[is_complete], result.scores[is_complete], result.classes[is_complete])
            )
        boxes, scores, classes = map(np.concatenate, zip(*parts, strict=True))
        merged = replace(whole, boxes=boxes, scores=scores, classes=classes, trace=None, work=None)
        return merged[bx.run_nms(boxes, scores, iou, classes)[:MAX_DETECTIONS]]


def compute_tiles(width: int, height: int, tile: int) -> list[Array]:
    """xyxy, all of one shape, since a new shape costs some runtimes ten times a known one."""
    if max(width, height) <= (tile := max(tile, 32)):
        return []
    size = np.minimum((width, height), tile)
    max_start = (width, height) - size
    counts = np.ceil(max_start / (tile * (1 - _OVERLAP))).astype(int) + 1
    starts = (
        np.linspace(0, s, n).round().astype(int) for s, n in zip(max_start, counts, strict=True)
    )
    return [np.array([*corner, *(corner + size)]) for corner in itertools.product(*starts)]
