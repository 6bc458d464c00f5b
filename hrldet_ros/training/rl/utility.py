"""The accuracy part of the planner's and the region policy's rewards."""

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.ops import boxes as bx


def compute_box_utility(boxes: Array, scores: Array, sample: Sample, weights: Array) -> Array:
    """(N,) each box's sum of 2sq - s² over its class scores s, which is a proper scoring rule.

    For a label's best box, q rises from 0 to 1 over AP's range of IoU. The (classes,) `weights`
    favor rare classes, as AP's mean over classes does.
    """
    nearest, iou = bx.find_best_matches(boxes, sample.boxes)
    matched = np.flatnonzero(iou >= 0.45)
    matched = matched[np.argsort(-scores[matched].max(1))]
    best = matched[np.unique(nearest[matched], return_index=True)[1]]
    quality = np.zeros_like(scores)
    quality[best, sample.classes[nearest[best]]] = (0.4 + 1.5 * (iou[best] - 0.5)).clip(0, 1)
    is_counted = ~bx.is_covered(boxes, sample.ignored)
    return np.asarray(((2 * quality - scores) * scores) @ weights * is_counted, np.float32)
