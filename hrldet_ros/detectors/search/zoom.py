"""Selection of the windows that are surveyed again at a larger scale, on NumPy or torch."""

import math
from typing import NamedTuple

import numpy as np

from hrldet_ros.common.arrays import ArrayOrTensor, get_array_module
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.array_ops import CPU_OPS, ArrayOps
from hrldet_ros.detectors.search.proposals import (
    MAX_PROPOSALS,
    ZOOM_GAIN,
    Network,
    Proposals,
    suppress_proposals,
)
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import ZOOM_WINDOW_SIZE, compute_zoom_scale
from hrldet_ros.structures.profiling import PIXEL_MS, FrameProfile

WINDOW_PIXELS = math.prod(ZOOM_WINDOW_SIZE)
_POSITIONS_PER_WINDOW = 5  # Grid positions along one window length.
_CONTAINMENT_MARGIN, _TRUNCATION_MARGIN = 5.0, 3.0  # In window pixels.
COVERED_SCORE_FACTOR = 0.5


class ZoomGrid(NamedTuple):
    """The candidate window positions in frames of one size, in whole frame pixels."""

    lefts: ArrayOrTensor
    tops: ArrayOrTensor
    window_size: ArrayOrTensor
    frame_size: ArrayOrTensor
    scale: float
    """Window pixels per frame pixel."""

    @classmethod
    def from_frame_size(cls, width: int, height: int, survey_size: int) -> "ZoomGrid | None":
        """None if a window would not fit in the frame, or would add no resolution."""
        if not (scale := compute_zoom_scale(width, height, survey_size)):
            return None
        frame_size = np.array([width, height], np.float32)
        window_size = np.divide(ZOOM_WINDOW_SIZE, scale).round().astype(np.float32)
        counts = (_POSITIONS_PER_WINDOW * frame_size / window_size).astype(int)
        lefts, tops = (
            np.linspace(0, last, count, dtype=np.float32).round()
            for last, count in zip(frame_size - window_size, counts, strict=True)
        )
        return cls(lefts, tops, window_size, frame_size, scale)

    def compute_containment(self, boxes: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Masks (lefts, N) and (tops, N). A window contains a box if both are true."""
        return (
            self._is_inside(boxes, self.lefts[:, None], 0, _CONTAINMENT_MARGIN),
            self._is_inside(boxes, self.tops[:, None], 1, _CONTAINMENT_MARGIN),
        )

    def contains_boxes(
        self, boxes: ArrayOrTensor, corners: ArrayOrTensor, margin: float = _CONTAINMENT_MARGIN
    ) -> ArrayOrTensor:
        """Whether each of the (..., 4) `boxes` is inside the window at its (..., 2) `corners`."""
        in_x, in_y = (self._is_inside(boxes, corners[..., axis], axis, margin) for axis in (0, 1))
        return in_x & in_y

    def _is_inside(
        self, boxes: ArrayOrTensor, starts: ArrayOrTensor, axis: int, margin: float
    ) -> ArrayOrTensor:
        """`margin` does not apply at the frame's border, where no other window shows more."""
        ends, margin = starts + self.window_size[axis], margin / self.scale
        is_after_start = (boxes[..., axis] >= starts + margin) | (starts == 0)
        is_before_end = (boxes[..., axis + 2] <= ends - margin) | (ends >= self.frame_size[axis])
        return is_after_start & is_before_end

    def select_windows(
        self, proposals: Proposals, search_config: SearchSettings
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, Proposals]:
        """Greedily select the windows with the highest expected gain, best first.

        Returns their top-left corners (zooms, 2), whether each gain exceeds its cost (zooms,), and
        `proposals` with lower scores inside those windows. They remain in case a window misses one.
        """
        xp, gains = get_array_module(proposals.boxes), proposals.planner_outputs[:, ZOOM_GAIN]
        in_column, in_row = self.compute_containment(proposals.boxes)
        column_weights, cost = in_column * xp.ones_like(gains), PIXEL_MS * WINDOW_PIXELS
        is_covered, corners, is_selected = gains < 0, [], []
        for _ in range(search_config.zooms):
            window_gains = ((in_row * (gains * ~is_covered)) @ column_weights.T).reshape(1, -1)
            index = window_gains.argmax(1)
            row, column = index // len(self.lefts), index % len(self.lefts)
            is_selected.append(window_gains[0, index] > search_config.price * cost)
            is_covered = is_covered | (in_row[row] & in_column[column] & is_selected[-1])[0]
            corners.append(xp.concatenate([self.lefts[column], self.tops[row]]))
        scores = proposals.scores
        scores = xp.where(is_covered[:, None], COVERED_SCORE_FACTOR * scores, scores)
        return xp.stack(corners), xp.concatenate(is_selected), proposals._replace(scores=scores)

    def to_proposals(self, corners: ArrayOrTensor, *survey_outputs: ArrayOrTensor) -> Proposals:
        """Map the survey stage's outputs for the windows at `corners` to frame pixels. A box that
        a window's border truncates gets score 0: the survey or another window has that object."""
        boxes, scores, planner_outputs = survey_outputs
        offsets = get_array_module(boxes).tile(corners, (2,))[:, None]
        boxes = bx.from_cxcywh(boxes) / self.scale + offsets
        is_whole = self.contains_boxes(boxes, corners[:, None], _TRUNCATION_MARGIN)
        columns = boxes, scores * is_whole[..., None], planner_outputs
        return Proposals(*(column.reshape(-1, column.shape[-1]) for column in columns))


def add_zoom_proposals(
    survey: Network,
    image: ArrayOrTensor,
    proposals: Proposals,
    search_config: SearchSettings,
    profile: FrameProfile,
    ops: ArrayOps = CPU_OPS,
    max_count: int = MAX_PROPOSALS,
) -> Proposals:
    """Run `survey` on the zoom windows that are worth their time, and merge their proposals."""
    height, width = image.shape[:2]
    if not (search_config.zooms and len(proposals.boxes)):
        return proposals
    if grid := ZoomGrid.from_frame_size(width, height, search_config.survey_size):
        lefts, tops, window_size, frame_size = map(ops.create_constant, grid[:4])
        grid = ZoomGrid(lefts, tops, window_size, frame_size, grid.scale)
        corners, is_selected, proposals = grid.select_windows(proposals, search_config)
        if count := ops.count_rows(is_selected):
            pixels = ops.crop_zoom_windows(image, corners[:count], grid.scale)
            boxes, scores, planner_outputs = survey(pixels)[:3]
            scores = scores * is_selected[:count, None, None]
            zoomed = grid.to_proposals(corners[:count], boxes, scores, planner_outputs)
            proposals = suppress_proposals(proposals.concatenate(zoomed), ops, max_count)
        profile.windows += count
        profile.pixels += count * WINDOW_PIXELS
    profile.record_stage("zoom")
    return proposals
