"""Matches detections to ground truth, and computes metrics at a confidence threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections

MATCH_IOU = 0.5
"""The minimum IoU between a true positive and its label, which has the same class."""
_THRESHOLDS = np.linspace(0.02, 0.98, 49).round(2)


@dataclass(frozen=True, eq=False)
class Matches:
    """The matches of one frame. False positives in ignored regions are excluded."""

    boxes: Array
    scores: Array
    overlaps: Array
    """The IoU of each detection with its label; 0 for a false positive."""
    label_scores: Array
    """For each label, the score of its matched detection; -1 if it is unmatched."""

    def compute_error_masks(self, conf: float) -> tuple[Array, Array]:
        """Return masks of false positives (per detection) and false negatives (per label)."""
        return (self.scores >= conf) & (self.overlaps == 0), self.label_scores < conf

    def compute_trc(self, conf: float, per_object: bool = False) -> float:
        """The task-risk consistency reward (TRC-ODF, Eq. 6). An empty mean is 0.

        `per_object` divides the miss count by the label count; in dense scenes it would dominate.
        """
        false_positive, missed = self.compute_error_masks(conf)
        tp_scores, fp_scores = self.label_scores[~missed], self.scores[false_positive]
        margin = tp_scores.sum() / max(len(tp_scores), 1) - fp_scores.sum() / max(len(fp_scores), 1)
        misses = missed.sum() / (max(len(missed), 1) if per_object else 1)
        return float(100 * (margin - misses * (1 - conf)))


def match_detections(detections: Detections, sample: Sample) -> Matches:
    """In descending score order, match each detection to the best unmatched label, as in COCO."""
    same_class = detections.classes[:, None] == sample.classes
    iou = bx.compute_iou(detections.boxes, sample.boxes) * same_class
    overlaps, label_scores = np.zeros(len(detections)), np.full(len(sample.boxes), -1.0)
    for row in np.flatnonzero((iou >= MATCH_IOU).any(1)):
        label = iou[row].argmax()
        if iou[row, label] >= MATCH_IOU:
            overlaps[row], label_scores[label] = iou[row, label], detections.scores[row]
            iou[:, label] = 0
    keep = (overlaps > 0) | ~bx.is_covered(detections.boxes, sample.ignored)
    return Matches(detections.boxes[keep], detections.scores[keep], overlaps[keep], label_scores)


def compute_threshold_metrics(
    frames: Sequence[Matches], conf: float, minutes: float | None
) -> dict[str, Any]:
    """`minutes` is the recording duration that `frames` cover; None for still images."""
    scores, overlaps, label_scores = (
        np.concatenate([getattr(frame, name) for frame in frames])
        for name in ("scores", "overlaps", "label_scores")
    )
    label_count, fp_scores = max(len(label_scores), 1), scores[overlaps == 0]
    tp_count, fp_count = int((label_scores >= conf).sum()), int((fp_scores >= conf).sum())
    fp_counts = [int((fp_scores >= threshold).sum()) for threshold in _THRESHOLDS]
    tp_ious = overlaps[(overlaps > 0) & (scores >= conf)]
    return {
        "precision": tp_count / max(tp_count + fp_count, 1),
        "recall": tp_count / label_count,
        "f1": 2 * tp_count / (tp_count + fp_count + label_count),
        "false_alarms_per_frame": fp_count / len(frames),
        "false_alarms_per_minute": fp_count / minutes if minutes else None,
        "trc_return": sum(frame.compute_trc(conf) for frame in frames),
        "trc_per_object": sum(frame.compute_trc(conf, per_object=True) for frame in frames),
        "mean_iou": float(tp_ious.mean()) if len(tp_ious) else None,
        "iou_histogram": np.histogram(tp_ious, 10, (MATCH_IOU, 1))[0].tolist(),
        "operating_curve": {
            "conf": _THRESHOLDS.tolist(),
            "recall": [int((label_scores >= t).sum()) / label_count for t in _THRESHOLDS],
            "false_alarms_per_frame": [n / len(frames) for n in fp_counts],
            "false_alarms_per_minute": [n / minutes for n in fp_counts] if minutes else None,
        },
    }
