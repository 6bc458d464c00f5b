"""Factories and assertions that several test files share."""

import json
from pathlib import Path

import numpy as np
import torch
import yaml

from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections


def create_detections(
    boxes, scores=None, classes=None, labels=("car", "bus"), detector="test", **fields
):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores = np.array([0.9] * len(boxes) if scores is None else scores, np.float32)
    classes = np.array([0] * len(boxes) if classes is None else classes, int)
    return Detections(boxes, scores, classes, labels, detector, **fields)


def create_sample(rows):
    """Rows of class, x1, y1, x2, y2; the class -1 is an ignored region."""
    return Sample.from_rows(Path(), (4000, 4000), rows, "")


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_library(directory, **entry):
    """Write a library of one entry, named `only`, and return its path."""
    path = directory / "one.yaml"
    path.write_text(yaml.safe_dump({"detectors": [{"name": "only", **entry}]}))
    return path


def save_untrained_model(ultralytics, architecture, path):
    with import_ultralytics_offline():
        model_class = ultralytics.RTDETR if "rtdetr" in architecture else ultralytics.YOLO
        model = model_class(f"{architecture}.yaml")
        for name, parameter in model.model.named_parameters():
            if ".cv3." in name and name.endswith(".2.bias"):
                parameter.data.normal_()  # Class biases, so that it has detections.
        torch.save({"model": model.model, "train_args": {"task": "detect"}}, path)


def assert_detections_similar(expected, actual, min_iou=0.95, score_tolerance=0.02):
    """Assert that 90% of `expected` have a match in `actual`, which may have a lower threshold."""
    matches, ious = bx.find_best_matches(expected.boxes, actual.boxes)
    assert len(expected) > 3
    score_errors = abs(expected.scores - actual.scores[matches])
    assert ((ious > min_iou) & (score_errors < score_tolerance)).mean() >= 0.9
