"""Comparison of two topics' clocks by the times at which their messages were received."""

from typing import NamedTuple

import numpy as np

from hrldet_ros.geolocation.history import RESET_THRESHOLD, History
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

_SAMPLE_COUNT = 8  # On each side of the frame's receive time.
_MIN_CLOCK_RATE = 0.02  # Stamps that advance more slowly are constant.


class ClockOffset(NamedTuple):
    seconds: float
    """By which the stamps are ahead of the reference's, including any difference in latency."""
    jitter: float
    """Its median absolute deviation, seconds. Infinite for constant stamps."""


class ClockLog:
    """A topic's stamps by receive time, all in nanoseconds."""

    def __init__(self) -> None:
        self._stamps: History[int] = History()
        self._last_stamp = 0

    def add_stamp(self, stamp: int, receive_time: int | None) -> None:
        if stamp < self._last_stamp - RESET_THRESHOLD:
            self._stamps = History()
        self._last_stamp = stamp
        if receive_time is not None:
            self._stamps.add(receive_time, stamp)

    def measure_lead(self, receive_time: int) -> float:
        """Seconds by which the stamps near `receive_time` are ahead of their receive times."""
        samples = self._stamps.get_neighbors(receive_time, _SAMPLE_COUNT)
        leads = [stamp - time for time, stamp in samples]
        return min(leads) / NANOSECONDS_PER_SECOND if len(leads) > 1 else -np.inf

    def measure_offset(self, reference: "ClockLog", receive_time: int) -> ClockOffset:
        """Zero until both topics have been received at two different times."""
        samples = self._stamps.get_neighbors(receive_time, _SAMPLE_COUNT)
        if min(len(samples), len(reference._stamps)) < 2:
            return ClockOffset(0.0, 0.0)
        receive_span, stamp_span = np.subtract(samples[-1], samples[0])
        if len(samples) > 2 and stamp_span < _MIN_CLOCK_RATE * receive_span:
            return ClockOffset(0.0, np.inf)
        interpolated, extrapolated = [], []
        for time, stamp in samples:
            if not (neighbors := reference._stamps.get_neighbors(time, 1)):
                continue
            (first_time, first_stamp), (last_time, last_stamp) = neighbors[0], neighbors[-1]
            offset = stamp - first_stamp
            if first_time < last_time:  # The rate is not 1 in a simulation or a slow playback.
                rate = (last_stamp - first_stamp) / (last_time - first_time)
                interpolated.append(offset - rate * (time - first_time))
            else:
                extrapolated.append(offset - (time - first_time))
        offsets = np.array(interpolated or extrapolated or [0]) / NANOSECONDS_PER_SECOND
        median = float(np.median(offsets))
        return ClockOffset(median, float(np.median(np.abs(offsets - median))))
