"""One camera's state between frames."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.run_settings import StreamSettings
from hrldet_ros.geolocation.topics import select_topics
from hrldet_ros.io.sources import Source
from hrldet_ros.structures.detections import Detections, Detector, check_frame, find_label_indices
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.structures.ground import GroundPositions
from hrldet_ros.structures.processor import FrameStep, SharedResult, create_processor
from hrldet_ros.tracking.motion import CameraMotion
from hrldet_ros.tracking.tracker import Tracker

if TYPE_CHECKING:
    from hrldet_ros.geolocation.bag_telemetry import BagTelemetry
    from hrldet_ros.geolocation.locator import Locator

_DEFAULT_PERIOD = 1 / 30  # Seconds, for a camera that never advances its stamps.


class Stream:
    """Adds a budget, following, the class filter, ids and positions to a shareable detector.

    `options` are fields of `StreamSettings`.
    """

    def __init__(
        self, detector: Detector, settings: StreamSettings | None = None, **options: Any
    ) -> None:
        self.detector = detector
        self.settings = (settings or StreamSettings()).with_changes("Stream", **options)
        find_label_indices(self.settings.classes, detector.labels)
        self.locator: Locator | None = None
        self._bag_telemetry: BagTelemetry | None = None
        self.requires_positions = self.settings.requests_positions
        """If false, a camera that tf does not describe has no positions and no error."""
        if self.settings.requests_positions:
            self.enable_locator()
        self.unlocated_reason = ""
        """Why the last frame got no ground positions, if it should have."""
        self.runtime, self.suggestion = detector.runtime, ""
        """Those of this camera's last detections."""
        self.run = 0
        """Counts the resets. An id names one object within one run."""
        self.reset()

    @property
    def is_following(self) -> bool:
        return self._processor.can_follow and self.settings.follow

    @property
    def result_key(self) -> str:
        """Streams with the same key, unless it is empty, can use each other's detections."""
        return "" if self.settings.classes else self._processor.result_key

    def reset(self) -> None:
        """Discard the tracks. A stamp that is earlier than the previous one does this too."""
        self._tracker, self._motion = Tracker(), CameraMotion()
        self._stamp: int | None = None
        self._processor = create_processor(self.detector)
        self.run += 1

    def __call__(
        self,
        image: Image,
        stamp: int | None = None,
        dropped_count: int = 0,
        shared_result: SharedResult | None = None,
    ) -> Detections:
        """`stamp` is in nanoseconds. A frame without one is a still, with no ids or positions.

        `dropped_count` is the number of frames that the caller has skipped since the previous one.
        With it, a camera that outpaces the detector is not mistaken for a slow video.
        `shared_result` replaces the search of this frame if its key matches.
        """
        start = time.perf_counter()
        check_frame(image, self.settings.conf, self.settings.iou)
        if stamp is None:
            result = self._detect_objects(image, None)
        else:
            result = self._detect_in_video(image, stamp, dropped_count, shared_result)
        self._processor.record_latency(result, 1000 * (time.perf_counter() - start))
        self.runtime, self.suggestion = result.runtime or self.detector.runtime, result.suggestion
        return result

    def _detect_objects(self, image: Image, step: FrameStep | None) -> Detections:
        detections = self._processor.process_frame(image, self.settings, step)
        return detections.only(self.settings.classes) if self.settings.classes else detections

    def _detect_in_video(
        self, image: Image, stamp: int, dropped_count: int, shared_result: SharedResult | None
    ) -> Detections:
        if self._stamp is not None and stamp < self._stamp:
            self.reset()
        seconds = 0 if self._stamp is None else (stamp - self._stamp) / NANOSECONDS_PER_SECOND
        self._stamp, settings = stamp, self.settings
        motion = self._motion(image) if settings.track or self.is_following else np.eye(2, 3)
        step = FrameStep(motion if self._motion.is_continuous else None, seconds, dropped_count)
        detections = self._detect_objects(image, step._replace(shared_result=shared_result))
        if settings.track:
            ids = self._tracker(detections, motion, seconds or _DEFAULT_PERIOD)
            detections = replace(detections, ids=ids)
        return replace(detections, ground=self._locate_boxes(detections.boxes, image, stamp))

    def _locate_boxes(self, boxes: Array, image: Image, stamp: int) -> GroundPositions | None:
        if not self.locator:
            return None
        if self._bag_telemetry:
            self._bag_telemetry.advance_to(stamp)
        ground, reason = None, ""
        try:
            ground = self.locator.locate_boxes(boxes, (image.shape[1], image.shape[0]), stamp)
        except HrldetError as error:
            if self.requires_positions or self.locator.is_mounted_in_tf(stamp):
                reason = str(error)
        self.unlocated_reason = reason
        if self._bag_telemetry:
            self._bag_telemetry.report_clock_correction()
        return ground

    @property
    def no_geodetic_reason(self) -> str:
        """Why the last located frame has no latitudes and longitudes."""
        return self.locator.no_geodetic_reason if self.locator else ""

    def has_fix(self, stamp: int) -> bool:
        """Whether a valid global fix is recent enough for a frame with this stamp."""
        return bool(self.locator and self.locator.find_fix(stamp))

    def enable_locator(self) -> "Locator":
        from hrldet_ros.geolocation.locator import Locator  # Importing SciPy takes 0.5 s.

        self.locator = self.locator or Locator(self.settings)
        return self.locator

    def attach_source(self, source: Source, require_positions: bool = False) -> dict[str, str]:
        """Read a bag's telemetry along with its frames. Returns the topics by role.

        A missing input is an error if the settings or `require_positions` request positions.
        """
        if not (bag := source.bag):
            return {}
        self.requires_positions |= require_positions
        topic_types = {name: t.message_type for name, t in bag.topics.items() if t.count}
        selection = select_topics(self.settings, source.topic, topic_types)
        if self.requires_positions and selection.errors:
            raise HrldetError(f"{bag.path}: {'; '.join(selection.errors)}")
        if not (self.requires_positions or selection.has_tf):
            return {}
        for role, topic in list(selection.topics.items()):
            try:
                bag.check_decodable(topic)
            except HrldetError as error:
                selection.missing[role] = f"{selection.topics.pop(role)}: {error}"
                if self.requires_positions and (role != "fix" or self.settings.fix):
                    raise HrldetError(f"{bag.path}: {topic}: {error}") from error
                if self.requires_positions:
                    bag.notes.append(f"no latitudes and longitudes from {topic}: {error}")
        from hrldet_ros.geolocation.bag_telemetry import BagTelemetry

        locator = self.enable_locator()
        locator.use_image_topic(source.topic)
        locator.telemetry.selection = selection
        errors = source.read_errors if self.requires_positions else []
        self._bag_telemetry = BagTelemetry(bag, locator, errors)
        source.frames = map(self._bag_telemetry.record_header, source.frames)
        return selection.topics
