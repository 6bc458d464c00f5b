"""Frame counts, timing statistics and diagnostic status of one camera."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus

from hrldet_ros.structures.detections import Detections

_WINDOW_SECONDS = 5.0  # For rate and latency, and for how long a failure or warning is reported.
_FRAME_TIMEOUT_SECONDS = 2.0


class HealthReport(NamedTuple):
    level: bytes
    text: str
    values: dict[str, object]


class CameraHealth:
    """The worker thread writes and the executor reads."""

    def __init__(self) -> None:
        self.received_count = self.processed_count = self.failed_count = 0
        self._timings: deque[tuple[float, float, float]] = deque(maxlen=1000)
        """Finish time, latency and detection time of each recent frame, in seconds."""
        self._last_frame_time = time.monotonic()
        self._last_failure = self._last_warning = (-np.inf, "")
        self._last_stamp: int | None = None
        self._unsearched_regions = 0

    def reset_timeout(self) -> None:
        self._last_frame_time = time.monotonic()

    def record_received(self) -> None:
        self.received_count += 1
        self.reset_timeout()

    def record_success(
        self, receive_time: float, stamp: int, detect_seconds: float, detections: Detections
    ) -> None:
        now, previous_stamp, self._last_stamp = time.monotonic(), self._last_stamp, stamp
        if previous_stamp is not None and stamp <= previous_stamp:
            text = "decreased, so the tracks were reset" if stamp < previous_stamp else "repeat"
            self._last_warning = now, f"the camera's stamps {text if stamp else 'are zero'}"
        if detections.route and (failures := detections.route.failures):
            text = "; ".join(f"{name} failed ({error})" for name, error in failures.items())
            self._last_warning = now, f"{text}, so {detections.detector} took the frame"
        self._unsearched_regions = detections.work.unsearched_regions if detections.work else 0
        if count := self._unsearched_regions:
            text = "so small objects may be missed; raise `budget_ms` or `windows`"
            self._last_warning = now, f"{count} regions of the frame were not searched, {text}"
        self.processed_count += 1
        self._timings.append((now, now - receive_time, detect_seconds))

    def record_failure(self, reason: str) -> None:
        self.failed_count += 1
        self._last_failure = (time.monotonic(), reason)

    def get_status(
        self, topic: str, input_error: str, is_idle: bool, warnings: Sequence[str]
    ) -> tuple[bytes, str]:
        """Return the level and message of the most severe condition; `warnings` rank last."""
        now = time.monotonic()
        if input_error:
            return DiagnosticStatus.WARN, f"no frames: {input_error}"
        if is_idle:
            return DiagnosticStatus.OK, "idle: no output has a subscriber"
        if (elapsed := now - self._last_frame_time) > _FRAME_TIMEOUT_SECONDS:
            return DiagnosticStatus.WARN, (
                f"no frames for {elapsed:.0f} s, though {topic} has a publisher: "
                "the camera has stalled, or DDS is losing its large messages"
            )
        if now - self._last_failure[0] < _WINDOW_SECONDS:
            has_recent_success = self._timings and now - self._timings[-1][0] < _WINDOW_SECONDS
            level = DiagnosticStatus.WARN if has_recent_success else DiagnosticStatus.ERROR
            return level, f"skipped a frame: {self._last_failure[1]}"
        if now - self._last_warning[0] < _WINDOW_SECONDS:
            return DiagnosticStatus.WARN, self._last_warning[1]
        if any(warnings):
            return DiagnosticStatus.WARN, "; ".join(filter(None, warnings))
        return DiagnosticStatus.OK, "detecting"

    def get_values(self, dropped_count: int) -> dict[str, object]:
        values: dict[str, object] = {
            "received": self.received_count,
            "processed": self.processed_count,
            "dropped": dropped_count,
            "failed": self.failed_count,
            "unsearched_regions": self._unsearched_regions,
            "rate_hz": 0.0,
        }
        timings = np.array(self._timings.copy()).reshape(-1, 3)
        timings = timings[timings[:, 0] > time.monotonic() - _WINDOW_SECONDS]
        if len(timings) > 1:
            values["rate_hz"] = round((len(timings) - 1) / (timings[-1, 0] - timings[0, 0]), 1)
        if len(timings):
            p50, p95 = np.percentile(1000 * timings[:, 1], (50, 95)).round(2)
            detect_ms = np.median(1000 * timings[:, 2]).round(2)
            values |= {"latency_p50_ms": p50, "latency_p95_ms": p95, "detect_p50_ms": detect_ms}
        return values
