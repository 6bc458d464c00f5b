"""A detector with a constant output, for tests of commands that need no model."""

import numpy as np

from hrldet_ros.pipeline import loading
from hrldet_ros.structures.detections import Detections


class ConstantDetector:
    """Returns one box with a score of 0.9 and one with 0.1."""

    name, runtime, labels = "constant", "test", ("car",)

    def __call__(self, image, conf=0.0, iou=0.0):
        boxes = np.array([[10, 20, 40, 40], [60, 5, 90, 25]], np.float32)
        scores = np.array([0.9, 0.1], np.float32)
        return Detections(boxes, scores, np.zeros(2, int), self.labels, self.name)[scores >= conf]


def replace_loader(monkeypatch, create_detector=ConstantDetector):
    """Make `detect`, `bag` and `eval` call `create_detector` instead of loading a model."""
    from hrldet_ros.evaluation import jobs

    for module in (loading, jobs):
        monkeypatch.setattr(module, "load_from_settings", lambda *_, **__: create_detector())
