"""A sweep: the complete search of one keyframe of a video, spread over the frames after it."""

import numpy as np

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.pipeline import RawPredictions, SearchPipeline
from hrldet_ros.detectors.search.proposals import GLIMPSE_GAIN, Proposals
from hrldet_ros.detectors.search.regions import RegionSearch, count_region_glimpses
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.profiling import FrameProfile


class Sweep:
    """All steps read the keyframe, so their results equal those of a still, and no object can
    move from a window that is pending into one that has run."""

    def __init__(
        self,
        pipeline: SearchPipeline,
        image: Image,
        search_config: SearchSettings,
        profile: FrameProfile,
    ) -> None:
        """Runs the survey of `image`."""
        self._pipeline, self._search_config, first_pixels = pipeline, search_config, profile.pixels
        static = pipeline.predict_static and pipeline.predict_static(image, search_config, profile)
        self._search = static or pipeline.survey_frame(image, search_config, profile)
        self.is_spread = isinstance(self._search, RegionSearch)
        """If false, the first step completes the sweep."""
        self.keyframe = image.copy() if self.is_spread else image  # A caller may reuse its buffer.
        self.is_done, self.unsearched_regions = False, 0
        self._pixels = profile.pixels - first_pixels
        self._batches: list[Proposals] = []

    def run_step(self, window_limit: int, profile: FrameProfile) -> RawPredictions | None:
        """Survey up to `window_limit` windows or, after the last one, refine one batch of
        proposals. Returns that batch, in keyframe pixels."""
        search, search_config = self._search, self._search_config
        if not isinstance(search, RegionSearch):
            self.is_done = True
            if isinstance(search, RawPredictions):
                return search
            return self._pipeline.refine_proposals(self.keyframe, search, search_config, profile)
        if not search.is_done:
            first_pixels = profile.pixels
            search.run_step(self.keyframe, window_limit, profile)
            self._pixels += profile.pixels - first_pixels
            self.unsearched_regions += profile.unsearched_regions
            return None
        self._batches = self._batches or self._split_proposals(search.proposals)
        proposals, self.is_done = self._batches.pop(0), not self._batches
        return self._pipeline.refine_proposals(self.keyframe, proposals, search_config, profile)

    def _split_proposals(self, proposals: Proposals) -> list[Proposals]:
        """Horizontal strips, each with at most `glimpses` proposals that merit a glimpse. The
        duplicates of an object share a strip, so the best of them is merged with it."""
        search_config = self._search_config
        limit = count_region_glimpses(proposals, search_config, self._pixels)
        ranking = np.argsort(-proposals.compute_net_gain(search_config.price), kind="stable")
        proposals.planner_outputs[ranking[limit:], GLIMPSE_GAIN] = 0
        order = np.argsort(bx.get_centers(proposals.boxes)[:, 1], kind="stable")
        glimpsed = np.flatnonzero(proposals.compute_net_gain(search_config.price)[order] > 0)
        starts = glimpsed[search_config.glimpses :: search_config.glimpses]
        return [proposals.select_rows(rows) for rows in np.split(order, starts)]
