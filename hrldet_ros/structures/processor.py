"""The per-camera state of a detector, which itself is stateless so that cameras can share it."""

from typing import NamedTuple

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.run_settings import StreamSettings
from hrldet_ros.config.search_settings import MAX_WINDOWS
from hrldet_ros.structures.detections import Detections, Detector

_MIN_PERIOD, _MAX_PERIOD = 0.002, 0.085
"""Seconds. Below, stamps are not from a clock; above, fast objects move too far between frames."""


class SharedResult(NamedTuple):
    """Another process's detections in the same frame."""

    key: str
    """The `FrameProcessor.result_key` of that process."""
    rows: Array
    """(N, 6) xyxy, score and class."""
    unsearched_regions: int


class FrameStep(NamedTuple):
    """The change from the previous frame of a video."""

    motion: Array | None
    """(2, 3) affine transform of the image, or None at a scene cut."""
    seconds: float
    dropped_count: int = 0
    """The camera's frames between the two, which a live caller had no time for."""
    window_limit: int = MAX_WINDOWS
    """The region windows that fit the budget of this frame."""
    shared_result: SharedResult | None = None

    @property
    def has_video_rate(self) -> bool:
        """Whether the camera's frames are close enough in time to follow objects between them."""
        return _MIN_PERIOD <= self.seconds / (1 + self.dropped_count) <= _MAX_PERIOD


class FrameProcessor:
    """The stateless default. A detector's `create_processor` method may return a subclass."""

    can_follow = False

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    def process_frame(
        self, image: Image, settings: StreamSettings, step: FrameStep | None
    ) -> Detections:
        """`step` is None for a still."""
        return self._detector(image, settings.conf, settings.iou)

    @property
    def result_key(self) -> str:
        """A digest of all that determined the last frame's detections. Empty if it is unknown."""
        return ""

    def record_latency(self, detections: Detections, ms: float) -> None:
        """`ms` is the frame's total time, with tracking and ground positions."""


def create_processor(detector: Detector) -> FrameProcessor:
    create = getattr(detector, "create_processor", None)
    return create() if create else FrameProcessor(detector)
