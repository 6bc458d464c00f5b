"""The stages of one frame, in order: survey, zoom or region search, glimpses and NMS."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hrldet_ros.common.arrays import ArrayOrTensor, get_array_module
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search import proposals as pr
from hrldet_ros.detectors.search.array_ops import CPU_OPS, ArrayOps
from hrldet_ros.detectors.search.proposals import Network, Proposals
from hrldet_ros.detectors.search.region_evidence import Observations
from hrldet_ros.detectors.search.regions import (
    MAX_SINGLE_LEVEL_SIDE,
    RegionSearch,
    count_region_glimpses,
)
from hrldet_ros.detectors.search.scores import (
    cap_secondary_classes,
    fuse_scores,
    scale_survey_scores,
)
from hrldet_ros.detectors.search.zoom import add_zoom_proposals
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops import image_transforms as transforms
from hrldet_ros.structures.profiling import GLIMPSE_MS, FrameProfile
from hrldet_ros.structures.trace import SearchTrace

MIN_SCORE = 0.03
_REPEAT_GAIN = 0.06  # Of a second glimpse, per unit of score and of doubt.
_MAX_SMALL_SIDE, _LARGE_BATCH_SIZE = 128, 32  # Batches of glimpses bound the networks' memory.


class RawPredictions(NamedTuple):
    """A frame's proposals after the search, before any threshold."""

    boxes: ArrayOrTensor
    """(N, 4) xyxy, frame pixels."""
    scores: ArrayOrTensor
    """(N, classes)."""
    survey_scores: ArrayOrTensor
    """(N, classes)."""
    trace: SearchTrace | None
    is_searched: ArrayOrTensor = None
    """Which rows of `trace` are not padding."""


@dataclass(frozen=True)
class SearchPipeline:
    """Images are (H, W, 3) BGR. `zoom` is the survey network, for a batch of windows."""

    survey: Network
    zoom: Network
    search: Network
    glimpse_side: int
    ops: ArrayOps = CPU_OPS
    region_policy: Network | None = None
    predict_static: Callable[..., RawPredictions | None] | None = None
    """A faster `predict_raw`, which returns None for a frame that it cannot process."""

    def predict_raw(
        self, image: ArrayOrTensor, search_config: SearchSettings, profile: FrameProfile
    ) -> RawPredictions:
        """Run every stage before NMS."""
        if self.predict_static and (raw := self.predict_static(image, search_config, profile)):
            return raw
        result = self.survey_frame(image, search_config, profile)
        if not isinstance(result, RegionSearch):
            return self.refine_proposals(image, result, search_config, profile)
        result.run_step(image, math.inf, profile)
        limit = count_region_glimpses(result.proposals, search_config, profile.pixels)
        search_config = search_config.model_copy(update={"glimpses": limit})
        return self.refine_proposals(image, result.proposals, search_config, profile)

    def survey_frame(
        self, image: ArrayOrTensor, search_config: SearchSettings, profile: FrameProfile
    ) -> Proposals | RegionSearch:
        """The proposals of the survey and its zooms; or, if the frame is too large or too crowded
        for those, a search that has yet to run."""
        survey_size, frame_size = search_config.survey_size, (image.shape[1], image.shape[0])
        candidates, context = pr.run_survey(self.survey, image, survey_size, profile, self.ops)
        proposals = pr.suppress_proposals(candidates, self.ops)
        profile.record_stage("survey")
        is_large = max(frame_size) > MAX_SINGLE_LEVEL_SIDE
        if is_large or self.ops.read_condition(pr.is_saturated(candidates, proposals)):
            observations = Observations.from_survey(candidates, context, image)
            policy = self.region_policy if is_large else None  # It is trained on large frames.
            return RegionSearch(self.zoom, policy, frame_size, observations, search_config)
        return add_zoom_proposals(self.zoom, image, proposals, search_config, profile, self.ops)

    def refine_proposals(
        self,
        image: ArrayOrTensor,
        proposals: Proposals,
        search_config: SearchSettings,
        profile: FrameProfile,
    ) -> RawPredictions:
        """Glimpse at the proposals whose gain exceeds the cost, up to `search_config.glimpses`."""
        net_gain = proposals.compute_net_gain(search_config.price)
        order = self.ops.select_top_k(net_gain, len(net_gain), -math.inf)
        boxes, survey_scores, planner_outputs = proposals.select_rows(order)
        scores = scale_survey_scores(survey_scores, planner_outputs[:, pr.SCORE_FACTOR])
        is_searched, trace = net_gain[order[: search_config.glimpses]] > 0, None
        if count := self.ops.count_rows(is_searched):
            refined, glimpse_scores, trace = self.search_glimpses(image, boxes[:count], profile)
            if search_config.second_glimpses:
                inputs = boxes[:count], refined, glimpse_scores * is_searched[:count, None]
                refined, glimpse_scores = self._repeat_glimpses(
                    image, *inputs, search_config, profile
                )
            fused_scores = fuse_scores(survey_scores[:count], glimpse_scores)
            where, mask = get_array_module(boxes).where, is_searched[:count, None]
            boxes[:count] = where(mask, refined, boxes[:count])
            scores[:count] = where(mask, fused_scores, scores[:count])
        return RawPredictions(boxes, scores, survey_scores, trace, is_searched[:count])

    def search_glimpses(
        self, image: ArrayOrTensor, boxes: ArrayOrTensor, profile: FrameProfile
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, SearchTrace]:
        """Return the refined (N, 4) xyxy `boxes`, the heads' (N, classes) scores and the trace."""
        windows = transforms.compute_glimpse_windows(boxes)
        start_boxes, outputs = bx.to_cxcywh(bx.to_window_units(boxes, windows)), []
        batch_size = pr.MAX_PROPOSALS if self.glimpse_side <= _MAX_SMALL_SIDE else _LARGE_BATCH_SIZE
        for rows in (slice(i, i + batch_size) for i in range(0, len(boxes), batch_size)):
            pixels = self.ops.crop_glimpses(image, windows[rows], self.glimpse_side)
            profile.record_stage("crop")
            outputs.append(self.search(pixels, start_boxes[rows]))
            profile.record_stage("search")
        concatenate = get_array_module(boxes).concatenate
        refined, scores, paths, actions = map(concatenate, zip(*outputs, strict=True))
        trace = SearchTrace(bx.from_window_units(bx.from_cxcywh(paths), windows[:, None]), actions)
        profile.glimpses += len(boxes)
        return bx.from_window_units(bx.from_cxcywh(refined), windows), scores, trace

    def merge_predictions(
        self, image: ArrayOrTensor, predictions: RawPredictions, conf: float, iou: ArrayOrTensor
    ) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        """Per-class NMS. Returns boxes, scores and classes, best first, and their keep mask."""
        xp, min_score = get_array_module(image), max(conf, MIN_SCORE)
        frame_size = self.ops.create_constant(np.array(image.shape[1::-1] * 2, np.float32))
        boxes = xp.minimum(predictions.boxes.clip(0), frame_size)
        is_visible = (bx.get_sizes(boxes) >= 1).all(1)[:, None]
        scores = cap_secondary_classes(predictions.scores) * is_visible
        class_count, scores = scores.shape[1], scores.reshape(-1)
        pair_count = 2 * max(len(boxes), pr.MAX_PROPOSALS)  # Of a box and a class.
        pairs = self.ops.select_top_k(scores, pair_count, min_score)
        boxes, scores, classes = boxes[pairs // class_count], scores[pairs], pairs % class_count
        return boxes, scores, classes, self.ops.run_nms(boxes, scores >= min_score, iou, classes)

    def _repeat_glimpses(
        self,
        image: ArrayOrTensor,
        start_boxes: ArrayOrTensor,
        boxes: ArrayOrTensor,
        scores: ArrayOrTensor,
        search_config: SearchSettings,
        profile: FrameProfile,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Continue a search on a new glimpse if its box has moved far or its class is in doubt, and
        average both results."""
        xp = get_array_module(boxes)
        best_scores, sizes = xp.amax(scores, 1), bx.get_sizes(start_boxes).sum(1).clip(1)
        displacements = abs(boxes - start_boxes).sum(1) / sizes
        rival_scores = xp.amax(scores * (scores < best_scores[:, None]), 1)
        gains = _REPEAT_GAIN * best_scores * (displacements + rival_scores)
        cost = search_config.price * GLIMPSE_MS
        rows = self.ops.select_top_k(gains, search_config.second_glimpses, cost)
        if len(rows):
            new_boxes, new_scores, _ = self.search_glimpses(image, boxes[rows], profile)
            weights = 0.5 * (gains[rows, None] >= cost)
            boxes[rows] += weights * (new_boxes - boxes[rows])
            scores[rows] += weights * (new_scores - scores[rows])
        return boxes, scores
