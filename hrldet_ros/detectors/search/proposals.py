"""Proposals: the survey's boxes, which zooms and glimpses then refine."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hrldet_ros.common.arrays import ArrayOrTensor, get_array_module
from hrldet_ros.detectors.search.array_ops import CPU_OPS, ArrayOps
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_survey_sizes
from hrldet_ros.structures.profiling import GLIMPSE_MS, FrameProfile

Network = Callable[..., Sequence[ArrayOrTensor]]
MIN_PROPOSAL_SCORE = 0.05
"""Independent of `conf`, so that a threshold never changes the boxes that score above it."""
PROPOSAL_NMS_IOU = 0.42
MAX_PROPOSALS = 500
"""Of a survey and its zooms. A frame that needs more gets the region search, which has no limit."""
LIKELY_SCORE = 0.25
_SATURATION_COUNT, _SATURATION_SCORE = 300, 0.2
ZOOM_GAIN, GLIMPSE_GAIN, SCORE_FACTOR = range(3)
"""Columns of `planner_outputs`. `SCORE_FACTOR` applies to a proposal that gets no glimpse."""


class Proposals(NamedTuple):
    boxes: ArrayOrTensor
    """(N, 4) xyxy, frame pixels."""
    scores: ArrayOrTensor
    """(N, classes). All 0 in a padding row."""
    planner_outputs: ArrayOrTensor
    """(N, 3)."""

    @property
    def best_scores(self) -> ArrayOrTensor:
        return get_array_module(self.scores).amax(self.scores, -1)

    def compute_net_gain(self, price: float) -> ArrayOrTensor:
        """(N,) the expected gain of a glimpse minus the cost of its time. Negative for padding."""
        net_gain = self.planner_outputs[:, GLIMPSE_GAIN] - price * GLIMPSE_MS
        return get_array_module(net_gain).where(self.best_scores > 0, net_gain, -1.0)

    def select_rows(self, rows: ArrayOrTensor) -> "Proposals":
        return Proposals(*(column[rows] for column in self))

    def concatenate(self, other: "Proposals") -> "Proposals":
        xp = get_array_module(self.boxes)
        return Proposals(*map(xp.concatenate, zip(self, other, strict=True)))


def run_survey(
    survey: Network, image: ArrayOrTensor, survey_size: int, profile: FrameProfile, ops: ArrayOps
) -> tuple[Proposals, ArrayOrTensor]:
    """The whole `image`'s candidates before NMS, best first, and its (rows, columns, C) context
    map, which is empty if `survey` has no context head."""
    frame_size = image.shape[1], image.shape[0]
    sizes = compute_survey_sizes(*frame_size, survey_size)
    pixels = ops.resize_image(image, sizes)
    profile.record_stage("shrink")
    boxes, scores, planner_outputs, *maps = (column[0] for column in survey(pixels[None]))
    scale = ops.create_constant(np.divide(frame_size * 2, sizes[-1] * 2, dtype=np.float32))
    profile.pixels += math.prod(sizes[-1])
    candidates = Proposals(bx.from_cxcywh(boxes) * scale, scores, planner_outputs)
    return candidates, maps[0] if maps else np.empty((0, 0, 0), np.float32)


def find_proposals(survey: Network, image: ArrayOrTensor, survey_size: int) -> Proposals:
    """The survey's proposals, best first, on the CPU."""
    return suppress_proposals(run_survey(survey, image, survey_size, FrameProfile(), CPU_OPS)[0])


def is_saturated(candidates: Proposals, proposals: Proposals) -> ArrayOrTensor:
    """Whether the survey's fixed number of `candidates`, or `MAX_PROPOSALS`, may lose objects."""
    is_full = (proposals.best_scores >= LIKELY_SCORE).sum() >= _SATURATION_COUNT
    return is_full | (candidates.best_scores[-1] >= _SATURATION_SCORE)


def suppress_proposals(
    proposals: Proposals, ops: ArrayOps = CPU_OPS, max_count: int = MAX_PROPOSALS
) -> Proposals:
    """Class-agnostic NMS of those that reach `MIN_PROPOSAL_SCORE`, best first."""
    best_scores = proposals.best_scores
    rows = ops.select_top_k(best_scores, len(best_scores), MIN_PROPOSAL_SCORE)
    is_valid = best_scores[rows] >= MIN_PROPOSAL_SCORE
    is_kept = ops.run_nms(proposals.boxes[rows], is_valid, PROPOSAL_NMS_IOU, None)
    kept = ops.select_top_k(1 * is_kept, max_count, 1)
    boxes, scores, planner_outputs = proposals.select_rows(rows[kept])
    return Proposals(boxes, scores * is_kept[kept, None], planner_outputs * is_kept[kept, None])
