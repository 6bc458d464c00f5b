"""Feeds a locator from a bag, ahead of the frames so that poses can be interpolated."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.geolocation.conventions import read_stamp
from hrldet_ros.geolocation.history import RESET_THRESHOLD
from hrldet_ros.geolocation.locator import Locator
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND, Frame

_LOOK_AHEAD = 3 * NANOSECONDS_PER_SECOND // 2  # One period at 1 Hz, and its latency.


class _Sample(NamedTuple):
    role: str
    receive_time: int
    stamp: int
    message: Any


class BagTelemetry:
    """Reads the bag independently of the frames, so that no image is buffered."""

    def __init__(self, bag: Bag, locator: Locator, errors: list[str]) -> None:
        """Messages that cannot be used are reported in `errors`."""
        self._bag, self._locator, self._errors = bag, locator, errors
        self._topics = locator.telemetry.selection.topics
        self._last_stamps: dict[str, int] = {}
        self._headers: deque[tuple[int, str, int]] = deque()
        # A static transform is valid at all times, also if the recorder received it late.
        for sample in self._read_samples(self._topics.keys() & {"tf_static"}):
            self._add_sample(sample)
        self._samples = self._read_samples(self._topics.keys() - {"tf_static"})
        self._next_sample = next(self._samples, None)

    def record_header(self, frame: Frame) -> Frame:
        """Call this as each frame is read, which may be several frames before it is located."""
        self._headers.append((frame.stamp or 0, frame.frame_id, frame.received or 0))
        return frame

    def advance_to(self, stamp: int) -> None:
        """Add the telemetry that the next recorded frame with this stamp needs."""
        while self._headers:
            frame_stamp, _, receive_time = header = self._headers.popleft()
            self._locator.add_image_header(*header)
            while self._next_sample and self._is_due(self._next_sample, frame_stamp, receive_time):
                self._add_sample(self._next_sample)
                self._next_sample = next(self._samples, None)
            if frame_stamp == stamp:
                return

    def report_clock_correction(self) -> None:
        if (note := self._locator.pose_estimator.clock_note) and note not in self._bag.notes:
            self._bag.notes.append(note)

    def _is_due(self, sample: _Sample, frame_stamp: int, frame_receive_time: int) -> bool:
        if sample.receive_time < frame_receive_time:
            return True
        if sample.receive_time > frame_receive_time + _LOOK_AHEAD:
            return False
        # A sample from after a backward jump in time would clear the history that the frame needs.
        if sample.stamp + RESET_THRESHOLD < min(self._last_stamps.get(sample.role, 0), frame_stamp):
            return False
        # Some converters give every message the same receive time.
        is_simultaneous = sample.receive_time == frame_receive_time and sample.role != "gimbal"
        return not (is_simultaneous and sample.stamp > frame_stamp + _LOOK_AHEAD)

    def _read_samples(self, roles: set[str]) -> Iterator[_Sample]:
        topic_roles = {self._topics[role]: role for role in roles}
        for record in self._bag.read_messages(topic_roles):
            try:
                message = self._bag.decode_message(record)
            except HrldetError as error:
                self._report_error(record.topic, error)
                continue
            stamp = max(map(read_stamp, getattr(message, "transforms", [message])), default=0)
            yield _Sample(topic_roles[record.topic], record.time, stamp, message)

    def _add_sample(self, sample: _Sample) -> None:
        self._last_stamps[sample.role] = sample.stamp
        try:
            self._locator.telemetry.add_message(sample.role, sample.message, sample.receive_time)
        except HrldetError as error:
            self._report_error(self._topics[sample.role], error)

    def _report_error(self, topic: str, error: HrldetError) -> None:
        if (text := f"{topic}: {error}") not in self._errors[-8:]:
            self._errors.append(text)
