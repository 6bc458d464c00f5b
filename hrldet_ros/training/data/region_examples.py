"""The environment of the region policy: every level of a frame is surveyed and scored once, so
that any number of episodes can be played on it without running the survey again."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.detectors.search import proposals as pr
from hrldet_ros.detectors.search import region_evidence as ev
from hrldet_ros.detectors.search.pipeline import SearchPipeline
from hrldet_ros.detectors.search.region_grid import RegionGrid, create_levels
from hrldet_ros.detectors.search.regions import count_region_glimpses, merge_level
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS, add_zoom_proposals
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_survey_scale
from hrldet_ros.structures.profiling import GLIMPSE_MS, FrameProfile
from hrldet_ros.structures.region_state import CONTEXT_SIZE
from hrldet_ros.training.rl.utility import compute_box_utility

_SCORE_OFFSET, _SCORE_GAIN = 0.15, 1.5
"""Utility counts scores above the offset. The many weaker boxes on terrain hardly affect AP."""


class LevelExample(NamedTuple):
    """What the level before observes of this level's regions, and what each action gains."""

    grid: RegionGrid
    parent_scale: float
    candidate_evidence: Array
    context_points: Array
    features: Array
    """(M, channels) float16 inputs of the context head."""
    object_counts: Array
    """(M, CONTEXT_SIZE) its targets."""
    glimpse_rewards: Array
    """(regions,) less the glimpses' cost."""
    descend_gains: Array
    """(regions,) before the window's cost. At the last level, they include the glimpses' reward."""


class FrameExample(NamedTuple):
    levels: list[LevelExample]
    native_evidence: Array
    """What a probe of each region of the last level would observe."""


def create_frame_example(
    pipeline: SearchPipeline,
    search_config: SearchSettings,
    sample: Sample,
    image: Image,
    class_weights: Array,
) -> FrameExample | None:
    """`pipeline.survey` returns the backbone's features in place of the context map. None if the
    survey already has the frame's resolution."""
    if not (grids := create_levels(sample.size, search_config.survey_size)):
        return None
    profile = FrameProfile()

    def score_proposals(proposals: pr.Proposals, pixel_count: int) -> tuple[Array, Array]:
        """(N, 2) points, and their (N, 2) utilities without and with glimpses."""
        points, utilities = [], []
        limit = count_region_glimpses(proposals, search_config, pixel_count)
        for column, glimpses in enumerate((0, limit)):
            config = search_config.model_copy(update={"glimpses": glimpses})
            raw = pipeline.refine_proposals(image, proposals, config, profile)
            utility = np.zeros(len(raw.boxes), np.float32)
            rows = np.flatnonzero(raw.scores.max(1) > _SCORE_OFFSET)
            inputs = raw.boxes[rows], (_SCORE_GAIN * (raw.scores[rows] - _SCORE_OFFSET)).clip(0, 1)
            utility[rows] = compute_box_utility(*inputs, sample, class_weights)
            utility[: len(raw.is_searched)] -= search_config.price * GLIMPSE_MS
            points.append(bx.get_centers(raw.boxes))
            utilities.append(np.outer(utility, np.eye(2)[column]))
        return np.vstack(points), np.vstack(utilities)

    survey_size, survey = search_config.survey_size, pipeline.survey
    candidates, features = pr.run_survey(survey, image, survey_size, profile, pipeline.ops)
    observations = ev.Observations.from_survey(candidates, features, image)
    proposals, scale = (
        pr.suppress_proposals(candidates),
        compute_survey_scale(*sample.size, survey_size),
    )
    scored = score_proposals(
        add_zoom_proposals(survey, image, proposals, search_config, profile), 0
    )
    levels = []
    for grid in grids:
        before = grid.sum_by_region(*scored)
        evidence = ev.sum_candidate_evidence(observations, scale, grid)
        points, features = observations.context_points, observations.context.astype(np.float16)
        counts = np.zeros((len(points), CONTEXT_SIZE), np.float32)
        cells = KDTree(points).query(bx.get_centers(sample.boxes))[1]
        np.add.at(counts, cells, ev.encode_sizes(sample.boxes, scale))

        observations = ev.survey_regions(survey, image, grid, np.arange(grid.region_count))
        is_surveyed = np.ones(grid.region_count, bool)
        proposals = merge_level(proposals, observations.candidates, grid, is_surveyed)
        scored = score_proposals(proposals, grid.region_count * WINDOW_PIXELS)
        after = grid.sum_by_region(*scored)[:, int(grid is grids[-1])]
        rewards = before[:, 1] - before[:, 0], after - before[:, 0]
        levels.append(LevelExample(grid, scale, evidence, points, features, counts, *rewards))
        scale = grid.scale
    return FrameExample(levels, ev.sum_candidate_evidence(observations, scale, grids[-1]))
