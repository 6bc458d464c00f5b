"""One camera's routing policy: the time budget, hysteresis, and back-off after a failure."""

import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import Modality
from hrldet_ros.config.run_settings import StreamSettings
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS
from hrldet_ros.routing.costs import CostEstimator
from hrldet_ros.routing.modality import ModalityFilter, list_modalities
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.processor import FrameProcessor, FrameStep
from hrldet_ros.structures.route import Route

if TYPE_CHECKING:
    from hrldet_ros.routing.router import Router

_EVIDENCE_DECAY = 0.9  # Per frame, of the accumulated Q-value advantage over the current detector.
_BACKOFF_FRAMES = 50  # For this long, a detector that failed is tried last.
_FASTEST_COST_RATIO = 1.5
_NETWORK_INTERVAL = 10  # Frames of a continuous scene, in which the outputs change slowly.
_FRAMES_AFTER_CUT = 3
_SAMPLE_SIZE, _MAX_COLOR_CHANGE = (48, 48), 5.0  # Of a channel's mean or standard deviation.


class RoutingPolicy(FrameProcessor):
    def __init__(self, router: "Router") -> None:
        super().__init__(router)
        self._router, self._names = router, [detector.name for detector in router.detectors]
        self._q_values, self._evidence = np.zeros((2, len(self._names)))
        self._current_index: int | None = None
        self._backoffs: dict[str, tuple[int, str]] = {}  # Last frame and error, by name.
        self._frame_count = self._next_network_frame = self._cut_frame = 0
        self._colors = np.zeros(6)
        self._modality_filter, self._is_typical = ModalityFilter(), False
        self._processors = [detector.create_processor() for detector in router.detectors]
        self._is_search = np.array([processor.can_follow for processor in self._processors])
        self.can_follow = bool(self._is_search.any())

    def process_frame(
        self, image: Image, settings: StreamSettings, step: FrameStep | None
    ) -> Detections:
        start, router = time.perf_counter(), self._router
        modalities, logit = self._run_networks(image, step)
        selector_ms = 1000 * (time.perf_counter() - start)
        self._backoffs = {k: v for k, v in self._backoffs.items() if v[0] > self._frame_count}
        # A search model's time on a large frame depends on the content, so it gets the budget.
        has_budget = self._is_search & (max(image.shape[:2]) > MAX_SINGLE_LEVEL_SIDE)
        was_ready = [entry.is_ready for entry in router.detectors]

        def run_modality(modality: Modality, conf: float) -> Detections:
            def run_entry(index: int) -> Detections:
                changes = {"conf": conf, "budget_ms": settings.budget_ms * has_budget[index].item()}
                # Another entry had the previous frame, so this one's followed boxes are stale.
                is_stale = index != self._current_index
                entry_step = step._replace(motion=None) if step and is_stale else step
                processor = self._processors[index]
                return processor.process_frame(
                    image, settings.model_copy(update=changes), entry_step
                )

            costs = None
            if settings.budget_ms:
                costs = np.where(has_budget, 0, self._costs.estimates + selector_ms)
            is_allowed = router.get_entry_mask(modality)
            order, reason = self._order_entries(is_allowed, costs, settings.budget_ms, bool(step))
            route = Route(reason, router.name_q_values(self._q_values, modality), selector_ms)
            return router.run_with_fallback(run_entry, order, route)

        detections, modality = router.run_modalities(run_modality, modalities, logit, settings.conf)
        route = detections.route
        assert route
        self._modality_filter.current = modality
        if (index := self._names.index(detections.detector)) != self._current_index:
            self._current_index, self._evidence = index, np.zeros_like(self._evidence)
        self._is_typical = was_ready[index] and len(modalities) == 1
        work = detections.work
        is_followed = work is not None and work.pixels == work.windows * WINDOW_PIXELS
        # The cost is that of a frame with a survey.
        if settings.budget_ms and self._is_typical and not (is_followed or has_budget[index]):
            self._costs.record_time(index, route.detector_ms)
        for name, error in route.failures.items():
            self._backoffs[name] = (self._frame_count + _BACKOFF_FRAMES, error)
        failures = {name: error for name, (_, error) in self._backoffs.items()}
        return replace(detections, route=replace(route, failures=failures))

    def record_latency(self, detections: Detections, ms: float) -> None:
        """A frame that loaded a model or ran two entries does not predict the time of others."""
        if self._is_typical:
            self._processors[self._names.index(detections.detector)].record_latency(detections, ms)

    @property
    def result_key(self) -> str:
        index = self._current_index
        return "" if index is None else self._processors[index].result_key

    @cached_property
    def _costs(self) -> CostEstimator:
        return CostEstimator(self._router.costs, self._is_search)

    def _run_networks(self, image: Image, step: FrameStep | None) -> tuple[list[Modality], float]:
        """Update the Q-values, and return the modalities to run and the thermal logit.

        Within a continuous scene, the networks run on some of the frames only.
        """
        self._frame_count += 1
        modality_filter = self._modality_filter
        # Two aligned cameras on one gimbal have continuous motion, but not the same colors.
        sample = cv2.resize(image, _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
        previous, self._colors = self._colors, np.ravel(cv2.meanStdDev(sample))
        if (
            not step
            or step.motion is None
            or abs(self._colors - previous).max() > _MAX_COLOR_CHANGE
        ):
            self._cut_frame = self._frame_count
        is_new_scene = self._frame_count < self._cut_frame + _FRAMES_AFTER_CUT
        is_due = is_new_scene or self._frame_count >= self._next_network_frame
        if not (is_due or modality_filter.is_undecided):
            return modality_filter.select_modalities(None), 0.0
        logit = self._router.compute_thermal_logit(image)
        self._q_values = self._router.compute_q_values(image)
        self._next_network_frame = self._frame_count + _NETWORK_INTERVAL
        return modality_filter.select_modalities(logit) if step else list_modalities(logit), logit

    def _order_entries(
        self, is_allowed: Array, costs: Array | None, budget_ms: float, is_video: bool
    ) -> tuple[list[int], str]:
        """The allowed entries, in the order to try them, and the reason for the first."""
        q_values, current = np.where(is_allowed, self._q_values, -np.inf), self._current_index
        is_healthy = is_allowed & [name not in self._backoffs for name in self._names]
        fits_budget = is_allowed if costs is None else costs <= budget_ms
        if costs is not None and not (fits_budget & is_healthy).any():
            min_cost = costs.min(initial=np.inf, where=is_healthy)
            fits_budget = costs <= _FASTEST_COST_RATIO * min_cost  # The best of the nearly fastest.
        order = [i for i in np.lexsort((-q_values, ~fits_budget, ~is_healthy)) if is_allowed[i]]
        best = int(q_values.argmax())
        reason = "best" if order[0] == best else "budget" if is_healthy[best] else "fallback"
        if is_video and current is not None and fits_budget[current] and is_healthy[current]:
            advantages = q_values - q_values[current]
            self._evidence = (_EVIDENCE_DECAY * self._evidence + advantages).clip(0)
            if order[0] != current and self._evidence[order[0]] <= self._router.margin:
                order, reason = sorted(order, key=lambda index: index != current), "kept"
        entries = self._router.detectors
        if self._router.is_live and (model := entries[order[0]].model) and not model.is_ready:
            model.start_loading()
            order, reason = sorted(order, key=lambda index: not entries[index].is_ready), "loading"
        return [*map(int, order)], reason
