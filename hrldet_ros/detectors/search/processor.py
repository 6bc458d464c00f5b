"""One camera's use of a search model: the time budget, and following between surveys."""

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.run_settings import StreamSettings
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.budget import BudgetController
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.processor import FrameProcessor, FrameStep, SharedResult
from hrldet_ros.structures.profiling import FrameProfile

if TYPE_CHECKING:
    from hrldet_ros.detectors.search.detector import BaseSearchDetector

DetectFunction = Callable[[Image, float, float, SearchSettings], Detections]
_MAX_GAP_FRAMES = 3


class SearchProcessor(FrameProcessor):
    """`follow(step)` returns the function that replaces `detect` for a frame of a video."""

    def __init__(
        self,
        detector: "BaseSearchDetector",
        detect: DetectFunction,
        follow: Callable[[FrameStep], DetectFunction] | None = None,
    ) -> None:
        super().__init__(detector)
        self.can_follow = follow is not None
        self._search, self._search_config = detector, detector.spec.search
        self._detect, self._follow = detect, follow
        self._budget = BudgetController(self._search_config)
        self._is_slow = self._has_state = False
        self._stream_values: tuple[object, ...] = ()

    @property
    def result_key(self) -> str:
        if not (self._stream_values and self._search.digest):
            return ""
        values = self._search.digest, self._search.runtime, self._search.spec, self._stream_values
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    def process_frame(
        self, image: Image, settings: StreamSettings, step: FrameStep | None
    ) -> Detections:
        self._stream_values = settings.conf, settings.iou, settings.follow, settings.budget_ms
        if step and step.shared_result and step.shared_result.key == self.result_key:
            self._has_state = False
            return self._read_shared_result(step.shared_result)
        search_config, image = self._search_config, self._search.prepare_image(image)
        if settings.budget_ms:
            search_config = self._budget.select_settings(settings.budget_ms, *image.shape[1::-1])
        # From its second frame on, a slow video needs no state, and a GPU can replay its graph.
        was_slow, self._is_slow = self._is_slow, bool(step and not step.has_video_rate)
        if not (self._follow and settings.follow and step) or (was_slow and self._is_slow):
            self._has_state = False
            return self._detect(image, settings.conf, settings.iou, search_config)
        if not self._has_state:
            step, self._has_state = step._replace(motion=None), True
        elif self._is_slow and step.motion is not None:
            # One gap may be frames that were lost in transport. It is not worth a complete search.
            step = step._replace(dropped_count=_MAX_GAP_FRAMES * (1 + step.dropped_count) - 1)
        # A sweep spans several frames, so the budget limits a frame's windows, not their total.
        detect = self._follow(step._replace(window_limit=search_config.windows))
        search_config = search_config.model_copy(update={"windows": self._search_config.windows})
        return detect(image, settings.conf, settings.iou, search_config)

    def _read_shared_result(self, result: SharedResult) -> Detections:
        rows, work = result.rows, FrameProfile(unsearched_regions=result.unsearched_regions)
        columns = rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
        return Detections(*columns, self._search.labels, self._search.name, work=work)

    def record_latency(self, detections: Detections, ms: float) -> None:
        """A frame without a survey is ignored: it does not predict the time of one."""
        if (profile := detections.work) and profile.pixels > profile.windows * WINDOW_PIXELS:
            self._budget.record_frame(profile, ms)
