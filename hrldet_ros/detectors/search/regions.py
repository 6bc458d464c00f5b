"""The region search: a policy decides, level by level, which parts of a large frame to survey."""

import math

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.search_settings import MAX_WINDOWS, SearchSettings
from hrldet_ros.detectors.search import proposals as pr
from hrldet_ros.detectors.search import region_evidence as ev
from hrldet_ros.detectors.search.proposals import Network, Proposals
from hrldet_ros.detectors.search.region_grid import RegionGrid, create_levels
from hrldet_ros.detectors.search.zoom import (
    COVERED_SCORE_FACTOR,
    WINDOW_PIXELS,
    add_zoom_proposals,
)
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_survey_scale
from hrldet_ros.structures.detections import MAX_DETECTIONS
from hrldet_ros.structures.profiling import GLIMPSE_MS, PIXEL_MS, FrameProfile
from hrldet_ros.structures.region_state import (
    CANDIDATE_EVIDENCE_SIZE,
    DESCEND,
    GLIMPSE,
    STOP,
)

MAX_SINGLE_LEVEL_SIDE = 2048
"""Up to this frame side, the survey and its zoom resolve as much as the models were trained on."""
WINDOW_MS = PIXEL_MS * WINDOW_PIXELS
_MAX_REPLACED_SIDE = 128.0  # Window pixels. A larger object is better observed by the level before.
_SURVEY_ASPECT = 9 / 16
_FULL_COVERAGE_SCALE = 0.25
"""Levels up to this scale are surveyed whole. The level before shows no small object, and the
context head knows only scenery like that of its training."""
_STOP_MARGIN = 0.05  # Above the noise of the Q-values, since the planner also declines glimpses.
_RULE_MIN_SCALE = 0.18
_RULE_NEIGHBORHOOD_WEIGHT = 0.5
_LEVEL_WINDOW_FRACTION = 0.7  # Of a binding `windows` limit, so that finer levels get the rest.


class RegionSearch:
    """The search of one frame, after its survey. It can pause between windows.

    `policy` maps states to Q-values. Without one, a threshold decides.
    """

    def __init__(
        self,
        survey: Network,
        policy: Network | None,
        frame_size: tuple[int, int],
        observations: ev.Observations,
        search_config: SearchSettings,
    ) -> None:
        self.proposals = pr.suppress_proposals(observations.candidates, max_count=MAX_DETECTIONS)
        """Of the survey and the finished levels."""
        self._is_saturated = pr.is_saturated(observations.candidates, self.proposals)
        self._survey, self._policy, self._search_config = survey, policy, search_config
        self._levels = create_levels(frame_size, search_config.survey_size)
        self._scale = compute_survey_scale(*frame_size, search_config.survey_size)
        self._depth, self._parts, self._windows_left = -1, [observations], search_config.windows
        self._probe_evidence = np.zeros(CANDIDATE_EVIDENCE_SIZE, np.float32)
        self._queue, self._is_surveyed = np.empty(0, int), np.ones(1, bool)
        self.is_done = False

    def run_step(self, image: Image, window_limit: float, profile: FrameProfile) -> None:
        """Survey up to `window_limit` windows. The first step also runs the probes and zooms."""
        if self._depth < 0 and not self.is_done:
            window_limit -= self._start_search(image, profile)
        while not self.is_done and window_limit > 0:
            regions, self._queue = np.split(self._queue, [int(min(window_limit, len(self._queue)))])
            if len(regions):
                self._parts.append(self._survey_regions(image, self._depth, regions, profile))
                window_limit -= len(regions)
            if not len(self._queue):
                self._finish_level(profile)
        profile.record_stage("regions")

    def _start_search(self, image: Image, profile: FrameProfile) -> int:
        """Returns the number of windows that it ran."""
        first_count, self.is_done = profile.windows, not self._levels
        if self._levels:
            self._run_probes(image, profile)
            self._select_regions(profile)
            # A zoom adds nothing where the first level will survey.
            regions = self._levels[0].locate_points(bx.get_centers(self.proposals.boxes))
            self.proposals.planner_outputs[self._is_surveyed[regions], pr.ZOOM_GAIN] = 0
        profile.record_stage("regions")
        inputs = self._survey, image, self.proposals, self._search_config, profile
        self.proposals = add_zoom_proposals(*inputs, max_count=MAX_DETECTIONS)
        return profile.windows - first_count

    def _run_probes(self, image: Image, profile: FrameProfile) -> None:
        """Not under a low `windows` limit, where those windows gain more as regions."""
        if self._policy and self._windows_left > 4 * ev.MAX_PROBES:
            native = self._levels[-1]
            probes = ev.select_probes(*self._parts[0][2:], native)
            observations = self._survey_regions(image, -1, probes, profile)
            evidence = ev.sum_candidate_evidence(observations, native.scale, native)
            self._probe_evidence = evidence[probes].mean(0)
            self._windows_left -= len(probes)

    def _survey_regions(
        self, image: Image, depth: int, regions: Array, profile: FrameProfile
    ) -> ev.Observations:
        profile.windows += len(regions)
        profile.pixels += len(regions) * WINDOW_PIXELS
        return ev.survey_regions(self._survey, image, self._levels[depth], regions)

    def _finish_level(self, profile: FrameProfile) -> None:
        grid = self._levels[self._depth]
        if self._parts:
            self._parts = [ev.Observations.concatenate(self._parts)]
            candidates = self._parts[0].candidates
            self.proposals = merge_level(self.proposals, candidates, grid, self._is_surveyed)
        self.is_done, self._scale = not self._parts or grid is self._levels[-1], grid.scale
        if not self.is_done:
            self._select_regions(profile)

    def _select_regions(self, profile: FrameProfile) -> None:
        """Advance to the next level, and choose an action for each of its open regions."""
        self._depth += 1
        grid, price = self._levels[self._depth], self._search_config.window_price
        is_open = np.ones(grid.region_count, bool)
        if self._depth:
            is_open = self._is_surveyed[grid.find_parents(self._levels[self._depth - 1])]
        observations = self._parts.pop()
        evidence = ev.sum_candidate_evidence(observations, self._scale, grid)
        q_values = np.zeros((grid.region_count, 3), np.float32)
        if self._policy:
            evidence = np.hstack([evidence, ev.sum_context_evidence(*observations[2:], grid)])
            details = self._probe_evidence, self._scale, price, self._depth
            q_values[is_open] = self._policy(ev.create_states(grid, evidence, is_open, *details))[0]
        else:
            q_values[is_open, DESCEND] = estimate_gains(grid, evidence, self._scale, price)[is_open]
        advantages = q_values[:, DESCEND] - q_values[:, :DESCEND].max(1)
        # A saturated survey's candidates omit some regions.
        is_incomplete = self._is_saturated and not self._depth
        if is_incomplete or grid.scale <= _FULL_COVERAGE_SCALE or not price:
            advantages[is_open] += 1 - advantages.min()
        ranking = np.argsort(-advantages, kind="stable")[: np.count_nonzero(advantages > 0)]
        limit = self._windows_left
        if len(ranking) > limit and grid is not self._levels[-1]:
            limit = math.ceil(_LEVEL_WINDOW_FRACTION * limit)
        self._queue, self._is_surveyed = np.sort(ranking[:limit]), np.zeros_like(is_open)
        self._is_surveyed[self._queue] = True
        self._windows_left -= len(self._queue)
        profile.unsearched_regions += len(ranking) - len(self._queue)
        is_stopped = (q_values[:, STOP] > q_values[:, GLIMPSE] + _STOP_MARGIN) & ~self._is_surveyed
        regions = grid.locate_points(bx.get_centers(self.proposals.boxes))
        self.proposals.planner_outputs[is_stopped[regions], pr.GLIMPSE_GAIN] = 0


def count_region_glimpses(proposals: Proposals, search_config: SearchSettings, pixels: int) -> int:
    """The limit on glimpses after a search that surveyed `pixels`. Without a limit on `windows`,
    it also covers every likely object."""
    limit = max(search_config.glimpses, round(pixels * _compute_glimpse_density(search_config)))
    if search_config.glimpses and search_config.windows == MAX_WINDOWS:
        limit = max(limit, int((proposals.best_scores >= pr.LIKELY_SCORE).sum()))
    return limit


def estimate_window_ms(search_config: SearchSettings) -> float:
    """The nominal time of a region window and of the glimpses that it adds."""
    return WINDOW_MS + GLIMPSE_MS * WINDOW_PIXELS * _compute_glimpse_density(search_config)


def _compute_glimpse_density(search_config: SearchSettings) -> float:
    """Glimpses per surveyed pixel, as in a small frame."""
    pixels = _SURVEY_ASPECT * search_config.survey_size**2 + search_config.zooms * WINDOW_PIXELS
    return search_config.glimpses / pixels


def estimate_gains(
    grid: RegionGrid, candidate_evidence: Array, parent_scale: float, price: float
) -> Array:
    """(regions,) the threshold rule: the planner's zoom gains in and around a region, minus the
    cost of its window. After a level that is too coarse to show objects, every region gains."""
    gains = candidate_evidence[:, pr.ZOOM_GAIN - 2, None]
    gains = (gains + _RULE_NEIGHBORHOOD_WEIGHT * ev.average_neighborhoods(grid, gains))[:, 0]
    return np.asarray(gains + (1 if parent_scale < _RULE_MIN_SCALE else -price * WINDOW_MS))


def merge_level(
    proposals: Proposals, candidates: Proposals, grid: RegionGrid, is_surveyed: Array
) -> Proposals:
    """Add one level's `candidates`. Earlier `proposals` that a window showed whole are weakened, so
    that the finer observation wins NMS. The others remain, such as objects that borders cut."""
    regions = grid.locate_points(bx.get_centers(proposals.boxes))
    is_replaced = is_surveyed[regions] & grid.windows.contains_boxes(
        proposals.boxes, grid.get_corners(regions)
    )
    is_replaced &= grid.scale * bx.get_sizes(proposals.boxes).max(1) <= _MAX_REPLACED_SIDE
    factors = np.where(is_replaced, np.float32(COVERED_SCORE_FACTOR), np.float32(1))
    proposals = proposals._replace(scores=proposals.scores * factors[:, None])
    return pr.suppress_proposals(proposals.concatenate(candidates), max_count=MAX_DETECTIONS)
