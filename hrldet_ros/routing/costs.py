"""Estimates of the time that each entry of a library takes on this computer."""

import numpy as np

from hrldet_ros.common.arrays import Array

_RISE_RATE, _FALL_RATE = 0.5, 0.1
_RECOVERY_RATE = 0.004  # Of an unused entry's estimate, in case it was slow only once.


class CostEstimator:
    """The `initial` milliseconds of search entries may have been measured on another computer, so
    the first time that is recorded for one of them scales them all."""

    def __init__(self, initial: Array, is_search: Array) -> None:
        self.estimates, self._means = initial.astype(float), initial.astype(float)
        self._is_unscaled = is_search.copy()

    def record_time(self, index: int, ms: float) -> None:
        if self._is_unscaled[index]:
            self.estimates[self._is_unscaled] *= ms / self.estimates[index]
            self._means[self._is_unscaled] = self.estimates[self._is_unscaled]
            self._is_unscaled[:] = False
        estimate = self.estimates[index]
        self.estimates += _RECOVERY_RATE * np.minimum(self._means - self.estimates, 0)
        rate = _RISE_RATE if ms > estimate else _FALL_RATE
        self.estimates[index] = estimate + rate * (ms - estimate)
        self._means[index] += _RECOVERY_RATE * (ms - self._means[index])
