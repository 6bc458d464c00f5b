"""Parity checks: the error of one runtime against another."""

from collections.abc import Sequence

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Precision
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections

TOLERANCES = {"fp32": 0.01, "fp16": 0.05, "int8": 0.2}
"""In a score, or in a box as a fraction of its size."""
_QUANTILE = 0.9  # Rounding may change a choice between two near-equal cells or actions.
_MAX_ROWS = 100
_Q_UNIT = 100.0


def compute_stage_error(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Between two outputs of a stage: boxes and scores, or a selector's Q-values."""
    if [x.shape for x in expected] != [x.shape for x in actual]:
        return np.inf
    if len(expected) == 1:
        return float(np.abs(expected[0] - actual[0]).max() / _Q_UNIT)
    return _compute_error(*_flatten_outputs(expected), *_flatten_outputs(actual))


def compute_median_error(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """The median error of a stage's boxes, each limited to its score.

    INT8 is noisy on an image unlike a model's data. This still detects faulty kernels.
    """
    a, b = _flatten_outputs(expected), _flatten_outputs(actual)
    return float(np.max([_compute_error(*a, *b, True, 0.5), _compute_error(*b, *a, True, 0.5)]))


def _flatten_outputs(outputs: Sequence[Array]) -> tuple[Array, Array]:
    return outputs[0].reshape(-1, 4), outputs[1].reshape(-1, outputs[1].shape[-1])


def compute_detections_error(expected: Detections, actual: Detections) -> float:
    """Between two detectors' results with no threshold. The better half of each is compared."""
    a, b = (
        (bx.to_cxcywh(d.boxes), np.eye(len(d.labels))[d.classes] * d.scores[:, None])
        for d in (expected, actual)
    )
    rows = max(len(expected), len(actual)) // 2  # Rows near the minimum score are unstable.
    pairs = (a, b), (b, a)
    return float(np.max([_compute_error(x[0][:rows], x[1][:rows], *y, True) for x, y in pairs]))


def check_errors(errors: Sequence[float], precision: Precision, name: str) -> float:
    """Return the largest of `errors`. Raise if it exceeds the tolerance of `precision`."""
    if not (error := float(np.max(errors))) <= (limit := TOLERANCES[precision]):
        raise HrldetError(f"{name} differs from torch by {error:.3g}; the limit is {limit}")
    return error


def _compute_error(
    boxes: Array,
    scores: Array,
    other_boxes: Array,
    other_scores: Array,
    allow_missing: bool = False,
    quantile: float = _QUANTILE,
) -> float:
    """The `quantile` of the first rows' distances to the nearest of the other rows.

    With `allow_missing`, a row's distance is at most its score.
    """
    if not len(boxes):
        return 0.0
    boxes, scores = boxes[:_MAX_ROWS, None], scores[:_MAX_ROWS, None]
    box_errors = np.abs(boxes - other_boxes).max(2) / np.abs(boxes[..., 2:]).max(2).clip(1e-6)
    score_errors = np.abs(scores - other_scores).max(2)
    nearest = np.maximum(box_errors, score_errors).min(1, initial=np.inf)
    if allow_missing:
        nearest = np.minimum(nearest, scores.max((1, 2)))
    return float(np.quantile(nearest, quantile, method="higher"))
