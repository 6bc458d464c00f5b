"""What one level observes of the next level's regions, and the policy's states made from it."""

from typing import NamedTuple

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.detectors.search.proposals import SCORE_FACTOR, Network, Proposals
from hrldet_ros.detectors.search.region_grid import RegionGrid
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import crop_zoom_windows
from hrldet_ros.structures.region_state import (
    CONTEXT_SIZE,
    SIZE_EDGES,
)

MAX_PROBES, _REGIONS_PER_PROBE = 3, 100  # One probe for a 4K frame.
_MIN_CANDIDATE_SCORE = 0.02
WINDOW_BATCH_SIZE = 8  # Windows. It bounds the networks' memory.


class Observations(NamedTuple):
    """The survey network's outputs at one scale, in frame pixels."""

    candidates: Proposals
    """Before NMS."""
    is_owned: Array
    """(N,) false for a candidate in the margin of its window, where another region counts it."""
    context_points: Array
    """(M, 2) centers of the context head's cells."""
    context: Array
    """(M, C) the expected objects in each cell, by size. C is 0 for a model without that head."""

    @classmethod
    def from_survey(cls, candidates: Proposals, context: Array, image: Image) -> "Observations":
        """`context` is the (rows, columns, C) map of the whole `image`."""
        points = _compute_cell_centers(context.shape[:2]) * image.shape[1::-1]
        is_owned = np.ones(len(candidates.boxes), bool)
        return cls(candidates, is_owned, points, context.reshape(len(points), context.shape[-1]))

    @classmethod
    def concatenate(cls, parts: list["Observations"]) -> "Observations":
        candidates, *columns = zip(*parts, strict=True)
        joined = Proposals(*map(np.concatenate, zip(*candidates, strict=True)))
        return cls(joined, *map(np.concatenate, columns))


def survey_regions(survey: Network, image: Image, grid: RegionGrid, regions: Array) -> Observations:
    """Run `survey` on the windows of `regions`, which must not be empty."""
    parts = []
    for batch in np.split(regions, range(WINDOW_BATCH_SIZE, len(regions), WINDOW_BATCH_SIZE)):
        corners = grid.get_corners(batch)
        boxes, scores, gains, *maps = survey(crop_zoom_windows(image, corners, grid.scale))
        candidates = grid.windows.to_proposals(corners, boxes, scores, gains)
        rows = np.flatnonzero(candidates.best_scores >= _MIN_CANDIDATE_SCORE)
        candidates, owners = candidates.select_rows(rows), batch[rows // boxes.shape[1]]
        is_owned = grid.locate_points(bx.get_centers(candidates.boxes)) == owners
        context = maps[0] if maps else np.empty((len(batch), 0, 0, 0), np.float32)
        offsets = _compute_cell_centers(context.shape[1:3]) * grid.windows.window_size
        points = corners[:, None] + offsets
        is_inside = grid.locate_points(points) == batch[:, None]
        context = context.reshape(*is_inside.shape, context.shape[-1])
        parts.append(Observations(candidates, is_owned, points[is_inside], context[is_inside]))
    return Observations.concatenate(parts)


def sum_candidate_evidence(observations: Observations, scale: float, grid: RegionGrid) -> Array:
    """(regions of `grid`, CANDIDATE_EVIDENCE_SIZE) from `observations` made at `scale`."""
    is_counted = observations.is_owned & (
        observations.candidates.best_scores >= _MIN_CANDIDATE_SCORE
    )
    candidates = observations.candidates.select_rows(is_counted)
    scores = candidates.best_scores[:, None]
    by_size = scores * encode_sizes(candidates.boxes, scale)
    values = np.hstack([by_size, by_size * scores, candidates.planner_outputs[:, :SCORE_FACTOR]])
    return grid.sum_by_region(bx.get_centers(candidates.boxes), values)


def sum_context_evidence(points: Array, context: Array, grid: RegionGrid) -> Array:
    """(regions of `grid`, CONTEXT_SIZE). Zeros for a model without a context head."""
    if not context.size:
        return np.zeros((grid.region_count, CONTEXT_SIZE), np.float32)
    return grid.sum_by_region(points, context)


def encode_sizes(boxes: Array, scale: float) -> Array:
    """(N, CONTEXT_SIZE) one-hot size bins of xyxy `boxes` that are resized by `scale`."""
    sides = scale * np.sqrt(bx.compute_areas(boxes))
    return np.eye(CONTEXT_SIZE, dtype=np.float32)[np.digitize(sides, SIZE_EDGES)]


def select_probes(points: Array, context: Array, native: RegionGrid) -> Array:
    """The regions of `native` in which the survey expects the most objects too small to detect."""
    hidden_counts = sum_context_evidence(points, context, native)[:, :2].sum(1)
    count = np.clip(native.region_count // _REGIONS_PER_PROBE, 1, MAX_PROBES)
    return np.argsort(-hidden_counts, kind="stable")[:count]


def create_states(
    grid: RegionGrid,
    evidence: Array,
    is_open: Array,
    probe_evidence: Array,
    parent_scale: float,
    price: float,
    depth: int,
) -> Array:
    """(open regions, STATE_SIZE). A region is open if the level before has surveyed it.

    `evidence` is (regions, EVIDENCE_SIZE), and `depth` is the index of `grid` among the levels.
    """
    evidence = evidence * is_open[:, None]
    neighborhoods = average_neighborhoods(grid, evidence)
    shared = np.tile(np.r_[evidence[is_open].mean(0), probe_evidence], (grid.region_count, 1))
    sums = np.log1p(10 * np.hstack([evidence, neighborhoods, shared]).clip(0)) / 2
    scalars = np.log2(grid.scale), np.log2(grid.scale / parent_scale), np.log10(price + 1e-3) + 1
    scalar_columns = np.tile([*scalars, min(depth, 1)], (grid.region_count, 1))
    states = np.hstack([sums, grid.area_fractions[:, None], scalar_columns])
    return states[is_open].astype(np.float32)


def average_neighborhoods(grid: RegionGrid, values: Array) -> Array:
    """The mean of the (regions, C) `values` over each region's 3x3 neighborhood."""
    return np.reshape(cv2.blur(values.reshape(*grid.shape, -1), (3, 3)), values.shape)


def _compute_cell_centers(shape: tuple[int, ...]) -> Array:
    """(rows * columns, 2) x and y in the unit square."""
    return np.asarray((np.indices(shape)[::-1].reshape(2, -1).T + 0.5) / np.maximum(shape[::-1], 1))
